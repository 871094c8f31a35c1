"""The layouts in which a chat is recognised."""

import re
from dataclasses import dataclass
from itertools import pairwise

from beam_jobs.bad_records import Dropped
from beam_jobs.chat.json_fields import from_cell
from beam_jobs.chat.messages import ASSISTANT, Chat
from beam_jobs.chat.records.context import REQUEST, with_context
from beam_jobs.chat.records.image_marks import with_images
from beam_jobs.chat.records.image_values import image_columns
from beam_jobs.chat.records.message_reading import holds_messages, messages_in, read_messages, starts_with_a_message
from beam_jobs.chat.records.shapes import CONVERSATIONS, PROMPTS, ColumnSettings, followed_by
from beam_jobs.chat.records.tools import read_calls
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.columns import first_present, missing
from shard_format.reasons import Drop

_EXCHANGES = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("instruction", "output"))
_LAST_TURNS = ("completion", "response", "output")
_COMPLETIONS = ("completion", "response", "answer", "output", "solution", "targets")
_CAPTIONS = ("txt", "caption", "text")
_SIDES = ("user", ASSISTANT)
_RUNS = ("history", "trajectory", f"{REQUEST}.input", "input")  # SWE-agent's `trajectory` is steps, and not messages
_ROLLOUT = "response.output"
_PREVIOUS = "previous_response_id"
_ON_OPENAIS_SERVERS = (_PREVIOUS, "conversation.id", "prompt.id")  # earlier turns, or a stored prompt
_OF_A_REQUEST = (REQUEST, "output", _PREVIOUS)
_PART_OF_A_WORD = re.compile(r"\w", re.ASCII)
_SHORTEST_SOLUTION = 40
GROUND_TRUTHS = ("ground_truth", "reward_model.ground_truth")
_REFERENCES = (*_COMPLETIONS, *GROUND_TRUTHS)  # of a prompt to sample from


@dataclass
class _Layouts:
    """Each public method reads the record in one layout, and returns None if it is in another."""

    record: TrackedRecord
    shapes: ColumnSettings
    needs_answer: bool

    def named_columns(self) -> Chat | None:
        return self._from(*self.shapes.columns) if self.shapes.columns else None

    def conversation(self) -> Chat | None:
        """OpenAI, Anthropic, ShareGPT, ms-swift, Axolotl and TRL. Its last answer may be in a column of its own."""
        name = self.record.first(CONVERSATIONS)
        return self._with_last_answer(self._from(name)) if name else None

    def gemini(self) -> Chat | None:
        if self.shapes.has_templates or not holds_messages(self.record.peek("contents")):
            return None
        return messages_in(self.record, "contents")

    def exchange(self) -> Chat | None:
        """Two columns that are known as a pair, or else any known prompt with any known completion."""
        for prompt, completion in _EXCHANGES:
            if self.record.peek(prompt) is not None and self.record.peek(completion) is not None:
                return self._from(prompt, self._solution_or(completion))
        asked, answer = self.record.first(PROMPTS), self._answer_column(_COMPLETIONS)
        return self._from(asked, self._solution_or(answer)) if asked and answer else None

    def trajectory(self) -> Chat | None:
        """An agent's run, or a request to the Responses API and what it gave."""
        record, shapes = self.record, self.shapes
        turns = next((name for name in _RUNS if _holds_turns(record.peek(name))), None)
        name = turns or record.first((f"{REQUEST}.input",))
        if name is None or shapes.has_templates:
            return None
        if not self.needs_answer and record.first(PROMPTS) not in (None, name):
            return None
        chat = messages_in(record, name) if turns else shapes.prompt(record, (name,))
        if record.first((_ROLLOUT,)):
            return followed_by(chat, shapes.completion(record, _ROLLOUT))
        return self._with_last_answer(chat)

    def calls(self) -> Chat | None:
        """xLAM, whose `answers` are calls of its `tools`."""
        record = self.record
        prompt = record.first(PROMPTS)
        if not self.needs_answer or not prompt or not record.first(("tools",)) or record.peek("answers") is None:
            return None
        calls = read_calls(record.require("answers"), record)
        answer = {"role": ASSISTANT, "content": ""} | ({"tool_calls": calls} if calls else {})
        return followed_by(self.shapes.prompt(record, (prompt,)), Chat([answer]))

    def exchanges(self) -> Chat | None:
        """the_cauldron and FineVision, whose `texts` are pairs of a question and its answer."""
        pairs = self.record.peek("texts")
        are_pairs = isinstance(pairs, list) and all(isinstance(each, dict) and "user" in each for each in pairs)
        if not are_pairs or not pairs:
            return None
        turns = [{"role": role, "content": each.get(role)} for each in self.record.require("texts") for role in _SIDES]
        return Chat(read_messages(turns, "texts", self.record))

    def caption(self) -> Chat | None:
        """An image and its text. The question is the image alone, or with --prompt-template."""
        record, shapes = self.record, self.shapes
        name = record.first(_CAPTIONS) if record.image_folders and image_columns(record.columns, is_sure=True) else None
        if name is None or (record.first(PROMPTS) and not shapes.prompt_template):
            return None
        asked = shapes.prompt(record, ())
        return followed_by(asked, shapes.completion(record, self._answer_column(_COMPLETIONS) or name))

    def empty_chat(self) -> Chat | None:
        name = first_present(self.record.columns, CONVERSATIONS)
        return self._from(name) if name else None

    def prompt_alone(self) -> Chat | None:
        name = None if self.needs_answer else first_present(self.record.columns, PROMPTS)
        return self._from(name) if name else None

    def template(self) -> Chat | None:
        if not self.shapes.prompt_template:
            return None
        return self._from("", first_present(self.record.columns, _COMPLETIONS) or "")

    def _from(self, *names: str) -> Chat:
        return self.shapes.chat(self.record, names, needs_answer=self.needs_answer)

    def _with_last_answer(self, chat: Chat) -> Chat:
        last = None if chat.is_answered or self.shapes.has_templates else self._answer_column(_LAST_TURNS)
        return followed_by(chat, self.shapes.completion(self.record, last)) if last else chat

    def _answer_column(self, completions: tuple[str, ...]) -> str | None:
        """Returns the first column that holds text, a number or messages, and not a list of accepted answers."""
        for name in completions if self.needs_answer else _REFERENCES:
            value = self.record.peek(name)
            if starts_with_a_message(value) or (type(value) in (str, int, float) and value != ""):
                return name
        return None

    def _solution_or(self, name: str) -> str:
        """Sets of problems have the result in `answer`, and the way to it in `solution`, perhaps spelled otherwise."""
        record, shapes = self.record, self.shapes
        solution = record.peek("solution") if name == "answer" and self.needs_answer and not record.as_by_0_2 else None
        if not isinstance(solution, str) or shapes.completion_template or shapes.reasoning_separator:
            return name
        answer = str(record.peek(name)).strip()
        if _has_as_a_word(solution, answer):
            record.take(name)
            return "solution"
        return "solution" if len(solution) > max(len(answer), _SHORTEST_SOLUTION) else name


LAYOUTS = {
    "named columns": _Layouts.named_columns,
    "messages": _Layouts.conversation,
    "Gemini": _Layouts.gemini,
    "prompt and completion": _Layouts.exchange,
    "trajectory": _Layouts.trajectory,
    "calls": _Layouts.calls,
    "exchanges": _Layouts.exchanges,
    "caption": _Layouts.caption,
    "empty chat": _Layouts.empty_chat,
    "prompt": _Layouts.prompt_alone,
    "template": _Layouts.template,
}


def read_chat(record: TrackedRecord, shapes: ColumnSettings, *, needs_answer: bool) -> Chat:
    """Returns a record's chat, by the user's columns or else in the first layout that it has."""
    if not record.as_by_0_2 and record.has_any(_OF_A_REQUEST):
        _open_request(record)
    layouts = _Layouts(record, shapes, needs_answer)
    for name, read in LAYOUTS.items():
        if chat := read(layouts):
            record.layout = name
            in_answers = needs_answer and read is not _Layouts.exchanges
            return with_images(record, with_context(record, shapes, chat), in_answers=in_answers)
    known = ", ".join((*CONVERSATIONS[:2], "contents", *map(" with ".join, _EXCHANGES)))
    problem = missing(f"no known shape ({known})", record.columns)
    if ids := record.first(("input_ids",)):
        problem.remedy = f"For token ids, give --task pretrain --columns {ids}, which honours `labels`"
    elif record.first(("chosen", "preferred_output")):
        problem.remedy = "For pairs, give --task dpo. Or name the columns with --columns"
    else:
        problem.remedy += ", or map the record with --formatter"
    raise problem


def _open_request(record: TrackedRecord) -> None:
    """Parses a request to the Responses API that is JSON text. Drops one that is only a part of what was shown."""
    if isinstance(record.columns.get(REQUEST), str):
        for name in record.columns.keys() & {REQUEST, "response"}:
            record.columns[name] = from_cell(record.columns[name] or None, name)
    own = _ON_OPENAIS_SERVERS if starts_with_a_message(record.peek("output")) else (_PREVIOUS,)
    if record.first((*own, *(f"{REQUEST}.{name}" for name in _ON_OPENAIS_SERVERS))):
        raise Dropped(Drop.CONTEXT_NOT_IN_RECORD)


def _holds_turns(value: object) -> bool:
    return holds_messages(value) if isinstance(value, str) else starts_with_a_message(value)


def _has_as_a_word(text: str, word: str) -> bool:
    parts = text.split(word) if word else []
    return any(not _PART_OF_A_WORD.search(before[-1:] + after[:1]) for before, after in pairwise(parts))

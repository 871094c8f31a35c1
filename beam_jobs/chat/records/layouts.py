"""The layouts in which a chat is recognised. Each is a function that returns None for a record of another."""

import re
from collections.abc import Callable
from itertools import pairwise

from beam_jobs.bad_records import Dropped
from beam_jobs.chat.json_fields import from_cell
from beam_jobs.chat.messages import ASSISTANT, Chat
from beam_jobs.chat.records.context import REQUEST, with_context
from beam_jobs.chat.records.message_reading import holds_messages, read_messages, starts_with_a_message
from beam_jobs.chat.records.shapes import CONVERSATIONS, PROMPT_COLUMNS, Shapes, followed_by
from beam_jobs.chat.records.tools import read_calls
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.sources.columns import first_present, missing
from shard_format.reasons import Drop

Layout = Callable[[TrackedRecord, Shapes, bool], Chat | None]  # the flag says whether the task needs an answer

_EXCHANGES = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("instruction", "output"))
_LAST_TURNS = ("completion", "response", "output")
_COMPLETIONS = ("completion", "response", "answer", "output", "solution", "targets")
_RUNS = ("history", "trajectory", f"{REQUEST}.input", "input")  # SWE-agent's `trajectory` is steps, and not messages
_ROLLOUT = "response.output"
_PREVIOUS = "previous_response_id"
_ON_OPENAIS_SERVERS = (_PREVIOUS, "conversation.id", "prompt.id")  # earlier turns, or a stored prompt
_OF_A_REQUEST = (REQUEST, "output", _PREVIOUS)
_PART_OF_A_WORD = re.compile(r"\w", re.ASCII)
_SHORTEST_SOLUTION = 40
GROUND_TRUTHS = ("ground_truth", "reward_model.ground_truth")
_REFERENCES = (*_COMPLETIONS, *GROUND_TRUTHS)  # of a prompt to sample from


def _conversation(offer: TrackedRecord, shapes: Shapes, needs_answer: bool) -> Chat | None:
    """OpenAI, Anthropic, ShareGPT, ms-swift, Axolotl and TRL. Its last answer may be in a column of its own."""
    name = offer.first(CONVERSATIONS)
    if name is None:
        return None
    return _with_last_answer(offer, shapes, shapes.chat(offer, (name,), needs_answer=needs_answer), needs_answer)


def _with_last_answer(offer: TrackedRecord, shapes: Shapes, chat: Chat, needs_answer: bool) -> Chat:
    if chat.is_answered or shapes.has_templates:
        return chat
    last = _answer_column(offer, _LAST_TURNS if needs_answer else _REFERENCES)
    return followed_by(chat, shapes.completion(offer, last)) if last else chat


def _gemini(offer: TrackedRecord, shapes: Shapes, needs_answer: bool) -> Chat | None:
    if shapes.has_templates or not holds_messages(offer.peek("contents")):
        return None
    return Chat(read_messages(offer.require("contents"), "contents", offer))


def _exchange(offer: TrackedRecord, shapes: Shapes, needs_answer: bool) -> Chat | None:
    """Two columns that are known as a pair, or else any known prompt with any known completion."""
    for prompt, completion in _EXCHANGES:
        if offer.peek(prompt) is not None and offer.peek(completion) is not None:
            return shapes.chat(
                offer, (prompt, _solution_or(offer, shapes, completion, needs_answer)), needs_answer=needs_answer
            )
    asked = offer.first(PROMPT_COLUMNS)
    answer = _answer_column(offer, _COMPLETIONS if needs_answer else _REFERENCES)
    if not asked or not answer:
        return None
    return shapes.chat(offer, (asked, _solution_or(offer, shapes, answer, needs_answer)), needs_answer=needs_answer)


def _solution_or(offer: TrackedRecord, shapes: Shapes, name: str, needs_answer: bool) -> str:
    """Sets of problems have the result in `answer`, and the way to it in `solution`, which may spell it otherwise."""
    solution = offer.peek("solution") if name == "answer" and needs_answer and not offer.as_by_0_2 else None
    if not isinstance(solution, str) or shapes.completion_template or shapes.reasoning_separator:
        return name
    answer = str(offer.peek(name)).strip()
    if _has_as_a_word(solution, answer):
        offer.take(name)
        return "solution"
    return "solution" if len(solution) > max(len(answer), _SHORTEST_SOLUTION) else name


def _run(offer: TrackedRecord, shapes: Shapes, needs_answer: bool) -> Chat | None:
    """An agent's trajectory, or a request to the Responses API and what it gave."""
    name = next((name for name in _RUNS if _holds_turns(offer.peek(name))), None) or offer.first((f"{REQUEST}.input",))
    if name is None or shapes.has_templates or (not needs_answer and offer.first(PROMPT_COLUMNS) not in (None, name)):
        return None
    is_text = not _holds_turns(offer.peek(name))
    chat = shapes.prompt(offer, (name,)) if is_text else Chat(read_messages(offer.require(name), name, offer))
    if offer.first((_ROLLOUT,)):
        return followed_by(chat, shapes.completion(offer, _ROLLOUT))
    return _with_last_answer(offer, shapes, chat, needs_answer)


def _calls(offer: TrackedRecord, shapes: Shapes, needs_answer: bool) -> Chat | None:
    """xLAM, whose `answers` are calls of its `tools`."""
    prompt = offer.first(PROMPT_COLUMNS)
    if not needs_answer or not prompt or not offer.first(("tools",)) or offer.peek("answers") is None:
        return None
    calls = read_calls(offer.require("answers"), offer)
    answer = {"role": ASSISTANT, "content": ""} | ({"tool_calls": calls} if calls else {})
    return followed_by(shapes.prompt(offer, (prompt,)), Chat([answer]))


def _prompt_alone(offer: TrackedRecord, shapes: Shapes, needs_answer: bool) -> Chat | None:
    name = None if needs_answer else first_present(offer.record, PROMPT_COLUMNS)
    return shapes.chat(offer, (name,), needs_answer=False) if name else None


def _by_template(offer: TrackedRecord, shapes: Shapes, needs_answer: bool) -> Chat | None:
    if not shapes.prompt_template:
        return None
    return shapes.chat(offer, ("", first_present(offer.record, _COMPLETIONS) or ""), needs_answer=needs_answer)


def _no_turns(offer: TrackedRecord, shapes: Shapes, needs_answer: bool) -> Chat | None:
    name = first_present(offer.record, CONVERSATIONS)
    return shapes.chat(offer, (name,), needs_answer=needs_answer) if name else None


LAYOUTS: dict[str, Layout] = {
    "messages": _conversation,
    "Gemini": _gemini,
    "prompt and completion": _exchange,
    "trajectory": _run,
    "calls": _calls,
    "empty chat": _no_turns,
    "prompt": _prompt_alone,
    "template": _by_template,
}


def read_chat(offer: TrackedRecord, shapes: Shapes, *, needs_answer: bool) -> Chat:
    """Returns a record's chat, by the user's columns or else in the first layout that it has."""
    if not offer.as_by_0_2 and offer.has_any(_OF_A_REQUEST):
        _open_request(offer)
    if shapes.columns:
        offer.layout = "named columns"
        return with_context(offer, shapes, shapes.chat(offer, shapes.columns, needs_answer=needs_answer))
    for name, layout in LAYOUTS.items():
        if chat := layout(offer, shapes, needs_answer):
            offer.layout = name
            return with_context(offer, shapes, chat)
    known = ", ".join((*CONVERSATIONS[:2], "contents", *map(" with ".join, _EXCHANGES)))
    problem = missing(f"no known shape ({known})", offer.record)
    if ids := offer.first(("input_ids",)):
        problem.remedy = f"For token ids, give --task pretrain --columns {ids}, which honours `labels`"
    elif offer.first(("chosen", "preferred_output")):
        problem.remedy = "For pairs, give --task dpo. Or name the columns with --columns"
    else:
        problem.remedy += ", or map the record with --formatter"
    raise problem


def _open_request(offer: TrackedRecord) -> None:
    """Parses a request to the Responses API that is JSON text. Drops one that is only a part of what was shown."""
    if isinstance(offer.record.get(REQUEST), str):
        for name in offer.record.keys() & {REQUEST, "response"}:
            offer.record[name] = from_cell(offer.record[name] or None, name)
    own = _ON_OPENAIS_SERVERS if starts_with_a_message(offer.peek("output")) else (_PREVIOUS,)
    if offer.first((*own, *(f"{REQUEST}.{name}" for name in _ON_OPENAIS_SERVERS))):
        raise Dropped(Drop.CONTEXT_NOT_IN_RECORD)


def _answer_column(offer: TrackedRecord, names: tuple[str, ...]) -> str | None:
    """Returns the first of these columns that holds text, a number or messages, and not a list of accepted answers."""
    for name in names:
        value = offer.peek(name)
        if starts_with_a_message(value) or (type(value) in (str, int, float) and value != ""):
            return name
    return None


def _holds_turns(value: object) -> bool:
    return holds_messages(value) if isinstance(value, str) else starts_with_a_message(value)


def _has_as_a_word(text: str, word: str) -> bool:
    parts = text.split(word) if word else []
    return any(not _PART_OF_A_WORD.search(before[-1:] + after[:1]) for before, after in pairwise(parts))

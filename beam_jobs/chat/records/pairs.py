"""Reads a preference pair from a record. Each layout is a function that returns None for a record of another."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.messages import ASSISTANT, SETTING_ROLES, Chat, Message, images_of, shared_length
from beam_jobs.chat.records.context import with_context
from beam_jobs.chat.records.image_marks import with_images
from beam_jobs.chat.records.message_reading import holds_messages, messages_in, read_messages
from beam_jobs.chat.records.shapes import CONVERSATIONS, PAIR_PROMPTS, PAIR_SIDES, PROMPTS, ColumnSettings, followed_by
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.columns import first_present, has, missing
from shard_format.images.policy import MARK
from shard_format.reasons import Rejection
from shard_format.rows.payloads.images import IMAGES

Sides = list[Chat]  # the chosen chat and the rejected one, each whole


@dataclass(frozen=True)
class Pair:
    """Two chats that share their first `shared` messages. Strings with an implicit prompt share none."""

    chosen: Chat
    rejected: Chat
    shared: int

    def hashed_fields(self) -> dict[str, Any]:
        """As for a `Chat`, their names and order are part of the format."""
        return {"chosen": self.chosen, "rejected": self.rejected, "shared": self.shared}

    @property
    def has_results(self) -> bool:
        """Whether an answer is a trajectory, with a tool's result in it."""
        answers = self.chosen.messages[self.shared :] + self.rejected.messages[self.shared :]
        return any(message["role"] == "tool" for message in answers)

    def later_questions(self) -> list[int]:
        """Returns the numbers of the user's turns that follow an answer in the prompt, and no image."""
        roles = [message["role"] for message in self.chosen.messages[: self.shared]]
        spoken = [number for number, role in enumerate(roles) if role not in SETTING_ROLES]
        first_image = next((at for at in spoken if images_of(self.chosen.messages[at])), len(roles))
        return [at for before, at in pairwise(spoken) if roles[at] == "user" != roles[before] and at <= first_image]

    def starting_at(self, question: int) -> "Pair":
        """Returns the pair without the turns before that one, but for its system turns."""
        kept = [message for message in self.chosen.messages[:question] if message["role"] in SETTING_ROLES]
        chosen = replace(self.chosen, messages=kept + self.chosen.messages[question:])
        rejected = replace(self.rejected, messages=kept + self.rejected.messages[question:])
        return Pair(chosen, rejected, self.shared - question + len(kept))


def _named_columns(record: TrackedRecord, shapes: ColumnSettings) -> Sides | None:
    return _from_columns(record, shapes, shapes.columns[:-2], shapes.columns[-2:]) if shapes.columns else None


def _chosen_and_rejected(record: TrackedRecord, shapes: ColumnSettings) -> Sides | None:
    """TRL, LLaMA-Factory and Axolotl."""
    for names in (PAIR_SIDES, ("chosen_response", "rejected_response")):
        if has(record.columns, names[0]):
            prompt = record.first(PAIR_PROMPTS) or first_present(record.columns, PAIR_PROMPTS)
            return _from_columns(record, shapes, (prompt,) if prompt else (), names)
    return None


def _openai(record: TrackedRecord, shapes: ColumnSettings) -> Sides | None:
    if record.peek("preferred_output") is None:
        return None
    prompt = "input.messages" if isinstance(record.peek("input"), dict) else "input"
    return _from_columns(record, shapes, (prompt,), ("preferred_output", "non_preferred_output"))


def _gemini(record: TrackedRecord, shapes: ColumnSettings) -> Sides | None:
    if record.peek("contents") is None or not isinstance(record.peek("completions"), list):
        return None
    objects = [each for each in record.require("completions") if isinstance(each, dict)]
    by_score = {each["score"]: each.get("completion") for each in objects if isinstance(each.get("score"), int | float)}
    if by_score.keys() != {0, 1} or len(record.peek("completions")) != 2:
        raise BadRecord(Rejection.NOT_A_PAIR, "`completions` needs one `score` of 1 and one of 0")
    prompt = messages_in(record, "contents")
    return [followed_by(prompt, Chat(read_messages(by_score[score], "completions", record))) for score in (1, 0)]


def _ms_swift(record: TrackedRecord, shapes: ColumnSettings) -> Sides | None:
    """The chat is the chosen side. `rejected_response` takes the place of all that follows the user's last turn."""
    other = first_present(record.columns, ("rejected_messages", "rejected_response"))
    name = record.first(CONVERSATIONS)
    if other == "rejected_response" and name is None:
        prompt, answer = record.first(PROMPTS), record.first(("response", "output", "completion", "answer"))
        return _from_columns(record, shapes, (prompt,), (answer, other)) if prompt and answer else None
    if other is None or name is None:
        return None
    chosen = messages_in(record, name).messages
    rejected = shapes.completion(record, other).messages
    if other == "rejected_response":
        last_question = max((at for at, message in enumerate(chosen) if message["role"] == "user"), default=-1)
        is_one_turn = not holds_messages(record.peek(other)) and bool(chosen) and chosen[-1]["role"] == ASSISTANT
        rejected = (chosen[:-1] if is_one_turn else chosen[: last_question + 1]) + rejected
    return [Chat(chosen), Chat(rejected)]


LAYOUTS: dict[str, Callable[[TrackedRecord, ColumnSettings], Sides | None]] = {
    "named columns": _named_columns,
    "chosen and rejected": _chosen_and_rejected,
    "OpenAI preference": _openai,
    "Gemini preference": _gemini,
    "ms-swift": _ms_swift,
}


def read_pair(record: TrackedRecord, shapes: ColumnSettings) -> Pair:
    """Returns the record's two chats, each of them a prompt and then its answer."""
    for name, layout in LAYOUTS.items():
        if chats := layout(record, shapes):
            record.layout = name
            break
    else:
        raise missing("no `chosen`, `preferred_output`, `completions` or `rejected_response`", record.columns)
    if has(record.columns, "system"):  # even an empty one, so that all of a file's pairs take one form
        chats = [replace(chat, is_strings=False) for chat in chats]
    chosen = with_context(record.fork(), shapes, chats[0], is_of_a_pair=True)
    rejected = with_context(record, shapes, chats[1], is_of_a_pair=True)
    if not chosen.is_strings and not any(message["role"] == "user" for message in chosen.messages):
        raise missing("no prompt", record.columns)
    if record.first(("rejected_images",)) and record.require("rejected_images") != record.peek("images"):  # ms-swift's
        raise BadRecord(Rejection.PAIR_DIFFERS_IN_PROMPT, "it has `rejected_images`")
    chosen, rejected = (with_images(record, chat, in_answers=False) for chat in (chosen, rejected))
    shared = _shared_messages(chosen.messages, rejected.messages)
    if any(images_of(each) for chat in (chosen, rejected) for each in chat.messages[shared:]):
        raise BadRecord(Rejection.IMAGE_IN_ANSWER)
    return Pair(chosen, rejected, shared)


def _from_columns(
    record: TrackedRecord, shapes: ColumnSettings, prompt_names: tuple[str, ...], answer_names: tuple[str, ...]
) -> Sides:
    chats = [shapes.completion(record, name) for name in answer_names]
    if not prompt_names and has(record.columns, "prompt") and chats[0].is_strings:
        raise BadRecord(Rejection.NULL_COLUMN, "`prompt`")
    if not prompt_names and not shapes.prompt_template:
        return chats
    if all(chat.messages[0]["role"] == ASSISTANT for chat in chats if chat.messages):
        prompt = _without_answer(shapes.prompt(record, prompt_names), chats, prompt_names)
        return [followed_by(prompt, answer) for answer in chats]
    return _with_unrepeated_prompt(record, prompt_names[0], chats) if prompt_names else chats


def _without_answer(prompt: Chat, answers: list[Chat], names: tuple[str, ...]) -> Chat:
    """Some sets give the whole chosen chat where the prompt is expected."""
    for answer in answers:
        if answer.messages and _words(prompt.messages[-len(answer.messages) :]) == _words(answer.messages):
            return replace(prompt, messages=prompt.messages[: -len(answer.messages)])
    if prompt.is_answered and names[0] in CONVERSATIONS:
        raise BadRecord(Rejection.PROMPT_IS_ANSWERED, f"in `{names[0]}`")
    return prompt


def _with_unrepeated_prompt(record: TrackedRecord, name: str, chats: Sides) -> Sides:
    """For answers that are conversations already, puts before them the turns of the prompt that they do not repeat."""
    value = record.peek(name)
    if not holds_messages(value):
        if isinstance(value, str) and any(value.strip() in message["content"] for message in chats[0].messages):
            record.take(name)
        return chats
    prompt = messages_in(record, name).messages
    given, own = _words(prompt), _words(chats[0].messages)
    at = next((at for at in range(len(own)) if own[at : at + len(given)] == given), None)
    if at is not None and any(IMAGES in message for message in prompt):  # which the answers may repeat without
        return [
            replace(each, messages=[*each.messages[:at], *prompt, *each.messages[at + len(prompt) :]]) for each in chats
        ]
    if at is not None:
        return chats
    first_repeated = next(at for at in range(len(given) + 1) if given[at:] == own[: len(given) - at])
    return [followed_by(Chat(prompt[:first_repeated]), chat) for chat in chats]


def _words(messages: list[Message]) -> list[tuple[Any, ...]]:
    texts = (each["content"].replace(MARK, "") if IMAGES in each else each["content"] for each in messages)
    return [(each["role"], text.strip(), each.get("tool_calls")) for each, text in zip(messages, texts, strict=True)]


def _shared_messages(first: list[Message], second: list[Message]) -> int:
    """Counts the messages with which both chats start. Where they part at a tool's result, its call is not counted."""
    shared = shared_length(first, second)
    if shared == min(len(first), len(second)):
        return shared
    while shared > 0 and "tool" in (first[shared]["role"], second[shared]["role"]):
        shared -= 1
    return shared

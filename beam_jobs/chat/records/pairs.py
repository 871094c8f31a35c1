"""Reads a preference pair from a record. Each layout is a function that returns None for a record of another."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.messages import ASSISTANT, SETTING_ROLES, Chat, Message
from beam_jobs.chat.records.context import with_context
from beam_jobs.chat.records.message_reading import holds_messages, read_messages
from beam_jobs.chat.records.shapes import (
    ANSWER_COLUMNS,
    CONVERSATIONS,
    PAIR_PROMPT_COLUMNS,
    PROMPT_COLUMNS,
    Shapes,
    followed_by,
)
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.sources.columns import first_present, has, missing
from shard_format.reasons import Rejection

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
        """Returns the numbers of the user's turns that follow an answer in the prompt."""
        roles = [message["role"] for message in self.chosen.messages[: self.shared]]
        spoken = [number for number, role in enumerate(roles) if role not in SETTING_ROLES]
        return [at for before, at in pairwise(spoken) if roles[at] == "user" and roles[before] != "user"]

    def starting_at(self, question: int) -> "Pair":
        """Returns the pair without the turns before that one, but for its system turns."""
        kept = [message for message in self.chosen.messages[:question] if message["role"] in SETTING_ROLES]
        chats = (replace(chat, messages=kept + chat.messages[question:]) for chat in (self.chosen, self.rejected))
        return Pair(next(chats), next(chats), self.shared - question + len(kept))


def _chosen_and_rejected(offer: TrackedRecord, shapes: Shapes) -> Sides | None:
    """TRL, LLaMA-Factory and Axolotl."""
    for names in (ANSWER_COLUMNS, ("chosen_response", "rejected_response")):
        if has(offer.record, names[0]):
            prompt = offer.first(PAIR_PROMPT_COLUMNS) or first_present(offer.record, PAIR_PROMPT_COLUMNS)
            return _from_columns(offer, shapes, (prompt,) if prompt else (), names)
    return None


def _openai(offer: TrackedRecord, shapes: Shapes) -> Sides | None:
    if offer.peek("preferred_output") is None:
        return None
    prompt = "input.messages" if isinstance(offer.peek("input"), dict) else "input"
    return _from_columns(offer, shapes, (prompt,), ("preferred_output", "non_preferred_output"))


def _gemini(offer: TrackedRecord, shapes: Shapes) -> Sides | None:
    if offer.peek("contents") is None or not isinstance(offer.peek("completions"), list):
        return None
    by_score = {each.get("score"): each.get("completion") for each in offer.require("completions") if _is_scored(each)}
    if by_score.keys() != {0, 1} or len(offer.peek("completions")) != 2:
        raise BadRecord(Rejection.NOT_A_PAIR, "`completions` needs one `score` of 1 and one of 0")
    prompt = Chat(read_messages(offer.require("contents"), "contents", offer))
    return [followed_by(prompt, Chat(read_messages(by_score[score], "completions", offer))) for score in (1, 0)]


def _ms_swift(offer: TrackedRecord, shapes: Shapes) -> Sides | None:
    """The chat is the chosen side. `rejected_response` takes the place of all that follows the user's last turn."""
    other = first_present(offer.record, ("rejected_messages", "rejected_response"))
    name = offer.first(CONVERSATIONS)
    if other == "rejected_response" and name is None:
        prompt, answer = offer.first(PROMPT_COLUMNS), offer.first(("response", "output", "completion", "answer"))
        return _from_columns(offer, shapes, (prompt,), (answer, other)) if prompt and answer else None
    if other is None or name is None:
        return None
    chosen = read_messages(offer.require(name), name, offer)
    rejected = shapes.completion(offer, other).messages
    if other == "rejected_response":
        last_question = max((at for at, message in enumerate(chosen) if message["role"] == "user"), default=-1)
        is_one_turn = not holds_messages(offer.peek(other)) and bool(chosen) and chosen[-1]["role"] == ASSISTANT
        rejected = (chosen[:-1] if is_one_turn else chosen[: last_question + 1]) + rejected
    return [Chat(chosen), Chat(rejected)]


LAYOUTS: dict[str, Callable[[TrackedRecord, Shapes], Sides | None]] = {
    "chosen and rejected": _chosen_and_rejected,
    "OpenAI preference": _openai,
    "Gemini preference": _gemini,
    "ms-swift": _ms_swift,
}


def read_pair(offer: TrackedRecord, shapes: Shapes) -> Pair:
    """Returns the record's two chats, each of them a prompt and then its answer."""
    chats = _sides(offer, shapes)
    if has(offer.record, "system"):  # even an empty one, so that all of a file's pairs take one form
        chats = [replace(chat, is_strings=False) for chat in chats]
    chosen, rejected = (
        with_context(own, shapes, chat, is_of_a_pair=True)
        for own, chat in zip((offer.fork(), offer), chats, strict=True)
    )
    if not chosen.is_strings and not any(message["role"] == "user" for message in chosen.messages):
        raise missing("no prompt", offer.record)
    return Pair(chosen, rejected, _shared_messages(chosen.messages, rejected.messages))


def _sides(offer: TrackedRecord, shapes: Shapes) -> Sides:
    if shapes.columns:
        offer.layout = "named columns"
        return _from_columns(offer, shapes, shapes.columns[:-2], shapes.columns[-2:])
    for name, layout in LAYOUTS.items():
        if sides := layout(offer, shapes):
            offer.layout = name
            return sides
    raise missing("no `chosen`, `preferred_output`, `completions` or `rejected_response`", offer.record)


def _from_columns(
    offer: TrackedRecord, shapes: Shapes, prompt_names: tuple[str, ...], answer_names: tuple[str, ...]
) -> Sides:
    chats = [shapes.completion(offer, name) for name in answer_names]
    if not prompt_names and has(offer.record, "prompt") and chats[0].is_strings:
        raise BadRecord(Rejection.NULL_COLUMN, "`prompt`")
    if not prompt_names and not shapes.prompt_template:
        return chats
    if all(chat.messages[0]["role"] == ASSISTANT for chat in chats if chat.messages):
        prompt = _without_answer(shapes.prompt(offer, prompt_names), chats, prompt_names)
        return [followed_by(prompt, answer) for answer in chats]
    return _with_unrepeated_prompt(offer, prompt_names[0], chats) if prompt_names else chats


def _without_answer(prompt: Chat, answers: list[Chat], names: tuple[str, ...]) -> Chat:
    """Some sets give the whole chosen chat where the prompt is expected."""
    for answer in answers:
        if answer.messages and _words(prompt.messages[-len(answer.messages) :]) == _words(answer.messages):
            return replace(prompt, messages=prompt.messages[: -len(answer.messages)])
    if prompt.is_answered and names[0] in CONVERSATIONS:
        raise BadRecord(Rejection.PROMPT_IS_ANSWERED, f"in `{names[0]}`")
    return prompt


def _with_unrepeated_prompt(offer: TrackedRecord, name: str, chats: Sides) -> Sides:
    """For answers that are conversations already, puts before them the turns of the prompt that they do not repeat."""
    value = offer.peek(name)
    if not holds_messages(value):
        if isinstance(value, str) and any(value.strip() in message["content"] for message in chats[0].messages):
            offer.take(name)
        return chats
    prompt = read_messages(offer.require(name), name, offer)
    given, own = _words(prompt), _words(chats[0].messages)
    if any(own[at : at + len(given)] == given for at in range(len(own))):
        return chats
    first_repeated = next(at for at in range(len(given) + 1) if given[at:] == own[: len(given) - at])
    return [followed_by(Chat(prompt[:first_repeated]), chat) for chat in chats]


def _words(messages: list[Message]) -> list[tuple[Any, ...]]:
    return [(message["role"], message["content"].strip(), message.get("tool_calls")) for message in messages]


def _is_scored(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("score"), int | float)


def _shared_messages(first: list[Message], second: list[Message]) -> int:
    """Counts the messages with which both chats start. Where they part at a tool's result, its call is not counted."""
    differing = (number for number, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    shared = next(differing, None)
    if shared is None:
        return min(len(first), len(second))
    while shared > 0 and "tool" in (first[shared]["role"], second[shared]["role"]):
        shared -= 1
    return shared

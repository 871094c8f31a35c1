"""`--overlong windows`: each late answer of a long chat, after the system turn, the task and the latest history.

A window also has the tools and the latest question. A turn is left out, and counted, only if it does not fit with
what it replies to.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.messages import ASSISTANT, SETTING_ROLES, Chat, Message, images_of
from beam_jobs.chat.templates.encoding import Tokenized
from beam_jobs.chat.templates.formatting import ChatFormatter, Formatted
from beam_jobs.tasks.chats.base import ChatNotes
from beam_jobs.tasks.chats.expansion import is_stripped, training
from shard_format.reasons import Note, Rejection
from shard_format.rows.payloads.images import IMAGES

_Numbered = list[tuple[int, Message]]


class _Window(NamedTuple):
    numbers: list[int]  # in the whole chat, of each of its messages
    text: Formatted
    tokens: Tokenized

    @property
    def length(self) -> int:
        return self.tokens.turns[len(self.numbers) - 1][-1][1]


@dataclass
class Windows:
    chat: Chat
    length: int
    formatter: ChatFormatter
    tokenize: Callable[[list[Formatted]], list[Tokenized]]
    noted: ChatNotes

    def __post_init__(self) -> None:
        self._roles = [message["role"] for message in self.chat.messages]
        self._task = _task_of(self.chat.messages)
        self._start = 0  # of the last window's history, where the search for the next one's begins

    def of(self, answers: list[int]) -> list[Tokenized]:
        """Returns the windows that train these. Answers share one only where each would have had that history."""
        found: list[tuple[_Window, list[int]]] = []
        for answer in answers:
            window = self._longest(answer)
            if window is None:
                self.noted.turns_left_out += 1
            elif is_stripped(window.text, len(window.numbers) - 1):
                self.noted.notes.add(Note.TURN_WITHOUT_REASONING)
            else:
                trained = found.pop()[1] if found and _goes_on_from(window, found[-1][0]) else []
                found.append((window, [*trained, len(window.numbers) - 1]))
        return [
            replace(
                each.tokens, ids=each.tokens.ids[: each.length], trained=training(each.text, own, self.noted).trained
            )
            for each, own in found
        ]

    def _longest(self, answer: int) -> _Window | None:
        """History starts at an answer, so that no result lacks its call. The least is what the answer replies to."""
        messages = self.chat.messages
        task = min(self._task, default=0)
        steps = [at for at in range(task + 1, answer) if self._roles[at] == ASSISTANT]
        starts = [0, *([task] if task < answer else []), *(at for at in steps if "tool_calls" not in messages[at - 1])]
        prompt = _start_of_prompt(messages, answer)
        if prompt < answer and self._roles[prompt - 1] != "tool":
            starts.append(prompt)
        first = place = min(sum(start < self._start for start in starts), len(starts) - 1)
        while (window := self._fitting(starts[place], answer)) is None:
            if (place := place + 1) == len(starts):
                return None
        while 0 < place <= first and (longer := self._fitting(starts[place - 1], answer)):
            window, place = longer, place - 1
        self._start = starts[place]
        return window

    def _fitting(self, start: int, answer: int) -> _Window | None:
        question = max((at for at in range(answer) if self._roles[at] == "user"), default=0)
        earlier = (at for at in range(start) if at in self._task or at == question or self._roles[at] in SETTING_ROLES)
        kept = [(at, self.chat.messages[at]) for at in (*earlier, *range(start, answer + 1))]
        try:
            text = self._format(kept)
        except BadRecord as bad:
            if bad.reason is not Rejection.TEMPLATE_REFUSES:
                raise
            text = self._format(kept := _with_questions_joined(kept))
        window = _Window([at for at, _ in kept], text, self.tokenize([text])[0])
        return window if window.length <= window.tokens.room(self.length) else None

    def _format(self, kept: _Numbered) -> Formatted:
        return self.formatter.format(replace(self.chat, messages=[message for _, message in kept]))


def _task_of(messages: list[Message]) -> set[int]:
    """Returns the user's turns before the first answer, but for a demonstration."""
    task: set[int] = set()
    for at, message in enumerate(messages):
        if message.get("is_demo"):
            continue
        if message["role"] == ASSISTANT and task:
            break
        if message["role"] == "user":
            task.add(at)
    return task


def _start_of_prompt(messages: list[Message], answer: int) -> int:
    """Returns the first of the turns that came since the last answer, result or demonstration."""
    before = (at for at in range(answer) if messages[at]["role"] in (ASSISTANT, "tool") or messages[at].get("is_demo"))
    return max(before, default=-1) + 1


def _with_questions_joined(kept: _Numbered) -> _Numbered:
    """Some templates insist that the user and the assistant take turns."""
    joined: _Numbered = []
    for at, message in kept:
        if joined and joined[-1][1]["role"] == message["role"] == "user":
            _, earlier = joined.pop()
            message = message | {"content": f"{earlier['content']}\n\n{message['content']}"}
            if images_of(earlier):
                message[IMAGES] = images_of(earlier) + images_of(message)
        joined.append((at, message))
    return joined


def _goes_on_from(window: _Window, earlier: _Window) -> bool:
    """Returns whether it starts with the earlier one's messages, and strips no more of them."""
    places = range(len(earlier.numbers))
    is_a_start = window.numbers[: len(places)] == earlier.numbers
    return is_a_start and all(is_stripped(window.text, at) == is_stripped(earlier.text, at) for at in places)

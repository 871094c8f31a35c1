"""A chat in one form, whatever its layout was: the one that chat templates read."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from beam_jobs.input_images import InputImage
from shard_format.rows.payloads.images import IMAGES

# Its role and content; maybe reasoning_content, tool_calls, images, weight and keys of the data's own.
Message = dict[str, Any]
ASSISTANT = "assistant"
REASONING = "reasoning_content"
SETTING_ROLES = ("system", "developer")
OWN_TOOL_KEYS = ("functions", "tools")  # under which a message may define tools, as OLMo 3's and DeepSeek's do
HARMONY_SETTINGS = "harmony settings"  # a key only while a record is read
PART_LENGTHS = "part lengths"  # in a job with images, where the content alone does not tell how it was divided
THINK, END_THINK = "<think>", "</think>"
_STARTS_THINKING = re.compile(rf"{THINK}(?! [a-z])|{THINK}.*{END_THINK}\Z", re.DOTALL)  # and not "<think> is a tag"
_ESCAPED_SPACE = re.compile(r"\\+[nrt]")
_LOSS_SWITCHES = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training")
LOSS_KEYS = (*_LOSS_SWITCHES, "masked")  # by which trainers turn a message's loss on or off


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    is_strings: bool = False  # a prompt and maybe a completion, so it can also be read with no template
    variables: dict[str, Any] = field(default_factory=dict)  # the record's own, for the template

    @property
    def is_answered(self) -> bool:
        return bool(self.messages) and self.messages[-1]["role"] == ASSISTANT

    def hashed_fields(self) -> dict[str, Any]:
        """Their JSON fills blocks and may decide the holdout, so their names and order are part of the format."""
        return {"messages": self.messages, "tools": self.tools, "is_strings": self.is_strings}


def images_of(message: Message) -> tuple[InputImage, ...]:
    """Its text has a mark for each. A key of the data's own may have the same name."""
    images = message.get(IMAGES)
    return images if type(images) is tuple and images and type(images[0]) is InputImage else ()


def as_parts(text: str, mark: str) -> list[dict[str, str]]:
    """Returns a text with marks as the typed parts that transformers takes."""
    pieces = [[{"type": "image"}, *([{"type": "text", "text": piece}] if piece else [])] for piece in text.split(mark)]
    return [part for own in pieces for part in own][1:]


def given_parts(message: Message) -> list[str]:
    """Returns the content as its record divided it, or nothing if that is not known, as after an edit."""
    lengths, content = message.get(PART_LENGTHS), message["content"]
    if type(lengths) is not tuple or sum(lengths) != len(content):
        return []
    return [content[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]


def turns_loss_off(key: str, value: Any) -> bool:
    """Takes one of `LOSS_KEYS`. torchtune's `masked` is the other way round from the rest."""
    return not value if key in _LOSS_SWITCHES else bool(value)


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Counts the items, such as messages or tokens, with which both start."""
    differing = (count for count, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differing, min(len(first), len(second)))


def says_something(message: Message) -> bool:
    """Returns whether a message has words or a tool call. Reasoning alone, or cut off, is no answer."""
    words = message["content"].strip()
    if _STARTS_THINKING.match(words) or words.endswith(f"\n{END_THINK}"):
        words = words.partition(END_THINK)[2].strip()
    return bool(words or message.get("tool_calls"))


def answers_to_nothing(messages: list[Message]) -> set[int]:
    """Returns the numbers of the answers whose prompt is empty. Nemotron has `-` for a first one that it withholds."""
    found = set()
    prompt_is_empty = is_first = True
    role_before = None
    for number, message in enumerate(messages):
        role = message["role"]
        if role == "user":
            text = message["content"].strip()
            is_blank = not text or (is_first and text == "-")
            follows_words = not prompt_is_empty and role_before in ("user", "tool")
            prompt_is_empty, is_first = is_blank and not follows_words, False
        elif role == ASSISTANT:
            if prompt_is_empty:
                found.add(number)
        elif is_first and message["content"].strip():
            prompt_is_empty = False
        role_before = role
    return found


def said_in(messages: Iterable[Message]) -> str:
    """Returns the messages' reasoning, content and tool calls, each on a line of its own."""
    lines: list[Any] = []
    for message in messages:
        lines += (message.get(REASONING), message["content"])
        for call in message.get("tool_calls") or ():
            as_json = json.dumps(call.get("function", call), sort_keys=True, ensure_ascii=False, default=str)
            lines.append(_ESCAPED_SPACE.sub(" ", as_json))
    return "\n".join(str(line) for line in lines if line)

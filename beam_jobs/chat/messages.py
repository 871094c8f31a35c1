"""A chat in one form, whatever its layout was: the one that chat templates read."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]  # role and content; maybe reasoning_content, tool_calls, weight, and keys of the data's own
ASSISTANT = "assistant"
REASONING = "reasoning_content"
SETTING_ROLES = ("system", "developer")
_ESCAPED_SPACE = re.compile(r"\\+[nrt]")
# The keys by which trainers turn a message's loss on or off. torchtune's `masked` is the other way round.
LOSS_KEYS = (
    "weight",
    "loss",
    "loss_weight",
    "loss_scale",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "masked",
)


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


def says_something(message: Message) -> bool:
    """Returns whether a message has words, reasoning or a tool call."""
    return bool(message["content"].strip() or message.get(REASONING) or message.get("tool_calls"))


def said_in(messages: Iterable[Message]) -> str:
    """Returns the messages' reasoning, content and tool calls, each on a line of its own."""
    lines: list[Any] = []
    for message in messages:
        lines += (message.get(REASONING), message["content"])
        for call in message.get("tool_calls") or ():
            as_json = json.dumps(call.get("function", call), sort_keys=True, ensure_ascii=False, default=str)
            lines.append(_ESCAPED_SPACE.sub(" ", as_json))
    return "\n".join(str(line) for line in lines if line)

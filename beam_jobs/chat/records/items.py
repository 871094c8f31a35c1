"""The Responses API's items, as messages. Each is a fragment of a turn, which `conventions.py` joins."""

from collections.abc import Callable
from typing import Any

from beam_jobs.bad_records import Dropped
from beam_jobs.chat.messages import ASSISTANT, REASONING, Message
from shard_format.reasons import Drop

Item = dict[str, Any]


def _reasoning(item: Item) -> Message:
    """Closed models give only a summary, or nothing."""
    parts = item.pop("content", None) or item.pop("summary", None) or []
    item.pop("summary", None)
    texts = [
        part.get("text") if isinstance(part, dict) else part for part in (parts if isinstance(parts, list) else [parts])
    ]
    return {"role": ASSISTANT, "content": "", REASONING: "\n\n".join(map(str, filter(None, texts)))}


def _call(item: Item) -> Message:
    """A custom tool takes free text."""
    arguments = {"input": item.pop("input")} if "input" in item else item.pop("arguments", {})
    call = {"id": item.pop("call_id", None), "name": item.pop("name", None), "arguments": arguments}
    return {"role": ASSISTANT, "tool_calls": [call]}


def _result(item: Item) -> Message:
    return {"role": "tool", "content": item.pop("output", ""), "tool_call_id": item.pop("call_id", None)}


_READERS: dict[str, Callable[[Item], Message]] = {
    "reasoning": _reasoning,
    **dict.fromkeys(("function_call", "custom_tool_call"), _call),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), _result),
}
ITEM_TYPES = tuple(_READERS)
# What these gave the model stays on OpenAI's servers, or has no form that a chat template takes.
_NOT_IN_THE_RECORD = ("_call", "_call_output", "item_reference", "compaction", "mcp_list_tools")


def is_item(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, dict) and not value.get("role") else None
    return isinstance(kind, str) and (kind in _READERS or kind.endswith(_NOT_IN_THE_RECORD))


def as_message(item: Item) -> Message:
    """Returns the message, with the keys that were not read."""
    if item["type"] not in _READERS:
        raise Dropped(Drop.CONTEXT_NOT_IN_RECORD)
    rest = dict(item)
    message = _READERS[item["type"]](rest)
    return {key: value for key, value in (rest | message).items() if value is not None}

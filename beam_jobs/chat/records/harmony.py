"""Harmony's `system_content` and `developer_content`, which hold settings and tools in place of text."""

from typing import Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.messages import HARMONY_SETTINGS, Message
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.sources.columns import as_text
from shard_format.reasons import Rejection
from shard_format.tally import Group

_VARIABLES = ("model_identity", "reasoning_effort")  # gpt-oss's template writes the rest of the system turn itself
_TAKES_CODE = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}


def read_settings(part: dict[str, Any], offer: TrackedRecord) -> tuple[str, Message]:
    """Returns the instructions, and the keys that the message gets."""
    for key in part.keys() - {"type", "instructions", "tools", "channel_config", *_VARIABLES}:
        offer.leave(Group.UNREAD_MESSAGE_KEY, f"content.{key}")
    variables = {name: as_text(part[name], name) for name in _VARIABLES if name in part}
    if "reasoning_effort" in variables:
        variables["reasoning_effort"] = variables["reasoning_effort"].lower()
    try:
        tools = [tool for name, space in part.get("tools", {}).items() if space for tool in _tools_of(name, space)]
    except (AttributeError, KeyError, TypeError):
        raise BadRecord(Rejection.BAD_TOOLS) from None
    return as_text(part.get("instructions", ""), "instructions"), {HARMONY_SETTINGS: variables, "tools": tools}


def _tools_of(name: str, namespace: dict[str, Any]) -> list[dict[str, Any]]:
    """`python` is a namespace with no functions, which is sent code."""
    if name == "python":
        return [{"name": name, "description": namespace.get("description") or "", "parameters": _TAKES_CODE}]
    prefix = "" if name == "functions" else f"{name}."
    return [tool | {"name": prefix + tool["name"]} for tool in namespace["tools"]]

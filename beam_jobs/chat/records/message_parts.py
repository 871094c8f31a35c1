"""Reads a message's content where it is a list of parts: text, reasoning, calls, results and images."""

import json
from dataclasses import dataclass, field
from typing import Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.json_fields import without_nulls
from beam_jobs.chat.messages import (
    HARMONY_SETTINGS,
    LOSS_KEYS,
    Message,
    turns_loss_off,
)
from beam_jobs.chat.records.image_marks import Slot
from beam_jobs.chat.records.image_values import source_in
from beam_jobs.chat.records.media import MEDIA, not_supported
from beam_jobs.chat.records.tools import Call, read_calls
from beam_jobs.chat.records.tracked_record import TrackedRecord, is_empty
from beam_jobs.columns import as_text, describe
from beam_jobs.input_images import InputImage
from shard_format.images.policy import MARK
from shard_format.reasons import Rejection
from shard_format.rows.payloads.images import IMAGES
from shard_format.tally import Group

_MEDIA_PARTS = (*MEDIA, "file", "document", "inline")
_CALLS = ("tool_call", "tool_use", "function_call", "functionCall")
_GEMINI_RESULTS = ("function_response", "functionResponse")
_GEMINI_KINDS = (*_CALLS, *_GEMINI_RESULTS, "inlineData", "inline_data", "fileData", "file_data")
_VALUE_KEYS = ("text", "value", "content")
_HARMONY_VARIABLES = ("model_identity", "reasoning_effort")  # gpt-oss's template writes the rest of the system turn
_TAKES_CODE = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}


@dataclass
class Parts:
    """A message's content, from OpenAI's, Anthropic's and Harmony's parts, which have a `type`, or from Gemini's."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # Anthropic and Gemini put these in the user's turn
    images: list[Slot] = field(default_factory=list)  # `texts` has a mark for each
    keys: Message = field(default_factory=dict)  # for the message, from Harmony's settings


def read_parts(content: list[Any], record: TrackedRecord) -> Parts:
    """Sorts parts by their kind. A bare string is a text part."""
    parts = Parts()
    for item in content:
        part = without_nulls(item) if isinstance(item, dict) else {"text": item}
        untyped = "thinking" if part.get("thought") is True else "text"
        kind = str(part.get("type") or next((kind for kind in _GEMINI_KINDS if kind in part), untyped))
        key = next((key for key in (kind, *_VALUE_KEYS) if key in part), None)
        value = part.get(key) if key else None
        used = {"type", "thought", key}
        if record.image_folders and _is_an_image(kind, part):
            source, number = source_in(part), part.get("index")
            parts.images.append(InputImage(source, record.image_folders) if source else _as_number(number))
            parts.texts.append(MARK)
            continue
        if any(media in kind for media in _MEDIA_PARTS):
            raise not_supported(f"a part of type {kind[:40]}")
        if kind in _CALLS:
            if value is None:  # the part itself is the call
                value, used = part, set(part)
            parts.calls += read_calls(value, record)
        elif kind == "tool_result":
            parts.results.append(_result(value or "", record, part.get("tool_use_id")))
            used.add("tool_use_id")
        elif kind in _GEMINI_RESULTS and isinstance(value, dict):
            parts.results.append(_result(value.get("response", ""), record, value.get("id"), value.get("name")))
        elif kind in ("system_content", "developer_content"):
            text, parts.keys = _read_harmony_settings(part, record)
            parts.texts.append(text)
            used |= part.keys()
        elif kind == "redacted_thinking":
            used.add("data")
        elif kind in ("text", "input_text", "output_text", "refusal") and isinstance(value, str):
            parts.texts.append(value)
        elif kind in ("reasoning", "thinking", "reasoning_text") and isinstance(value, str):
            parts.thoughts.append(value)
        else:
            raise BadRecord(Rejection.UNKNOWN_PART, f"type {kind[:40]}, holding {describe(value)}")
        _leave_others(part, used, record)
    return parts


def _is_an_image(kind: str, part: dict[str, Any]) -> bool:
    """Qwen's parts may have no type, and Gemini's have only a MIME type."""
    inline = part.get(kind) if kind.startswith("inline") else None
    if isinstance(inline, dict):
        return str(inline.get("mimeType") or inline.get("mime_type")).startswith("image/")
    return "image" in kind or (part.keys() & {"type", "text", "image"}) == {"image"}


def _as_number(index: Any) -> int | None:
    return index if type(index) is int else None


def _leave_others(part: dict[str, Any], used: set[Any], record: TrackedRecord) -> None:
    for key in part.keys() - used:
        if key in LOSS_KEYS and turns_loss_off(key, part[key]):
            raise BadRecord(Rejection.PARTIAL_LOSS, f"a part has `{key}`", "Make that part a message of its own")
        if part[key] is not False and not is_empty(part[key]):
            record.leave(Group.UNREAD_MESSAGE_KEY, f"content.{key}")


def result_parts(content: Any, record: TrackedRecord) -> Parts:
    """A tool's result may be text, typed parts, or any JSON value."""
    if _is_typed_parts(content):
        return read_parts(content, record)
    return Parts([content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)])


def as_message(role: str, body: Parts) -> Message:
    return {"role": role, "content": "".join(body.texts)} | ({IMAGES: tuple(body.images)} if body.images else {})


def _result(content: Any, record: TrackedRecord, call_id: Any, name: Any = None) -> Message:
    names_of_its_call = without_nulls({"tool_call_id": call_id or None, "name": name or None})
    return as_message("tool", result_parts(content, record)) | names_of_its_call


def _is_typed_parts(content: Any) -> bool:
    """Tells a list of typed parts from a tool's result that happens to be a list."""
    if not content or not isinstance(content, list):
        return False
    kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in content]
    return all(kind.endswith(("text", "_image")) or kind.startswith(MEDIA) for kind in kinds)


def _read_harmony_settings(part: dict[str, Any], record: TrackedRecord) -> tuple[str, Message]:
    """These parts hold settings and tools. Returns the instructions, and the keys that the message gets."""
    for key in part.keys() - {"type", "instructions", "tools", "channel_config", *_HARMONY_VARIABLES}:
        record.leave(Group.UNREAD_MESSAGE_KEY, f"content.{key}")
    variables = {name: as_text(part[name], name) for name in _HARMONY_VARIABLES if name in part}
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

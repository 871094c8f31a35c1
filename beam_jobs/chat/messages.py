"""Messages in their many spellings, as one form: the one that chat templates read."""

import json
import re
from typing import Any

from beam_jobs.sources.columns import describe
from beam_jobs.sources.reading import BadRecord

Message = dict[str, Any]  # role and content; maybe reasoning_content, tool_calls, weight, and keys of the data's own
ASSISTANT = "assistant"
REASONING = "reasoning_content"

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), ASSISTANT),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
_REASONING_KEYS = (REASONING, "thinking", "reasoning")
_READ_HERE = {"role", "from", "content", "value", "tool_calls", "function_call", "weight", *_REASONING_KEYS}
_MEDIA = ("image", "audio", "video", "file", "document")


def not_supported(what: str) -> BadRecord:
    return BadRecord("images, audio and video are not supported", what, "Keep only text")


def from_json_text(value: Any, name: str) -> Any:
    """CSV and Parquet files often hold a list as its JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRecord("a field is not valid JSON", f"`{name}`: {error}") from None


def read_messages(value: Any, name: str) -> list[Message]:
    value = [value] if isinstance(value, dict) else from_json_text(value, name)
    if not isinstance(value, list):
        raise BadRecord("a column is not a list of messages", f"`{name}` is {describe(value)}")
    return [_message(item) for item in value]


def holds_messages(value: Any) -> bool:
    """Whether a prompt or an answer is messages, or their JSON, and not plain text."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    try:
        items = json.loads(value) if re.match(r"\s*\[\s*\{", value) else []
    except (ValueError, RecursionError):
        return False
    shapes = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    return bool(items) and all(isinstance(item, dict) and any(keys <= item.keys() for keys in shapes) for item in items)


def checked_json(value: Any, name: str) -> Any:
    """Parquet can hold dates, and JSON's escapes a lone surrogate. A template could write neither."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except (TypeError, UnicodeError) as error:
        raise BadRecord("a field is not plain JSON", f"{name}: {error}", "Store it as JSON text") from None
    return value


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = from_json_text(value or None, "tools")
    tools = [tools] if isinstance(tools, dict) else tools or []
    if not isinstance(tools, list) or not all(isinstance(from_json_text(t, "tools"), dict) for t in tools):
        raise BadRecord("`tools` is not a list of objects")
    tools = checked_json([from_json_text(tool, "tools") for tool in tools], "`tools`")
    return [{"type": "function", "function": t} if "name" in t and "type" not in t else t for t in tools] or None


def _message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise BadRecord("a message is not an object", f"it is {describe(item)}")
    item = {key: value for key, value in item.items() if value is not None}
    spelled = str(item.get("role", item.get("from", ""))).lower()
    if spelled not in _ROLES:
        raise BadRecord("a message has no known role", repr(spelled[:40]), "Use system, user, assistant or tool")
    if media := [key for key in item if key.startswith(_MEDIA[:3]) and item[key]]:
        raise not_supported(f"a message has `{media[0]}`")
    role, content = _ROLES[spelled], item.get("content", item.get("value"))
    calls = _calls(item.get("tool_calls") or item.get("function_call") or [])
    reasoning = next((item[key] for key in _REASONING_KEYS if item.get(key)), "")
    if content is None and not calls and not reasoning:
        raise BadRecord("a message has no content", f"a {role} turn")
    if spelled in ("function_call", "tool_call"):
        content, calls = "", calls + _calls(content or [])
    elif role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        parts = _parts(content)
        content, reasoning, calls = (
            "".join(parts["text"]),
            reasoning or "".join(parts["reasoning"]),
            calls + parts["calls"],
        )
    if not isinstance(content or "", str) or content == 0 or not isinstance(reasoning, str):
        raise BadRecord("a message's content is not text", f"a {role} turn")
    if item.get("weight", 1) not in (0, 1):
        raise BadRecord("a message's weight is neither 0 nor 1", repr(item["weight"])[:40])
    if role != ASSISTANT and (calls or reasoning):
        raise BadRecord("only the assistant can reason or call tools", f"a {role} turn does")
    optional = {REASONING: reasoning, "tool_calls": calls}
    message = {"role": role, "content": content or "", **{key: value for key, value in optional.items() if value}}
    message |= {key: value for key, value in item.items() if key not in _READ_HERE}
    return message | {"weight": 0} if item.get("weight") == 0 else message


def _is_parts(content: Any) -> bool:
    """A tool's result may itself be a list."""
    kinds = [str(p.get("type")) if isinstance(p, dict) else "" for p in content] if isinstance(content, list) else []
    return bool(kinds) and all(kind.endswith("text") or kind.startswith(_MEDIA[:3]) for kind in kinds)


def _parts(content: list[Any]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {"text": [], "reasoning": [], "calls": []}
    for part in content:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type") or "text")
        value = next((part[key] for key in (kind, "text", "value", "content") if part.get(key) is not None), None)
        if any(media in kind for media in _MEDIA):
            raise not_supported(f"a part of type {kind[:40]}")
        if kind in ("tool_call", "tool_use", "function_call"):
            found["calls"] += _calls(part if value is None else value)
        elif kind in ("text", "input_text", "output_text", "reasoning", "thinking") and isinstance(value, str):
            found["text" if kind.endswith("text") else "reasoning"].append(value)
        else:
            raise BadRecord("a part of a message is not understood", f"type {kind[:40]}, holding {describe(value)}")
    return found


def _calls(value: Any) -> list[dict[str, Any]]:
    """Arguments stay as they came, an object or its JSON, until the template says which it needs."""
    value, calls = from_json_text(value, "tool_calls"), []
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRecord("a tool call has no name")
        arguments: Any = next((function[k] for k in ("arguments", "parameters", "input") if function.get(k)), {})
        checked_json(arguments, "a tool call's arguments")
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls

"""Reads messages in their many spellings, and the Responses API's items."""

import json
import re
from typing import Any, cast

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.chat.json_fields import from_cell, without_keys, without_nulls
from beam_jobs.chat.messages import (
    ASSISTANT,
    LOSS_KEYS,
    OWN_TOOL_KEYS,
    PART_LENGTHS,
    REASONING,
    SETTING_ROLES,
    Chat,
    Message,
    as_parts,
    turns_loss_off,
)
from beam_jobs.chat.records.image_marks import with_own_images
from beam_jobs.chat.records.image_values import image_columns, images_in
from beam_jobs.chat.records.media import MEDIA, holds_media, not_supported
from beam_jobs.chat.records.message_parts import Parts, as_message, read_parts, result_parts
from beam_jobs.chat.records.tools import read_calls
from beam_jobs.chat.records.tracked_record import TrackedRecord, is_empty
from beam_jobs.columns import as_list, describe
from shard_format.images.policy import MARK
from shard_format.reasons import Drop, Rejection
from shard_format.rows.payloads.images import IMAGES
from shard_format.tally import Group

_CALLING_ROLES = ("function_call", "tool_call")  # an assistant's turn whose content is its calls
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "bot", "model", "ai", *_CALLING_ROLES), ASSISTANT),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    "environment": "tool",
    "system": "system",
    "developer": "developer",
}
_PLAIN_ROLES = ("user", ASSISTANT, "system")
_END_OF_A_RUN = "exit"  # mini-swe-agent's role for its own last words, which no model sees
_CONTENT_KEYS = ("content", "value", "parts")
_IN_PLACE_OF_CONTENT = ("text", "system_prompt", "refusal")
_ENOUGH_WITHOUT_CONTENT = ("function_calls", *OWN_TOOL_KEYS)
_REASONING_KEYS = (REASONING, "thinking", "reasoning")
_KEYS_READ_HERE = {"role", "from", "tool_calls", "function_call", "weight", *_CONTENT_KEYS, *_REASONING_KEYS}
_PARTIAL_LOSS_KEYS = ("train_detail", "training_detail")  # Axolotl's ranges of characters
_MESSAGE_SHAPES = ({"role", "content"}, {"role", "tool_calls"}, {"role", "parts"}, {"role", "text"}, {"from", "value"})
ITEM_TYPES = ("reasoning", "function_call", "custom_tool_call", "function_call_output", "custom_tool_call_output")
# What these items gave the model stays on OpenAI's servers, or has no form that a chat template takes.
_NOT_IN_THE_RECORD = ("_call", "_call_output", "item_reference", "compaction", "mcp_list_tools")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_KNOWN_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""")


def holds_messages(value: Any) -> bool:
    """Returns whether a prompt or an answer is messages, perhaps as text that is broken, and not plain text."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    if not _LIST_OF_OBJECTS.match(value):
        return False
    try:
        items = json.loads(value)
    except (ValueError, RecursionError):
        return _KNOWN_ROLE.search(value) is not None
    others = (item for item in items if not _is_responses_item(item))
    return all(isinstance(item, dict) and any(keys <= item.keys() for keys in _MESSAGE_SHAPES) for item in others)


def starts_with_a_message(value: Any) -> bool:
    """Tells a list of messages from any other list, such as one of accepted answers."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or _is_responses_item(first))


def messages_in(record: TrackedRecord, name: str) -> Chat:
    """Takes a column of messages."""
    return Chat(read_messages(record.require(name), name, record))


def read_messages(value: Any, name: str, record: TrackedRecord) -> list[Message]:
    """Reads a column that holds one message, a list of them, or that list as text."""
    items = [value] if isinstance(value, dict) else from_cell(value, name)
    if not isinstance(items, list):
        raise BadRecord(Rejection.NOT_MESSAGES, f"`{name}` is {describe(items)}")
    messages: list[Message] = []
    for item in items:
        if not isinstance(item, dict):
            raise BadRecord(Rejection.MESSAGE_NOT_AN_OBJECT, f"it is {describe(item)}")
        if len(item) == 2 and item.get("role") in _PLAIN_ROLES and isinstance(item.get("content"), str):  # most are
            messages.append({"role": item["role"], "content": item["content"]})
        elif len(item) == 2 and item.get("role") in ("user", ASSISTANT) and (text := _only_text(item.get("content"))):
            messages.append({"role": item["role"], "content": text})
        elif item.keys() == {"human", ASSISTANT}:  # ms-swift's form of ShareGPT
            exchange = [{"role": role, "content": item[role]} for role in ("human", ASSISTANT)]
            messages += read_messages(exchange, name, record)
        elif item.get("object") == "response" and isinstance(item.get("output"), list):
            messages += read_messages(item["output"], name, record)
        elif item.get("role") != _END_OF_A_RUN:
            item = without_nulls(item)
            _add_message(messages, _from_responses_item(item) if _is_responses_item(item) else item, record)
    return messages


def _only_text(content: Any) -> str | None:
    """Returns the words of one plain part, as most turns of a chat with images have."""
    part = content[0] if type(content) is list and len(content) == 1 else None
    is_plain = type(part) is dict and len(part) == 2 and part.get("type") == "text"
    return part["text"] if is_plain and part and type(part.get("text")) is str else None


def _is_responses_item(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, dict) and not value.get("role") else None
    return isinstance(kind, str) and (kind in ITEM_TYPES or kind.endswith(_NOT_IN_THE_RECORD))


def _from_responses_item(item: dict[str, Any]) -> Message:
    """Returns a fragment of a turn, which `conventions.py` joins, with the keys that were not read."""
    message: Message
    if item["type"] not in ITEM_TYPES:
        raise Dropped(Drop.CONTEXT_NOT_IN_RECORD)
    if item["type"] == "reasoning":
        content, summary = item.pop("content", None), item.pop("summary", None)  # closed models give only a summary
        texts = (part.get("text") if isinstance(part, dict) else part for part in as_list(content or summary))
        message = {"role": ASSISTANT, "content": "", REASONING: "\n\n".join(str(text) for text in texts if text)}
    elif item["type"].endswith("_output"):
        message = {"role": "tool", "content": item.pop("output", ""), "tool_call_id": item.pop("call_id", None)}
    else:
        arguments = {"input": item.pop("input")} if "input" in item else item.pop("arguments", {})  # free text, or JSON
        call = {"id": item.pop("call_id", None), "name": item.pop("name", None), "arguments": arguments}
        message = {"role": ASSISTANT, "tool_calls": [call]}
    return without_nulls(item | message)


def _add_message(messages: list[Message], item: dict[str, Any], record: TrackedRecord) -> None:
    """Adds an item as a message, after any tools' results that it holds. A bare call joins the answer before it."""
    given_role = str(item.get("role", item.get("from", "user" if "parts" in item else ""))).strip().lower()
    if given_role not in _ROLES:
        detail = repr(given_role[:40]) if given_role else f"its keys are {', '.join(map(str, item))[:100]}"
        raise BadRecord(Rejection.UNKNOWN_ROLE, detail, "Use system, user, assistant or tool")
    own_images = []
    if record.image_folders and any(key.startswith("image") for key in item):  # Ollama's
        values = [item.pop(key) for key in image_columns(item) if key.startswith("image")]
        own_images = list(images_in([*values, item.pop(IMAGES, None) or None], record.image_folders))
    for key, value in item.items():
        if key.startswith(MEDIA) and holds_media(value):
            raise not_supported(f"a message has `{key}`")
    role = _ROLES[given_role]
    if not any(map(item.get, _CONTENT_KEYS)) and (other := next(filter(item.get, _IN_PLACE_OF_CONTENT), None)):
        item["content"] = item.pop(other)
    body = _read_body(item, given_role, record)
    if role != ASSISTANT and (body.calls or body.thoughts):
        raise BadRecord(Rejection.NOT_THE_ASSISTANT, f"a {role} turn does")
    if role == ASSISTANT and body.results:
        raise BadRecord(Rejection.UNKNOWN_PART, "a tool's result in an assistant's turn")
    messages += body.results
    if body.results and not body.texts:
        return

    message = as_message(role, body)
    if record.image_folders and isinstance(item.get("content"), list) and _has_own_division(role, body.texts):
        message[PART_LENGTHS] = tuple(map(len, body.texts))
    if own_images:
        message = with_own_images(message, own_images)
    if body.thoughts:
        message[REASONING] = "".join(body.thoughts)
    if body.calls:
        message["tool_calls"] = body.calls
    message |= without_keys(item, _KEYS_READ_HERE) | body.keys
    if not _has_loss(item, role, record):
        message["weight"] = 0
    if given_role in _CALLING_ROLES and messages and messages[-1]["role"] == ASSISTANT:
        messages[-1] = _joined(messages[-1], message)
    else:
        messages.append(message)


def _has_own_division(role: str, texts: list[str]) -> bool:
    """Whether a template may write these parts otherwise than their joined text. Gemma 4's does for a system turn."""
    usual = [part.get("text", MARK) for part in as_parts("".join(texts), MARK)]
    return role != "tool" and bool(texts) and (role in SETTING_ROLES or texts != usual)


def _joined(answer: Message, call: Message) -> Message:
    if answer.get("weight") != call.get("weight"):
        raise BadRecord(Rejection.PARTIAL_LOSS, "a call and the answer that it is part of differ in their loss")
    return call | answer | {"tool_calls": answer.get("tool_calls", []) + call.get("tool_calls", [])}


def _has_loss(item: dict[str, Any], role: str, record: TrackedRecord) -> bool:
    if key := next((key for key in _PARTIAL_LOSS_KEYS if item.get(key)), None):
        raise BadRecord(Rejection.PARTIAL_LOSS, f"it has `{key}`", "Give the whole message `train`, true or false")
    has_loss = True
    for key in (key for key in LOSS_KEYS if key in item):
        if item[key] not in (0, 1):
            shown = f"{item[key]!r:.40}"
            raise BadRecord(Rejection.BAD_WEIGHT, shown if key == "weight" else f"`{key}` is {shown}")
        if turns_loss_off(key, item[key]):
            has_loss = False
        elif role != ASSISTANT and key != "weight":  # many sets give every message a weight of 1
            record.leave(Group.UNREAD_MESSAGE_KEY, f"{key} (of a {role} turn)")
    return has_loss


def _read_body(item: dict[str, Any], given_role: str, record: TrackedRecord) -> Parts:
    """Returns a message's text, reasoning, tool calls and results."""
    role = _ROLES[given_role]
    content = next((item[key] for key in _CONTENT_KEYS if key in item), None)
    calls = read_calls(item.get("tool_calls") or item.get("function_call") or [], record)
    reasoning = next((item[key] for key in _REASONING_KEYS if item.get(key)), "")
    if content is None and not calls and not reasoning and not any(map(item.get, _ENOUGH_WITHOUT_CONTENT)):
        others = [key for key, value in item.items() if isinstance(value, str | list | dict) and value]
        listed = ", ".join(sorted(set(others) - {"role", "from", "name", "id", "tool_call_id"}))[:100]
        if listed or record.as_by_0_2:  # one of those may be its content
            raise BadRecord(Rejection.NO_CONTENT, f"a {role} turn" + (f", which has {listed}" if listed else ""))
    if given_role in _CALLING_ROLES:
        body = Parts(calls=read_calls(content or [], record))
    elif role == "tool" and "parts" not in item:
        body = result_parts("" if content is None else content, record)
    elif isinstance(content, list) or (isinstance(content, dict) and "parts" in item):
        body = read_parts(as_list(content), record)
    else:
        is_empty_cell = is_empty(content) or content != content  # pandas writes NaN
        body = Parts(texts=["" if is_empty_cell else cast(str, content)])
    body.calls = calls + body.calls
    body.thoughts = [reasoning] if reasoning else list(filter(None, body.thoughts))
    if not all(isinstance(text, str) for text in body.texts + body.thoughts):
        raise BadRecord(Rejection.CONTENT_NOT_TEXT, f"a {role} turn")
    return body

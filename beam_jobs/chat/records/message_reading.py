"""Reads messages in their many spellings."""

import json
import re
from typing import Any, cast

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.json_fields import from_cell
from beam_jobs.chat.messages import ASSISTANT, LOSS_KEYS, OWN_TOOL_KEYS, REASONING, Message
from beam_jobs.chat.records.items import as_message, is_item
from beam_jobs.chat.records.media import MEDIA, holds_media, not_supported
from beam_jobs.chat.records.parts import Parts, read_parts, result_text
from beam_jobs.chat.records.tools import read_calls
from beam_jobs.chat.records.tracked_record import TrackedRecord, is_empty
from beam_jobs.sources.columns import describe
from shard_format.reasons import Rejection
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
    return all(is_item(item) or _has_a_messages_keys(item) for item in items)


def _has_a_messages_keys(item: Any) -> bool:
    return isinstance(item, dict) and any(keys <= item.keys() for keys in _MESSAGE_SHAPES)


def starts_with_a_message(value: Any) -> bool:
    """Tells a list of messages from any other list, such as one of accepted answers."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or is_item(first))


def read_messages(value: Any, name: str, offer: TrackedRecord) -> list[Message]:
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
        elif item.keys() == {"human", ASSISTANT}:  # ms-swift's form of ShareGPT
            messages += read_messages(
                [{"role": role, "content": item[role]} for role in ("human", ASSISTANT)], name, offer
            )
        elif item.get("object") == "response" and isinstance(item.get("output"), list):
            messages += read_messages(item["output"], name, offer)
        elif item.get("role") != _END_OF_A_RUN:
            item = {key: value for key, value in item.items() if value is not None}
            _add_message(messages, as_message(item) if is_item(item) else item, offer)
    return messages


def _add_message(messages: list[Message], item: dict[str, Any], offer: TrackedRecord) -> None:
    """Adds an item as a message, after any tools' results that it holds. A bare call joins the answer before it."""
    given_role = str(item.get("role", item.get("from", "user" if "parts" in item else ""))).strip().lower()
    if given_role not in _ROLES:
        detail = repr(given_role[:40]) if given_role else f"its keys are {', '.join(map(str, item))[:100]}"
        raise BadRecord(Rejection.UNKNOWN_ROLE, detail, "Use system, user, assistant or tool")
    for key, value in item.items():
        if key.startswith(MEDIA) and holds_media(value):
            raise not_supported(f"a message has `{key}`")
    role = _ROLES[given_role]
    if not any(map(item.get, _CONTENT_KEYS)) and (other := next(filter(item.get, _IN_PLACE_OF_CONTENT), None)):
        item["content"] = item.pop(other)
    body = _read_body(item, given_role, offer)
    if role != ASSISTANT and (body.calls or body.thoughts):
        raise BadRecord(Rejection.NOT_THE_ASSISTANT, f"a {role} turn does")
    if role == ASSISTANT and body.results:
        raise BadRecord(Rejection.UNKNOWN_PART, "a tool's result in an assistant's turn")
    messages += body.results
    if body.results and not body.texts:
        return

    message: Message = {"role": role, "content": "".join(body.texts)}
    if body.thoughts:
        message[REASONING] = "".join(body.thoughts)
    if body.calls:
        message["tool_calls"] = body.calls
    message |= {key: value for key, value in item.items() if key not in _KEYS_READ_HERE} | body.keys
    if not _has_loss(item, role, offer):
        message["weight"] = 0
    if given_role in _CALLING_ROLES and messages and messages[-1]["role"] == ASSISTANT:
        messages[-1] = _joined(messages[-1], message)
    else:
        messages.append(message)


def _joined(answer: Message, call: Message) -> Message:
    if answer.get("weight") != call.get("weight"):
        raise BadRecord(Rejection.PARTIAL_LOSS, "a call and the answer that it is part of differ in their loss")
    return call | answer | {"tool_calls": answer.get("tool_calls", []) + call.get("tool_calls", [])}


def _has_loss(item: dict[str, Any], role: str, offer: TrackedRecord) -> bool:
    if key := next((key for key in _PARTIAL_LOSS_KEYS if item.get(key)), None):
        raise BadRecord(Rejection.PARTIAL_LOSS, f"it has `{key}`", "Give the whole message `train`, true or false")
    has_loss = True
    for key in (key for key in LOSS_KEYS if key in item):
        if item[key] not in (0, 1):
            raise BadRecord(
                Rejection.BAD_WEIGHT, repr(item[key])[:40] if key == "weight" else f"`{key}` is {item[key]!r:.40}"
            )
        if bool(item[key]) == (key == "masked"):
            has_loss = False
        elif role != ASSISTANT and key != "weight":  # many sets give every message a weight of 1
            offer.leave(Group.UNREAD_MESSAGE_KEY, f"{key} (of a {role} turn)")
    return has_loss


def _read_body(item: dict[str, Any], given_role: str, offer: TrackedRecord) -> Parts:
    """Returns a message's text, reasoning, tool calls and results."""
    role = _ROLES[given_role]
    content = next((item[key] for key in _CONTENT_KEYS if key in item), None)
    calls = read_calls(item.get("tool_calls") or item.get("function_call") or [], offer)
    reasoning = next((item[key] for key in _REASONING_KEYS if item.get(key)), "")
    if content is None and not calls and not reasoning and not any(map(item.get, _ENOUGH_WITHOUT_CONTENT)):
        others = [key for key, value in item.items() if isinstance(value, str | list | dict) and value]
        listed = ", ".join(sorted(set(others) - {"role", "from", "name", "id", "tool_call_id"}))[:100]
        if listed or offer.as_by_0_2:  # one of those may be its content
            raise BadRecord(Rejection.NO_CONTENT, f"a {role} turn" + (f", which has {listed}" if listed else ""))
    if given_role in _CALLING_ROLES:
        body = Parts(calls=read_calls(content or [], offer))
    elif role == "tool" and "parts" not in item:
        body = Parts(texts=[result_text("" if content is None else content, offer)])
    elif isinstance(content, list) or (isinstance(content, dict) and "parts" in item):
        body = read_parts(content if isinstance(content, list) else [content], offer)
    else:
        is_empty_cell = is_empty(content) or content != content  # pandas writes NaN
        body = Parts(texts=["" if is_empty_cell else cast(str, content)])
    body.calls = calls + body.calls
    body.thoughts = [thought for thought in ([reasoning] if reasoning else body.thoughts) if thought]
    if not all(isinstance(text, str) for text in body.texts + body.thoughts):
        raise BadRecord(Rejection.CONTENT_NOT_TEXT, f"a {role} turn")
    return body

"""Turns each publisher's conventions into the plain form of a chat.

- Harmony: `analysis` is reasoning, a message with a `recipient` is a call, and the rest is content. They join into one
  turn. Code for `python` is its argument `code`. `model_identity` and `reasoning_effort` become template variables.
- The Responses API: reasoning, messages and calls join likewise. A summary stands for reasoning that is not given,
  encrypted reasoning is left out, and an `incomplete` item is not trained.
- Hermes: if the system turn lists the tools, they are not listed again and calls stay as they are written. Otherwise
  `<tool_call>` is parsed. Each result is in `<tool_response>` at most once.
- OLMo 3: `functions`, `function_calls` and `environment` are tools, calls and results. Its own templates get them
  unchanged.
- SWE-agent: demonstrations and a last "Exit due to" are not trained.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.chat.json_fields import without_keys
from beam_jobs.chat.messages import ASSISTANT, HARMONY_SETTINGS, OWN_TOOL_KEYS, REASONING, SETTING_ROLES, Chat, Message
from beam_jobs.chat.records import written_calls
from beam_jobs.chat.records.message_parts import read_parts
from beam_jobs.chat.records.message_reading import ITEM_TYPES
from beam_jobs.chat.records.tools import Call, are_definitions, read_calls, read_tools, with_json_schema
from beam_jobs.chat.records.tracked_record import TrackedRecord
from shard_format.reasons import Drop, Rejection
from shard_format.tally import Group

Convention = Callable[[Chat, TrackedRecord], Chat]

_FUNCTIONS = "functions."  # Harmony's namespace for the user's own tools
_CHANNELS = ("analysis", "commentary", "final")
_HARMONYS_RECIPIENTS = (_FUNCTIONS, "browser.", "python")
_FRAGMENT_TYPES = ("message", *ITEM_TYPES)  # Harmony and the Responses API give one turn as several messages
_FRAGMENT_KEYS = {"type", "channel", "recipient", "content_type", "id", "status", "phase"}
_SWE_AGENT_KEYS = {"message_type", "agent", "thought", "action", "tool_call_ids", "thinking_blocks"}
# SWE-agent writes this as the last answer of a run that it has stopped.
_BY_THE_HARNESS = re.compile(r"Exit due to (?!an? |the )[a-z ]*\b(error|limit|window|timeout|exceeded|cost|context)")


def _each(read: Callable[[Message, TrackedRecord], Message]) -> Convention:
    return lambda chat, record: replace(chat, messages=[read(message, record) for message in chat.messages])


def _as_harmony(chat: Chat, record: TrackedRecord) -> Chat:
    """Other chats have a `channel` or a `recipient` too, such as `email`."""
    for message, following in pairwise([*chat.messages, {"role": None}]):
        recipient = str(message.get("recipient", ""))
        is_a_call = recipient.startswith(_HARMONYS_RECIPIENTS) or (recipient and following["role"] == "tool")
        if message["role"] == ASSISTANT and (is_a_call or message.get("channel") in _CHANNELS):
            return _each(_by_channel)(chat, record)
    return chat


def _by_channel(message: Message, record: TrackedRecord) -> Message:
    """What has a recipient is a call, and what else is on the `analysis` channel is reasoning."""
    message = message | {"type": "message"}
    if message["role"] == "tool" and isinstance(message.get("name"), str):
        return message | {"name": message["name"].removeprefix(_FUNCTIONS)}
    if message["role"] != ASSISTANT:
        return message
    text, channel, recipient = message["content"], message.get("channel") or "final", message.get("recipient")
    if channel not in _CHANNELS:
        raise BadRecord(Rejection.UNKNOWN_CHANNEL, remedy=f"Use {', '.join(_CHANNELS)}")
    if recipient and recipient not in ("all", "user"):
        arguments = {"code": text} if recipient == "python" else text
        calls = read_calls({"name": str(recipient).removeprefix(_FUNCTIONS), "arguments": arguments}, record)
        return message | {"content": "", "tool_calls": calls}
    return message | {"content": "", REASONING: text} if channel == "analysis" and text else message


def _from_swe_agent(message: Message, record: TrackedRecord) -> Message:
    """SWE-agent: `thought` and `action` are parsed from the content, and a demonstration is only shown."""
    plain = without_keys(message, _SWE_AGENT_KEYS)
    if isinstance(ids := message.get("tool_call_ids"), list) and ids:
        plain.setdefault("tool_call_id", ids[0])
    if isinstance(blocks := message.get("thinking_blocks"), list) and (thoughts := read_parts(blocks, record).thoughts):
        plain.setdefault(REASONING, "".join(thoughts))
    return plain | {"weight": 0} if message.get("is_demo") and message["role"] == ASSISTANT else plain


def _with_python_calls(message: Message, record: TrackedRecord) -> Message:
    """OLMo 3. The key stays, for a template that reads it."""
    text = message.get("function_calls")
    if not isinstance(text, str) or text.strip() in ("", "null"):
        return without_keys(message, {"function_calls"}) if isinstance(text, str) else message
    if message["role"] != ASSISTANT:
        raise BadRecord(Rejection.NOT_THE_ASSISTANT, f"a {message['role']} turn does")
    return {"tool_calls": read_calls(written_calls.in_python(text), record)} | message


def _by_mask(chat: Chat, record: TrackedRecord) -> Chat:
    """Some sets' `mask` is true for what is trained, and others' for what is not. The other turns tell which."""
    others = [message.get("mask") for message in chat.messages if message["role"] != ASSISTANT]
    if len(values := {mask for mask in others if type(mask) is bool}) != 1:
        return chat
    (untrained,) = values
    if all(message.get("mask") == untrained for message in chat.messages):
        return chat

    def read(message: Message) -> Message:
        is_off = message["role"] == ASSISTANT and message.get("mask") == untrained
        return without_keys(message, {"mask"}) | ({"weight": 0} if is_off else {})

    return replace(chat, messages=list(map(read, chat.messages)))


def _with_own_tools(chat: Chat, record: TrackedRecord) -> Chat:
    """Tools, and Harmony's settings, that a message holds are the whole chat's."""
    tools, variables, messages = list(chat.tools or ()), chat.variables, []
    for message in chat.messages:
        for key in filter(message.__contains__, OWN_TOOL_KEYS):
            if are_definitions(message[key]):
                tools += [tool for tool in read_tools(message[key], record) or () if tool not in tools]
                continue
            if message[key] not in ("", "[]", "null", []):
                record.leave(Group.UNREAD_MESSAGE_KEY, key)
            message = without_keys(message, {key})
        if HARMONY_SETTINGS not in message:
            messages.append(message)
            continue
        variables = message[HARMONY_SETTINGS] | variables
        if message["content"]:
            messages.append({"role": message["role"], "content": message["content"]})
    return replace(chat, messages=messages, tools=tools or None, variables=variables)


def _with_whole_turns(chat: Chat, record: TrackedRecord) -> Chat:
    """Joins reasoning, words and calls, in that order, where they are messages of their own."""
    turns: list[Message] = []
    was_a_fragment = False
    for given in chat.messages:
        is_a_fragment = given.get("type") in _FRAGMENT_TYPES
        message = without_keys(given, _FRAGMENT_KEYS) if is_a_fragment else given
        if turns and _continues(turns[-1], message, is_a_fragment and was_a_fragment):
            message = _joined(turns.pop(), message)
        is_unfinished = message["role"] == ASSISTANT and given.get("status") in ("incomplete", "in_progress")
        turns.append(message | {"weight": 0} if is_unfinished and is_a_fragment else message)
        was_a_fragment = is_a_fragment
    return replace(chat, messages=turns)


def _continues(turn: Message, message: Message, are_fragments: bool) -> bool:
    if not turn["role"] == message["role"] == ASSISTANT:
        return False
    has_same_loss = turn.get("weight") == message.get("weight")
    if not turn["content"] and "tool_calls" not in turn:
        if REASONING in turn and not has_same_loss and "weight" in turn:
            raise BadRecord(Rejection.PARTIAL_LOSS, "an answer has a loss, and its reasoning has none")
        return REASONING in turn or (are_fragments and has_same_loss)
    is_next_part = REASONING not in message and not ("tool_calls" in turn and message["content"])
    return are_fragments and has_same_loss and is_next_part


def _joined(turn: Message, message: Message) -> Message:
    joined = turn | message
    for key in joined.keys() & {"content", REASONING}:
        joined[key] = "\n\n".join(filter(None, (turn.get(key), message.get(key))))
    if "tool_calls" in joined:
        joined["tool_calls"] = turn.get("tool_calls", []) + message.get("tool_calls", [])
    return joined


def _with_tools_once(chat: Chat, record: TrackedRecord) -> Chat:
    """Hermes writes tools, calls and results in tags. If the system turn explains those, the calls stay as written."""
    tools = list(map(with_json_schema, chat.tools or ())) or None
    setting = "".join(message["content"] for message in chat.messages if message["role"] in SETTING_ROLES)
    if tools and written_calls.lists_tools(setting, tools):
        tools = None
    messages = []
    for message in chat.messages:
        if message["role"] == "tool":
            results = written_calls.results_in_tags(message["content"])
            messages += [message | {"content": written_calls.untagged(each) if tools else each} for each in results]
        elif tools and message["role"] == ASSISTANT and "tool_calls" not in message:
            messages.append(written_calls.with_calls_parsed(message))
        else:
            messages.append(message)
    return replace(chat, messages=messages, tools=tools)


def _with_results_in_order(chat: Chat, record: TrackedRecord) -> Chat:
    """Most templates write no ids, so a result belongs to the call in its place."""
    messages: list[Message] = []
    calls: list[Call] = []
    for role, turns in groupby(chat.messages, key=lambda message: message["role"]):
        run = list(turns)
        messages += _in_order(run, calls) if role == "tool" else run
        calls = [call for message in run for call in message.get("tool_calls", ())]
    return replace(chat, messages=messages)


def _in_order(results: list[Message], calls: list[Call]) -> list[Message]:
    if len(calls) < 2:
        return results
    names: list[Any] = [call["function"]["name"] for call in calls]
    for key, asked in (("tool_call_id", [call.get("id") for call in calls]), ("name", names)):
        unanswered = list(asked)
        places = []
        for result in results:
            if result.get(key) is not None and result[key] in unanswered:
                places.append(unanswered.index(result[key]))
                unanswered[places[-1]] = None
        if len(places) == len(results):
            if max(places) >= len(places):
                raise Dropped(Drop.RESULT_MISSING)
            return [results[places.index(place)] for place in range(len(places))]
    return results


def _without_the_harness(chat: Chat, record: TrackedRecord) -> Chat:
    for at in range(max(3, len(chat.messages) - 2), len(chat.messages)):
        message = chat.messages[at]
        if message["role"] == ASSISTANT and _BY_THE_HARNESS.match(message["content"]):
            return replace(chat, messages=[*chat.messages[:at], message | {"weight": 0}, *chat.messages[at + 1 :]])
    return chat


_WITH_TOOLS = "a tool or a result"
# In their order. Each is applied only to a chat in which some message has one of these keys.
_CONVENTIONS: tuple[tuple[set[str], Convention], ...] = (
    ({"channel", "recipient"}, _as_harmony),
    ({"message_type", "tool_call_ids", "is_demo", "thinking_blocks"}, _each(_from_swe_agent)),
    ({"function_calls"}, _each(_with_python_calls)),
    ({"mask"}, _by_mask),
    ({*OWN_TOOL_KEYS, HARMONY_SETTINGS}, _with_own_tools),
    ({"type", "channel", "recipient", REASONING}, _with_whole_turns),
    ({*OWN_TOOL_KEYS, _WITH_TOOLS}, _with_tools_once),
    ({_WITH_TOOLS}, _with_results_in_order),
    ({"content"}, _without_the_harness),
)


def in_plain_form(chat: Chat, record: TrackedRecord) -> Chat:
    keys = set[str]().union(*chat.messages)
    if chat.tools or "tool" in [message["role"] for message in chat.messages]:
        keys.add(_WITH_TOOLS)
    for needs, convention in _CONVENTIONS:
        if not needs.isdisjoint(keys) and chat.messages:
            chat = convention(chat, record)
    return chat

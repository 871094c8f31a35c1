"""What a record's other columns add to its chat: a system turn, history, tools, context, reasoning and variables.

A chat's own system turn replaces the `system` column, and follows `system_prompt` and its like. A passage follows a
string prompt after a blank line. Neither passages nor reasoning are read with --columns or a template of the user's.
"""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.json_fields import checked_json, from_cell, without_nulls
from beam_jobs.chat.messages import ASSISTANT, REASONING, SETTING_ROLES, THINK, Chat, Message
from beam_jobs.chat.records.conventions import in_plain_form
from beam_jobs.chat.records.message_parts import read_parts
from beam_jobs.chat.records.message_reading import messages_in, read_messages, starts_with_a_message
from beam_jobs.chat.records.shapes import ColumnSettings
from beam_jobs.chat.records.tools import are_definitions, read_tools, without_foreign_nulls
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.columns import as_list, as_text
from shard_format.reasons import Rejection

REQUEST = "responses_create_params"  # NeMo Gym's column for a request to the Responses API
_SYSTEM = ("system", "systemInstruction", "system_instruction")
_TOOLS = ("tools", "functions", "input.tools")
_MORE_TOOLS = (f"{REQUEST}.tools", "metadata.tools")
_INSTRUCTIONS = ("system_prompt", "system_message", "instructions", f"{REQUEST}.instructions")
_PASSAGES = ("context", "input", "passage")
_REASONING = (REASONING, "reasoning", "thinking", "rationale", "chain_of_thought", "cot", "complex_cot")
_RARER_COLUMNS = (*_MORE_TOOLS, *_INSTRUCTIONS, *_PASSAGES, *_REASONING)
_A_SETTING = re.compile(r"\s*\w*\s*", re.ASCII)  # such as `high`, in a column that may also hold reasoning
_SHORTEST_QUOTATION = 8  # a shorter text may be in a turn by chance


def with_context(record: TrackedRecord, shapes: ColumnSettings, chat: Chat, *, is_of_a_pair: bool = False) -> Chat:
    """Returns the whole chat, in the plain form. In a pair's record, reasoning is a judge's."""
    has_rarer_columns = not record.as_by_0_2 and record.has_any(_RARER_COLUMNS)
    given = chat
    if has_rarer_columns and chat.messages:
        chat = _with_rarer_columns(record, shapes, chat, is_of_a_pair)
    has_got_instructions = len(chat.messages) != len(given.messages)
    earlier = _system_turn(record, given, None if has_got_instructions else shapes.system)
    if given.is_strings and (history := _read_history(record.take("history"), record)):
        settings = [message for message in chat.messages if message["role"] in SETTING_ROLES]
        earlier, chat = earlier + settings + history, replace(chat, messages=chat.messages[len(settings) :])
    tools = read_tools(record.take(*_TOOLS) or (_more_tools(record) if has_rarer_columns else None), record)
    variables = _read_variables(record)
    if earlier or tools or variables:
        is_strings = chat.is_strings and not earlier and not tools
        chat = without_foreign_nulls(Chat(earlier + chat.messages, tools, is_strings, variables), record)
    return chat if record.as_by_0_2 else in_plain_form(chat, record)


def _with_rarer_columns(record: TrackedRecord, shapes: ColumnSettings, chat: Chat, is_of_a_pair: bool) -> Chat:
    if record.peek("reasoning") in ("on", "off"):  # Nemotron's word for what the answer shows anyway
        record.take("reasoning")
    if chat.is_strings and chat.messages[0]["role"] != "user":  # two whole texts have no turns
        return chat
    if chat.is_strings and not shapes.columns and not shapes.has_templates:
        chat = _with_passages(record, chat if is_of_a_pair else _with_reasoning(record, chat))
    return _with_instructions(record, chat)


def _with_passages(record: TrackedRecord, chat: Chat) -> Chat:
    question, *rest = chat.messages
    while name := record.untaken_text(_PASSAGES):
        if passage := _unless_said(record, name, [question]):
            question = question | {"content": f"{question['content']}\n\n{passage}"}
    return replace(chat, messages=[question, *rest])


def _with_reasoning(record: TrackedRecord, chat: Chat) -> Chat:
    name, answer = record.untaken_text(_REASONING), chat.messages[-1]
    if not name or not chat.is_answered or THINK in answer["content"] or _A_SETTING.fullmatch(record.peek(name)):
        return chat
    thought = _unless_said(record, name, chat.messages)
    return replace(chat, messages=[*chat.messages[:-1], answer | {REASONING: thought.strip()}]) if thought else chat


def _with_instructions(record: TrackedRecord, chat: Chat) -> Chat:
    """The Responses API's may be messages."""
    if starts_with_a_message(record.peek("instructions")):
        return Chat(messages_in(record, "instructions").messages + chat.messages)
    name = record.untaken_text(_INSTRUCTIONS)
    text = name and _unless_said(record, name, [each for each in chat.messages if each["role"] != ASSISTANT])
    return replace(chat, messages=[{"role": "system", "content": text}, *chat.messages]) if text else chat


def _unless_said(record: TrackedRecord, name: str, messages: list[Message]) -> str | None:
    """Takes a column's text, and returns it unless the record or a formatter has put it in these already."""
    text = as_text(record.require(name), name)
    words, contents = text.strip(), [message["content"].strip() for message in messages]
    is_said = words in contents or (len(words) >= _SHORTEST_QUOTATION and any(words in each for each in contents))
    return None if is_said else text


def _more_tools(record: TrackedRecord) -> Any:
    """Nemotron's `metadata` is JSON as text."""
    metadata = record.peek("metadata")
    if isinstance(metadata, str) and '"tools"' in metadata:
        with suppress(BadRecord):
            parsed = from_cell(metadata, "metadata")
            if isinstance(parsed, dict) and are_definitions(parsed.get("tools")):
                record.take("metadata")
                return parsed["tools"]
    return record.take(*(name for name in _MORE_TOOLS if are_definitions(record.peek(name))))


def _system_turn(record: TrackedRecord, chat: Chat, default: str | None) -> list[Message]:
    """Returns the turn to put first. A chat's own comes before the record's column, and that before --system."""
    name = record.first(_SYSTEM)
    if name is None and default is None:
        return []
    own = [message["content"] for message in chat.messages if message["role"] == "system"]
    text = _system_text(record.peek(name), record) if name else default
    if name and (not own or text in own):
        record.take(name)
    has_a_developer_turn = any(message["role"] == "developer" for message in chat.messages)
    return [] if own or (has_a_developer_turn and not name) else [{"role": "system", "content": text}]


def _system_text(value: Any, record: TrackedRecord) -> str:
    """Reads a string, Anthropic's list of parts, or Gemini's object with parts."""
    parts = value.get("parts") if isinstance(value, dict) else value
    if isinstance(parts, list | dict):
        read = read_parts(as_list(parts), record)
        if read.images:
            raise BadRecord(Rejection.UNKNOWN_PART, "an image in the `system` column", "Put it in a system message")
        return "".join(read.texts)
    return as_text(value, "system")


def _read_history(value: Any, record: TrackedRecord) -> list[Message]:
    """Reads earlier messages, or Alpaca's list of [prompt, completion] pairs."""
    history = from_cell(value, "history") or []
    if starts_with_a_message(history):
        return read_messages(history, "history", record)
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise BadRecord(Rejection.BAD_HISTORY)
    turns = (turn for pair in history for turn in zip(("user", ASSISTANT), pair, strict=True))
    return [{"role": role, "content": as_text(text, "history")} for role, text in turns]


def _read_variables(record: TrackedRecord) -> dict[str, Any]:
    """Reads what TRL passes to the template: `chat_template_kwargs`, and `documents` if that is a list."""
    given = from_cell(record.take("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(given, dict):
        raise BadRecord(Rejection.BAD_VARIABLES)
    variables = without_nulls(given)
    documents = record.peek("documents")
    if (isinstance(documents, list) and documents) or (isinstance(documents, str) and documents.startswith("[{")):
        variables["documents"] = from_cell(record.take("documents"), "documents")
    return checked_json(variables, "a template's variable") if variables else variables

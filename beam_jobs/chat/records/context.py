"""What a record's other columns add to its chat: a system turn, history, tools, context, reasoning and variables."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.json_fields import checked_json, from_cell
from beam_jobs.chat.messages import ASSISTANT, REASONING, SETTING_ROLES, THINK, Chat, Message
from beam_jobs.chat.records.conventions import in_plain_form
from beam_jobs.chat.records.message_reading import read_messages, starts_with_a_message
from beam_jobs.chat.records.parts import read_parts
from beam_jobs.chat.records.shapes import Shapes
from beam_jobs.chat.records.tools import are_definitions, read_tools, without_foreign_nulls
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.sources.columns import as_text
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


def with_context(offer: TrackedRecord, shapes: Shapes, chat: Chat, *, is_of_a_pair: bool = False) -> Chat:
    """Returns the whole chat, in the plain form. In a pair's record, reasoning is a judge's."""
    has_rarer_columns = not offer.as_by_0_2 and offer.has_any(_RARER_COLUMNS)
    given = chat
    if has_rarer_columns and chat.messages:
        if offer.peek("reasoning") in ("on", "off"):  # Nemotron's word for what the answer shows anyway
            offer.take("reasoning")
        is_an_exchange = chat.is_strings and chat.messages[0]["role"] == "user"
        if is_an_exchange and not shapes.columns and not shapes.has_templates:
            chat = _with_passages(offer, chat if is_of_a_pair else _with_reasoning(offer, chat))
        if is_an_exchange or not chat.is_strings:  # two whole texts have no turns
            chat = _with_instructions(offer, chat)
    earlier = _system_turn(offer, given, shapes.system if len(chat.messages) == len(given.messages) else None)
    if given.is_strings and (history := _read_history(offer.take("history"), offer)):
        settings = [message for message in chat.messages if message["role"] in SETTING_ROLES]
        earlier, chat = earlier + settings + history, replace(chat, messages=chat.messages[len(settings) :])
    tools = read_tools(offer.take(*_TOOLS) or (_more_tools(offer) if has_rarer_columns else None), offer)
    variables = _read_variables(offer)
    if earlier or tools or variables:
        is_strings = chat.is_strings and not earlier and not tools
        chat = without_foreign_nulls(Chat(earlier + chat.messages, tools, is_strings, variables), offer)
    return chat if offer.as_by_0_2 else in_plain_form(chat, offer)


def _with_passages(offer: TrackedRecord, chat: Chat) -> Chat:
    question, *rest = chat.messages
    while name := offer.untaken_text(_PASSAGES):
        if passage := _unless_said(offer, name, [question]):
            question = question | {"content": f"{question['content']}\n\n{passage}"}
    return replace(chat, messages=[question, *rest])


def _with_reasoning(offer: TrackedRecord, chat: Chat) -> Chat:
    name, answer = offer.untaken_text(_REASONING), chat.messages[-1]
    if not name or not chat.is_answered or THINK in answer["content"] or _A_SETTING.fullmatch(offer.peek(name)):
        return chat
    thought = _unless_said(offer, name, chat.messages)
    return replace(chat, messages=[*chat.messages[:-1], answer | {REASONING: thought.strip()}]) if thought else chat


def _with_instructions(offer: TrackedRecord, chat: Chat) -> Chat:
    """The Responses API's may be messages."""
    if starts_with_a_message(offer.peek("instructions")):
        return Chat(read_messages(offer.require("instructions"), "instructions", offer) + chat.messages)
    name = offer.untaken_text(_INSTRUCTIONS)
    text = name and _unless_said(offer, name, [each for each in chat.messages if each["role"] != ASSISTANT])
    return replace(chat, messages=[{"role": "system", "content": text}, *chat.messages]) if text else chat


def _unless_said(offer: TrackedRecord, name: str, messages: list[Message]) -> str | None:
    """Takes a column's text, and returns it unless the record or a formatter has put it in these already."""
    text = as_text(offer.require(name), name)
    words, contents = text.strip(), [message["content"].strip() for message in messages]
    is_said = words in contents or (len(words) >= _SHORTEST_QUOTATION and any(words in each for each in contents))
    return None if is_said else text


def _more_tools(offer: TrackedRecord) -> Any:
    """Nemotron's `metadata` is JSON as text."""
    metadata = offer.peek("metadata")
    if isinstance(metadata, str) and '"tools"' in metadata:
        with suppress(BadRecord):
            parsed = from_cell(metadata, "metadata")
            if isinstance(parsed, dict) and are_definitions(parsed.get("tools")):
                offer.take("metadata")
                return parsed["tools"]
    return offer.take(*(name for name in _MORE_TOOLS if are_definitions(offer.peek(name))))


def _system_turn(offer: TrackedRecord, chat: Chat, default: str | None) -> list[Message]:
    """Returns the turn to put first. A chat's own comes before the record's column, and that before --system."""
    name = offer.first(_SYSTEM)
    if name is None and default is None:
        return []
    own = [message["content"] for message in chat.messages if message["role"] == "system"]
    text = _system_text(offer.peek(name), offer) if name else default
    if name and (not own or text in own):
        offer.take(name)
    has_a_developer_turn = any(message["role"] == "developer" for message in chat.messages)
    return [] if own or (has_a_developer_turn and not name) else [{"role": "system", "content": text}]


def _system_text(value: Any, offer: TrackedRecord) -> str:
    """Reads a string, Anthropic's list of parts, or Gemini's object with parts."""
    parts = value.get("parts") if isinstance(value, dict) else value
    if isinstance(parts, list | dict):
        return "".join(read_parts(parts if isinstance(parts, list) else [parts], offer).texts)
    return as_text(value, "system")


def _read_history(value: Any, offer: TrackedRecord) -> list[Message]:
    """Reads earlier messages, or Alpaca's list of [prompt, completion] pairs."""
    history = from_cell(value, "history") or []
    if starts_with_a_message(history):
        return read_messages(history, "history", offer)
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise BadRecord(Rejection.BAD_HISTORY)
    messages = []
    for prompt, completion in history:
        messages.append({"role": "user", "content": as_text(prompt, "history")})
        messages.append({"role": ASSISTANT, "content": as_text(completion, "history")})
    return messages


def _read_variables(offer: TrackedRecord) -> dict[str, Any]:
    """Reads what TRL passes to the template: `chat_template_kwargs`, and `documents` if that is a list."""
    given = from_cell(offer.take("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(given, dict):
        raise BadRecord(Rejection.BAD_VARIABLES)
    variables = {name: value for name, value in given.items() if value is not None}
    documents = offer.peek("documents")
    if (isinstance(documents, list) and documents) or (isinstance(documents, str) and documents.startswith("[{")):
        variables["documents"] = from_cell(offer.take("documents"), "documents")
    return checked_json(variables, "a template's variable") if variables else variables

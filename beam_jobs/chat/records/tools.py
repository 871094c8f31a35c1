"""Tool definitions and tool calls in each provider's spelling, as OpenAI's, which templates expect."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.json_fields import checked_json, from_cell, from_json_text, without_keys
from beam_jobs.chat.messages import Chat, Message
from beam_jobs.chat.records.tracked_record import TrackedRecord, is_empty
from beam_jobs.columns import as_list, describe
from shard_format.reasons import Note, Rejection
from shard_format.tally import Group

Tool = dict[str, Any]
Call = dict[str, Any]

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_CALL_KEYS = {"id", "call_id", "index", "type", "function", "name"}
_GEMINI_LISTS = ("functionDeclarations", "function_declarations")
_HOLD_ANY_VALUE = ("default", "const", "enum", "example", "examples")  # in a schema, these may be null
_GEMINI_TYPES = ("OBJECT", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY")
_STARTS_AN_OBJECT = re.compile(r"[\s\[]*\{")
_PYTHON_TYPE = re.compile(r"\s*(?:optional\[)?(\w*)(?:\[(.*))?", re.IGNORECASE)
_JSON_TYPES = {
    **{name: name for name in map(str.lower, _GEMINI_TYPES)},
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    **dict.fromkeys(("list", "tuple", "set"), "array"),
}


def read_tools(value: Any, record: TrackedRecord) -> list[Tool] | None:
    """Reads one tool definition or a list of them."""
    items = from_cell(value or None, "tools")
    items = [items] if isinstance(items, dict) else items or []
    if not isinstance(items, list):
        raise BadRecord(Rejection.BAD_TOOLS)
    tools = []
    for item in items:
        tool = from_json_text(item, "tools")
        if not isinstance(tool, dict):
            raise BadRecord(Rejection.BAD_TOOLS)
        declared = next((tool[key] for key in _GEMINI_LISTS if tool.get(key)), None)
        tools += (read_tools(_with_lower_case_types(declared), record) or []) if declared else [_as_function(tool)]
    checked_json(tools, "`tools`")
    return [_without_nulls_in_schema(tool, record) for tool in tools] or None


def are_definitions(value: Any) -> bool:
    """Metadata that is called `tools` may list mere names."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) or (isinstance(first, str) and _STARTS_AN_OBJECT.match(first) is not None)


def _as_function(tool: Tool) -> Tool:
    """Wraps a bare function, such as Anthropic's, whose parameters are its `input_schema`."""
    if "name" not in tool or tool.get("type", "function") not in ("function", "custom") or "function" in tool:
        return tool
    renamed = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
    return {"type": "function", "function": without_keys(renamed, ("type", "cache_control"))}


def function_of(tool: Tool) -> dict[str, Any]:
    """Returns a tool's name, parameters and so on, or nothing for one that is no function."""
    function = tool.get("function")
    return function if isinstance(function, dict) else {}


def with_json_schema(tool: Tool) -> Tool:
    """xLAM lists a tool's parameters with Python's types, such as `List[int], optional`."""
    listed = function_of(tool).get("parameters")
    if not listed or not isinstance(listed, dict):
        return tool
    if not all(isinstance(each, dict) and isinstance(each.get("type"), str) for each in listed.values()):
        return tool
    properties, required = {}, []
    for name, each in listed.items():
        properties[name] = _schema_of(each["type"]) | without_keys(each, ("type", "required"))
        if each.get("required", not re.search("optional|default", each["type"], re.IGNORECASE)):
            required.append(name)
    schema = {"type": "object", "properties": properties, "required": required}
    return tool | {"function": tool["function"] | {"parameters": schema}}


def _schema_of(python_type: str) -> dict[str, Any]:
    """A type that JSON Schema lacks, such as a union, stays as it is written."""
    name, inner = _PYTHON_TYPE.findall(python_type)[0]
    schema: dict[str, Any] = {"type": _JSON_TYPES.get(name.lower(), python_type)}
    is_a_list_of_one_type = name.lower() in ("list", "set") and inner.count("[") < 8
    if is_a_list_of_one_type and inner and (items := _schema_of(inner))["type"] in _JSON_TYPES:
        schema["items"] = items
    return schema


def _with_lower_case_types(value: Any) -> Any:
    """Gemini writes JSON Schema's `string` as `STRING`."""
    if isinstance(value, list):
        return list(map(_with_lower_case_types, value))
    if not isinstance(value, dict):
        return value
    lowered = {"type": value["type"].lower()} if value.get("type") in _GEMINI_TYPES else {}
    return {key: _with_lower_case_types(item) for key, item in value.items()} | lowered


def _without_nulls_in_schema(value: Any, record: TrackedRecord) -> Any:
    """JSON that has been through Arrow gives each schema the keys of all the others, as nulls."""
    if isinstance(value, list):
        return [_without_nulls_in_schema(item, record) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if key in _HOLD_ANY_VALUE:
            kept[key] = item
        elif item is None:
            record.notes.add(Note.NULLS_LEFT_OUT)
        else:
            kept[key] = _without_nulls_in_schema(item, record)
    return kept


def without_foreign_nulls(chat: Chat, record: TrackedRecord) -> Chat:
    """Removes each null argument that its tool does not declare. It is another tool's, which Arrow has added."""
    declared = {}
    for function in map(function_of, chat.tools or ()):
        parameters = function.get("parameters")
        if isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
            declared[str(function.get("name"))] = parameters["properties"]

    def cleaned(call: Call) -> Call:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if name not in declared or not isinstance(arguments, dict):
            return call
        kept = {key: value for key, value in arguments.items() if value is not None or key in declared[name]}
        if len(kept) < len(arguments):
            record.notes.add(Note.NULLS_LEFT_OUT)
        return with_arguments(call, kept)

    return replace(chat, messages=[with_each_call(each, cleaned) for each in chat.messages]) if declared else chat


def with_each_call(message: Message, change: Callable[[Call], Call]) -> Message:
    return message | {"tool_calls": list(map(change, message["tool_calls"]))} if "tool_calls" in message else message


def with_arguments(call: Call, arguments: Any) -> Call:
    return call | {"function": call["function"] | {"arguments": arguments}}


def read_calls(value: Any, record: TrackedRecord) -> list[Call]:
    """Reads one tool call or a list. Arguments stay an object or its JSON until the template says which it needs."""
    return [_read_call(from_json_text(call, "tool_calls"), record) for call in as_list(from_cell(value, "tool_calls"))]


def _read_call(call: Any, record: TrackedRecord) -> Call:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(Rejection.UNNAMED_TOOL_CALL)
    fields = {key: value for level in (call, function) for key, value in level.items() if not is_empty(value)}
    key = next((key for key in _ARGUMENT_KEYS if key in fields), None)
    arguments = fields[key] if key else {}
    checked_json(arguments, "a tool call's arguments")
    parsed = from_json_text(arguments, "a tool call's arguments")  # some templates would write broken text as it is
    if not isinstance(parsed, dict):
        raise BadRecord(Rejection.BAD_ARGUMENTS, f"they are {describe(parsed)}, and not an object")
    for other in fields.keys() - _CALL_KEYS - {key}:
        if not any(key in level for key in _ARGUMENT_KEYS for level in (call, function)):
            raise BadRecord(Rejection.BAD_ARGUMENTS, f"it has `{other}` and none of {', '.join(_ARGUMENT_KEYS)}")
        record.leave(Group.UNREAD_CALL_KEY, other)
    given_id = call.get("id") or call.get("call_id")
    with_id = {"id": given_id} if given_id else {}
    return {**with_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}

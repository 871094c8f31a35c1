"""Tool calls and results that are written out as text: in Hermes's tags, or as Python, as OLMo 3's are."""

import ast
import re
from typing import Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.json_fields import from_cell
from beam_jobs.chat.messages import END_THINK, Message
from beam_jobs.chat.records.tools import Call, Tool, function_of, read_calls
from beam_jobs.chat.records.tracked_record import TrackedRecord
from shard_format.reasons import Rejection

RESULT_TAG, _END_RESULT = "<tool_response>", "</tool_response>"
_CALL_TAG, _END_CALL = "<tool_call>", "</tool_call>"
_BETWEEN_RESULTS = re.compile(rf"(?<={_END_RESULT})\s*(?={RESULT_TAG})")
_STRING = r"""(?P<quotes>"{3}|'{3}|["'])(?:\\.|(?!(?P=quotes))[^\\])*+(?P=quotes)"""
_STRING_OR_NAME = re.compile(rf"{_STRING}|(?P<name>[\w.$-]++)(?=\s*[=(])|[\w.$-]+", re.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}


def lists_tools(text: str, tools: list[Tool]) -> bool:
    """Returns whether a system turn has a `<tools>` block with each of these."""
    block = text.partition("<tools>")[2].rpartition("</tools>")[0]
    names = (function_of(tool).get("name") for tool in tools)
    return bool(block) and all(f'"{name}"' in block or f"'{name}'" in block for name in names)


def with_calls_parsed(answer: Message) -> Message:
    """Takes the calls in tags that end an answer. One that only speaks of the tags stays as it is."""
    reasoning, end, rest = answer["content"].rpartition(END_THINK)
    words, *tagged = map(str.rstrip, rest.split(_CALL_TAG))
    if not tagged or not all(each.endswith(_END_CALL) for each in tagged):
        return answer
    try:
        calls = read_calls([from_cell(each.removesuffix(_END_CALL), _CALL_TAG) for each in tagged], TrackedRecord({}))
    except BadRecord:
        return answer
    return answer | {"content": (reasoning + end + words).rstrip(), "tool_calls": calls}


def results_in_tags(text: str) -> list[str]:
    """Returns each of a turn's results, with its tags."""
    return _BETWEEN_RESULTS.split(text.strip()) if _is_tagged(text) else [text]


def untagged(result: str) -> str:
    return result.strip()[len(RESULT_TAG) : -len(_END_RESULT)].strip() if _is_tagged(result) else result


def _is_tagged(text: str) -> bool:
    return text.lstrip().startswith(RESULT_TAG) and text.rstrip().endswith(_END_RESULT)


def in_python(text: str) -> list[Call]:
    """Reads `tide(port="North", exact=true)`, a call a line. Nothing is run."""
    names: dict[Any, str] = {}

    def renamed(found: re.Match[str]) -> str:  # `get-tide` and `from` are no names in Python
        if not found["name"]:
            return found[0]
        names[alias := f"name{len(names)}"] = found["name"]
        return alias

    try:
        statements = ast.parse(_STRING_OR_NAME.sub(renamed, text.strip())).body
        return [_call(node, names) for statement in statements for node in _listed(statement)]
    except (SyntaxError, ValueError, KeyError, TypeError, RecursionError, MemoryError):
        detail = "`function_calls` is not calls with named, literal arguments"
        raise BadRecord(Rejection.BAD_ARGUMENTS, detail) from None


def _listed(statement: ast.stmt) -> list[ast.expr]:
    if not isinstance(statement, ast.Expr):
        raise ValueError
    return statement.value.elts if isinstance(statement.value, ast.List | ast.Tuple) else [statement.value]


def _call(node: ast.expr, names: dict[Any, str]) -> Call:
    if not isinstance(node, ast.Call) or node.args:
        raise ValueError
    arguments = {names[each.arg]: ast.literal_eval(_JsonWords().visit(each.value)) for each in node.keywords}
    return {"name": names[ast.unparse(node.func)], "arguments": arguments}


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node

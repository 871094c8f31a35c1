"""Checks that a condition only tests the record. DuckDB parses it, and only the tree that passed is ever run."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import duckdb

from shard_format import UsageError
from shard_format.io.machine_limits import usable_memory

_SANDBOX: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,
}
_MOST_MEMORY = 2 * 10**9
_NODES = {"BETWEEN", "CASE", "CAST", "COLUMN_REF", "COMPARISON", "CONJUNCTION", "CONSTANT", "FUNCTION"}
_NODES |= {"OPERATOR", "TYPE"}
# None of these depends on the time, on chance or on the machine.
FUNCTIONS = (
    *("length", "len", "char_length", "strlen", "lower", "upper", "trim", "ltrim", "rtrim", "left", "right", "concat"),
    *("contains", "starts_with", "ends_with", "instr", "position", "strpos", "substr", "substring", "split_part"),
    *("replace", "split", "string_split", "regexp_matches", "regexp_extract", "regexp_replace"),
    *("md5", "json_extract_string"),
    *("array_length", "array_contains", "list_contains", "list_has_all", "list_has_any"),
    *("abs", "ceil", "floor", "round", "ln", "log", "pow", "sqrt", "greatest", "least", "if", "nullif"),
    *("year", "month", "day", "hour", "date_part", "strptime"),
)
_CALLS_IN_SQL_WORDS = {"list_value", "regexp_full_match", "like_escape", "not_like_escape", "ilike_escape"}
_CALLS_IN_SQL_WORDS |= {"trunc", "to_years", "to_months", "to_weeks", "to_days", "to_hours", "to_minutes", "to_seconds"}
_ARITHMETIC = {"+", "-", "*", "/", "//", "%", "**", "^", "abs", "ceil", "floor", "ln", "log", "pow", "round", "sqrt"}
_COUNTING = {"length", "len", "char_length", "strlen", "array_length", "year", "month", "day", "hour"}
_NUMBER_TYPE = re.compile(r'"(\w*INT\w*(?<!INTERVAL)|DOUBLE|FLOAT\d?|REAL|DECIMAL|NUMERIC|BOOL\w*)"', re.IGNORECASE)
_OF_TIME = re.compile(r'name": "(TIME(STAMP)?\w*|INTERVAL|strptime|to_[a-z]+s)"', re.IGNORECASE)
_IN_A_LIST = {"COMPARE_IN", "COMPARE_NOT_IN"}
_EQUALITIES = {"COMPARE_EQUAL", "COMPARE_NOTEQUAL", "COMPARE_DISTINCT_FROM", "COMPARE_NOT_DISTINCT_FROM"}

_SPELLED_NUMBER = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_DEEPEST = 64  # each of `a + b + c` is a level
_MOST_GROWTH = 1000
_TOO_DEEP = f"--where is nested over {_DEEPEST} levels deep, which is the limit. Simplify it, or use a --formatter."

Node = dict[str, Any]


@dataclass(frozen=True)
class Parsed:
    query: str  # selects the condition from `records`, whose columns are c0, c1 and so on
    columns: tuple[str, ...]
    columns_by_term: list[list[str]]  # a term is one of the conditions between its outermost ANDs
    numeric_columns: frozenset[str]  # those that it treats as numbers
    numbers: frozenset[float]  # those that it spells


def connect() -> Any:
    """Returns a database in memory that can reach no file and no network."""
    memory = min(_MOST_MEMORY, usable_memory() // 2)  # so that it gives an error before a container kills it
    database = duckdb.connect(config=_SANDBOX | {"memory_limit": f"{memory}B"})
    database.execute("SET TimeZone = 'UTC'")
    database.execute("SET error_on_division_by_zero = false; SET lock_configuration = true")
    return database


def parse(database: Any, text: str, only_terms: Sequence[int] | None = None) -> Parsed:
    condition = _condition_in(database, text)
    terms = _terms_of(condition)
    if only_terms is not None and len(only_terms) < len(terms):
        terms = [terms[number] for number in only_terms]
        condition = condition | {"children": terms} if len(terms) > 1 else terms[0]
    by_term = [[_name(node) for node in _nodes_in(term) if node["class"] == "COLUMN_REF"] for term in terms]
    nodes = list(_nodes_in(condition))
    for node in nodes:
        _check(node)
    if _growth(condition)[0] > _MOST_GROWTH:
        raise UsageError(
            f"--where has nested replacements that could make a text over {_MOST_GROWTH:,} times as long, which is "
            "the limit. Simplify it, or use a --formatter."
        )
    numeric = frozenset(_name(column) for node in nodes for column in _columns_used_as_numbers(node))
    references = [node for node in nodes if node["class"] == "COLUMN_REF"]
    columns = tuple(dict.fromkeys(map(_name, references)))
    if not columns:
        raise UsageError(f"--where {text!r} names no column. Single quotes are for text, and not for a name.")
    for node in references:
        node["column_names"] = [f"c{columns.index(_name(node))}"]
    has_times = _has_times(condition)
    for node in reversed(nodes):
        is_of_a_difference = node.get("function_name") == "/" and _operands(node)[0].get("function_name") == "-"
        if not (has_times and (is_of_a_difference or _has_times(node))):  # a part of an interval is no number
            _null_for_nan(database, node)
    tree = _tree(database, "SELECT CASE WHEN true THEN true ELSE false END FROM records")
    tree["statements"][0]["node"]["select_list"][0]["case_checks"][0]["when_expr"] = condition
    try:
        ((query,),) = database.execute("SELECT json_deserialize_sql(?)", [json.dumps(tree)]).fetchall()
    except duckdb.SerializationException:
        raise UsageError(_TOO_DEEP) from None
    return Parsed(query, columns, by_term, numeric, frozenset(map(float, _SPELLED_NUMBER.findall(text))))


def limits_in(text: str) -> Iterator[tuple[str, float, bool]]:
    """Yields each term such as `score >= 3`: its column, its number, and whether that is the lowest that it keeps."""
    for term in _terms_of(_condition_in(connect(), text)):
        ascending = []
        if term["class"] == "BETWEEN":
            ascending = [term["lower"], term["input"], term["upper"]]
        elif term["class"] == "COMPARISON" and "THAN" in term["type"]:
            ascending = [term["left"], term["right"]][:: 1 if "LESS" in term["type"] else -1]
        for lower, higher in pairwise(ascending):
            for column, constant in ((lower, higher), (higher, lower)):
                is_a_number = constant.get("literal", {}).get("kind") in ("INTEGER", "NUMERIC")
                if column["class"] == "COLUMN_REF" and is_a_number:
                    yield _name(column), float(constant["literal"]["text"].replace("_", "")), column is higher


def _terms_of(condition: Node) -> list[Node]:
    return list(condition["children"]) if condition["type"] == "CONJUNCTION_AND" else [condition]


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _condition_in(database: Any, text: str) -> Node:
    """Returns the tree of the condition. All else in the statement must be as it is around a plain `true`."""
    tree = _tree(database, f"SELECT 1 WHERE {text}")
    if tree["error"]:
        raise UsageError(f"--where {text!r} is not a condition in SQL: {first_line(tree['error_message'])}.")
    plain = _tree(database, "SELECT 1 WHERE true")
    del plain["statements"][0]["node"]["where_clause"]
    condition: Node = tree["statements"][0]["node"].pop("where_clause", None)
    if tree != plain:
        raise UsageError(f"--where {text!r} is more than one condition. Join conditions with AND or OR.")
    return condition


def _tree(database: Any, statement: str) -> Any:
    ((tree,),) = database.execute("SELECT json_serialize_sql(?)", [statement]).fetchall()
    try:
        return json.loads(tree)
    except RecursionError:
        raise UsageError(_TOO_DEEP) from None


def _nodes_in(node: Node, depth: int = 0) -> Iterator[Node]:
    if depth > _DEEPEST:
        raise UsageError(_TOO_DEEP)
    yield node
    for child in _children(node):
        yield from _nodes_in(child, depth + 1)


def _children(holder: Node | list[Any]) -> Iterator[Node]:
    """Yields the outermost nodes inside it."""
    for value in holder.values() if isinstance(holder, dict) else holder:
        if isinstance(value, dict) and "class" in value:
            yield value
        elif isinstance(value, dict | list):
            yield from _children(value)


def _check(node: Node) -> None:
    if node["class"] not in _NODES:
        remedy = " To look in a list, use list_contains(tags, 'a')." if node.get("subquery_type") == "ANY" else ""
        raise UsageError(f"--where can only test the record, so it cannot hold a {node['class'].lower()}.{remedy}")
    if node["class"] == "FUNCTION" and not node["is_operator"]:
        name = node["function_name"].lower()
        if name not in FUNCTIONS and name not in _CALLS_IN_SQL_WORDS:
            raise UsageError(f"--where cannot call {name}(). It can call: {', '.join(FUNCTIONS)}.")


def _growth(node: Node) -> tuple[float, list[str]]:
    """Returns how many times as long a node can make a text, and what it may put into it."""
    operands = _operands(node)
    inner = [(1.0, []), *map(_growth, operands)]
    growth, inserted = max(each for each, _ in inner), [text for _, texts in inner for text in texts]
    name = str(node.get("function_name")).lower()
    if name not in ("replace", "regexp_replace") or len(operands) < 3:
        return growth, inserted
    old, new = (each.get("literal", {}).get("text") for each in operands[1:3])
    if new is None:
        return growth * _MOST_GROWTH, inserted
    own = max(1, len(new) / len(old or "?")) if name == "replace" else len(new) + 1
    is_compounded = old is None or "\\" in new or _matches(re.escape(old) if name == "replace" else old, inserted)
    return growth * own if is_compounded else max(growth, own), [*inserted, new]


def _matches(pattern: str, texts: list[str]) -> bool:
    try:
        return any(re.search(pattern, text, re.IGNORECASE) for text in texts)
    except re.error:  # DuckDB's patterns are not quite Python's
        return True


def _has_times(node: Node) -> bool:
    return _OF_TIME.search(json.dumps(node)) is not None


def _null_for_nan(database: Any, node: Node) -> None:
    """Rewrites a node that may give NaN, which DuckDB sorts above all. `nullif` would evaluate it twice."""
    if node.get("function_name") in ("/", "pow", "**", "^"):
        wrapped, wrapper = node, _condition_in(database, "TRY_CAST(replace(x::VARCHAR, 'nan', '?') AS DOUBLE)")
    elif node.get("function_name") in ("%", "//") and _operands(node)[-1]["class"] != "CONSTANT":
        wrapped, wrapper = _operands(node)[-1], _condition_in(database, "nullif(x, 0)")
    else:
        return
    inner = dict(wrapped)
    place = next(each for each in _nodes_in(wrapper) if each["class"] == "COLUMN_REF")
    for target, content in ((place, inner), (wrapped, wrapper)):
        target.clear()
        target.update(content)


def _columns_used_as_numbers(node: Node) -> Iterator[Node]:
    """Yields the columns that a node calculates with, casts to a number, or compares with one or by size."""
    operands = _operands(node)
    is_a_comparison = node["class"] in ("COMPARISON", "BETWEEN") or node["type"] in _IN_A_LIST
    are_all_columns = all(each["class"] == "COLUMN_REF" for operand in operands for each in _possible_values(operand))
    is_by_size = node["type"] not in _EQUALITIES | _IN_A_LIST
    if is_a_comparison:
        takes_numbers = any(map(_is_a_number, operands)) or (are_all_columns and is_by_size)
    else:
        takes_numbers = node.get("function_name") in _ARITHMETIC or _is_a_cast_to_a_number(node)
    if takes_numbers:
        yield from (each for operand in operands for each in _possible_values(operand) if each["class"] == "COLUMN_REF")


def _operands(node: Node) -> list[Node]:
    return [child for child in _children(node) if child["class"] != "TYPE"]


def _possible_values(node: Node) -> Iterator[Node]:
    """`coalesce(a, 0)` has the value of `a` or of `0`."""
    if node["class"] == "CASE":
        choices = [*(check["then_expr"] for check in node["case_checks"]), node["else_expr"]]
    elif node["type"] == "OPERATOR_COALESCE" or node.get("function_name") in ("greatest", "least", "nullif"):
        choices = list(_children(node))
    else:
        yield node
        return
    for choice in choices:
        yield from _possible_values(choice)


def _is_a_number(node: Node) -> bool:
    """True and false count, so that an empty cell is null beside them too."""
    return any(
        each.get("literal", {}).get("kind") in ("INTEGER", "NUMERIC", "BOOLEAN")
        or each.get("function_name") in _ARITHMETIC | _COUNTING
        or _is_a_cast_to_a_number(each)
        for each in _possible_values(node)
    )


def _is_a_cast_to_a_number(node: Node) -> bool:
    about_its_type = json.dumps({key: value for key, value in node.items() if key != "child"})
    return node["class"] == "CAST" and _NUMBER_TYPE.search(about_its_type) is not None


def _name(column: Node) -> str:
    return ".".join(column["column_names"])

"""Finds a column in a record, and checks what it holds."""

from functools import lru_cache
from typing import Any

from beam_jobs.sources.reading import BadRecord, bad_encoding

MISSING = "a column is missing"


def find(record: Any, name: str) -> Any:
    """The value of a column, or None. The name may be nested (`meta.text`), or in another letter case."""
    if not isinstance(record, dict):
        return None
    if name in record:
        return record[name]
    folded = _spellings(tuple(record), name)
    if len(folded) > 1:
        raise BadRecord("a column's name is ambiguous", f"`{name}` could be {' or '.join(folded)}", "Give --columns")
    if folded:
        return record[folded[0]]
    head, dot, rest = name.partition(".")
    return find(find(record, head), rest) if dot else None


@lru_cache(maxsize=4096)
def _spellings(keys: tuple[Any, ...], name: str) -> list[str]:
    return [key for key in keys if isinstance(key, str) and key.strip().casefold() == name.casefold()]


def has(record: dict[str, Any], name: str) -> bool:
    """Whether the column is there, even if it is null."""
    return find(record, name) is not None or bool(_spellings(tuple(record), name))


def require(record: dict[str, Any], name: str) -> Any:
    value = find(record, name)
    if value is None and has(record, name):
        raise BadRecord("a column is null", f"`{name}`")
    if value is None:
        raise missing(f"no `{name}`", record)
    return value


def missing(what: str, record: dict[str, Any]) -> BadRecord:
    names = []
    for key, value in record.items():
        names += [f"{key}.{inner}" for inner in value] if isinstance(value, dict) and value else [str(key)]
    shown = ", ".join(name[:40] for name in names[:30]) or "none"
    remedy = "Name the columns with --columns (or, for a CSV file with no header row, with --header)"
    if not shown.isprintable():
        remedy = "The names look garbled: give the file's --encoding"
    return BadRecord(MISSING, f"there is {what}; the columns are: {shown}", remedy)


def as_text(value: Any, name: str) -> str:
    try:
        if isinstance(value, bytes):
            return value.decode()
        if not isinstance(value, str):
            raise BadRecord("a column is not text", f"`{name}` is {describe(value)}")
        if not value.isascii():
            value.encode()
        return value
    except UnicodeError as error:
        raise bad_encoding(f"`{name}` has a bad byte or a lone surrogate at {error.start + 1}") from None  # type: ignore[attr-defined]


def describe(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", int: "a number", float: "a number", bool: "true or false", str: "text"}
    return kinds.get(type(value), "null" if value is None else f"a {type(value).__name__}")


def check_nesting(value: Any, limit: int) -> None:
    level = [value]
    for _ in range(limit + 1):
        level = [v for v in level if isinstance(v, dict | list)]
        if not level:
            return
        level = [item for v in level for item in (v.values() if isinstance(v, dict) else v)]
    raise BadRecord("the record is nested too deeply", f"over {limit} levels", "Raise --max-nesting")

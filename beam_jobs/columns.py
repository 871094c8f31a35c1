"""Finds a column in a record, and checks what it holds."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
import orjson

from beam_jobs.bad_records import BadRecord, bad_encoding
from shard_format.reasons import Rejection
from shard_format.tables.attachments import RecordId, valid_text

Record = dict[str, Any]
ADDRESS_COLUMNS = ("url", "meta.url", "metadata.url")

# Unlike `str.encode`, this leaves the UTF-8 with the string, where the hashes and the tokenizer then find it.
_keep_utf8 = msgspec.msgpack.Encoder(enc_hook=str).encode
_WHOLE_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]{0,17})")
_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?")
_TYPE_NAMES = {
    dict: "an object",
    list: "a list",
    int: "a number",
    float: "a number",
    bool: "true or false",
    str: "text",
    type(None): "null",
}


def find(record: Any, name: str) -> Any:
    """Returns a column's value, or None. The name may be nested (`meta.text`), or in another letter case."""
    if not isinstance(record, dict):
        return None
    if name in record:
        return record[name]
    spellings = _spellings(tuple(record), name)
    if len(spellings) > 1:
        raise BadRecord(Rejection.AMBIGUOUS_COLUMN, f"`{name}` could be {' or '.join(spellings)}", "Give --columns")
    if spellings:
        return record[spellings[0]]
    outer, dot, inner = name.partition(".")
    return find(find(record, outer), inner) if dot else None


def put(record: dict[str, Any], name: str, value: Any) -> None:
    """Sets the column that `find` would take."""
    outer, dot, inner = name.partition(".")
    spellings = [name] if name in record else _spellings(tuple(record), name)
    if not spellings and dot and isinstance(holder := find(record, outer), dict):
        put(holder, inner, value)
    else:
        record[next(iter(spellings), name)] = value


def without(record: Record, names: Iterable[str]) -> Record:
    """Returns a copy that lacks the columns that `find` would take."""
    record = dict(record)
    for name in names:
        outer, dot, inner = name.partition(".")
        spellings = [name] if name in record else _spellings(tuple(record), name)
        if spellings:
            del record[spellings[0]]
        elif dot and isinstance(holder := find(record, outer), dict):
            put(record, outer, without(holder, [inner]))
    return record


@lru_cache(maxsize=4096)
def _spellings(keys: tuple[Any, ...], name: str) -> list[str]:
    """Returns the keys that are this name, but for letter case and the space around them."""
    return [key for key in keys if isinstance(key, str) and key.strip().casefold() == name.casefold()]


def has(record: dict[str, Any], name: str) -> bool:
    """Returns whether the column is there, even if it is null."""
    return find(record, name) is not None or bool(_spellings(tuple(record), name))


def has_plainly(record: Record, name: str) -> bool:
    with suppress(BadRecord):  # its name is ambiguous
        return has(record, name)
    return False


def first_present(record: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """Returns the first of these columns that has a value."""
    return next((name for name in names if find(record, name) is not None), None)


def require(record: dict[str, Any], name: str) -> Any:
    """Returns a column's value, or raises `BadRecord` if it is missing or null."""
    value = find(record, name)
    if value is not None:
        return value
    if has(record, name):
        raise BadRecord(Rejection.NULL_COLUMN, f"`{name}`")
    raise missing(f"no `{name}`", record)


def missing(what: str, record: dict[str, Any]) -> BadRecord:
    """Returns the error for a record that lacks something. It lists the columns that the record has."""
    names = []
    for key, value in record.items():
        if isinstance(value, dict) and value:
            names += [f"{key}.{inner}" for inner in value]
        else:
            names.append(str(key))
    shown = ", ".join(name[:40] for name in names[:30]) or "none"
    lists = [key for key, value in record.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if shown.isprintable():
        remedy = "Name the columns with --columns (or, for a CSV file with no header row, with --header)"
        if lists and record[lists[0]][0].keys() & {"role", "from"}:
            remedy += f". `{lists[0]}` holds a chat, which needs --task sft, dpo or prompts"
        elif lists:
            remedy += f". If `{lists[0]}` holds a JSON file's records, give --records-key {lists[0]}"
    else:
        remedy = "The names look garbled: give the file's --encoding"
    return BadRecord(Rejection.MISSING_COLUMN, f"there is {what}; the columns are: {shown}", remedy)


def as_text(value: Any, name: str) -> str:
    """Returns a column's value as valid Unicode, or raises `BadRecord`."""
    if isinstance(value, bytes):
        raise bad_encoding(f"`{name}` is bytes, and not text")
    if not isinstance(value, str):
        raise BadRecord(Rejection.NOT_TEXT, f"`{name}` is {describe(value)}")
    try:
        if not value.isascii():
            _keep_utf8(value)  # fails on a lone surrogate
    except UnicodeEncodeError as error:
        raise bad_encoding(f"`{name}` has a bad byte or a lone surrogate at {error.start + 1}") from None
    return value


def spelled_number(value: Any) -> int | float | None:
    """Returns the number that a text spells. `007` is a code."""
    text = value.strip().lower() if isinstance(value, str) else ""
    if _WHOLE_NUMBER.fullmatch(text):
        return int(text)
    return float(text) if _NUMBER.fullmatch(text) else None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def unwrapped(value: Any) -> Any:
    """Returns `7` for `[7]`, as tf.Example has only lists, and any other value as it is."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def spelled(value: Any) -> bytes:
    """Returns any value as bytes to hash."""
    try:
        return orjson.dumps(value, default=str, option=orjson.OPT_SORT_KEYS | orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:  # a lone surrogate, or a number past 64 bits
        return ascii(value).encode()


def address_of(record: Record) -> str | None:
    """Returns a record's web address."""
    for name in _possible_addresses(tuple(record)):
        if has_plainly(record, name) and isinstance(value := unwrapped(find(record, name)), str):
            return value
    return None


@lru_cache(maxsize=4096)
def _possible_addresses(keys: tuple[Any, ...]) -> list[str]:
    return [name for name in ADDRESS_COLUMNS if _spellings(keys, name) or _spellings(keys, name.partition(".")[0])]


def record_id(record: Any, name: str) -> RecordId | None:
    """Returns a record's id. A whole number stays one, and any other value becomes text."""
    try:
        value = unwrapped(find(record, name))
    except BadRecord:  # its name is ambiguous
        return None
    if value is None or (type(value) is int and value.bit_length() < 64):
        return value
    return valid_text(value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)) or None


def strings_in(record: Any) -> Iterator[str]:
    """Yields every string in a record, however it is nested."""
    waiting = [record]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str):
            yield value


def describe(value: Any) -> str:
    """Names a value's type in JSON's words, for a message."""
    return _TYPE_NAMES.get(type(value), f"a {type(value).__name__}")


def check_nesting(value: Any, limit: int) -> None:
    """Raises `BadRecord` if lists and objects are nested more than `limit` deep. It does not recurse."""
    level = [value]
    for _ in range(limit + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    raise BadRecord(Rejection.TOO_DEEP, f"over {limit} levels", "Raise --max-nesting")

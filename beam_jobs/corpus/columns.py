"""A corpus's columns. Every file has the same ones, as `datasets` and DuckDB need, so the launch decides on them.

A value that fits none goes into `other_columns`, as JSON, and is put back when the corpus is read as an input. A CSV
file's numbers become numbers, and `other_columns` keeps a spelling such as `3.10`. Measures have 32 bits, times have
microseconds, and a decimal is kept as text.

A type is the name of a plain one, `{"list": type}` or `{"struct": [[name, type], ...]}`.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from beam_jobs.columns import Record, spelled_number
from shard_format.tables.attachments import valid_text

TEXT, OTHER_COLUMNS = "text", "other_columns"
MEASURES_KEY = b"tokenmill.measures"  # in a file's schema, with their names. It marks the file as a corpus's.
MEASURE_TYPES = {str: "string", int: "int64", float: "float32", bool: "bool"}
NAIVE_TIME, UTC_TIME, DATE = "timestamp", "timestamp_utc", "date"
_PLAIN_TYPES = {str: "string", bool: "bool", int: "int64", float: "float64", bytes: "binary", date: DATE}
_LIST, _STRUCT = "list", "struct"
_NUMBER_TYPES = ("int64", "float32", "float64")
_LONGEST_NUMBER = 32
_MOST_FIELDS = 200  # of a record or an object. With more, the names are probably data.
_DEEPEST = 8
_LARGEST_EXACT = 1 << 53

Type = Any
Fields = Sequence[Sequence[Any]]  # each one's name and type


class CorpusRecord(dict[str, Any]):
    """One that was read from a corpus."""


def fields_of(records: Iterable[Record], depth: int = 0) -> list[list[Any]]:
    """Returns the commonest columns in the order in which they came, each with the commonest type of its values."""
    values: dict[str, list[Any]] = defaultdict(list)
    for record in records:
        for name, value in record.items():
            if isinstance(name, str) and name == valid_text(name):
                values[name].append(_plain(value))
    commonest = set(sorted(values, key=lambda name: -len(values[name]))[:_MOST_FIELDS])
    return [[name, _commonest_type(own, depth)] for name, own in values.items() if name in commonest]


def fitted(record: Record, fields: Fields) -> tuple[list[Any], Record]:
    """Returns a value for each field, and all of the record that those lack."""
    rest, values = dict(record), []
    for name, kind in fields:
        value, left = _fitted(rest.pop(name, None), kind)
        values.append(value)
        if left is not None:
            rest[name] = left
    return values, {name: value for name, value in rest.items() if value is not None}


def number_columns(fields: Fields, prefix: str = "") -> Iterator[str]:
    for name, kind in fields:
        if kind in _NUMBER_TYPES:
            yield prefix + name
        elif isinstance(kind, dict) and _STRUCT in kind:
            yield from number_columns(kind[_STRUCT], f"{prefix}{name}.")


def with_numbers(record: Record, names: Iterable[str]) -> Record:
    """Reads these columns as the cells of a CSV file, where an empty one is null."""
    found = {name: number_in(cell) for name in names if type(cell := record.get(name)) is str}
    found = {name: number for name, number in found.items() if number is not None or not record[name].strip()}
    return record | found if found else record


def number_in(cell: str) -> int | float | None:
    """A telephone number is none, nor is a hash such as `12e3456`, or one with too many digits."""
    number = spelled_number(cell) if len(cell) <= _LONGEST_NUMBER and not cell.lstrip().startswith("+") else None
    is_rounded = type(number) is float and (cell.strip().lstrip("-").isdigit() or math.isinf(number))
    return None if is_rounded else number


def lost_spellings(record: Record, as_numbers: Record) -> Record:
    """Returns the cells that their numbers do not give back, as the version `3.10`."""
    changed = (name for name, number in as_numbers.items() if number is not None and number is not record[name])
    return {name: record[name] for name in changed if str(as_numbers[name]) != record[name]}


def as_json(rest: Record) -> str | None:
    """Only the standard library writes a lone surrogate, NaN or a number past 64 bits."""
    return json.dumps(msgspec.to_builtins(rest, str_keys=True, enc_hook=_spelled)) if rest else None


def whole_record(stored: Record) -> CorpusRecord:
    rest = stored.pop(OTHER_COLUMNS, None)
    return CorpusRecord(_merged(stored, json.loads(rest)) if rest else stored)


def _commonest_type(values: list[Any], depth: int) -> Type:
    counts = Counter(filter(None, map(_outer_type, values)))
    if "float64" in counts:
        counts["float64"] += counts.pop("int64", 0)
    kind = max(counts, key=counts.__getitem__, default="string")
    if kind == _LIST and depth < _DEEPEST:
        items = [_plain(item) for value in values if isinstance(value, list) for item in value]
        return {_LIST: _commonest_type(items, depth + 1)}
    if kind == _STRUCT and depth < _DEEPEST and (fields := fields_of(filter(_is_an_object, values), depth + 1)):
        return {_STRUCT: fields}
    return "string" if kind in (_LIST, _STRUCT) else kind  # Parquet has no struct without fields


def _outer_type(value: Any) -> str | None:
    if isinstance(value, datetime):
        return UTC_TIME if value.tzinfo else NAIVE_TIME
    return _LIST if isinstance(value, list) else _STRUCT if isinstance(value, dict) else _PLAIN_TYPES.get(type(value))


def _fitted(value: Any, kind: Type) -> tuple[Any, Any]:
    """Returns what a column of this type can hold of a value, and the rest or None. An object may give both."""
    if value is None or (type(value) is float and kind == "float32"):
        return value, None
    if (value := _plain(value)) is None:
        return None, None
    own = _outer_type(value)
    if own == _STRUCT and isinstance(kind, dict) and _STRUCT in kind:
        values, rest = fitted(value, kind[_STRUCT])
        return {name: each for (name, _), each in zip(kind[_STRUCT], values, strict=True)}, rest or None
    if own == _LIST and isinstance(kind, dict) and _LIST in kind:
        items = [_fitted(item, kind[_LIST]) for item in value]
        fits = all(rest is None for _, rest in items)
        return ([item for item, _ in items], None) if fits else (None, value)
    if kind in ("float32", "float64") and (own == "float64" or (own == "int64" and abs(value) <= _LARGEST_EXACT)):
        return float(value), None
    if own == "float64" and kind == "int64" and value.is_integer() and abs(value) <= _LARGEST_EXACT:
        return int(value), None
    if kind == "string" and own in _NUMBER_TYPES:  # other programs see its digits, and `prepare` gets the number
        return str(value), value
    if own != kind or (own == "int64" and value.bit_length() > 63) or (own == "string" and value != valid_text(value)):
        return None, value
    return value.isoformat() if isinstance(value, date) else value, None


def _plain(value: Any) -> Any:
    """A decimal becomes text, which keeps its digits, and which --where still takes for a number."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if hasattr(value, "to_pydatetime"):  # of pandas, with nanoseconds or NaT
        return value.to_pydatetime(warn=False) if value == value else None
    return str(value) if isinstance(value, Decimal) else list(value) if isinstance(value, tuple) else value


def _spelled(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


def _is_an_object(value: Any) -> bool:
    return isinstance(value, dict)


def _merged(stored: Record, rest: Record) -> Record:
    for name, value in rest.items():
        own = stored.get(name)
        stored[name] = _merged(own, value) if isinstance(own, dict) and isinstance(value, dict) else value
    return stored

"""Takes the values of --keep-columns from a record."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
import orjson

from beam_jobs.bad_records import BadRecord, too_large
from beam_jobs.columns import Record, describe, find, has, spelled, spelled_number, unwrapped
from beam_jobs.document import Document
from beam_jobs.hashes import hash_of
from shard_format.reasons import Note, Rejection
from shard_format.rows.layout import KeptColumn, Layout
from shard_format.rows.payloads.kept_values import KEPT, MESSAGES
from shard_format.tables.attachments import excerpt_of
from shard_format.tally import Tally

NUMBER, JSON = "number", "json"
_LARGEST_NUMBER = float(np.finfo(np.float32).max)
_MOST_BYTES_OF_A_DOCUMENT = 1 << 16  # each of its chunks stores them
_ANY_JSON = msgspec.json.Encoder(enc_hook=str)  # orjson refuses a number past 64 bits, which a template takes
TRUTH = {"true": True, "false": False}


def name_and_type(entry: str) -> tuple[str, str | None]:
    """Reads `NAME`, `NAME:number` or `NAME:json`."""
    name, _, kind = entry.rpartition(":")
    return (name, kind) if kind in (NUMBER, JSON) and name else (entry, None)


def kept_value(name: str, raw: Record, formatted: Record) -> Any:
    """Returns a column's value. A formatter need not pass on a column that it leaves as it is."""
    return find(formatted if has(formatted, name) else raw, name)


def as_number(value: Any) -> float | None:
    """Returns the number that a value is or spells, or None. CSV has only text, and tf.Example only lists."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    value = unwrapped(value)
    if isinstance(value, str):
        value = TRUTH.get(value.strip().lower(), spelled_number(value))
    if isinstance(value, Decimal):
        value = float(value)
    return value if isinstance(value, int | float) else None


@dataclass(frozen=True)
class KeptColumns:
    layout: Layout
    own_values: Callable[[Record, Any], Record]  # what a task itself keeps of a record and its example
    check: Callable[[Any, Record], None]  # of an example with its values
    max_record_bytes: int

    def line(self, document: Document, tally: Tally) -> bytes:
        """Returns its line of kept values, or raises `BadRecord`."""
        raw, formatted, example = document.raw, document.columns, document.example
        own = self.own_values(formatted, example)
        named = {
            column.name: own[column.name] if column.name in own else _checked(column, raw, formatted)
            for column in self.layout.kept_columns
        }
        self.check(example, named)
        values = list(named.values())
        messages = [orjson.Fragment(_ANY_JSON.encode(own[MESSAGES]))] if self.layout.keeps_messages else []
        try:
            line = orjson.dumps(values + messages, default=_as_json, option=orjson.OPT_APPEND_NEWLINE)
        except TypeError as error:
            raise BadRecord(Rejection.KEPT_NOT_JSON, str(error.__cause__ or error)) from None
        if self.layout.row_kind.holds_documents and len(line) > _MOST_BYTES_OF_A_DOCUMENT:
            raise too_large(_MOST_BYTES_OF_A_DOCUMENT, "Each chunk stores its document's --keep-columns: keep less")
        if len(line) > self.max_record_bytes:
            raise too_large(self.max_record_bytes)
        if any(value is None for value in values):
            tally.note(Note.NO_KEPT_VALUE)
        return line


def values_hash(layout: Layout, document: Document, ignored: Container[str]) -> int:
    """Hashes its payloads. In kept values, the order of an object's keys does not count, and 1.0 is 1."""
    parts = dict(document.payloads)
    values = zip(layout.kept_columns, orjson.loads(parts.pop(KEPT, b"[]")), strict=False)  # messages come last
    named = {each.name: float(value) if each.is_number else value for each, value in values if each.name not in ignored}
    return hash_of(b"".join([spelled(named), *parts.values()]))


def _checked(column: KeptColumn, raw: Record, formatted: Record) -> Any:
    """A number reaches the batch as float32, where a missing or infinite one would spoil a loss."""
    value = kept_value(column.name, raw, formatted)
    if not column.is_number:
        return value
    number = as_number(value)
    if number is not None and abs(number) <= _LARGEST_NUMBER:
        return number
    found = excerpt_of(repr(value)) if isinstance(value, str | float | int) else describe(value)
    remedy = f"Fix the record. Or give --keep-columns {column.name}:{JSON}, which keeps any value but not in the batch"
    raise BadRecord(Rejection.KEPT_NOT_A_NUMBER, f"`{column.name}` is {found}", remedy)


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Decimal):
        return str(value)
    raise TypeError(f"it holds {describe(value)}")

"""`--where`: an SQL condition, which DuckDB evaluates on many records at a time.

A record's fate depends on that record alone. So records are grouped by the types of their values, and one odd value
changes nothing for the others.

Text that spells a number is that number wherever the condition treats it as one. `4,5` has a decimal comma, but `1,234`
could have either kind, and is a bad record. An empty cell and NaN are null, as is `0 / 0`. A float32 is taken for its
shortest decimal, so 0.7 in such a column passes `>= 0.7`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from beam_jobs.bad_records import BadRecord, Dropped, bad_encoding
from beam_jobs.columns import find, unwrapped
from beam_jobs.curation.where.syntax import connect, first_line, parse
from beam_jobs.document import Document
from shard_format import UsageError
from shard_format.reasons import Drop, Rejection

_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", re.ASCII)
_INTEGER = re.compile(r"\s*[-+]?\d{1,38}\s*", re.ASCII)
_IN_GROUPS = re.compile(r"[-+]?[0-9]{1,3}([ \u00a0\u202f][0-9]{3})+([.,][0-9]+)?")
_WITH_COMMAS = {
    re.compile(r"[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][-+]?\d+)?", re.ASCII): {ord("."): "", ord(","): "."},
    re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", re.ASCII): {ord(","): ""},
}
_FAILURES = (duckdb.Error, pa.ArrowException, UnicodeError, OverflowError, TypeError)
_LONGEST_VALUE_SHOWN = 40
_LARGEST_FLOAT32 = 1 << 24  # of those that need not be whole numbers
_MOST_DIGITS_MEANT = 11

Verdict = Dropped | BadRecord | None


class Condition:
    def __init__(self, text: str, terms: Sequence[int] | None = None) -> None:
        """Raises `UsageError` unless the text is one condition, which does nothing but test the record.

        With `terms`, it is only those of the conditions between its outermost ANDs.
        """
        self._database = connect()
        self._parsed = parse(self._database, text, terms)
        self.columns, self.columns_by_term = self._parsed.columns, self._parsed.columns_by_term

    def judge(self, documents: list[Document]) -> None:
        """A column that a formatter has not passed on is tested as it was read."""
        records = [each.columns if each.columns is each.raw else each.raw | each.columns for each in documents]
        for document, verdict in zip(documents, self.verdicts(records), strict=True):
            document.problem = verdict

    def verdicts(self, records: Sequence[dict[str, Any]]) -> list[Verdict]:
        """Returns None for each record of which the condition is true. As in SQL, null is not true."""
        verdicts: list[Verdict] = [None] * len(records)
        by_types: dict[tuple[type, ...], dict[int, tuple[Any, ...]]] = defaultdict(dict)
        for number, record in enumerate(records):
            try:
                values = self._values(record)
            except BadRecord as bad:
                verdicts[number] = bad
                continue
            by_types[tuple(map(type, values))][number] = values
        for rows in by_types.values():
            for number, verdict in zip(rows, self._evaluate(list(rows.values())), strict=True):
                verdicts[number] = verdict
        return verdicts

    def check(self, records: Sequence[dict[str, Any]]) -> None:
        """Raises `UsageError` if the condition can be evaluated on none of these records that have its columns."""
        whole = [record for record in records if self._has_every_column(record)]
        verdicts = self.verdicts(whole or records)
        failures = [verdict for verdict in verdicts if isinstance(verdict, BadRecord)]
        if failures and len(failures) == len(verdicts) and failures[0].reason is Rejection.CONDITION_FAILED:
            raise UsageError(f"{failures[0].cause}. {failures[0].remedy}.")

    def _has_every_column(self, record: dict[str, Any]) -> bool:
        with suppress(BadRecord):
            return all(value is not None for value in self._values(record))
        return False

    def _values(self, record: dict[str, Any]) -> tuple[Any, ...]:
        return tuple([self._value(name, find(record, name)) for name in self.columns])

    def _value(self, name: str, value: Any) -> Any:
        """Returns a number as its file meant it."""
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if name in self._parsed.numeric_columns:
            value = _as_number(unwrapped(value), name)
        if type(value) is not float:
            return Decimal(value) if type(value) is int and value.bit_length() > 63 else value
        if value != value:  # NaN is how pandas writes null, and DuckDB sorts it above all
            return None
        if _is_a_widened_float32(value) and abs(value) not in self._parsed.numbers:
            return float(str(np.float32(value)))  # 0.7, and not 0.699999988079071
        return value

    def _evaluate(self, rows: list[tuple[Any, ...]]) -> list[Verdict]:
        """After a failure it halves the rows, until it has the ones that fail alone."""
        try:
            columns = {f"c{number}": _as_column(values) for number, values in enumerate(zip(*rows, strict=True))}
            results = self._database.from_arrow(pa.table(columns)).query("records", self._parsed.query).fetchall()
        except _FAILURES as error:
            has_containers = any(isinstance(value, list | dict) for value in rows[0])
            fails_for_its_types = isinstance(error, duckdb.BinderException) and not has_containers
            if len(rows) == 1 or fails_for_its_types:
                return [self._failure(row, error) for row in rows]
            half = len(rows) // 2
            return self._evaluate(rows[:half]) + self._evaluate(rows[half:])
        verdicts = zip(results, rows, strict=True)
        return [None if is_true else Dropped(Drop.CONDITION, self._shown(row)) for (is_true,), row in verdicts]

    def _failure(self, row: tuple[Any, ...], error: Exception) -> BadRecord:
        texts = [name for name, value in zip(self.columns, row, strict=True) if isinstance(value, str)]
        name = next((name for name in texts if name in self._parsed.numeric_columns), None)
        cause = f"{name} is not a number" if name and isinstance(error, duckdb.BinderException) else first_line(error)
        detail = f"where {self._shown(row)}: {cause}"
        if isinstance(error, UnicodeError):
            return bad_encoding("a column of --where has a bad byte or a lone surrogate")
        remedy = "Fix the condition or the record. TRY_CAST(x AS DOUBLE) turns a value that is not a number into null"
        return BadRecord(Rejection.CONDITION_FAILED, detail, remedy)

    def _shown(self, row: tuple[Any, ...]) -> str:
        return ", ".join(f"{name} is {_shown(value)}" for name, value in zip(self.columns, row, strict=True))


def _is_a_widened_float32(value: float) -> bool:
    """1700000.25 is a float32 too, but has so few digits that it is meant as it stands."""
    is_a_float32 = abs(value) < _LARGEST_FLOAT32 and float(np.float32(value)) == value
    return is_a_float32 and float(f"{value:.{_MOST_DIGITS_MEANT}g}") != value


def _as_number(value: Any, name: str) -> Any:
    """A CSV file has only text, where an empty cell is null."""
    if type(value) is not str:
        return value
    text = value.strip()
    if _IN_GROUPS.fullmatch(text):
        text = "".join(text.split())
    if "," in text:
        text = _without_commas(text, name)
    if _NUMBER.fullmatch(text):
        return int(text) if _INTEGER.fullmatch(text) else float(text)
    return None if text.lower() in ("", "nan") else value


def _without_commas(text: str, name: str) -> str:
    """Reads `4,5`, `1.234,5` and `1,234.5`."""
    readings = {text.translate(table) for form, table in _WITH_COMMAS.items() if form.fullmatch(text)}
    if len(readings) > 1:
        remedy = (
            f"""For a decimal comma, test TRY_CAST(replace("{name}", ',', '.') AS DOUBLE). """
            f"""For thousands, test TRY_CAST(replace("{name}", ',', '') AS DOUBLE)"""
        )
        raise BadRecord(Rejection.CONDITION_FAILED, f"{name} is {text}, whose comma can be read in two ways", remedy)
    return readings.pop() if readings else text


def _as_column(values: tuple[Any, ...]) -> Any:
    """Arrow takes only lists and objects of one shape. Of others, a condition can still see the length."""
    try:
        return pa.array(values)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        if len(values) > 1:
            raise
        (value,) = values
        as_text = partial(json.dumps, default=str)
        return pa.array([list(map(as_text, value)) if isinstance(value, list) else as_text(value)])


def _shown(value: Any) -> str:
    if value is None:
        return "null"
    text = repr(value[: _LONGEST_VALUE_SHOWN + 1] if isinstance(value, str | list) else value)
    return text if len(text) <= _LONGEST_VALUE_SHOWN else text[:_LONGEST_VALUE_SHOWN] + "…"

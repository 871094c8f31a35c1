"""Hashes of a record from before its formatter, which a removal does not run, and another recipe may lack."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.hashes import as_raw, hash_of
from beam_jobs.sources.columns import Record, spelled

_LONGEST_LABEL = 16


@dataclass(frozen=True)
class RawHasher:
    content_of: Callable[[Record], bytes]  # as the task would take it with no formatter
    id_column: str | None
    tested_columns: Collection[str]  # by --where

    def __call__(self, record: Any) -> tuple[int, ...]:
        """Returns the hash of the whole record, and then that of its example if the task can read one.

        Copies may differ in their ids, and in the scores and labels for which --where drops one and keeps another.
        """
        if not isinstance(record, dict):
            return ()
        content = b""
        with suppress(BadRecord, Dropped):
            content = self.content_of(record)
        whole = hash_of(content + spelled(self._rest(record, "")))
        return (whole, as_raw(hash_of(content))) if content else (whole,)

    def _rest(self, record: Record, prefix: str) -> Record:
        rest = {}
        for key, value in record.items():
            name = f"{prefix}{key}"
            is_a_label = isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_LABEL)
            if value is not None and name != self.id_column and not (is_a_label and name in self.tested_columns):
                rest[key] = self._rest(value, f"{name}.") if isinstance(value, dict) else value
        return rest


@dataclass(frozen=True)
class EarlierReading:
    """A dataset of 0.2 knows a chat's side of the holdout, and whether it was removed, by what 0.2 read of it."""

    extract: Callable[[Record], tuple[Any, str | bytes, int]]
    content_of: Callable[[Any], bytes]

    def __call__(self, record: Record, example: Any, content: str | bytes) -> tuple[Any, str | bytes, tuple[int, ...]]:
        """Returns the example and its content as they were then, with its hash if that is another."""
        with suppress(BadRecord, Dropped):
            earlier, earlier_content, _ = self.extract(record)
            if earlier != example:
                return earlier, earlier_content, (hash_of(self.content_of(earlier)),)
        return example, content, ()

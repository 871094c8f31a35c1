"""Hashes of a record from before its formatter and stages, which a removal does not run."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.document import Extractor
from beam_jobs.hashes import as_raw, hash_of
from beam_jobs.sources.columns import Record, spelled

_LONGEST_LABEL = 16


@dataclass(frozen=True)
class RawHasher:
    extractor: Extractor  # as the task would take it with no formatter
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
            content = self.extractor(record)[0].content()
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

"""`FILE:N`, by which a user names a record. If several files have had the path, as logs do, it is `FILE:N@2`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, Self

from beam_jobs.snapshots.search.lookup import Located, Lookup
from shard_format import UsageError
from shard_format.io import storage
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import InputEntry

_NAME = re.compile(r"(.+):(\d+)(?:@([1-9]\d*))?", re.DOTALL)


class RecordName(NamedTuple):
    file: str
    number: int  # from 1
    which: int | None = None  # of the records that have this name, from 1, in the order of the inputs table

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (parts := _NAME.fullmatch(text)):
            raise UsageError(f"--record is a file and a record's number from 1, such as a.jsonl:7, not {text}.")
        return cls(parts[1], int(parts[2]), int(parts[3]) if parts[3] else None)

    @classmethod
    def of(cls, record: Located) -> Self:
        name, snapshot = cls(*record.source[:2]), record.block.main
        candidates = name._candidates(snapshot) if name.file in _reused_paths(snapshot) else []
        if len(candidates) < 2:
            return name
        which = next(n for n, own in enumerate(candidates, 1) if record.key in (each.key for each in own))
        return name._replace(which=which)

    def __str__(self) -> str:
        return f"{self.file}:{self.number}" + (f"@{self.which}" if self.which else "")

    def found_in(self, snapshot: Snapshot) -> list[Located]:
        """Returns all that the record gave. Raises unless the name is of exactly one."""
        records = self._candidates(snapshot)
        if (self.which or 1) > len(records):
            raise UsageError(
                f"{snapshot.root} has no record {str(self).rpartition(':')[2]} of {self.file}. Nothing was removed. "
                "Give the file and number as `trace` or `find` prints them, and --snapshot if the file has since been "
                "replaced or undone."
            )
        if len(records) > 1 and not self.which:
            raise UsageError(
                f"{len(records):,} files have had the path {self.file} and a record {self.number}. Nothing was "
                f"removed. Give the --record that `tokenmill find` prints, such as {self._replace(which=2)}."
            )
        return records[(self.which or 1) - 1]

    def _candidates(self, snapshot: Snapshot) -> list[list[Located]]:
        lookup = Lookup(snapshot)
        stored = self.file if self.file.startswith("<") else storage.locate(self.file)  # a user's own have no path
        found = _by_source(lookup.rejected(stored, self.number)) | _by_source(lookup.by_record(stored, self.number))
        return sorted(found.values(), key=lambda own: min((each.block.first_line, each.place) for each in own))


def _source_of(line: InputEntry) -> object:
    """A re-chunked dataset may have read one file's records from several shards, but all of one unit."""
    return line.piece.made_by if line.origins else line.piece.key


def _by_source(records: Iterable[Located]) -> dict[object, list[Located]]:
    grouped: dict[object, list[Located]] = defaultdict(list)
    for each in records:
        grouped[_source_of(each.record.line), each.place.record].append(each)
    return grouped


@lru_cache(maxsize=1)
def _reused_paths(snapshot: Snapshot) -> set[str]:
    beginnings = defaultdict(set)
    for line in snapshot.inputs:
        for number, (path, start) in enumerate(line.first_sources):
            if start == 0 and not line.is_replaced:
                beginnings[path].add((_source_of(line), number))
    return {path for path, own in beginnings.items() if len(own) > 1}

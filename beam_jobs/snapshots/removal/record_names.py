"""`FILE:N`, by which a user names a record. If several files have had the path, as logs do, `@TAG` says which."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import starmap
from typing import NamedTuple, Self

from beam_jobs.snapshots.search.lookup import Located, Lookup
from shard_format import UsageError
from shard_format.io import storage
from shard_format.io.stored_json import digest
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import ORIGIN_BITS, InputEntry

_NAME = re.compile(r"(.+):(\d+)(?:@(\w+))?", re.DOTALL)
_TAG_LENGTH = 8


class RecordName(NamedTuple):
    file: str
    number: int  # from 1
    tag: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (parts := _NAME.fullmatch(text)):
            raise UsageError(f"--record is a file and a record's number from 1, such as a.jsonl:7, not {text}.")
        return cls(parts[1], int(parts[2]), parts[3])

    @classmethod
    def of(cls, record: Located) -> Self:
        file, number, *_ = record.source
        return cls(file, number, _tag_of(record) if file in _reused_paths(record.block.main) else None)

    @property
    def _in_file(self) -> str:
        return f"{self.number}@{self.tag}" if self.tag else str(self.number)

    def __str__(self) -> str:
        return f"{self.file}:{self._in_file}"

    def found_in(self, snapshot: Snapshot) -> list[Located]:
        """Returns all that the record gave. Raises unless the name is of exactly one."""
        lookup = Lookup(snapshot)
        stored = self.file if self.file.startswith("<") else storage.locate(self.file)  # a user's own have no path
        found = _by_tag(lookup.by_record(stored, self.number))
        if not found or stored in _reused_paths(snapshot):
            found = _by_tag(lookup.rejected(stored, self.number)) | found
        tags = [tag for tag in found if self.tag in (None, tag)]
        if not tags:
            raise UsageError(
                f"{snapshot.root} has no record {self._in_file} of {self.file}. Nothing was removed. Give the file and "
                "number as `trace` or `find` prints them, and --snapshot if the file has since been replaced or undone."
            )
        if len(tags) > 1:
            raise UsageError(
                f"Several files have had the path {self.file}. Nothing was removed. Give the --record that "
                f"`tokenmill find` prints, which ends in one of: {', '.join(f'@{tag}' for tag in tags)}."
            )
        return found[tags[0]]


def _tag(line: InputEntry, origin: int) -> str:
    """A re-chunked dataset may have read one file's records from several shards, but all of one unit."""
    return digest([line.piece.made_by, origin] if line.origins else line.piece.key, _TAG_LENGTH)


def _tag_of(record: Located) -> str:
    return _tag(record.record.line, record.place.record >> ORIGIN_BITS)


def _by_tag(records: Iterable[Located]) -> dict[str, list[Located]]:
    grouped = defaultdict(list)
    for each in records:
        grouped[_tag_of(each)].append(each)
    return grouped


@lru_cache(maxsize=1)
def _reused_paths(snapshot: Snapshot) -> set[str]:
    beginnings = defaultdict(list)
    for line in snapshot.inputs:
        for origin, (path, start) in enumerate(line.first_sources):
            if start == 0 and not line.is_replaced:
                beginnings[path].append((line, origin))
    return {path for path, own in beginnings.items() if len(own) > 1 and len(set(starmap(_tag, own))) > 1}

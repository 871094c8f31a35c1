"""A snapshot's dropped records, each with its file and number, and a duplicate with the record that was kept."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from shard_format.errors import DatasetError
from shard_format.reasons import Drop
from shard_format.rows.places import Place
from shard_format.snapshot import Snapshot
from shard_format.tables import attachments
from shard_format.tables.attachments import DroppedRecord, Kind, Match, RecordId, attachments_of_kind
from shard_format.tables.inputs import InputEntry

_FIRST_BATCH = 64  # small, so that the first lines come at once
_LARGEST_BATCH = 1 << 17


class SourceRecord(NamedTuple):
    file: str
    record: int  # from 1
    part: int  # which of the records that the formatter gave for it, from 0
    id: RecordId | None


class InputRecord(NamedTuple):
    """A record, by the line of the inputs table that read it."""

    line: InputEntry
    position: int  # in that line's piece
    part: int
    id: RecordId | None

    @classmethod
    def at(cls, split: Snapshot, first_line: int, place: Place, its_id: RecordId | None = None) -> "InputRecord":
        return cls(split.inputs[first_line + place.piece], place.record, place.part, its_id)

    @property
    def source(self) -> SourceRecord:
        return SourceRecord(*self.line.origin(self.position), self.part, self.id)

    @property
    def id_in_file(self) -> tuple[str, str]:
        """What it shares with its other versions, if it has an id."""
        return self.line.piece.id_scope(self.position), str(self.id)


class Listed(NamedTuple):
    record: InputRecord
    drop: DroppedRecord
    kept: InputRecord | None = None


@dataclass(frozen=True)
class DropLists:
    snapshot: Snapshot

    def all(self, is_wanted: Callable[[str], bool] = lambda stage: True) -> Iterator[Listed]:
        """Yields the drops in the order of the input, and then the holdout's own.

        It passes over the units in which no wanted stage dropped anything.
        """
        for split in self.snapshot.splits():
            for first, lines in split.units():
                if any(is_wanted(stage) for line in lines for stage, _ in line.dropped):
                    for attachment in attachments_of_kind(lines[0].attachments, Kind.DROPS):
                        for drop in attachments.load_drops(split.root, [attachment]):
                            if drop.reason != Drop.READ_AGAIN:
                                yield Listed(InputRecord.at(split, first, drop.place, drop.id), drop.without_text())

    def with_matches(self, drops: Iterable[Listed]) -> Iterator[Listed]:
        """Adds the kept record to each duplicate. It takes many at a time, so that a file is seldom read twice."""
        waiting = iter(drops)
        size = _FIRST_BATCH
        while batch := list(islice(waiting, size)):
            by_block: dict[tuple[str, int], set[Match]] = defaultdict(set)
            for match in filter(None, (listed.drop.match for listed in batch)):
                by_block[match.unit, match.block].add(match)
            kept: dict[Match | None, InputRecord] = {}
            for (unit, block), matches in by_block.items():
                kept.update(self._kept_in(unit, block, matches))
            yield from (listed._replace(kept=kept.get(listed.drop.match)) for listed in batch)
            size = min(4 * size, _LARGEST_BATCH)

    @property
    def unlisted(self) -> int:
        """The dropped records that a release with no lists counted."""
        splits = self.snapshot.splits()
        counted = sum(split.manifest.counts.dropped_by_stage().total() for split in splits)
        return counted - sum(count for split in splits for line in split.inputs for _, count in line.dropped)

    def first_line_of(self, unit: str) -> int:
        """Returns the first line of the unit that a duplicate's match names."""
        if unit not in self._first_lines:
            raise DatasetError(f"{self.snapshot.root} is damaged: a duplicate's match is in a unit that it lacks.")
        return self._first_lines[unit]

    def _kept_in(self, unit: str, block: int, matches: set[Match]) -> Iterator[tuple[Match, InputRecord]]:
        first = self.first_line_of(unit)
        ids: dict[Place, RecordId] = {}
        for split in self.snapshot.splits():
            own = attachments_of_kind(split.inputs[first].attachments, Kind.IDS, block)
            ids |= attachments.load_ids(split.root, own)
        for match in matches:
            yield match, InputRecord.at(self.snapshot, first, match.place, ids.get(match.place))

    @cached_property
    def _first_lines(self) -> dict[str, int]:
        """Each unit's first line of the inputs table, by its key in the first pass."""
        return {
            each.unit: number
            for number, line in enumerate(self.snapshot.inputs)
            for each in attachments_of_kind(line.attachments, Kind.SIGNATURES)
        }

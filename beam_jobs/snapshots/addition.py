"""Adds up a run's receipts into what it adds to one split of a dataset."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from beam_jobs.block import Revival, Unit
from beam_jobs.output.receipts import Receipt
from beam_jobs.output.rejects import BadRecordBudget, PlacedReject
from beam_jobs.snapshots.tables import NextTables
from beam_jobs.sources.formats import prepared
from beam_jobs.sources.formats.table import starts_mid_file
from shard_format import DataError
from shard_format.reasons import StageName, from_stage_on
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import InputEntry, Piece
from shard_format.tally import Count, Group, Tally, is_usage

_MOST_COUNTS = 10_000
_FEWEST_TO_WARN_OF = 5


class Addition:
    def __init__(self, tables: NextTables, budget: BadRecordBudget) -> None:
        self.tables = tables
        self.tally = Tally()
        self.rejects: list[PlacedReject] = []
        self._budget = budget
        self._lines_so_far = 0  # of the file that was added last
        self._hashes_so_far: list[str | None] = []  # of that file's pieces
        self._contents: set[int] = set()
        self._judged = self._low_quality = 0  # of that file's records

    def add_unit(self, unit: Unit, receipts: list[Receipt]) -> list[InputEntry]:
        """Adds a unit's pieces, shards, counts and rejects, and returns its lines. Units come in the plan's order."""
        lines = self._lines(unit, receipts)
        if unit.revival and self.tables.base:
            lines = list(_as_second_reading(lines, unit.revival, self.tables.base))
        else:
            for line in lines:
                self._count_if_repeated(line.piece, line.content)
        self.tables.add_unit(lines, [(each.block, each.shard) for each in receipts if each.shard])
        for receipt in receipts:
            self.tally.update(_without_the_files_counts(receipt.tally) if unit.revival else receipt.tally)
            if len(self.tally) > _MOST_COUNTS:
                self.tally = self.tally.bounded()
            for reject in receipt.rejects:
                self.rejects.append(
                    self._budget.place(reject, lines[reject.piece].piece, lines[reject.piece].first_record)
                )
        return lines

    def check(self, *, must_have_rows: bool) -> None:
        """Raises if any record is not accounted for, or if nothing was kept."""
        read = self.tally[Count.RECORDS_READ]
        if read != self.tally.records_accounted_for:
            raise AssertionError(f"The records read are not those kept, dropped and rejected: {self.tally.stored()}")
        if must_have_rows and not self.tally[Count.ROWS]:
            lost = self.tally.group(Group.DROPPED) | self.tally.group(Group.REJECTED)
            reasons = [f"  {count:,}: {reason}" for reason, count in lost.items()]
            reasons += [f"  no record in {name}" for name in self.tally.bounded().group(Group.NO_RECORD)]
            raise DataError(f"None of the {read:,} records read was kept, so there is no dataset.", *reasons)

    def _lines(self, unit: Unit, receipts: list[Receipt]) -> list[InputEntry]:
        """Returns a line of the inputs table for each piece. Only now is the first line of a byte range known."""
        totals = np.zeros((len(unit.pieces), 3), np.int64)
        for receipt in receipts:
            for counts in receipt.pieces:
                totals[counts.piece] += (counts.positions, counts.records_kept, counts.tokens)
        contents = {piece: content for receipt in receipts for piece, content in receipt.contents}
        algorithms = min(receipt.algorithms for receipt in receipts)
        dropped: dict[int, Counter[str]] = defaultdict(Counter)
        for piece_number, stage, count in (entry for receipt in receipts for entry in receipt.dropped):
            dropped[piece_number][stage] += count
        rejected = Counter(reject.piece for receipt in receipts for reject in receipt.rejects)
        attachments = tuple(each for receipt in receipts for each in receipt.attachments)
        lines = []
        for number, (positions, records_kept, tokens) in enumerate(totals.tolist()):
            piece = unit.pieces[number]
            first_record = self._lines_so_far if starts_mid_file(piece) else 0
            self._lines_so_far = first_record + positions
            names_first_sources = piece.format == prepared.FORMAT and algorithms > 1
            lines.append(
                InputEntry(
                    piece=piece,
                    unit=unit.key,
                    limits=unit.limits,
                    first_record=first_record,
                    records_kept=records_kept,
                    tokens=tokens,
                    content=contents.get(number),
                    algorithms=algorithms,
                    origins=prepared.first_sources(piece) if names_first_sources else (),
                    dropped=tuple(sorted(dropped.pop(number, {}).items())),
                    rejected=rejected[number],
                    attachments=attachments if number == 0 else (),
                )
            )
        return lines

    def note_if_mostly_low_quality(self, in_each_split: Sequence[InputEntry], funnel: Sequence[str]) -> None:
        """At a file's last piece, notes the file if the quality rules dropped most of the records that they saw."""
        for line in in_each_split:
            dropped = dict(line.dropped)
            self._low_quality += dropped.get(StageName.QUALITY, 0)
            self._judged += line.records_kept + sum(
                dropped.get(stage, 0) for stage in from_stage_on(StageName.QUALITY, funnel)
            )
        if line.piece.hashed_bytes[1] < line.piece.size:
            return
        if self._low_quality >= _FEWEST_TO_WARN_OF and self._low_quality > self._judged / 2:
            self.tally.mark(Group.MOSTLY_LOW_QUALITY, line.piece.path)
        self._judged = self._low_quality = 0

    def _count_if_repeated(self, piece: Piece, content: str | None) -> None:
        """At a file's last piece, counts the file if an earlier one of this run had the same bytes."""
        self._hashes_so_far.append(content)
        if piece.hashed_bytes[1] < piece.size:
            return
        hashes, self._hashes_so_far = tuple(self._hashes_so_far), []
        if all(hashes) and piece.size > 0:
            if hash(hashes) in self._contents:
                self.tally[Count.FILES_REPEATED] += 1
            self._contents.add(hash(hashes))


def _as_second_reading(lines: list[InputEntry], revival: Revival, base: Snapshot) -> Iterator[InputEntry]:
    """Each line names its piece as the first reading did, wherever the file is now, so that the two go together."""
    for number, (line, piece) in enumerate(zip(lines, revival.pieces, strict=True)):
        first = base.inputs[revival.first_line + piece]
        places = (revival.places,) if number == 0 and not base.manifest.split else ()
        yield msgspec.structs.replace(
            line,
            piece=first.piece,
            first_record=first.first_record,
            content=first.content,
            is_second_reading=True,
            attachments=(*line.attachments, *places),
        )


def _without_the_files_counts(tally: dict[str, int]) -> dict[str, int]:
    """Leaves out what the first reading has counted, and what stays counted."""
    counted = (Count.RECORDS_ADDED, Count.CONTENT_BYTES)
    return {key: count for key, count in tally.items() if key not in counted and not is_usage(key)}

"""What flows through the pipeline: work units, and the blocks of records that they are read into.

Unit → ExampleBlock → ChunkBlock → RowBlock → a shard
  read       tokenize         pack       write
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, fields, replace
from itertools import compress
from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from beam_jobs.bad_records import BadRecord
from beam_jobs.hashes import Hashes
from shard_format.arithmetic import Array
from shard_format.manifest import HOLDOUT
from shard_format.reasons import Drop, cause_without_text
from shard_format.rows.layout import NO_TOKEN, PARTS, SEGMENT, Chunks
from shard_format.tables.attachments import Attachment, DroppedRecord, Place, RecordId
from shard_format.tables.inputs import BlockLimits, Piece
from shard_format.tally import Count, Group, Tally

Next = TypeVar("Next", bound="Block")


class Revival(msgspec.Struct, frozen=True):
    """Makes a unit a second reading of some records of an earlier one: see `snapshots/corrections/orphans.py`."""

    first_line: int  # of the earlier unit, in the inputs table
    pieces: tuple[int, ...]  # the number that each of this unit's pieces has there
    places: Attachment  # the records to read, by this unit's numbers


class Unit(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one worker reads in one go: some whole files, or a range of a large one."""

    key: str  # a hash of the job's fingerprint, the limits and the pieces, so no other work's receipts can match
    pieces: tuple[Piece, ...]
    limits: BlockLimits = msgspec.field(name="cutting")  # its stored name
    first_pass: tuple[Attachment, ...] | None = None  # its signatures and verdicts, once it has been deduplicated
    revival: Revival | None = None


@dataclass(frozen=True)
class Origin:
    """The job that a block belongs to. It travels with every block and receipt, as far as the commit."""

    fingerprint: str
    root: str
    gathering: str  # a hash of the settings that turn records into examples
    plan: str | None = None  # the file that lists all the run's units; None for records from a user's own pipeline


@dataclass(frozen=True)
class Reject:
    """A record that could not be used, by its piece of the unit and its position there."""

    piece: int
    record: int
    cause: str
    remedy: str

    @property
    def place(self) -> tuple[int, int]:
        return self.piece, self.record

    def without_text(self) -> "Reject":
        """Returns it as it may be stored."""
        return replace(self, cause=cause_without_text(self.cause))


@dataclass(kw_only=True)
class Block:
    """Consecutive records of one unit. Those of each split are packed together, and become one shard."""

    origin: Origin
    unit: str
    number: int  # in the unit
    split: str
    pieces: tuple[Piece, ...]
    is_last: bool = False
    is_finished: bool = False  # an earlier run wrote it, and it passes only to bring its plan to the commit
    positions: dict[int, int] = field(default_factory=dict)  # lines or records in each piece that ends here
    contents: dict[int, str] = field(default_factory=dict)  # the hash of each of those
    tally: Tally = field(default_factory=Tally)
    rejects: list[Reject] = field(default_factory=list)
    drops: list[DroppedRecord] = field(default_factory=list)
    ids: dict[Place, RecordId] = field(default_factory=dict)
    kept: dict[Place, bytes] = field(default_factory=dict)  # each example's line of kept values
    first_pass: tuple[Attachment, ...] | None = None  # its share of its unit's
    hashes: Hashes | None = None  # of the examples that reached the tokenizer
    moved: set[int] = field(
        default_factory=set
    )  # its lots that are on the other side: see `snapshots/corrections/sides.py`

    def copy(self, **changes: Any) -> Self:
        """Returns a block that a stage may count in. Beam requires that the given one is left as it was."""
        return replace(self, tally=self.tally.copy(), rejects=list(self.rejects), drops=list(self.drops), **changes)

    def piece_of(self, place: Place) -> Piece:
        return self.pieces[place[0] % PARTS]

    def drop(self, dropped: DroppedRecord) -> None:
        self.tally.drop(dropped.reason)
        for benchmark in {hit.benchmark for hit in dropped.hits}:
            self.tally.add(Group.HITS, benchmark)
        self.drops.append(msgspec.structs.replace(dropped, id=self.ids.get(dropped.place)))

    def reject(self, piece: int, record: int, bad: BadRecord) -> None:
        self.tally.reject(bad.reason)
        self.rejects.append(Reject(piece % PARTS, record, bad.cause, bad.remedy))

    def becomes(self, kind: type[Next], **contents: Any) -> Next:
        """Returns the same block at its next stage, with new contents."""
        common = {each.name: getattr(self, each.name) for each in fields(Block)}
        return kind(**common, **contents)


@dataclass(kw_only=True)
class ExampleBlock(Block):
    """Before tokenizing. An example is what the task took from a record, such as a text or a chat."""

    examples: list[Any] = field(default_factory=list)
    example_pieces: list[int] = field(default_factory=list)
    example_records: list[int] = field(default_factory=list)
    held_out: set[Place] = field(default_factory=set)  # these are still in the main split's block
    lots: dict[Place, int] = field(default_factory=dict)  # which decided that
    essences: dict[Place, int] = field(default_factory=dict)  # those that are known so far: see `hashes.py`
    raw_hashes: dict[Place, tuple[int, ...]] = field(default_factory=dict)  # from before the formatter
    as_read_by_0_2: dict[Place, Any] = field(default_factory=dict)  # the examples that were others then
    is_filtered: bool = False

    def place_of(self, example: int) -> Place:
        return self.example_pieces[example], self.example_records[example]

    def places(self) -> list[Place]:
        return list(zip(self.example_pieces, self.example_records, strict=True))

    def only(self, are_chosen: list[bool], **changes: Any) -> Self:
        """Returns a copy with some of the examples."""
        return self.copy(
            examples=list(compress(self.examples, are_chosen)),
            example_pieces=list(compress(self.example_pieces, are_chosen)),
            example_records=list(compress(self.example_records, are_chosen)),
            **changes,
        )

    def without(self, verdicts: Iterable[DroppedRecord]) -> Self:
        """Returns a copy in which these examples have been dropped."""
        by_place = {verdict.place: verdict for verdict in verdicts}
        places = self.places()
        block = self.only([place not in by_place for place in places])
        for place in filter(by_place.__contains__, places):
            block.drop(by_place[place])
        return block

    def with_moved(self, lots: Container[int]) -> Self:
        """Returns the block with the examples that have these lots on the other side of the holdout."""
        moved = {place: lot for place, lot in self.lots.items() if lot in lots}
        return replace(self, held_out=self.held_out ^ moved.keys(), moved=set(moved.values()))

    def by_split(self) -> tuple[Self, Self]:
        """Returns the main block and the held-out one. The main split has read every record, and dropped those."""
        are_held_out = [place in self.held_out for place in self.places()]
        main = self.only([not is_held_out for is_held_out in are_held_out], held_out=set())
        main.tally.drop(Drop.HELD_OUT.value, sum(are_held_out))
        held_out = self.only(are_held_out, held_out=set(), split=HOLDOUT, first_pass=None, moved=set())
        return main, replace(held_out, tally=Tally({Count.RECORDS_READ: sum(are_held_out)}), rejects=[], drops=[])

    def drop_example(self, example: int, reason: str) -> None:
        self.drop(DroppedRecord(*self.place_of(example), str(reason)))

    def reject_example(self, example: int, bad: BadRecord) -> None:
        self.reject(*self.place_of(example), bad)

    def note_lengths(self, lengths: Array, row_length: int) -> None:
        """Counts the examples by their length in tokens, and what does not fit a row."""
        _, exponents = np.frexp(np.maximum(lengths, 1) - 1)  # of the smallest power of two that holds each length
        for exponent, count in enumerate(np.bincount(exponents).tolist()):
            if count:
                self.tally[Group.LENGTHS.key(1 << exponent)] += count
        excess = np.maximum(lengths - row_length, 0)
        self.tally[Count.EXAMPLES_OVER_LENGTH] += int(np.count_nonzero(excess))
        self.tally[Count.TOKENS_OVER_LENGTH] += int(excess.sum())

    def segments(self, examples: Array, lengths: Array) -> Array:
        """Returns a segment of each length, which names its example's record and has no next token."""
        segments = np.zeros(len(examples), SEGMENT)
        segments["length"] = lengths
        segments["next"] = NO_TOKEN
        segments["piece"] = np.array(self.example_pieces, np.int64)[examples]
        segments["record"] = np.array(self.example_records, np.int64)[examples]
        return segments


@dataclass(kw_only=True)
class ChunkBlock(Block):
    """After tokenizing: segments that each fit a row."""

    chunks: Chunks


@dataclass(kw_only=True)
class RowBlock(ChunkBlock):
    """After packing: row r holds the segments `bounds[r]` to `bounds[r + 1]`."""

    bounds: Array

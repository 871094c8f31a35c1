"""What flows through the pipeline: work units, and the blocks of records that they are read into.

Unit → DocumentBlock → ChunkBlock → RowBlock → a shard
  read        tokenize         pack       write
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.corpus.survey import Surveyed, numbers_in
from beam_jobs.document import Document
from beam_jobs.hashes import Hashes
from beam_jobs.input_images import InputImage
from shard_format.arithmetic import Array
from shard_format.manifest import HOLDOUT
from shard_format.reasons import Drop, cause_without_text, stage_of
from shard_format.rows.payloads.images import StoredImage
from shard_format.rows.places import Place, packed
from shard_format.rows.segments import NO_TOKEN, SEGMENT, Chunks
from shard_format.tables.attachments import Attachment, DroppedRecord, RecordId, valid_text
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

    @property
    def full_block_bytes(self) -> int:
        """It is above the size that units are planned for, so that most are one block."""
        return self.limits.block_bytes * 3 // 2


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
    first_pass: tuple[Attachment, ...] | None = None  # its share of its unit's
    moved: set[int] = field(default_factory=set)  # its lots that are on the other side: see `old_versions.py`
    surveyed: dict[Place, Surveyed] = field(default_factory=dict)  # only in a corpus
    # These are of the documents that reached the tokenizer.
    hashes: Hashes | None = None
    ids: dict[Place, RecordId] = field(default_factory=dict)
    payloads: dict[str, dict[Place, bytes]] = field(default_factory=dict)  # by the payload's name
    images: dict[bytes, InputImage] = field(default_factory=dict)  # by their hashes

    def copy(self, **changes: Any) -> Self:
        """Returns a block that a step may count in. Beam requires that the given one is left as it was."""
        own: dict[str, Any] = {
            "rejects": list(self.rejects),
            "drops": list(self.drops),
            "surveyed": dict(self.surveyed),
        }
        return replace(self, tally=self.tally.copy(), **own | changes)

    def set_aside(self, document: Document, problem: Dropped | BadRecord) -> None:
        """Lists and counts a document that gives no segment."""
        place = document.place
        if isinstance(problem, BadRecord):
            self.tally.reject(problem.reason)
            self.rejects.append(Reject(place.piece, place.record, problem.cause, problem.remedy))
            self._survey_lost(document, Group.REJECTED)
        else:
            detail = valid_text(problem.detail)
            dropped = DroppedRecord(*place.packed, str(problem.reason), document.id, detail, hits=problem.hits)
            self._drop(document, dropped)

    def _survey_lost(self, document: Document, stage: str) -> None:
        if document.text_bytes is not None:
            self.tally.add(Group.TEXT_LOST, stage, document.text_bytes)
            numbers = numbers_in(document.columns) | document.measures
            self.surveyed.setdefault(document.place, Surveyed(False, document.text_bytes, numbers))

    def _drop(self, document: Document, dropped: DroppedRecord) -> None:
        self._survey_lost(document, stage_of(dropped.reason))
        self.tally.drop(dropped.reason)
        for benchmark in {hit.benchmark for hit in dropped.hits}:
            self.tally.add(Group.HITS, benchmark)
        self.drops.append(dropped)

    def image_content(self, image: StoredImage) -> bytes:
        return self.images[image.digest].content()

    def becomes(self, kind: type[Next], **contents: Any) -> Next:
        """Returns the same block at its next step, with new contents."""
        common = {each.name: getattr(self, each.name) for each in fields(Block)}
        return kind(**common, **contents)


@dataclass(kw_only=True)
class DocumentBlock(Block):
    """Before tokenizing. Until `by_split`, the main split's block has the held-out documents too."""

    documents: list[Document] = field(default_factory=list)
    is_curated: bool = False  # the stages have run
    is_filtered: bool = False  # and any duplicates have gone
    counted: Tally = field(default_factory=Tally)  # the stages' own part of its tally

    def places(self) -> list[Place]:
        return [document.place for document in self.documents]

    def only(self, is_wanted: Callable[[Document], object], **changes: Any) -> Self:
        """Returns a copy with some of the documents. The others are not counted as anything."""
        return self.copy(documents=list(filter(is_wanted, self.documents)), **changes)

    def set_aside_marked(self) -> None:
        """Takes out the documents that have a problem."""
        for document in self.documents:
            if document.problem:
                self.set_aside(document, document.problem)
        self.documents = [document for document in self.documents if document.problem is None]

    def survey_kept(self) -> None:
        for each in self.documents:
            if each.text_bytes is not None:
                self.surveyed[each.place] = Surveyed(True, each.text_bytes, each.measures)

    def without(self, verdicts: Iterable[DroppedRecord]) -> Self:
        """Returns a copy in which these documents have been dropped."""
        by_place = {verdict.place: verdict for verdict in verdicts}
        block = self.copy(documents=[])
        for document in self.documents:
            if verdict := by_place.get(document.place):
                block._drop(document, msgspec.structs.replace(verdict, id=document.id))
            else:
                block.documents.append(document)
        return block

    def with_moved(self, lots: Container[int]) -> Self:
        """Returns the block with the documents that have these lots on the other side of the holdout."""
        documents = [
            each.copy(is_held_out=not each.is_held_out) if each.lot in lots else each for each in self.documents
        ]
        moved = {each.lot for each in documents if each.lot is not None and each.lot in lots}
        return replace(self, documents=documents, moved=moved)

    def by_split(self) -> tuple[Self, Self]:
        """Held-out records count as dropped in the main block, so its totals still add up."""
        main = self.only(lambda document: not document.is_held_out)
        held_out = self.only(lambda document: document.is_held_out, split=HOLDOUT, first_pass=None, moved=set())
        count = len(held_out.documents)
        main.tally.drop(Drop.HELD_OUT.value, count)
        return main, replace(held_out, tally=Tally({Count.RECORDS_READ: count}), rejects=[], drops=[])

    def note_lengths(self, lengths: Array, row_length: int) -> None:
        """Counts the examples by their length in tokens, and what does not fit a row."""
        _, exponents = np.frexp(np.maximum(lengths, 1) - 1)  # of the smallest power of two that holds each length
        for exponent, count in enumerate(np.bincount(exponents).tolist()):
            if count:
                self.tally[Group.LENGTHS.key(1 << exponent)] += count
        excess = np.maximum(lengths - row_length, 0)
        self.tally[Count.EXAMPLES_OVER_LENGTH] += int(np.count_nonzero(excess))
        self.tally[Count.TOKENS_OVER_LENGTH] += int(excess.sum())

    def segments(self, owners: Array, lengths: Array) -> Array:
        """Returns a segment of each length, with no next token. `owners` are the numbers of their documents."""
        segments = np.zeros(len(owners), SEGMENT)
        segments["length"] = lengths
        segments["next"] = NO_TOKEN
        segments["piece"], segments["record"] = packed(self.places())[owners].T
        return segments


@dataclass(kw_only=True)
class ChunkBlock(Block):
    """After tokenizing: segments that each fit a row."""

    chunks: Chunks


@dataclass(kw_only=True)
class RowBlock(ChunkBlock):
    """After packing: row r holds the segments `bounds[r]` to `bounds[r + 1]`."""

    bounds: Array

"""Reads a work unit's records, turns them into documents, and gathers those into blocks of bounded size."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.block import Block, DocumentBlock, Origin, Unit
from beam_jobs.columns import describe
from beam_jobs.document import Document
from beam_jobs.input_images import check_all
from beam_jobs.job import MAIN
from beam_jobs.records.block_ends import BlockEnds, NeededPositions
from beam_jobs.records.extraction import Extraction
from beam_jobs.records.formatter import RecordFormatter
from beam_jobs.records.usage import Usage
from beam_jobs.sources.formats import prepared
from beam_jobs.sources.formats.table import check_unchanged, read_piece
from beam_jobs.sources.reading import DroppedBySource, ReadingOf, Records
from shard_format.reasons import Rejection
from shard_format.rows.places import Place
from shard_format.tally import Count, Group, Tally

_BYTES_FOR_EACH_RECORD = 8  # added to each record's size, so that a block of empty records has an end too
_LOOKS_FOR_A_NOTE = 8  # in the course of another worker's block

Pieces = Iterable[Iterable[tuple[int, Any]]]  # each piece's numbered records


class EndOfPiece(NamedTuple):
    piece: int
    positions: int  # its lines or records
    is_empty: bool


Stream = Iterator[Document | EndOfPiece]


def as_documents(pieces: Pieces) -> Stream:
    """Each has only its columns so far, or else its problem."""
    for piece, records in enumerate(pieces):
        position, is_empty = -1, True
        for position, record in records:
            if record is None:  # a blank line
                continue
            is_empty = False
            if isinstance(record, dict):
                problem = record.why if type(record) is DroppedBySource else None
                yield Document(Place(piece, position), record, record, problem)
            elif isinstance(record, BadRecord):
                yield Document(Place(piece, position), {}, {}, record)
            else:
                bad = BadRecord(Rejection.NOT_AN_OBJECT, f"it is {describe(record)}")
                yield Document(Place(piece, position), {}, {}, bad)
        yield EndOfPiece(piece, position + 1, is_empty)


@dataclass(frozen=True)
class Gatherer:
    screen_raw: Callable[[Stream], Stream]  # by the part of --where that tests a record as it was read
    screen_formatted: Callable[[Stream], Stream]
    unless_unwanted: Callable[[Document], Dropped | None]  # by the terms of --where that wait for a stage
    format_record: RecordFormatter | None
    extractions: list[Extraction]  # for each piece
    usage: Usage  # where the extractors note what they use
    enforce_budget: Callable[[Block], None]  # raises if a block has too many bad records

    def blocks(
        self, origin: Origin, unit: Unit, pieces: Pieces, only: Container[Place] | None, ends: BlockEnds | None
    ) -> Iterator[DocumentBlock]:
        """With `only`, all other records are passed over, and not counted. So may be other workers' blocks."""
        full_size = unit.full_block_bytes
        block, records, size = empty_block(origin, unit, 0), 0, 0
        end, next_look = None, 0  # of a block that another worker has gathered
        for document in self.formatted(pieces):
            if isinstance(document, EndOfPiece):
                self._end_piece(block, document)
                continue
            if document.is_added:
                block.tally[Count.RECORDS_ADDED] += 1
            elif document.place >= end if end else size + records * _BYTES_FOR_EACH_RECORD >= full_size:
                if ends:
                    ends.note(block.number, document.place)
                yield self._closed(block, records, size)
                block, records, size = empty_block(origin, unit, block.number + 1), 0, 0
                end, next_look = None, 0
            if ends and not end and size >= next_look:
                end, next_look = ends.pass_over(block.number), size + full_size // _LOOKS_FOR_A_NOTE
            if not end and (only is None or document.place in only):
                records += 1
                size += self._add(block, document)
        block.is_last = True
        yield self._closed(block, records, size)

    def with_checked_images(self, block: DocumentBlock) -> DocumentBlock:
        """It is most of the work, so workers that share a unit do it only for their own blocks."""
        check_all(image for document in block.documents for image in document.example.images())
        for document in block.documents:
            try:
                for image in document.example.images():
                    image.checked()
            except BadRecord as bad:
                document.problem = self.unless_unwanted(document) or bad.with_traceback(None)
                continue
            if (extraction := self.extractions[document.place.piece]).side_waits_for_images:
                extraction.choose_side(document)
        block.set_aside_marked()
        self.enforce_budget(block)
        return block

    def formatted(self, pieces: Pieces) -> Stream:
        """Yields the documents as they are before their task sees them."""
        return self.screen_formatted(self._formatted(self.screen_raw(as_documents(pieces))))

    def _formatted(self, documents: Stream) -> Stream:
        last_place, part = None, 0
        for document in documents:
            if isinstance(document, EndOfPiece):
                yield document
                continue
            place = document.place
            part = part if place == last_place else 0  # a dataset that is read again may have several in one place
            last_place = place
            self.extractions[place.piece].before_formatting(document)
            for result in self._results_of(document) if self.format_record else (document,):
                if part:
                    result.place = Place(place.piece, place.record, part)
                part += 1
                yield result

    def _results_of(self, document: Document) -> list[Document]:
        if document.problem or not self.format_record:
            return [document]
        try:
            results = self.format_record(document.raw)
        except BadRecord as bad:
            return [document.copy(problem=bad.with_traceback(None))]  # which would keep the block alive
        documents = [document.copy(is_added=number > 0) for number in range(len(results))]
        for each, result in zip(documents, results, strict=True):
            if isinstance(result, dict):
                each.columns = result
            else:
                each.problem = result
        return documents

    def _add(self, block: DocumentBlock, document: Document) -> int:
        """Adds a document or sets it aside, and returns the bytes that it takes."""
        extraction, problem = self.extractions[document.place.piece], document.problem
        if self.format_record:
            extraction.take_id(document)
        if problem is None:
            try:
                size = extraction.extract(document, block.tally)
                block.documents.append(document)
                return size
            except (Dropped, BadRecord) as error:
                problem = error.with_traceback(None)
        block.set_aside(document, (isinstance(problem, BadRecord) and self.unless_unwanted(document)) or problem)
        self.enforce_budget(block)
        return 0

    def _end_piece(self, block: DocumentBlock, end: EndOfPiece) -> None:
        piece = block.pieces[end.piece]
        if end.is_empty and piece.stop is None and piece.format != prepared.FORMAT:
            self.usage.tally.add(Group.NO_RECORD, piece.path)
        block.positions[end.piece] = end.positions

    def _closed(self, block: DocumentBlock, records: int, size: int) -> DocumentBlock:
        block.tally.update(self.usage.take())
        block.tally[Count.RECORDS_READ], block.tally[Count.CONTENT_BYTES] = records, size
        return block


def empty_block(origin: Origin, unit: Unit, number: int) -> DocumentBlock:
    first_pass = None if unit.first_pass is None else tuple(each for each in unit.first_pass if each.block == number)
    return DocumentBlock(
        origin=origin, unit=unit.key, number=number, split=MAIN, pieces=unit.pieces, first_pass=first_pass
    )


class UnitReader:
    """Reads the pieces of one unit, and vouches for each block that is made of them."""

    def __init__(
        self, unit: Unit, reading_of: ReadingOf, only: Iterable[Place] | None = None, ends: BlockEnds | None = None
    ) -> None:
        """With `only`, every other record is given as a blank line, and a piece with none of those is not opened."""
        self._wanted: dict[int, set[int]] = {}  # the positions in each piece
        for place in () if only is None else only:
            self._wanted.setdefault(place.piece, set()).add(place.record)
        self._opened = range(len(unit.pieces)) if only is None else self._wanted.keys()
        self._pieces, self._reading_of, self._ends = unit.pieces, reading_of, ends
        self._remarks = Tally()
        self._contents: list[str | None] = []  # the hash of each piece that has been read to its end

    def pieces(self) -> Iterator[Records]:
        return map(self._wanted_records if self._wanted else self._records, range(len(self._pieces)))

    def vouch_for(self, block: Block) -> None:
        """Gives a block the hashes of the pieces that end in it. Raises if the file that is being read has changed.

        Without that check, the block would get a receipt, which a later run would take for the listed file's.
        """
        block.contents = {piece: content for piece in block.positions if (content := self._contents[piece])}
        block.tally.update(self._remarks)
        self._remarks.clear()
        if len(self._contents) in self._opened:
            check_unchanged(self._pieces[len(self._contents)])

    def _records(self, number: int) -> Records:
        piece = self._pieces[number]
        reading = self._reading_of(piece)
        if number in self._wanted:
            reading = replace(reading, positions=self._wanted[number])
        elif self._ends:
            reading = replace(reading, positions=NeededPositions(self._ends, number))
        records = read_piece(piece, reading, self._remarks) if number in self._opened else ()
        self._contents.append((yield from records))

    def _wanted_records(self, number: int) -> Records:
        for position, record in self._records(number):
            yield position, record if position in self._wanted[number] else None

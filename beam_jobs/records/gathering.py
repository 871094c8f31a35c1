"""Turns a work unit's records into documents, and gathers those into blocks of bounded size."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.block import Block, DocumentBlock, Origin, Unit
from beam_jobs.columns import describe
from beam_jobs.document import Document
from beam_jobs.job import MAIN
from beam_jobs.records.extraction import Extraction
from beam_jobs.records.formatter import RecordFormatter
from beam_jobs.records.usage import Usage
from beam_jobs.sources.formats import prepared
from shard_format.reasons import Rejection
from shard_format.rows.places import Place
from shard_format.tally import Count, Group

_BYTES_FOR_EACH_RECORD = 8  # added to each record's size, so that a block of empty records has an end too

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
                yield Document(Place(piece, position), record, record)
            elif isinstance(record, BadRecord):
                yield Document(Place(piece, position), {}, {}, record)
            else:
                yield Document(
                    Place(piece, position), {}, {}, BadRecord(Rejection.NOT_AN_OBJECT, f"it is {describe(record)}")
                )
        yield EndOfPiece(piece, position + 1, is_empty)


@dataclass(frozen=True)
class Gatherer:
    screen_raw: Callable[[Stream], Stream]  # by the part of --where that tests a record as it was read
    format_record: RecordFormatter | None
    screen_formatted: Callable[[Stream], Stream]
    unless_unwanted: Callable[[Document], Dropped | None]  # by the terms of --where that wait for a stage
    extractions: list[Extraction]  # for each piece
    usage: Usage  # where the extractors note what they use
    enforce_budget: Callable[[Block], None]  # raises if a block has too many bad records

    def blocks(
        self, origin: Origin, unit: Unit, pieces: Pieces, only: Container[Place] | None
    ) -> Iterator[DocumentBlock]:
        """With `only`, all other records are passed over, and not counted."""
        full_size = unit.limits.block_bytes * 3 // 2  # above the size that units are planned for: most are one block
        current = _OpenBlock(origin, unit, 0)
        for document in self.formatted(pieces):
            if isinstance(document, EndOfPiece):
                self._end_piece(current.block, document)
                continue
            if document.is_added:
                current.block.tally[Count.RECORDS_ADDED] += 1
            elif current.size >= full_size:
                yield current.close(self.usage, is_last=False)
                current = _OpenBlock(origin, unit, current.block.number + 1)
            if only is None or document.place in only:
                self._add(current, document, self.extractions[document.place.piece])
        yield current.close(self.usage, is_last=True)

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

    def _add(self, current: "_OpenBlock", document: Document, extraction: Extraction) -> None:
        block, problem = current.block, document.problem
        current.records_read += 1
        current.size += _BYTES_FOR_EACH_RECORD
        if self.format_record:
            extraction.take_id(document)
        if problem is None:
            try:
                current.size += extraction.extract(document, block.tally)
                block.documents.append(document)
                return
            except (Dropped, BadRecord) as error:
                problem = error.with_traceback(None)
        block.set_aside(document, (isinstance(problem, BadRecord) and self.unless_unwanted(document)) or problem)
        self.enforce_budget(block)

    def _end_piece(self, block: DocumentBlock, end: EndOfPiece) -> None:
        piece = block.pieces[end.piece]
        if end.is_empty and piece.stop is None and piece.format != prepared.FORMAT:
            self.usage.tally.add(Group.NO_RECORD, piece.path)
        block.positions[end.piece] = end.positions


class _OpenBlock:
    """The block that is being filled."""

    def __init__(self, origin: Origin, unit: Unit, number: int) -> None:
        self.block = empty_block(origin, unit, number)
        self.size = 0
        self.records_read = 0

    def close(self, usage: Usage, *, is_last: bool) -> DocumentBlock:
        """Returns the block with its counts."""
        self.block.tally.update(usage.take())
        self.block.tally[Count.RECORDS_READ] = self.records_read
        self.block.tally[Count.CONTENT_BYTES] = self.size - self.records_read * _BYTES_FOR_EACH_RECORD
        self.block.is_last = is_last
        return self.block


def empty_block(origin: Origin, unit: Unit, number: int) -> DocumentBlock:
    first_pass = None if unit.first_pass is None else tuple(each for each in unit.first_pass if each.block == number)
    return DocumentBlock(
        origin=origin, unit=unit.key, number=number, split=MAIN, pieces=unit.pieces, first_pass=first_pass
    )

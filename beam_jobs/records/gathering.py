"""Gathers a work unit's records into blocks of bounded size, and notes each one's id and side of the holdout."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from beam_jobs.bad_records import BadRecord, Dropped, too_large
from beam_jobs.block import Block, ExampleBlock, Origin, Unit
from beam_jobs.job import MAIN
from beam_jobs.records.formatter import RecordFormatter
from beam_jobs.records.holdout import Holdout
from beam_jobs.records.kept_columns import KeptColumns
from beam_jobs.records.raw_hashes import EarlierReading, RawHasher
from beam_jobs.records.usage import Usage
from beam_jobs.sources.columns import record_id
from beam_jobs.sources.discovery.file_names import split_of
from beam_jobs.sources.formats import prepared
from beam_jobs.sources.marked_records import is_for_evaluation
from shard_format.manifest import HOLDOUT
from shard_format.reasons import Drop, Note
from shard_format.rows.layout import PARTS
from shard_format.tables.attachments import DroppedRecord, Place, RecordId, valid_text
from shard_format.tally import Count, Group

_BYTES_FOR_EACH_RECORD = 8  # added to each record's size, so that a block of empty records has an end too

# record -> (example, content, other bytes). The content is what the holdout hashes and the size limit measures. Its
# length and the other bytes, such as those of per-token columns, fill the block.
Extractor = Callable[[dict[str, Any]], tuple[Any, str | bytes, int]]
Pieces = Iterable[Iterable[tuple[int, Any]]]  # each piece's numbered records


class Extraction(NamedTuple):
    """How one file's records become examples, and which side they go to."""

    extract: Extractor
    holdout: Holdout
    essence_of: Callable[[Any], int]
    keeper: KeptColumns | None
    wants_only_training: bool  # whether a record that is marked for evaluation is dropped
    tested_columns: Container[str]  # by --where, in lower case
    raw_hasher: RawHasher | None  # if a formatter may then change the record
    earlier: EarlierReading | None


class Excluded(NamedTuple):
    """Stands in the place of a record that is dropped before its formatter sees it."""

    record: dict[str, Any]
    why: Dropped


class _Source(NamedTuple):
    """What is known of a record before it is formatted."""

    id: RecordId | None = None
    is_from_a_holdout: bool = False
    lot: int | None = None
    raw_hashes: tuple[int, ...] = ()


_PLAIN = _Source()


@dataclass(frozen=True)
class Gatherer:
    format_record: RecordFormatter
    extraction_for: Callable[[str], Extraction]  # by a piece's own settings
    usage: Usage  # where the extractors note what they use
    enforce_budget: Callable[[Block], None]  # raises if a block has too many bad records
    has_holdout: bool
    max_record_bytes: int
    id_column: str | None
    only: Container[Place] | None  # if given, all else is passed over and not counted

    def blocks(self, origin: Origin, unit: Unit, pieces: Pieces) -> Iterator[ExampleBlock]:
        full_size = unit.limits.block_bytes * 3 // 2  # above the size that units are planned for: most are one block
        current = _OpenBlock(origin, unit, 0)
        for number, records in enumerate(pieces):
            piece = unit.pieces[number]
            extraction = self.extraction_for(piece.settings)
            is_from_a_holdout = self.has_holdout and piece.split == HOLDOUT
            named_split = split_of(piece.path.rpartition("/")[2])
            last_position = position = -1
            part = 0
            for position, record in records:
                if record is None:  # a blank line
                    continue
                if extraction.wants_only_training and is_for_evaluation(record, extraction.tested_columns, named_split):
                    record = Excluded(record, Dropped(Drop.OTHER_SPLIT))
                if current.size >= full_size:
                    yield current.close(self.usage, is_last=False)
                    current = _OpenBlock(origin, unit, current.block.number + 1)
                if position != last_position:  # a dataset that is read again may have several records in one place
                    last_position, part = position, 0
                place = (number + PARTS * part, position)
                part += self._add_record(current, place, record, extraction, is_from_a_holdout)
            if last_position < 0 and piece.stop is None and piece.format != prepared.FORMAT:
                self.usage.tally.add(Group.NO_RECORD, piece.path)
            current.block.positions[number] = position + 1
        yield current.close(self.usage, is_last=True)

    def _add_record(
        self, current: "_OpenBlock", first: Place, record: Any, extraction: Extraction, is_from_a_holdout: bool
    ) -> int:
        """Adds all that the formatter gives for a record, and returns how many records that is."""
        results: list[Any]
        try:
            if type(record) is Excluded:
                record, results = record.record, [record.why]
                source = _Source(self._id_of(record))
            else:
                source = self._before_formatting(record, extraction, is_from_a_holdout)
                results = self.format_record(record)
        except BadRecord as bad:
            source = _PLAIN
            results = [bad.with_traceback(None)]  # which would keep the block alive
        block = current.block
        for part, result in enumerate(results):
            place = (first[0] + PARTS * part, first[1])
            if self.only is not None and place not in self.only:
                continue
            current.records_read += 1
            current.size += _BYTES_FOR_EACH_RECORD
            if (its_id := self._id_of(result, source.id)) is not None:
                block.ids[place] = its_id
            if not isinstance(result, dict):
                self._set_aside(block, place, result)
            else:
                try:
                    current.size += self._add_example(block, place, record, result, source, extraction)
                except (Dropped, BadRecord) as problem:
                    self._set_aside(block, place, problem)
        if len(results) > 1:
            block.tally[Count.RECORDS_ADDED] += len(results) - 1
        return len(results)

    def _before_formatting(self, record: Any, how: Extraction, is_from_a_holdout: bool) -> _Source:
        its_id = self._id_of(record)
        if not how.raw_hasher:
            return _PLAIN if its_id is None and not is_from_a_holdout else _Source(its_id, is_from_a_holdout)
        return _Source(its_id, is_from_a_holdout, how.holdout.before_formatting(record), how.raw_hasher(record))

    def _add_example(
        self, block: ExampleBlock, place: Place, record: Any, result: Any, source: _Source, how: Extraction
    ) -> int:
        """Returns the example's size, or raises `Dropped` or `BadRecord`."""
        example, content, other_bytes = how.extract(result)
        if len(content) > self.max_record_bytes:
            raise too_large(self.max_record_bytes)
        if type(result) is prepared.StoredDocument and result.essence and not how.raw_hasher:
            block.essences[place] = result.essence
        known_as = how.earlier(result, example, content) if how.earlier else (example, content, ())
        if known_as[0] is not example:
            block.as_read_by_0_2[place] = known_as[0]
        is_held_out = source.is_from_a_holdout
        if how.holdout.holdout_fraction and not is_held_out:
            if how.holdout.is_by_essence:
                lot = block.essences[place] = block.essences.get(place) or how.essence_of(example)
            else:
                lot = how.holdout.lot_of(result, *known_as[:2], source.lot)
            is_held_out, block.lots[place] = how.holdout.holds(lot), lot
        if how.keeper:
            block.kept[place] = how.keeper.line(record, result, example, block.tally)
            other_bytes += len(block.kept[place])
        if source.is_from_a_holdout:
            block.tally[Count.RECORDS_FROM_A_HOLDOUT] += 1
        if is_held_out:
            block.held_out.add(place)
        if other_hashes := source.raw_hashes + known_as[2]:
            block.raw_hashes[place] = other_hashes
        if self.id_column and place not in block.ids:
            block.tally.note(Note.NO_ID)
        block.examples.append(example)
        block.example_pieces.append(place[0])
        block.example_records.append(place[1])
        return len(content) + other_bytes

    def _set_aside(self, block: ExampleBlock, place: Place, problem: Dropped | BadRecord) -> None:
        if isinstance(problem, BadRecord):
            block.reject(*place, problem)
            self.enforce_budget(block)
        else:
            block.drop(DroppedRecord(*place, str(problem.reason), detail=valid_text(problem.detail)))

    def _id_of(self, record: Any, otherwise: RecordId | None = None) -> RecordId | None:
        if type(record) is prepared.StoredDocument:
            return record.id
        found = record_id(record, self.id_column) if self.id_column else None
        return otherwise if found is None else found


class _OpenBlock:
    """The block that is being filled."""

    def __init__(self, origin: Origin, unit: Unit, number: int) -> None:
        self.block = ExampleBlock(origin=origin, unit=unit.key, number=number, split=MAIN, pieces=unit.pieces)
        if unit.first_pass is not None:
            self.block.first_pass = tuple(each for each in unit.first_pass if each.block == number)
        self.size = 0
        self.records_read = 0

    def close(self, usage: Usage, *, is_last: bool) -> ExampleBlock:
        """Returns the block with its counts."""
        self.block.tally.update(usage.take())
        self.block.tally[Count.RECORDS_READ] = self.records_read
        self.block.tally[Count.CONTENT_BYTES] = self.size - self.records_read * _BYTES_FOR_EACH_RECORD
        self.block.is_last = is_last
        return self.block

"""Applies `--where` to a unit's records as they are read. DuckDB is imported only if there is a condition."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from beam_jobs.bad_records import Dropped
from beam_jobs.records.gathering import Excluded, Pieces

if TYPE_CHECKING:
    from beam_jobs.curation.where.condition import Condition

_RECORDS_AT_ONCE = 4096
_CHARACTERS_AT_ONCE = 1 << 22

Screen = Callable[[Pieces], Pieces]


@dataclass(slots=True)
class _Entry:
    piece: int
    position: int | None = None  # None marks the piece's start, as it may have no record
    record: Any = None


def screen_for(where: str | None) -> Screen:
    """Returns a function that puts an `Excluded` or a `BadRecord` in the place of each record that does not pass."""
    if not where:
        return iter
    from beam_jobs.curation.where.condition import Condition

    return partial(_screened, Condition(where))


@cache
def columns_of(where: str | None) -> tuple[str, ...]:
    if not where:
        return ()
    from beam_jobs.curation.where.condition import Condition

    return Condition(where).columns


def _screened(condition: "Condition", pieces: Pieces) -> Pieces:
    """A batch may span many small files."""
    entries = (entry for batch in _batches(pieces) for entry in _judged(condition, batch))
    for _, own in groupby(entries, key=attrgetter("piece")):
        yield ((entry.position, entry.record) for entry in own if entry.position is not None)


def _batches(pieces: Pieces) -> Iterator[list[_Entry]]:
    batch: list[_Entry] = []
    characters = 0
    for number, records in enumerate(pieces):
        batch.append(_Entry(number))
        for position, record in records:
            batch.append(_Entry(number, position, record))
            if isinstance(record, dict):
                characters += sum([len(value) for value in record.values() if isinstance(value, str | list)])
            if len(batch) >= _RECORDS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE:
                yield batch
                batch = []
                characters = 0
    yield batch


def _judged(condition: "Condition", batch: list[_Entry]) -> list[_Entry]:
    with_records = [entry for entry in batch if isinstance(entry.record, dict)]
    for entry, verdict in zip(with_records, condition.verdicts([entry.record for entry in with_records]), strict=True):
        if verdict:
            entry.record = Excluded(entry.record, verdict) if isinstance(verdict, Dropped) else verdict
    return batch

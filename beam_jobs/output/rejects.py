"""Bad records: the budget, the message that stops a job, and the lines of the rejects file."""

import json
from dataclasses import dataclass, replace
from functools import lru_cache

from beam_jobs.bad_records import QuotingError
from beam_jobs.block import Block, Reject
from beam_jobs.sources.formats.table import counts_lines, records_before
from beam_jobs.sources.reading import ReadingOf
from shard_format import DataError
from shard_format.reasons import cause_without_text
from shard_format.tables.inputs import Piece


@dataclass(frozen=True)
class PlacedReject:
    """A reject with its place in its file."""

    file: str
    counted_in: str  # "line" or "record"
    number: int  # from 1
    cause: str
    remedy: str

    def json_line(self) -> str:
        fields = {"file": self.file, self.counted_in: self.number, "cause": self.cause, "remedy": self.remedy}
        return json.dumps(fields) + "\n"

    def __str__(self) -> str:
        return f"{self.file}, {self.counted_in} {self.number}: {self.cause}. {self.remedy}"


class BadRecordBudget:
    def __init__(self, limit: int, reading_of: ReadingOf) -> None:
        self.limit = limit
        self._reading_of = reading_of
        self._counts_lines = lru_cache(64)(lambda piece: counts_lines(piece, reading_of(piece)))  # it may open the file

    def place(self, reject: Reject, piece: Piece, first_record: int) -> PlacedReject:
        """Gives a reject its file and its number there. `first_record` is how many come before the piece."""
        counted_in = "line" if self._counts_lines(piece) else "record"
        return PlacedReject(piece.path, counted_in, first_record + reject.record + 1, reject.cause, reject.remedy)

    def enforce(self, block: Block) -> None:
        """Stops the job early if one block spends the whole budget. The commit checks the sum."""
        if len(block.rejects) > self.limit:
            first = min(block.rejects, key=lambda reject: reject.place)
            piece = block.pieces[first.piece]
            raise self.exceeded(self.place(first, piece, records_before(piece, self._reading_of(piece))))

    def exceeded(self, first: PlacedReject) -> DataError:
        """Returns the error that stops a job with too many bad records."""
        return QuotingError(self._message(first), self._message(replace(first, cause=cause_without_text(first.cause))))

    def _message(self, first: PlacedReject) -> str:
        if self.limit == 0:
            return f"{first}, or give --max-bad-records N to set up to N bad records aside."
        return (
            f"There are more bad records than --max-bad-records {self.limit} allows. One of them is {first}. "
            "Or raise the limit and run again: the finished shards are reused."
        )

"""Bad records: the budget, the message that stops a job, and the lines of the rejects file."""

from functools import lru_cache
from typing import Any

from beam_jobs.block import Block, Reject
from beam_jobs.job import Job
from beam_jobs.sources import FORMATS, records_before
from beam_jobs.tasks import TASKS
from shard_format import DataError
from shard_format.inputs import Piece

OWN_RECORDS = "pcollection"  # the format of the one piece of a block that a user's own pipeline fed


class Describer:
    """Gives a reject its file, and its line or record number from 1."""

    def __init__(self, job: Job) -> None:
        reading = TASKS[job.recipe.task].reading(job.recipe)

        @lru_cache(maxsize=64)
        def counts_lines(piece: Piece) -> bool:
            return piece.format != OWN_RECORDS and FORMATS[piece.format].counts_lines(piece, reading)

        self._counts_lines = counts_lines

    def __call__(self, reject: Reject, piece: Piece, first_record: int) -> dict[str, Any]:
        noun = "line" if self._counts_lines(piece) else "record"
        number = first_record + reject.record + 1
        return {"file": piece.path, noun: number, "cause": reject.cause, "remedy": reject.remedy}


def place(described: dict[str, Any]) -> str:
    noun = "line" if "line" in described else "record"
    return f"{described['file']}, {noun} {described[noun]}"


def over_budget(job: Job, first: dict[str, Any]) -> DataError:
    message, budget = f"{place(first)}: {first['cause']}. {first['remedy']}", job.recipe.max_bad_records
    if budget:
        return DataError(
            f"There are more bad records than --max-bad-records {budget} allows. One of them is {message}. "
            "Or raise the limit and run again: the finished shards are reused."
        )
    return DataError(f"{message}, or give --max-bad-records N to set up to N bad records aside.")


def enforce_budget(job: Job, block: Block) -> None:
    """Stops early if one block spends the whole budget. The commit checks the sum."""
    if len(block.rejects) > job.recipe.max_bad_records:
        first = min(block.rejects, key=lambda reject: (reject.piece, reject.record))
        piece = block.pieces[first.piece]
        raise over_budget(job, Describer(job)(first, piece, records_before(piece)))

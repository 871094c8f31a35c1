"""Runs a few records through the job's own stages, in this process, and writes nothing."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from beam_jobs.block import Block
from beam_jobs.gathering import gather
from beam_jobs.job import Job
from beam_jobs.planning import Unit
from beam_jobs.tasks import TASKS
from beam_jobs.tasks.tools import Tools
from shard_format.inputs import Piece


def with_no_budget(job: Job, **changes: Any) -> Job:
    """The same job, but no bad record stops it."""
    return replace(job, recipe=job.recipe.model_copy(update={"max_bad_records": sys.maxsize, **changes}))


def tokenize_pieces(tools: Tools, pieces: dict[Piece, Iterable[tuple[int, Any]]]) -> Block:
    """One block with chunks, from each piece's (position, record) pairs. None is held out."""
    job = with_no_budget(tools.job, holdout_fraction=0.0)
    (block,) = gather(job, Unit("sample", tuple(pieces), {"block_bytes": sys.maxsize}), pieces.values())
    block.chunks = TASKS[job.recipe.task].tokenize(block, tools)
    return block

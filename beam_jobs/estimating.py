"""A dry run: does a few samples of the inputs for real, in memory, and scales up."""

import math
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from beam_jobs import stages
from beam_jobs.gathering import read_blocks
from beam_jobs.job import MAIN, Job
from beam_jobs.launching import resolve
from beam_jobs.planning import block_bytes, data_bytes, pending_files, plan_units
from beam_jobs.recipe import Recipe
from beam_jobs.sampling import with_no_budget
from beam_jobs.sources.listing import list_inputs
from beam_jobs.tasks.tools import Tools
from shard_format.inputs import Piece
from shard_format.shards import write_array_record

_SAMPLES = 8
_SAMPLE_BYTES = 4 << 20
_SAMPLE_FILES = 256


@dataclass(frozen=True)
class Estimate:
    files: int
    input_bytes: int
    sampled_bytes: int  # of text
    records: int
    bad_records: int
    tokens: int
    rows: int
    shards: int
    storage_bytes: int
    cpu_hours: float  # on this machine's cores, without start-up and network


def estimate(recipe: Recipe) -> Estimate:
    """For the files that the output does not hold yet. Writes nothing there."""
    files = list_inputs(recipe)
    job, tokenizer = resolve(recipe, files)
    files = pending_files(job, files)
    job = with_no_budget(job, block_bytes=_SAMPLE_BYTES)
    tools, totals, sampled = Tools(job, tokenizer), defaultdict[str, float](float), 0
    sizes = np.array([file.size + 1 for file in files], np.int64)
    # Strata of equal bytes: a sample from the start of each stands for all of it.
    marks = np.arange(_SAMPLES if files else 0) * sizes.sum() // _SAMPLES
    firsts = np.unique(np.searchsorted(np.cumsum(sizes), marks, "right")).tolist()
    for first, stop in pairwise([*firsts, len(files)]):
        taken = max(1, min(_SAMPLE_FILES, int(np.searchsorted(np.cumsum(sizes[first:stop]), _SAMPLE_BYTES))))
        counts, read = _measure(job, tools, files[first : first + taken], _SAMPLES // len(firsts))
        for name, count in counts.items():
            totals[name] += count * sizes[first:stop].sum() / sizes[first : first + taken].sum()
        sampled += read
    expanded = sum(map(data_bytes, files))
    return Estimate(
        files=len(files),
        input_bytes=sum(file.size for file in files),
        sampled_bytes=sampled,
        records=round(totals["records_read"]),
        bad_records=round(totals["rejected"]),
        tokens=round(totals["tokens"]),
        rows=round(totals["rows"]),
        shards=math.ceil(expanded / block_bytes(recipe, expanded)),
        storage_bytes=round(totals["stored"]),
        cpu_hours=totals["seconds"] / 3600,
    )


def _measure(job: Job, tools: Tools, files: list[Piece], samples: int) -> tuple[dict[str, float], int]:
    """Totals for these files, from the first block of some of their units, and the bytes that were tokenized."""
    units = plan_units(job, files)
    chosen = units[:: max(1, len(units) // samples)]
    totals: dict[str, float] = defaultdict(float)
    sampled = 0
    for unit in chosen:
        start = time.process_time()
        blocks = (block for block in read_blocks(job, unit) if block.split == MAIN)
        first = stages.pack_block(stages.tokenize_block(next(blocks), tools), job)
        with tempfile.TemporaryDirectory() as folder:
            rows = write_array_record(shard := Path(folder, "sample"), stages.block_records(first, job))
            counts = {"rows": rows, "stored": shard.stat().st_size, "seconds": time.process_time() - start}
        assert first.chunks is not None
        counts |= {"records_read": first.tally["records_read"], "rejected": len(first.rejects)}
        counts["tokens"] = int(first.chunks.segments["length"].sum())
        size = first.tally["content_bytes"]
        rest = sum(block.tally["content_bytes"] for block in blocks)  # a compressed file's size is known only so
        for name, count in counts.items():
            totals[name] += count * (1 + rest / max(1, size)) * len(units) / len(chosen)
        sampled += size
    return totals, sampled

"""A dry run: does a few samples of the inputs for real, in memory, and scales up."""

import math
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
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
    tools, totals, sampled = Tools(job, tokenizer), Counter[str](), 0
    ends = np.cumsum([file.size + 1 for file in files])
    # Strata of equal bytes: a sample from the start of each stands for all of it.
    firsts = np.unique(np.searchsorted(ends, np.arange(_SAMPLES) * ends[-1] // _SAMPLES, "right")) if files else []
    for stratum in np.split(np.arange(len(files)), firsts[1:]) if files else []:
        sizes = np.array([files[number].size + 1 for number in stratum])
        taken = max(1, min(_SAMPLE_FILES, int(np.searchsorted(np.cumsum(sizes), _SAMPLE_BYTES))))
        counts, read = _measure(job, tools, [files[number] for number in stratum[:taken]], _SAMPLES // len(firsts))
        totals.update({name: count * sizes.sum() / sizes[:taken].sum() for name, count in counts.items()})
        sampled += read
    expanded = sum(map(data_bytes, files))
    names = ("records_read", "rejected", "tokens", "rows")
    return Estimate(
        len(files),
        sum(file.size for file in files),
        sampled,
        *(round(totals[name]) for name in names),  # type: ignore[arg-type]
        shards=math.ceil(expanded / block_bytes(recipe, expanded)),
        storage_bytes=round(totals["stored"]),
        cpu_hours=totals["seconds"] / 3600,
    )


def _measure(job: Job, tools: Tools, files: list[Piece], samples: int) -> tuple[dict[str, float], int]:
    """Totals for these files, from the first block of some of their units, and the bytes that were tokenized."""
    units = plan_units(job, files)
    chosen = units[:: max(1, len(units) // samples)]
    totals: dict[str, float] = Counter()  # type: ignore[assignment]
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

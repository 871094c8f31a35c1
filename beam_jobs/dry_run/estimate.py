"""Estimates a job: does a few samples of its inputs for real, and scales up."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from beam_jobs.block import Unit
from beam_jobs.job import Job
from beam_jobs.output.shard_files import image_counts, write_rows
from beam_jobs.plan.launch import check
from beam_jobs.plan.units import Sizing, plan_units, total_data_bytes
from beam_jobs.recipe import Recipe
from beam_jobs.sources.discovery.listing import input_files
from beam_jobs.steps import Steps
from shard_format.arithmetic import ceil_div
from shard_format.tables.inputs import Piece
from shard_format.tally import Count, Tally

_SAMPLES = 8
_SAMPLE_BYTES = 4 << 20
_SAMPLE_FILES = 256
_COUNTS = ("records", "bad_records", "dropped", "held_out", "tokens", "rows", "storage_bytes")  # grow with the input


@dataclass(frozen=True)
class Estimate:
    job: Job
    files: int
    input_bytes: int
    sampled_bytes: int  # of text
    records: int
    bad_records: int
    dropped: int  # without duplicates, which no sample can show
    tokens: int
    rows: int
    shards: int
    storage_bytes: int
    cpu_hours: float  # on this machine's cores, without start-up and network
    held_out: int
    usage: Tally  # the remarks on the files and flags, and the counts of the samples alone


def estimate(recipe: Recipe) -> Estimate:
    """Estimates the work on the files that the output does not hold yet. Writes nothing there."""
    usage = Tally()
    checked = check(recipe, input_files(recipe, usage), usage)
    files = checked.files.new
    steps = Steps.for_looking(checked.job, recipe.engine, checked.tokenizer, checked.assets, checked.removals.known)
    steps.load()  # before any CPU time is measured
    sample_sizing = recipe.select(Sizing, block_bytes=_SAMPLE_BYTES)

    totals: dict[str, float] = defaultdict(float)
    sampled_bytes = 0
    strata = list(_strata(files))
    for sample, scale in strata:
        units = plan_units(sample, sample_sizing, steps.reading_of, checked.job.fingerprint)
        units_wanted = _SAMPLES // len(strata)
        chosen = units[:: max(1, len(units) // units_wanted)]
        for unit in chosen:
            amounts, first_block_bytes, other_bytes = _measure_first_block(steps, unit, usage)
            to_unit = 1 + other_bytes / max(1, first_block_bytes)
            for name, amount in amounts.items():
                totals[name] += amount * to_unit * len(units) / len(chosen) * scale
            sampled_bytes += first_block_bytes

    data_bytes = total_data_bytes(files)
    return Estimate(
        job=checked.job,
        files=len(files),
        input_bytes=sum(file.size for file in files),
        sampled_bytes=sampled_bytes,
        shards=ceil_div(data_bytes, Sizing.of(checked.job).limits(data_bytes).block_bytes),
        cpu_hours=totals["cpu_seconds"] / 3600,
        usage=usage.bounded(),
        **{name: round(totals[name]) for name in _COUNTS},
    )


def _strata(files: list[Piece]) -> Iterator[tuple[list[Piece], float]]:
    """Cuts the files into runs of about equal bytes. Yields the first few of each, with its bytes over theirs."""
    if not files:
        return
    sizes = np.array([file.size + 1 for file in files], np.int64)
    start_bytes = np.arange(_SAMPLES) * sizes.sum() // _SAMPLES
    first_files = np.unique(np.searchsorted(np.cumsum(sizes), start_bytes, "right")).tolist()
    for first, stop in pairwise([*first_files, len(files)]):
        own_sizes = sizes[first:stop]
        fitting = int(np.searchsorted(np.cumsum(own_sizes), _SAMPLE_BYTES))
        taken = max(1, min(_SAMPLE_FILES, fitting))
        yield files[first : first + taken], float(own_sizes.sum() / own_sizes[:taken].sum())


def _measure_first_block(steps: Steps, unit: Unit, usage: Tally) -> tuple[dict[str, float], int, int]:
    """Prepares a unit's first block. Returns what that gave, its bytes of text, and those of the other blocks."""
    started = time.process_time()
    blocks = steps.read(unit, is_wanted=lambda block: block.number == 0)
    main, *_ = steps.split(steps.filter(next(blocks)))
    first = steps.pack(steps.tokenize(main))
    usage.update(first.tally)
    with tempfile.TemporaryDirectory() as folder:
        rows, layout = steps.encode(first), steps.job.layout
        shard = write_rows(folder, "sample", rows, layout, steps.job.rules, first.image_content)
        amounts = {
            "records": first.tally[Count.RECORDS_READ],
            "bad_records": len(first.rejects),
            "dropped": len(first.drops),
            "held_out": first.tally.held_out,
            "tokens": int(first.chunks.segments["length"].sum()),
            "rows": shard.rows,
            "storage_bytes": shard.bytes + image_counts(layout, rows)[Count.IMAGE_BYTES],
            "cpu_seconds": time.process_time() - started,
        }
    other_bytes = sum(block.tally[Count.CONTENT_BYTES] for block in blocks)  # only reading tells a compressed size
    return amounts, first.tally[Count.CONTENT_BYTES], other_bytes

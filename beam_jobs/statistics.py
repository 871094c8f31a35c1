"""Counts what a packed block holds, so that the summary and the report never have to read the shards."""

import numpy as np

from beam_jobs.block import Block
from beam_jobs.job import Job
from beam_jobs.recipe import Task
from shard_format.rows import NO_TOKEN, RECORD_BITS, TOKENS, TRAINED, Array, Chunks, distinct_records


def measure(block: Block, job: Job) -> tuple[dict[str, int], list[list[int]]]:
    """The block's tally, and [piece, positions, records kept, tokens] for each piece that it touches."""
    assert block.chunks is not None and block.bounds is not None
    chunks, info = block.chunks, job.tokenizer
    segments, tokens = chunks.segments, chunks.values[TOKENS]
    lengths, pieces = segments["length"].astype(np.int64), segments["piece"].astype(np.int64)
    # Counted from the segments, not from what the stages said: the commit checks one against the other.
    records = distinct_records(segments)
    tally = block.tally.copy()
    tally.update(
        rows=len(block.bounds) - 1,
        segments=len(segments),
        tokens=int(lengths.sum()),
        records_kept=len(records),
        tokens_trained=_trained(chunks, lengths, job),
    )
    if info.unk_id not in (None, info.eos_id, info.bos_id):
        tally["tokens_unknown"] = _count_within(tokens == info.unk_id, chunks.starts, lengths)
    if info.bos_id is not None:
        starts = chunks.starts[(segments["offset"] == 0) & (lengths > 1)]
        tally["examples_with_two_bos"] = int(
            ((tokens[starts] == info.bos_id) & (tokens[starts + 1] == info.bos_id)).sum()
        )
    if job.recipe.task is Task.PRETRAIN:
        ends = (chunks.starts + lengths - 1)[segments["next"] == NO_TOKEN]
        tally["examples_without_eos"] = int((tokens[ends] != info.eos_id).sum())
    kept = np.bincount(records >> RECORD_BITS, minlength=len(block.pieces))
    sizes = np.bincount(pieces, lengths, len(block.pieces))
    touched = sorted({*block.positions, *np.flatnonzero(kept).tolist()})
    return dict(+tally), [[p, block.positions.get(p, 0), int(kept[p]), int(sizes[p])] for p in touched]


def _trained(chunks: Chunks, lengths: Array, job: Job) -> int:
    """The targets of a shifted batch; for DPO, the answers' tokens."""
    if job.recipe.task is Task.DPO:
        return int(lengths.sum() - lengths[::3].sum())
    carried = int((chunks.segments["next"] != NO_TOKEN).sum())
    if TRAINED in chunks.values:
        return carried + _count_within(chunks.values[TRAINED], chunks.starts + 1, lengths - 1)
    return carried + int((lengths - 1).sum())


def _count_within(flags: Array, starts: Array, lengths: Array) -> int:
    places = np.flatnonzero(flags)
    return int((np.searchsorted(places, starts + lengths) - np.searchsorted(places, starts)).sum())

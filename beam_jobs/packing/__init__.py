"""Packers: each decides which segments share a row."""

from collections.abc import Callable

import numpy as np

from beam_jobs.packing.best_fit import best_fit
from beam_jobs.packing.concat import concat
from beam_jobs.packing.first_fit import first_fit
from beam_jobs.recipe import Packing
from shard_format.rows import Array, Chunks

# (chunks, row length, most segments in a row) -> (chunks, a row label for each)
Packer = Callable[[Chunks, int, int], tuple[Chunks, Array]]


def _one_a_row(chunks: Chunks, length: int, max_segments: int) -> tuple[Chunks, Array]:
    return chunks, np.arange(len(chunks.segments))


PACKERS: dict[Packing, Packer] = {
    Packing.BEST_FIT: best_fit,
    Packing.FIRST_FIT: first_fit,
    Packing.CONCAT: concat,
    Packing.NONE: _one_a_row,
}


def pack(chunks: Chunks, packing: Packing, length: int, max_segments: int | None) -> tuple[Chunks, Array]:
    """Returns the chunks in row order, and bounds: row r holds chunks `bounds[r]` to `bounds[r + 1]`.

    Rows, and the chunks in a row, keep the input's order, so that an unshuffled read is not sorted by length.
    """
    chunks, labels = PACKERS[packing](chunks, length, max_segments or length)
    _, first_chunks, rows = np.unique(labels, return_index=True, return_inverse=True)
    leaders = first_chunks[rows]
    order = np.argsort(leaders, kind="stable")
    return chunks.take(order), np.append(np.flatnonzero(np.diff(leaders[order], prepend=-1)), len(order))

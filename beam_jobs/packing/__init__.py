"""Packers: each decides which segments share a row."""

from collections.abc import Callable

import numpy as np

from beam_jobs.packing.best_fit import best_fit
from beam_jobs.packing.budgets import Budgets
from beam_jobs.packing.concat import concat
from beam_jobs.packing.first_fit import first_fit
from beam_jobs.settings.choices import Packing
from shard_format.arithmetic import Array
from shard_format.rows.segments import Chunks

Packer = Callable[[Chunks, Budgets], tuple[Chunks, Array]]  # gives the chunks, and a label of each one's row


def _one_a_row(chunks: Chunks, budgets: Budgets) -> tuple[Chunks, Array]:
    return chunks, np.arange(len(chunks.segments))


PACKERS: dict[Packing, Packer] = {
    Packing.BEST_FIT: best_fit,
    Packing.FIRST_FIT: first_fit,
    Packing.CONCAT: concat,
    Packing.NONE: _one_a_row,
}


def pack(chunks: Chunks, packing: Packing, budgets: Budgets) -> tuple[Chunks, Array]:
    """Returns the chunks in row order, and bounds: row r holds chunks `bounds[r]` to `bounds[r + 1]`."""
    chunks, labels = PACKERS[packing](chunks, budgets)
    order, bounds = _group_by_label(labels)
    return chunks.take(order), bounds


def _group_by_label(labels: Array) -> tuple[Array, Array]:
    """Returns the chunks' order and the rows' bounds: `[7, 3, 7, 5]` gives `[0, 2, 1, 3]` and `[0, 2, 3, 4]`.

    Rows, and the chunks in a row, keep the input's order, so that an unshuffled read is not sorted by length.
    """
    _, first_chunk_of_label, label_numbers = np.unique(labels, return_index=True, return_inverse=True)
    first_chunk_of_row = first_chunk_of_label[label_numbers]
    order = np.argsort(first_chunk_of_row, kind="stable")
    row_starts = np.flatnonzero(np.diff(first_chunk_of_row[order], prepend=-1))
    return order, np.append(row_starts, len(order))

"""Concatenate, then split: rows are full, and a document is cut wherever a row ends."""

from itertools import compress

import numpy as np

from beam_jobs.packing.budgets import Budgets
from shard_format.arithmetic import Array
from shard_format.rows.segments import TOKENS, Chunks


def concat(chunks: Chunks, budgets: Budgets) -> tuple[Chunks, Array]:
    """Returns new chunks and each one's row."""
    documents = whole_documents(chunks)
    costs = list(compress(budgets.costs, chunks.segments["offset"] == 0))
    numbers, offsets, lengths, labels = _cuts(documents.segments["length"].tolist(), budgets._replace(costs=costs)).T
    return cut(documents, numbers, offsets, lengths), labels


def whole_documents(chunks: Chunks) -> Chunks:
    """A document's chunks lie end to end in the columns, so it can be cut as if it had never been chunked."""
    first_chunks = np.flatnonzero(chunks.segments["offset"] == 0)
    last_chunks = np.append(first_chunks, len(chunks.segments))[1:] - 1
    starts, segments = chunks.starts[first_chunks], chunks.segments[last_chunks]
    segments["length"] = chunks.starts[last_chunks] + segments["length"] - starts
    return Chunks(chunks.values, starts, segments)


def cut(documents: Chunks, numbers: Array, offsets: Array, lengths: Array) -> Chunks:
    """Returns these stretches of these whole documents."""
    starts = documents.starts[numbers] + offsets
    segments = documents.segments[numbers]
    goes_on = offsets + lengths < segments["length"]
    segments["length"] = lengths
    segments["offset"] = offsets
    segments["next"][goes_on] = documents.values[TOKENS][(starts + lengths)[goes_on]]
    return Chunks(documents.values, starts, segments)


def _cuts(sizes: list[int], budgets: Budgets) -> Array:
    """Returns a line of (document, offset, length, row) for each new chunk.

    With rows of 4, the sizes `[3, 2]` give `(0, 0, 3, 0)`, `(1, 0, 1, 0)` and `(1, 1, 1, 1)`.
    """
    length, empty, flags, costs = budgets
    cuts = []
    row, room, others = 0, length, empty
    for document, (size, cost) in enumerate(zip(sizes, costs, strict=True)):
        offset = 0
        while offset < size:
            if room == 0 or (others - cost) & flags != flags:
                row, room, others = row + 1, length, empty
            taken = min(room, size - offset)
            cuts.append((document, offset, taken, row))
            offset += taken
            room -= taken
            others -= cost
    return np.array(cuts, np.int64).reshape(-1, 4)

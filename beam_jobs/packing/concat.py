"""Concatenate, then split: rows are full, and a document is cut wherever a row ends."""

import numpy as np

from shard_format.arithmetic import Array
from shard_format.rows.layout import TOKENS, Chunks


def concat(chunks: Chunks, length: int, max_segments: int) -> tuple[Chunks, Array]:
    """Returns new chunks and each one's row."""
    documents = whole_documents(chunks)
    numbers, offsets, lengths, labels = _cuts(documents.segments["length"].tolist(), length, max_segments).T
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


def _cuts(sizes: list[int], length: int, max_segments: int) -> Array:
    """Returns a line of (document, offset, length, row) for each new chunk.

    With rows of 4, the sizes `[3, 2]` give `(0, 0, 3, 0)`, `(1, 0, 1, 0)` and `(1, 1, 1, 1)`.
    """
    cuts = []
    row = 0
    room = length
    segment_count = 0
    for document, size in enumerate(sizes):
        offset = 0
        while offset < size:
            if room == 0 or segment_count == max_segments:
                row += 1
                room = length
                segment_count = 0
            taken = min(room, size - offset)
            cuts.append((document, offset, taken, row))
            offset += taken
            room -= taken
            segment_count += 1
    return np.array(cuts, np.int64).reshape(-1, 4)

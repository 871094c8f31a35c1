"""Concatenate, then split: rows are full, and a document is cut wherever a row ends."""

import numpy as np

from shard_format.rows import TOKENS, Array, Chunks


def concat(chunks: Chunks, length: int, max_segments: int) -> tuple[Chunks, Array]:
    # A document's chunks lie end to end in the columns, so it is cut here as if it had never been chunked.
    firsts = np.flatnonzero(chunks.segments["offset"] == 0)
    lasts = np.append(firsts, len(chunks.segments))[1:] - 1
    sizes = chunks.starts[lasts] + chunks.segments["length"][lasts] - chunks.starts[firsts]
    cuts: list[tuple[int, int, int, int]] = []
    row, room, count = 0, length, 0
    for document, size in enumerate(sizes.tolist()):
        offset = 0
        while offset < size:
            if not room or count == max_segments:
                row, room, count = row + 1, length, 0
            taken = min(room, size - offset)
            cuts.append((document, offset, taken, row))
            offset, room, count = offset + taken, room - taken, count + 1
    documents, offsets, lengths, labels = np.array(cuts, np.int64).reshape(-1, 4).T
    starts = chunks.starts[firsts[documents]] + offsets
    segments = chunks.segments[lasts[documents]]
    segments["length"], segments["offset"] = lengths, offsets
    goes_on = offsets + lengths < sizes[documents]
    segments["next"][goes_on] = chunks.values[TOKENS][(starts + lengths)[goes_on]]
    return Chunks(chunks.values, starts, segments), labels

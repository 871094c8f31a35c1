"""First-fit: chunks in their own order, each into the first row that has room."""

import numpy as np

from shard_format.rows import Array, Chunks


def first_fit(chunks: Chunks, length: int, max_segments: int) -> tuple[Chunks, Array]:
    sizes = chunks.segments["length"].tolist()
    # A tournament tree over as many rows as could be needed: each node holds the most room below it.
    leaves = 1 << len(sizes).bit_length()
    room = [length] * (2 * leaves)
    counts = [0] * leaves
    labels = []
    for size in sizes:
        node = 1
        while node < leaves:
            node = 2 * node + (room[2 * node] < size)
        row = node - leaves
        labels.append(row)
        counts[row] += 1
        room[node] = room[node] - size if counts[row] < max_segments else 0
        while node > 1 and room[node >> 1] != (most := max(room[node], room[node ^ 1])):
            node >>= 1
            room[node] = most
    return chunks, np.array(labels, np.int64)

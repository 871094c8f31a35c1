"""First-fit: chunks in their own order, each into the first row that has room."""

import numpy as np

from shard_format.arithmetic import Array
from shard_format.rows.layout import Chunks


def first_fit(chunks: Chunks, length: int, max_segments: int) -> tuple[Chunks, Array]:
    """Returns the chunks and each one's row."""
    sizes = chunks.segments["length"].tolist()
    # A binary tree over as many rows as could be needed. Node n has the children 2n and 2n + 1, and holds the most
    # room of any row below it. The rows are the leaves.
    first_leaf = 1 << len(sizes).bit_length()
    room = [length] * (2 * first_leaf)
    segment_counts = [0] * first_leaf
    labels = []
    for size in sizes:
        node = 1
        while node < first_leaf:  # go down to the leftmost row with room
            node *= 2
            if room[node] < size:
                node += 1
        row = node - first_leaf
        labels.append(row)
        segment_counts[row] += 1
        room[node] = room[node] - size if segment_counts[row] < max_segments else 0
        while node > 1:  # go up, for as long as that changes anything
            node //= 2
            most = max(room[2 * node], room[2 * node + 1])
            if room[node] == most:
                break
            room[node] = most
    return chunks, np.array(labels, np.int64)

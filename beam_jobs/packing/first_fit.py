"""First-fit: chunks in their own order, each into the first row that has room."""

import numpy as np

from beam_jobs.packing.budgets import Budgets
from shard_format.arithmetic import Array
from shard_format.rows.segments import Chunks


def first_fit(chunks: Chunks, budgets: Budgets) -> tuple[Chunks, Array]:
    """Returns the chunks and each one's row."""
    length, empty, flags, costs = budgets
    sizes = chunks.segments["length"].tolist()
    # A binary tree over as many rows as could be needed. Node n has the children 2n and 2n + 1, and holds the most
    # room of any row below it. The rows are the leaves.
    first_leaf = 1 << len(sizes).bit_length()
    room = [length] * (2 * first_leaf)
    others = [empty] * first_leaf  # what each row has left of the other budgets
    labels = []
    for size, cost in zip(sizes, costs, strict=True):
        node = 1
        while node < first_leaf:  # go down to the leftmost row with room
            node *= 2
            if room[node] < size:
                node += 1
        while room[node] < size or (others[node - first_leaf] - cost) & flags != flags:
            node += 1
        row = node - first_leaf
        labels.append(row)
        others[row] -= cost
        room[node] = room[node] - size if (others[row] - 1) & flags == flags else 0
        while node > 1:  # go up, for as long as that changes anything
            node //= 2
            most = max(room[2 * node], room[2 * node + 1])
            if room[node] == most:
                break
            room[node] = most
    return chunks, np.array(labels, np.int64)

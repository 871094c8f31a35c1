"""Best-fit decreasing: longest chunk first, each into the fullest row that has room."""

from bisect import bisect_left, insort

import numpy as np

from shard_format.rows import Array, Chunks


def best_fit(chunks: Chunks, length: int, max_segments: int) -> tuple[Chunks, Array]:
    sizes = chunks.segments["length"].astype(np.int64)
    order = np.argsort(-sizes, kind="stable")
    full = int(np.count_nonzero(sizes == length))
    placed = list(range(full))
    counts = [1] * full
    rooms: list[int] = []  # the distinct amounts of room that open rows have, ascending
    rows_with: dict[int, list[int]] = {}
    for size in sizes[order[full:]].tolist():
        at = bisect_left(rooms, size)
        if at == len(rooms):
            room, row = length, len(counts)
            counts.append(0)
        else:
            room = rooms[at]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[at], rows_with[room]
        placed.append(row)
        counts[row] += 1
        room -= size
        if room and counts[row] < max_segments:
            if room not in rows_with:
                insort(rooms, room)
            rows_with.setdefault(room, []).append(row)
    labels = np.empty(len(sizes), np.int64)
    labels[order] = placed
    return chunks, labels

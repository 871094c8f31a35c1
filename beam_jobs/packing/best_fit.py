"""Best-fit decreasing: longest chunk first, each into the fullest row that has room."""

from bisect import bisect_left, insort

import numpy as np

from shard_format.arithmetic import Array
from shard_format.rows.layout import Chunks


def best_fit(chunks: Chunks, length: int, max_segments: int) -> tuple[Chunks, Array]:
    """Returns the chunks and each one's row. Of equally full rows, it takes the one that was added to last."""
    sizes = chunks.segments["length"].astype(np.int64)
    longest_first = np.argsort(-sizes, kind="stable")
    full_chunks = int(np.count_nonzero(sizes == length))  # each is a row by itself, with no search
    placements = list(range(full_chunks))
    segment_counts = [1] * full_chunks
    rooms: list[int] = []  # the distinct amounts of room that open rows have, ascending
    rows_by_room: dict[int, list[int]] = {}
    for size in sizes[longest_first[full_chunks:]].tolist():
        tightest = bisect_left(rooms, size)
        if tightest == len(rooms):  # it fits no open row
            room = length
            row = len(segment_counts)
            segment_counts.append(0)
        else:
            room = rooms[tightest]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[tightest], rows_by_room[room]
        placements.append(row)
        segment_counts[row] += 1
        room -= size
        if room > 0 and segment_counts[row] < max_segments:
            if room not in rows_by_room:
                insort(rooms, room)
            rows_by_room.setdefault(room, []).append(row)
    labels = np.empty(len(sizes), np.int64)
    labels[longest_first] = placements
    return chunks, labels

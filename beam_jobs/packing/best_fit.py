"""Best-fit decreasing: longest chunk first, each into the fullest row that has room."""

from bisect import bisect_left, insort

import numpy as np

from beam_jobs.packing.budgets import Budgets
from shard_format.arithmetic import Array
from shard_format.rows.segments import Chunks


def best_fit(chunks: Chunks, budgets: Budgets) -> tuple[Chunks, Array]:
    """Returns the chunks and each one's row. Of equally full rows, it takes the one that was added to last."""
    length, empty, flags, costs = budgets
    sizes = chunks.segments["length"].astype(np.int64)
    longest_first = np.argsort(-sizes, kind="stable")
    full_chunks = int(np.count_nonzero(sizes == length))  # each is a row by itself, with no search
    placements = list(range(full_chunks))
    others = [0] * full_chunks  # what each row has left of the other budgets
    rooms: list[int] = []  # the distinct amounts of room that open rows have, ascending
    rows_by_room: dict[int, list[int]] = {}
    shorter = longest_first[full_chunks:]
    for size, cost in zip(sizes[shorter].tolist(), np.array(costs, object)[shorter].tolist(), strict=True):
        tightest, latest = bisect_left(rooms, size), -1
        while cost > 1 and tightest < len(rooms):  # every open row has room for one more segment
            rows = rows_by_room[rooms[tightest]]
            if (others[rows[latest]] - cost) & flags == flags:
                break
            tightest, latest = (tightest, latest - 1) if -latest < len(rows) else (tightest + 1, -1)
        if tightest == len(rooms):  # it fits no open row
            room, row = length, len(others)
            others.append(empty)
        else:
            room = rooms[tightest]
            row = rows_by_room[room].pop(latest)
            if not rows_by_room[room]:
                del rooms[tightest], rows_by_room[room]
        placements.append(row)
        others[row] -= cost
        room -= size
        if room > 0 and (others[row] - 1) & flags == flags:
            if room not in rows_by_room:
                insort(rooms, room)
            rows_by_room.setdefault(room, []).append(row)
    labels = np.empty(len(sizes), np.int64)
    labels[longest_first] = placements
    return chunks, labels

"""Packers: each decides which segments share a row, and returns the chunks with a label of each one's row."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from itertools import compress
from typing import NamedTuple

import numpy as np

from beam_jobs.settings.choices import Packing
from shard_format.arithmetic import Array
from shard_format.rows.segments import TOKENS, Chunks

_FLAG = 1 << 31


class Budgets(NamedTuple):
    """What a row has room for: so many tokens, so many segments, and so much of each payload that has a limit.

    All but the tokens are 32 bits each of one integer, so that one subtraction tests them. The top bit of each is a
    flag, which taking more than is left clears: a chunk fits a row's `room` if `(room - cost) & flags == flags`.
    """

    tokens: int
    room: int  # in an empty row
    flags: int
    costs: list[int]  # of each chunk. A cost of 1 is one segment, and nothing else.

    @classmethod
    def of(cls, tokens: int, segments: int | None, chunks: int) -> "Budgets":
        return cls(tokens, min(segments or tokens, tokens) | _FLAG, _FLAG, [1] * chunks)

    def and_also(self, limit: int, costs: Iterable[int]) -> "Budgets":
        """Adds a budget. No chunk may cost more than the limit."""
        shift = self.flags.bit_length()
        both = [own | cost << shift for own, cost in zip(self.costs, costs, strict=True)]
        return Budgets(self.tokens, self.room | (limit | _FLAG) << shift, self.flags | _FLAG << shift, both)


def best_fit(chunks: Chunks, budgets: Budgets) -> tuple[Chunks, Array]:
    """Longest chunk first, each into the fullest row that has room. Of equals, it takes the one added to last."""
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


def first_fit(chunks: Chunks, budgets: Budgets) -> tuple[Chunks, Array]:
    """Chunks in their own order, each into the first row that has room."""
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


def concat(chunks: Chunks, budgets: Budgets) -> tuple[Chunks, Array]:
    """Concatenate, then split: rows are full, and a document is cut wherever a row ends."""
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


PACKERS: dict[Packing, Callable[[Chunks, Budgets], tuple[Chunks, Array]]] = {
    Packing.BEST_FIT: best_fit,
    Packing.FIRST_FIT: first_fit,
    Packing.CONCAT: concat,
    Packing.NONE: lambda chunks, _: (chunks, np.arange(len(chunks.segments))),
}


def pack(chunks: Chunks, packing: Packing, budgets: Budgets) -> tuple[Chunks, Array]:
    """Returns the chunks in row order, and bounds: row r holds chunks `bounds[r]` to `bounds[r + 1]`.

    Rows, and the chunks in a row, keep the input's order, so that an unshuffled read is not sorted by length. The
    labels `[7, 3, 7, 5]` give the chunks `[0, 2, 1, 3]` and the bounds `[0, 2, 3, 4]`.
    """
    chunks, labels = PACKERS[packing](chunks, budgets)
    _, first_chunk_of_label, label_numbers = np.unique(labels, return_index=True, return_inverse=True)
    first_chunk_of_row = first_chunk_of_label[label_numbers]
    order = np.argsort(first_chunk_of_row, kind="stable")
    row_starts = np.flatnonzero(np.diff(first_chunk_of_row[order], prepend=-1))
    return chunks.take(order), np.append(row_starts, len(order))

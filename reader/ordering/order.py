"""The order in which an epoch reads a source's rows: unshuffled, shuffled in full, or shuffled in windows.

Rows have the numbers of `numbering.py` here, unless they are called stored.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from reader.ordering.cursor import Cursor
from reader.ordering.permutation import permute, unpermute
from reader.sources import Source
from shard_format.arithmetic import Array, bounds_of

_PAGE = 4096  # positions that are permuted together: a call costs about the same for one as for thousands


class EpochPart(NamedTuple):
    """Rows that an epoch orders among themselves: all that it began with, or those that one move added."""

    source: Source
    epoch: int
    first: int
    stop: int

    @classmethod
    def holding(cls, number: int, source: Source, epoch: int, stops: tuple[int, ...]) -> "EpochPart":
        """Returns the part with this row, which is also the part with this position."""
        index = bisect_right(stops, number)
        return cls(source, epoch, stops[index - 1] if index else 0, stops[index])

    @property
    def size(self) -> int:
        return self.stop - self.first

    @property
    def shard_bounds(self) -> Array:
        """Where each of its shards begins, and where the last one ends."""
        low, high = np.searchsorted(self.source.shard_bounds, [self.first, self.stop]).tolist()
        return self.source.shard_bounds[low : high + 1]


@dataclass(frozen=True)
class Order:
    """The stored order, and the base of the shuffles. Positions count from the start of a part."""

    seed: int | None = None
    window: int | None = None  # how many shards are shuffled together

    @staticmethod
    def of(seed: int | None = None, window: int | None = None) -> "Order":
        if seed is None:
            return Order()
        return _FullShuffle(seed) if window is None else _WindowShuffle(seed, window)

    @property
    def is_shuffled(self) -> bool:
        return self.seed is not None

    def rows_at(self, part: EpochPart, positions: Array) -> Array:
        """Returns the row that is read at each position."""
        return part.first + positions

    def position_of(self, part: EpochPart, row: int) -> int:
        """Undoes `rows_at`."""
        return row - part.first

    def window_at(self, part: EpochPart, position: int) -> tuple[Array, int]:
        """Returns the first row of each shard in a position's window, and the position at which that window ends."""
        bounds = part.shard_bounds
        shard = _interval_of(part.first + position, bounds)
        return bounds[shard : shard + 1], int(bounds[shard + 1]) - part.first

    def shards_in_a_window(self) -> int | None:
        """None stands for all of a source's."""
        return 1

    def __str__(self) -> str:
        return (
            "no shuffle (and so no seed)" if self.seed is None else f"shuffle seed {self.seed} and window {self.window}"
        )

    def _key(self, part: EpochPart) -> str:
        return f"{self.seed}/{part.epoch}/{part.first}"


class _FullShuffle(Order):
    def rows_at(self, part: EpochPart, positions: Array) -> Array:
        return part.first + permute(positions, part.size, self._key(part))

    def position_of(self, part: EpochPart, row: int) -> int:
        return unpermute(row - part.first, part.size, self._key(part))

    def window_at(self, part: EpochPart, position: int) -> tuple[Array, int]:
        return part.shard_bounds[:-1], part.size

    def shards_in_a_window(self) -> None:
        return None


@dataclass(frozen=True)
class _WindowShuffle(Order):
    """Lines the shards up in a new order each epoch, and shuffles the rows of each `window` of them together."""

    window: int = 1

    def rows_at(self, part: EpochPart, positions: Array) -> Array:
        first_rows, shard_bounds, window_bounds = self._lined_up(part)
        windows = np.searchsorted(window_bounds, positions, side="right") - 1
        in_line = np.empty_like(positions)
        for window in np.unique(windows).tolist():
            is_inside = windows == window
            low, high = window_bounds[window : window + 2].tolist()
            in_line[is_inside] = low + permute(positions[is_inside] - low, high - low, f"{self._key(part)}/{window}")
        shards = np.searchsorted(shard_bounds, in_line, side="right") - 1
        return first_rows[shards] + in_line - shard_bounds[shards]

    def position_of(self, part: EpochPart, row: int) -> int:
        first_rows, shard_bounds, window_bounds = self._lined_up(part)
        first_row = part.shard_bounds[_interval_of(row, part.shard_bounds)]
        (shard,) = np.flatnonzero(first_rows == first_row).tolist()
        in_line, window = int(shard_bounds[shard] + row - first_row), shard // self.window
        low, high = map(int, window_bounds[window : window + 2])
        return low + unpermute(in_line - low, high - low, f"{self._key(part)}/{window}")

    def window_at(self, part: EpochPart, position: int) -> tuple[Array, int]:
        first_rows, _, window_bounds = self._lined_up(part)
        window = _interval_of(position, window_bounds)
        return first_rows[window * self.window :][: self.window], int(window_bounds[window + 1])

    def shards_in_a_window(self) -> int:
        return self.window

    @lru_cache(maxsize=128)  # noqa: B019  An order is two numbers, which cost nothing to keep.
    def _lined_up(self, part: EpochPart) -> tuple[Array, Array, Array]:
        """Shuffles the shards. Returns each one's first row, and the bounds of the shards and windows in that line."""
        bounds = part.shard_bounds
        shards = permute(np.arange(len(bounds) - 1), len(bounds) - 1, f"{self._key(part)}/shards")
        in_line = bounds_of(np.diff(bounds)[shards])
        return bounds[shards], in_line, np.append(in_line[: -1 : self.window], in_line[-1])


def next_rows(source: Source, cursor: Cursor, count: int, order: Order) -> Array:
    """Returns the next `count` stored rows after a cursor."""
    found = [np.empty(0, np.int64)]
    while count:
        part, position = _next_position(source, cursor)
        page, start = divmod(position, _PAGE)
        rows = _stored_page(order, part, page)[start : start + count]
        found.append(rows)
        cursor = cursor.advanced(len(rows))
        count -= len(rows)
    return np.concatenate(found)


@dataclass(frozen=True)
class Window:
    """Shards whose rows are read together: one if unshuffled, and in a full shuffle, all."""

    source: Source
    first_rows: bytes  # of each shard, as an int64 array

    def shards(self) -> list[int]:
        shards, _ = self.source.locate(self.source.numbering.stored_rows(np.frombuffer(self.first_rows, np.int64)))
        return list(shards.tolist())


def windows_ahead(source: Source, cursor: Cursor, count: int, order: Order, epochs: int | None) -> Iterator[Window]:
    """Yields the windows that the next `count` rows come from, and one more, but none past the last epoch."""
    needed = min(max(count, 1), source.rows)
    while True:
        part, position = _next_position(source, cursor)
        if epochs is not None and part.epoch >= epochs:
            return
        first_rows, stop = order.window_at(part, position)
        yield Window(source, first_rows.tobytes())
        if needed <= 0:
            return
        cursor = cursor.advanced(stop - position)
        needed -= stop - position


def _next_position(source: Source, cursor: Cursor) -> tuple[EpochPart, int]:
    after = cursor.advanced(1)  # in the next epoch, if this one has ended
    part = EpochPart.holding(after.position - 1, source, after.epoch, after.parts)
    return part, after.position - 1 - part.first


@lru_cache(maxsize=256)
def _stored_page(order: Order, part: EpochPart, page: int) -> Array:
    positions = np.arange(page * _PAGE, min((page + 1) * _PAGE, part.size))
    return part.source.numbering.stored_rows(order.rows_at(part, positions))


def _interval_of(number: int, bounds: Array) -> int:
    return int(np.searchsorted(bounds, number, side="right")) - 1

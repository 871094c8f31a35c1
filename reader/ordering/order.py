"""The order of one source's rows: where a run stands in it, and which rows come next.

Rows have the numbers of `numbering.py` here, unless they are called stored.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from reader.ordering.numbering import View
from reader.ordering.permutation import permute, unpermute
from reader.sources import Source
from shard_format import UsageError
from shard_format.arithmetic import Array, bounds_of

_PAGE = 4096  # positions that are permuted together: a call costs about the same for one as for thousands


@dataclass(frozen=True)
class Shuffle:
    seed: int
    window: int | None = None  # how many shards are shuffled together; None is all

    def key(self, epoch: int, first_row: int) -> str:
        """Returns the key of the permutation of one part of one epoch."""
        return f"{self.seed}/{epoch}/{first_row}"


@dataclass(frozen=True)
class Cursor:
    """A place in a source. At the end of an epoch it stays there, so that appended rows can still join that epoch."""

    snapshot: int
    digest: str
    parts: tuple[int, ...]  # this epoch reads rows 0 to parts[0], then those that each move to a newer snapshot added
    epoch: int = 0
    position: int = 0  # the rows that have been begun
    resume_at: int = 0  # the token at which the last of those goes on, if it is being split; or else 0
    view: View = View()

    @classmethod
    def at_start(cls, source: Source) -> Self:
        if not source.tokens:
            raise UsageError(f"Every record of {source.name} has been removed. Leave it out, or add to it first.")
        return cls(source.snapshot, source.digest, (source.rows,), view=source.view)

    @property
    def rows(self) -> int:
        return self.parts[-1]

    def advanced(self, count: int) -> Self:
        """Returns the place that many rows on, which may be in a later epoch."""
        position = self.position + count
        if position <= self.rows:
            return replace(self, position=position)
        epochs, last = divmod(position - 1, self.rows)
        return replace(self, parts=(self.rows,), epoch=self.epoch + epochs, position=last + 1)

    def next_row(self) -> tuple[int, int, int, int]:
        """Returns the next row's epoch, the first row of its part and the row past it, and its position in the part."""
        after = self.advanced(1)  # in the next epoch, if this one has ended
        position = after.position - 1
        part = bisect_right(after.parts, position)
        first = after.parts[part - 1] if part > 0 else 0
        return after.epoch, first, after.parts[part], position - first

    def moved_to(self, source: Source) -> Self:
        """Returns the same place in a newer snapshot. An epoch that has begun gets the added rows as a last part."""
        earlier_parts = self.parts if self.position > 0 else ()
        parts = tuple(sorted({*earlier_parts, source.rows}))
        return replace(self, snapshot=source.snapshot, digest=source.digest, parts=parts, view=source.view)


def position_of(source: Source, parts: tuple[int, ...], epoch: int, row: int, shuffle: Shuffle | None) -> int:
    """Returns how many rows come before this one in an epoch that has these parts. It undoes `_page`."""
    if shuffle is None:
        return row
    part = bisect_right(parts, row)
    first, stop = (parts[part - 1] if part else 0), parts[part]
    key = shuffle.key(epoch, first)
    if shuffle.window is None:
        return first + unpermute(row - first, stop - first, key)
    shard_starts, shard_bounds = _shard_order(source, first, stop, key)
    shard_start = source.shard_bounds[np.searchsorted(source.shard_bounds, row, side="right") - 1]
    place, offset = int(np.flatnonzero(shard_starts == shard_start)[0]), row - shard_start
    window = place // shuffle.window
    low = int(shard_bounds[window * shuffle.window])
    high = int(shard_bounds[min((window + 1) * shuffle.window, len(shard_starts))])
    return first + low + unpermute(int(shard_bounds[place] + offset) - low, high - low, f"{key}/{window}")


def next_rows(source: Source, cursor: Cursor, count: int, shuffle: Shuffle | None) -> Array:
    """Returns the next `count` stored rows after a cursor."""
    runs = [np.empty(0, np.int64)]
    while count:
        epoch, first, stop, position = cursor.next_row()
        page, start = divmod(position, _PAGE)
        run = _stored_page(source, first, stop, epoch, page, shuffle)[start : start + count]
        runs.append(run)
        cursor = cursor.advanced(len(run))
        count -= len(run)
    return np.concatenate(runs)


@dataclass(frozen=True)
class Window:
    """Shards whose rows are read together: one if unshuffled, and in a full shuffle, all."""

    source: Source
    first_rows: bytes  # of each shard, as an int64 array

    def shards(self) -> list[int]:
        shards, _ = self.source.locate(self.source.numbering.stored_rows(np.frombuffer(self.first_rows, np.int64)))
        return list(shards.tolist())


def windows_ahead(
    source: Source, cursor: Cursor, count: int, shuffle: Shuffle | None, epochs: int | None
) -> Iterator[Window]:
    """Yields the windows that the next `count` rows come from, and one more, but none past the last epoch."""
    is_last = False
    needed = min(max(count, 1), source.rows)
    while not is_last:
        is_last = needed <= 0
        epoch, first, stop, position = cursor.next_row()
        if epochs is not None and epoch >= epochs:
            return
        first_rows, rows_left = _window_at(source, first, stop, epoch, position, shuffle)
        yield Window(source, first_rows.tobytes())
        cursor = cursor.advanced(rows_left)
        needed -= rows_left


def _window_at(
    source: Source, first: int, stop: int, epoch: int, position: int, shuffle: Shuffle | None
) -> tuple[Array, int]:
    """Returns the first row of each shard in a position's window, and how many rows the window has from there on."""
    bounds = source.shard_bounds
    if shuffle is None:
        shard = int(np.searchsorted(bounds, first + position, side="right")) - 1
        return bounds[shard : shard + 1], int(bounds[shard + 1]) - first - position
    if shuffle.window is None:
        low, high = np.searchsorted(bounds, [first, stop]).tolist()
        return bounds[low:high], stop - first - position
    shard_starts, shard_bounds = _shard_order(source, first, stop, shuffle.key(epoch, first))
    place = int(np.searchsorted(shard_bounds, position, side="right")) - 1
    low = place - place % shuffle.window
    high = min(low + shuffle.window, len(shard_starts))
    return shard_starts[low:high], int(shard_bounds[high]) - position


@lru_cache(maxsize=256)
def _stored_page(source: Source, first: int, stop: int, epoch: int, page: int, shuffle: Shuffle | None) -> Array:
    return source.numbering.stored_rows(_page(source, first, stop, epoch, page, shuffle))


def _page(source: Source, first: int, stop: int, epoch: int, page: int, shuffle: Shuffle | None) -> Array:
    """Returns one page of the order in which an epoch reads the rows `first` to `stop`."""
    positions = np.arange(page * _PAGE, min((page + 1) * _PAGE, stop - first))
    if shuffle is None:
        return first + positions
    key = shuffle.key(epoch, first)
    if shuffle.window is None:
        return first + permute(positions, stop - first, key)
    # The shards are put in a new order each epoch, and the rows of each `window` of them are shuffled together.
    shard_starts, shard_bounds = _shard_order(source, first, stop, key)
    window_bounds = np.append(shard_bounds[: -1 : shuffle.window], shard_bounds[-1])
    positions = _permute_within(positions, window_bounds, key)
    shards = np.searchsorted(shard_bounds, positions, side="right") - 1
    rows: Array = shard_starts[shards] + positions - shard_bounds[shards]
    return rows


def _permute_within(positions: Array, window_bounds: Array, key: str) -> Array:
    """Moves each position to another in its own window."""
    windows = np.searchsorted(window_bounds, positions, side="right") - 1
    permuted = np.empty_like(positions)
    for window in np.unique(windows).tolist():
        is_inside = windows == window
        low, high = window_bounds[window : window + 2].tolist()
        permuted[is_inside] = low + permute(positions[is_inside] - low, high - low, f"{key}/{window}")
    return permuted


@lru_cache(maxsize=128)
def _shard_order(source: Source, first: int, stop: int, key: str) -> tuple[Array, Array]:
    """Shuffles the shards that hold these rows. Returns each one's first row, and the running total of their rows."""
    low, high = np.searchsorted(source.shard_bounds, [first, stop]).tolist()
    shards = low + permute(np.arange(high - low), high - low, f"{key}/shards")
    starts = source.shard_bounds[shards]
    return starts, bounds_of(source.shard_bounds[shards + 1] - starts)

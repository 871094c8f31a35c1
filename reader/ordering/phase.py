"""A phase is a run of steps in which nothing changes, so that any of them is a little arithmetic away."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from reader.batches.splitting import WHOLE_ROWS, Split
from reader.ordering.order import Cursor
from reader.ordering.stretches import Stretch, stretches
from shard_format.arithmetic import Array


@dataclass(frozen=True)
class Steering:
    """What only some phases have."""

    mixed: int = 0  # how far the interleave had gone, if it goes on from the phase before
    caps: dict[str, int] = field(default_factory=dict)  # on a source's stored rows, over the whole run
    splits: dict[str, Split] = field(default_factory=dict)


@dataclass(frozen=True)
class Phase:
    step: int
    batch_size: int
    epochs: int | None
    shares: dict[str, int]  # of the rows that are delivered, for the sources that are being read
    cursors: dict[str, Cursor]  # at `step`, for every source that the run has known
    steering: Steering = Steering()

    @property
    def rows(self) -> int | None:
        """How many rows are left to deliver at the start of the phase, or None if they never end."""
        return self._stretches[-1].stop if self._stretches else 0

    def split_of(self, source: str) -> Split:
        return self.steering.splits.get(source, WHOLE_ROWS)

    def draws(self, step: int, count: int) -> Iterator[tuple[str, Cursor, Array]]:
        """Yields each source, its cursor at `step`, and its slots in the next `count` rows."""
        start = self._rows_before(step)
        slots_of = defaultdict(list)
        for stretch in self._stretches:
            first = max(start, stretch.start)
            stop = start + count if stretch.stop is None else min(start + count, stretch.stop)
            for source, slots in stretch.slots(first, stop - first) if first < stop else ():
                slots_of[source].append(slots + (first - start))
        given = self._given_before(start)
        for source, parts in slots_of.items():
            yield source, self._advanced(source, given[source]), np.concatenate(parts)

    def cursors_at(self, step: int) -> dict[str, Cursor]:
        """Returns where every source stands at the start of a step."""
        given = self._given_before(self._rows_before(step))
        return self.cursors | {source: self._advanced(source, count) for source, count in given.items()}

    def going_on(self, step: int, skipped_steps: int = 0) -> "Phase":
        """Returns a phase from `step` on, with the batches that this one has from `step + skipped_steps` on."""
        row = self._rows_before(step + skipped_steps)
        stretch = self._stretch_at(row)
        mixed = stretch.place(row) if stretch and len(stretch.shares) > 1 else 0
        cursors = self.cursors_at(step + skipped_steps)
        return replace(self, step=step, cursors=cursors, steering=replace(self.steering, mixed=mixed))

    @cached_property
    def _stretches(self) -> list[Stretch]:
        limits = {source: limit for source in self.shares if (limit := self._rows_left(source)) is not None}
        return stretches(self.shares, limits, self.steering.mixed)

    def _rows_left(self, source: str) -> int | None:
        cursor = self.cursors[source]
        ends = [] if self.epochs is None else [self.epochs * cursor.rows]
        ends += [self.steering.caps[source]] if source in self.steering.caps else []
        if not ends:
            return None
        stored_rows = min(ends) - cursor.epoch * cursor.rows - cursor.position
        split = self.split_of(source)
        return stored_rows * split.pieces_of_a_row + split.pieces_left(cursor) if stored_rows >= 0 else 0

    def _rows_before(self, step: int) -> int:
        rows = (step - self.step) * self.batch_size
        return rows if self.rows is None else min(rows, self.rows)

    def _stretch_at(self, row: int) -> Stretch | None:
        return next((stretch for stretch in reversed(self._stretches) if stretch.start <= row), None)

    def _given_before(self, row: int) -> dict[str, int]:
        stretch = self._stretch_at(row)
        return stretch.given_before(row) if stretch else {}

    def _advanced(self, source: str, count: int) -> Cursor:
        return self.split_of(source).advanced(self.cursors[source], count)

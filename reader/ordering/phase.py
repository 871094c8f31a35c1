"""A phase is a run of steps in which nothing changes, so that any of them is a little arithmetic away."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np

from reader.ordering.cursor import WHOLE_ROWS, Cursor, Cut
from reader.ordering.interleave import Stretch, stretches
from shard_format.arithmetic import Array


class Steering(msgspec.Struct, frozen=True, rename={"interleaved": "mixed", "cuts": "splits"}):
    """What only some phases have. `rename` gives the keys that a state has."""

    interleaved: int = 0  # how far the interleave had gone, if it goes on from the phase before
    caps: dict[str, int] = {}  # on a source's stored rows, over the whole run
    cuts: dict[str, Cut] = {}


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

    def cut_of(self, source: str) -> Cut:
        return self.steering.cuts.get(source, WHOLE_ROWS)

    def draws(self, step: int, count: int) -> Iterator[tuple[str, Cursor, Array]]:
        """Yields each source, its cursor at `step`, and its slots in the next `count` rows."""
        start = self._rows_before(step)
        slots_of = defaultdict(list)
        for stretch in self._stretches:
            first = max(start, stretch.start)
            stop = start + count if stretch.stop is None else min(start + count, stretch.stop)
            if first < stop:
                for source, slots in stretch.slots(first, stop - first):
                    slots_of[source].append(slots + (first - start))
        given = self._given_before(start)
        for source, slots_by_stretch in slots_of.items():
            yield source, self._advanced(source, given[source]), np.concatenate(slots_by_stretch)

    def cursors_at(self, step: int) -> dict[str, Cursor]:
        """Returns where every source stands at the start of a step."""
        given = self._given_before(self._rows_before(step))
        return self.cursors | {source: self._advanced(source, count) for source, count in given.items()}

    def going_on(self, step: int, skipped_steps: int = 0) -> "Phase":
        """Returns a phase from `step` on, with the batches that this one has from `step + skipped_steps` on."""
        row = self._rows_before(step + skipped_steps)
        stretch = self._stretch_at(row)
        interleaved = stretch.place(row) if stretch and len(stretch.shares) > 1 else 0
        cursors = self.cursors_at(step + skipped_steps)
        steering = msgspec.structs.replace(self.steering, interleaved=interleaved)
        return replace(self, step=step, cursors=cursors, steering=steering)

    @cached_property
    def _stretches(self) -> list[Stretch]:
        limits = {source: limit for source in self.shares if (limit := self._rows_left(source)) is not None}
        return stretches(self.shares, limits, self.steering.interleaved)

    def _rows_left(self, source: str) -> int | None:
        cursor = self.cursors[source]
        end = min(self.steering.caps.get(source, math.inf), (self.epochs or math.inf) * cursor.rows)
        if end == math.inf:
            return None
        stored_rows = int(end) - cursor.epoch * cursor.rows - cursor.position
        cut = self.cut_of(source)
        return stored_rows * cut.fragments_of_a_row + cut.fragments_left(cursor) if stored_rows >= 0 else 0

    def _rows_before(self, step: int) -> int:
        rows = (step - self.step) * self.batch_size
        return rows if self.rows is None else min(rows, self.rows)

    def _stretch_at(self, row: int) -> Stretch | None:
        return next((stretch for stretch in reversed(self._stretches) if stretch.start <= row), None)

    def _given_before(self, row: int) -> dict[str, int]:
        stretch = self._stretch_at(row)
        return stretch.given_before(row) if stretch else {}

    def _advanced(self, source: str, count: int) -> Cursor:
        return self.cut_of(source).advanced(self.cursors[source], count)

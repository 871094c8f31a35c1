"""The rows that a run reads of a source, numbered from 0. They are its stored rows, but for those that were emptied.

A run's numbers never change. A move to a newer snapshot only adds rows at the end, so the run keeps its order.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shard_format.arithmetic import Array, bounds_of
from shard_format.rows import row_sets
from shard_format.snapshot import Snapshot


class Layer(NamedTuple):
    """A snapshot whose skipped rows mattered when a run began in it, or moved to it."""

    snapshot: int
    rows_before: int  # those that were stored in the snapshot that the run came from


@dataclass(frozen=True)
class View:
    """What a run has taken for granted of a source. The default is that nothing had been removed."""

    layers: tuple[Layer, ...] = ()
    tokens_gone: int = 0  # these do not count in its weight. Later removals do, until it moves on to new rows.
    examples_gone: int = 0


@dataclass(frozen=True, eq=False)
class Numbering:
    sets: list[Array]  # of stored rows, one after the other

    @classmethod
    def of(cls, layers: tuple[Layer, ...], stored: Snapshot) -> "Numbering":
        sets: list[Array] = []
        end = 0
        for number, rows_before in layers:
            snapshot = stored if number == stored.manifest.snapshot else Snapshot.open(stored.root, number)
            sets.append(row_sets.between(end, rows_before))
            sets.append(cls(sets).lacking(snapshot))
            end = snapshot.manifest.rows
        return cls([*sets, row_sets.between(end, stored.manifest.rows)])

    @property
    def count(self) -> int:
        return int(self._bounds[-1])

    def lacking(self, snapshot: Snapshot) -> Array:
        """Returns the rows that a new run would read in a snapshot, and that have no number here."""
        to_read = row_sets.without(row_sets.between(0, snapshot.manifest.rows), snapshot.skipped)
        return row_sets.without(to_read, row_sets.joined(self.sets))

    def stored_rows(self, numbers: Array) -> Array:
        ranges = np.searchsorted(self._bounds, numbers, side="right") - 1
        return self._edges[::2][ranges] + numbers - self._bounds[ranges]

    def number_of(self, row: int) -> int | None:
        starts, stops = self._edges[::2], self._edges[1::2]
        holding = np.flatnonzero((starts <= row) & (row < stops))
        return int(self._bounds[holding[0]] + row - starts[holding[0]]) if len(holding) else None

    def shard_bounds(self, stored_bounds: Array) -> Array:
        """Returns the numbers at which another shard begins, and the count. A shard with no row here has none."""
        firsts = bounds_of(np.array(list(map(row_sets.size, self.sets))))
        own = (
            first + row_sets.counts_below(rows, stored_bounds) for first, rows in zip(firsts, self.sets, strict=False)
        )
        return np.unique(np.concatenate(list(own)))

    @cached_property
    def _edges(self) -> Array:
        return np.concatenate(self.sets)

    @cached_property
    def _bounds(self) -> Array:
        return bounds_of(self._edges[1::2] - self._edges[::2])

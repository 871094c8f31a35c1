"""Sets of row numbers, each as the sorted edges of its ranges: `[2, 4, 7, 8]` holds the rows 2, 3 and 7."""

from collections.abc import Callable

import numpy as np

from shard_format.arithmetic import Array, bounds_of


def between(start: int, stop: int) -> Array:
    return np.array([start, stop] if start < stop else [], np.int64)


def of_flags(flags: Array, first: int) -> Array:
    """Returns the rows whose flags are set. The first flag is that of row `first`."""
    return first + np.flatnonzero(np.diff(flags, prepend=False, append=False))


def joined(parts: list[Array]) -> Array:
    """Returns the union of sets that have no row in common."""
    edges, counts = np.unique(np.concatenate([np.empty(0, np.int64), *parts]), return_counts=True)
    return edges[counts == 1]  # where one range ends and the next starts, there is no edge


def without(rows: Array, others: Array) -> Array:
    return _combined(rows, others, lambda ours, theirs: ours & ~theirs)


def common(rows: Array, others: Array) -> Array:
    return _combined(rows, others, np.logical_and)


def size(rows: Array) -> int:
    return int((rows[1::2] - rows[::2]).sum())


def counts_below(rows: Array, numbers: Array) -> Array:
    """Returns how many of the rows are below each number."""
    if len(rows) == 0:
        return np.zeros(len(numbers), np.int64)
    at_edges = bounds_of(rows[1::2] - rows[::2]).repeat(2)[1:-1]
    return np.interp(numbers, rows, at_edges).round().astype(np.int64)


def _combined(rows: Array, others: Array, rule: Callable[[Array, Array], Array]) -> Array:
    edges = np.sort(np.concatenate([rows, others])).astype(np.int64)
    in_ours, in_theirs = (np.searchsorted(each, edges, side="right") % 2 == 1 for each in (rows, others))
    return np.compress(np.diff(rule(in_ours, in_theirs), prepend=False), edges)

"""A keyed permutation of range(size), for any positions at once, with no table.

Grain's own shuffle is not always a permutation.

Checkpoints depend on every detail here. A change needs a new `ORDER_VERSION`, with this one kept beside it.
"""

import hashlib
import math

import numpy as np

from shard_format.arithmetic import Array, ceil_div

ORDER_VERSION = 1


def permute(positions: Array, size: int, key: str) -> Array:
    """Returns the value at each position.

    It is a Feistel network on a grid that just covers `size`. A value that lands past `size` is permuted again.
    """
    sides, round_keys = _grid_and_keys(size, key)
    values = _network(positions.astype(np.uint64), sides, round_keys)
    while len(outside := np.flatnonzero(values >= size)):
        values[outside] = _network(values[outside], sides, round_keys)
    return values.astype(np.int64)


def permute_each(positions: Array, sizes: Array, numbers: Array, key: str) -> Array:
    """Is `permute` for many ranges in one call. Each position comes with the size and the number of its range."""
    sizes = sizes.astype(np.uint64)
    widths = np.sqrt(sizes - np.uint64(1)).astype(np.uint64) + np.uint64(1)
    heights = (sizes + widths - np.uint64(1)) // widths
    round_keys = _mix(_round_keys(key)[:, None] + numbers.astype(np.uint64))
    values = _network(positions.astype(np.uint64), (heights, widths), round_keys)
    while len(outside := np.flatnonzero(values >= sizes)):
        values[outside] = _network(values[outside], (heights[outside], widths[outside]), round_keys[:, outside])
    return values.astype(np.int64)


def unpermute(value: int, size: int, key: str) -> int:
    """Returns the position at which `permute` gives this value."""
    (height, width), round_keys = _grid_and_keys(size, key)
    cell = np.array([value], np.uint64)
    while True:
        row, column = np.divmod(cell, width)
        for row_key, column_key in round_keys.reshape(-1, 2)[::-1]:
            column = (column + width - _mix(row + column_key) % width) % width
            row = (row + height - _mix(column + row_key) % height) % height
        cell = row * width + column
        if cell[0] < size:
            return int(cell[0])


def _grid_and_keys(size: int, key: str) -> tuple[tuple[np.uint64, np.uint64], Array]:
    width = math.isqrt(size - 1) + 1
    sides = np.uint64(ceil_div(size, width)), np.uint64(width)
    return sides, _round_keys(key)


def _round_keys(key: str) -> Array:
    return np.frombuffer(hashlib.sha512(key.encode()).digest(), "<u8")


def _network(values: Array, sides: tuple[np.uint64, np.uint64] | tuple[Array, Array], round_keys: Array) -> Array:
    """Moves each cell of the grid: by turns, its row by a hash of its column, and its column by one of its row."""
    height, width = sides
    row, column = np.divmod(values, width)
    for row_key, column_key in zip(round_keys[::2], round_keys[1::2], strict=True):
        row = (row + _mix(column + row_key)) % height
        column = (column + _mix(row + column_key)) % width
    return row * width + column


def _mix(values: Array) -> Array:
    """Applies SplitMix64's finaliser, cut to 63 bits so that adding it cannot overflow."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (values ^ (values >> np.uint64(31))) >> np.uint64(1)

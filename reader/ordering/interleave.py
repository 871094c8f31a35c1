"""A fixed interleave of sources: no chance, and any stretch of it in constant time.

The sources are halved again and again. Of the first n rows, `round(n * share)` go to the left half, so each
source's count stays within half a row of exact for each halving.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from shard_format.arithmetic import Array

SHARE_BITS = 32
_ONE = 1 << SHARE_BITS


def interleave(shares: Sequence[int], start: int, count: int) -> Iterator[tuple[int, int, Array]]:
    """Divides the rows `start` to `start + count` of a mixture among its sources.

    Yields each source's number, how many rows it gave before `start`, and which of these rows are its own. With
    shares of `[2, 1]`, rows 3 to 6 give `(0, 2, [0, 2])` and `(1, 1, [1])`.
    """
    return _halve(shares, 0, start, np.arange(count))


def _halve(shares: Sequence[int], first_source: int, start: int, slots: Array) -> Iterator[tuple[int, int, Array]]:
    if len(shares) == 1:
        yield first_source, start, slots
        return
    half = len(shares) // 2
    # In fixed point. `start` may be huge, so its product stays a Python int, and numpy gets only the remainder.
    left_share = _left_share(shares)
    left_before, remainder = divmod(start * left_share + _ONE // 2, _ONE)
    left_so_far = (remainder + np.arange(len(slots) + 1) * left_share) >> SHARE_BITS
    goes_left = left_so_far[1:] != left_so_far[:-1]
    yield from _halve(shares[:half], first_source, left_before, slots[goes_left])
    yield from _halve(shares[half:], first_source + half, start - left_before, slots[~goes_left])


def counts_before(shares: Sequence[int], start: int) -> list[int]:
    """Returns how many of a mixture's first `start` rows each source gives."""
    if len(shares) == 1:
        return [start]
    half = len(shares) // 2
    left_before = (start * _left_share(shares) + _ONE // 2) // _ONE
    return counts_before(shares[:half], left_before) + counts_before(shares[half:], start - left_before)


def _left_share(shares: Sequence[int]) -> int:
    return sum(shares[: len(shares) // 2]) * _ONE // sum(shares)

"""A fixed interleave of sources: no chance, and any stretch of it in constant time.

The sources are halved again and again. Of the first n rows, `round(n * share)` go to the left half, so each
source's count stays within half a row of exact for each halving.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from shard_format.rows import Array

SHARE_BITS = 32


def interleave(shares: Sequence[int], start: int, count: int) -> Iterator[tuple[int, int, Array]]:
    """For the rows `start` to `start + count` of the mixture, and each source in turn:
    its number, how many rows it gave before, and which of these rows are its own."""
    return _halve(shares, 0, start, np.arange(count))


def _halve(shares: Sequence[int], first: int, start: int, slots: Array) -> Iterator[tuple[int, int, Array]]:
    if len(shares) == 1:
        yield first, start, slots
        return
    half = len(shares) // 2
    left = (sum(shares[:half]) << SHARE_BITS) // sum(shares)
    before, carry = divmod(start * left + (1 << SHARE_BITS - 1), 1 << SHARE_BITS)
    counts = (carry + np.arange(len(slots) + 1) * left) >> SHARE_BITS
    goes_left = counts[1:] != counts[:-1]
    yield from _halve(shares[:half], first, before, slots[goes_left])
    yield from _halve(shares[half:], first + half, start - before, slots[~goes_left])

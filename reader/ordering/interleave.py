"""A fixed interleave of sources: no chance, and any range of it in constant time.

The sources are halved again and again. Of the first n rows, `round(n * share)` go to the left half, so each
source's count stays within half a row of exact for each halving. A mixture whose sources run out is a few
*stretches*, each an interleave of the sources that still have rows.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shard_format.arithmetic import Array

SHARE_BITS = 32
_ONE = 1 << SHARE_BITS
_NEVER = 1 << 62


def interleave(shares: Sequence[int], start: int, slots: Array, first: int = 0) -> Iterator[tuple[int, int, Array]]:
    """Divides a mixture's rows from `start` on, one for each slot, among its sources, which count from `first`.

    Yields each source's number, how many rows it gave before `start`, and which of the slots are its own. With
    shares of `[2, 1]`, rows 3 to 6 in the slots `[0, 1, 2]` give `(0, 2, [0, 2])` and `(1, 1, [1])`.
    """
    if len(shares) == 1:
        yield first, start, slots
        return
    half = len(shares) // 2
    # In fixed point. `start` may be huge, so its product stays a Python int, and numpy gets only the remainder.
    left_share = _left_share(shares)
    left_before, remainder = divmod(start * left_share + _ONE // 2, _ONE)
    left_so_far = (remainder + np.arange(len(slots) + 1) * left_share) >> SHARE_BITS
    goes_left = left_so_far[1:] != left_so_far[:-1]
    yield from interleave(shares[:half], left_before, slots[goes_left], first)
    yield from interleave(shares[half:], start - left_before, slots[~goes_left], first + half)


def counts_before(shares: Sequence[int], start: int) -> list[int]:
    """Returns how many of a mixture's first `start` rows each source gives."""
    if len(shares) == 1:
        return [start]
    half = len(shares) // 2
    left_before = (start * _left_share(shares) + _ONE // 2) // _ONE
    return counts_before(shares[:half], left_before) + counts_before(shares[half:], start - left_before)


def _left_share(shares: Sequence[int]) -> int:
    return sum(shares[: len(shares) // 2]) * _ONE // sum(shares)


@dataclass(frozen=True)
class Stretch:
    start: int  # in the rows of the mixture
    stop: int | None
    shares: dict[str, int]
    offset: int  # how far its interleave had gone before `start`
    given: dict[str, int]  # by each source, before `start`

    def given_before(self, row: int) -> dict[str, int]:
        """Returns how many rows each source gives before this row of the mixture."""
        shares = list(self.shares.values())
        so_far, at_start = counts_before(shares, self.place(row)), counts_before(shares, self.offset)
        counts = zip(self.shares, so_far, at_start, strict=True)
        return self.given | {source: self.given[source] + now - earlier for source, now, earlier in counts}

    def slots(self, row: int, count: int) -> Iterator[tuple[str, Array]]:
        """Yields each source, and which of these rows are its own."""
        sources = list(self.shares)
        for number, _, slots in interleave(list(self.shares.values()), self.place(row), np.arange(count)):
            yield sources[number], slots

    def place(self, row: int) -> int:
        return self.offset + row - self.start


def stretches(shares: Mapping[str, int], limits: Mapping[str, int], offset: int) -> list[Stretch]:
    """`limits` are the rows that are left of the sources that end. There is no stretch if no row is left."""
    found = []
    given = dict.fromkeys(shares, 0)
    start = 0
    while active := {key: shares[key] for key in sorted(shares) if given[key] < limits.get(key, _NEVER)}:
        endless = Stretch(start, None, active, offset, given)
        stop = _first_row_after_a_limit(endless, limits)
        found.append(Stretch(start, stop, active, offset, given))
        if stop is None:
            break
        given, start, offset = endless.given_before(stop), stop, 0
    return found


def _first_row_after_a_limit(stretch: Stretch, limits: Mapping[str, int]) -> int | None:
    ending = [source for source in stretch.shares if source in limits]

    def has_run_out(row: int) -> bool:
        given = stretch.given_before(row)
        return any(given[source] >= limits[source] for source in ending)

    if not ending or not has_run_out(_NEVER):
        return None
    return bisect_left(range(_NEVER), True, stretch.start, key=has_run_out)

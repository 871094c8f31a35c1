"""A mixture whose sources run out. It is a few *stretches*, each an interleave of the sources that still have rows."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from reader.ordering.interleave import counts_before, interleave
from shard_format.arithmetic import Array

_NEVER = 1 << 62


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
        counts = zip(
            self.shares, counts_before(shares, self.place(row)), counts_before(shares, self.offset), strict=True
        )
        return self.given | {source: self.given[source] + now - earlier for source, now, earlier in counts}

    def slots(self, row: int, count: int) -> Iterator[tuple[str, Array]]:
        """Yields each source, and which of these rows are its own."""
        sources = list(self.shares)
        for number, _, slots in interleave(list(self.shares.values()), self.place(row), count):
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

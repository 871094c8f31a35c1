"""Means over all ranks and batches, in which each target or pair counts once."""

from collections import defaultdict

from accelerate.utils import gather_object

Measured = dict[str, tuple[float, int]]  # for each name, a mean and the number of things that it is over


class Means:
    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: defaultdict[str, int] = defaultdict(int)

    def add(self, measured: Measured, prefix: str = "") -> None:
        for name, (mean, count) in measured.items():
            if count:
                self._sums[prefix + name] += mean * count
                self._counts[prefix + name] += count

    def over_all_ranks(self) -> dict[str, float]:
        """Every rank must call it."""
        everyones = Means()
        for theirs in gather_object([self._measured()]):
            everyones.add(theirs)
        return {name: mean for name, (mean, _) in everyones._measured().items()}

    def _measured(self) -> Measured:
        return {name: (self._sums[name] / count, count) for name, count in self._counts.items()}

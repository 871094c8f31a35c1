"""Whether a holdout is about as large as was asked for."""

import math
from typing import NamedTuple, Self

from shard_format.tally import Count, Tally

_FAR = 2  # times too large or too small
_SURPRISE = 8  # chance gives more than this once in 3,000 times at most


class HoldoutShare(NamedTuple):
    fraction: float
    trained: int
    held_out: int

    @classmethod
    def of(cls, fraction: float, main: Tally, holdout: Tally) -> Self:
        """A removal does not change it."""
        return cls(fraction, *(each[Count.RECORDS_KEPT] + each[Count.RECORDS_REMOVED] for each in (main, holdout)))

    @property
    def is_far_off(self) -> bool:
        """Whether many records must have had one hash, and gone to one side together."""
        total = self.trained + self.held_out
        sides = [(self.held_out, self.fraction * total), (self.trained, (1 - self.fraction) * total)]
        surprise = sum(count * math.log(count / expected) for count, expected in sides if count)
        return surprise > _SURPRISE and any(not 1 / _FAR <= count / expected <= _FAR for count, expected in sides)

    def __str__(self) -> str:
        total = self.trained + self.held_out
        asked = self.fraction * total
        return f"{self.held_out:,} of {total:,} records are held out, where about {asked:,.0f} were asked for"

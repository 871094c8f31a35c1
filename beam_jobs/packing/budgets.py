"""What a row has room for: so many tokens, so many segments, and so much of each payload that has a limit."""

from collections.abc import Iterable
from typing import NamedTuple

_FLAG = 1 << 31


class Budgets(NamedTuple):
    """All but the tokens are 32 bits each of one integer, so that a packer tests them with one subtraction.

    The top bit of each is a flag, which is cleared by taking more than is left: a chunk fits a row's `room` if
    `(room - cost) & flags == flags`.
    """

    tokens: int
    room: int  # in an empty row
    flags: int
    costs: list[int]  # of each chunk. A cost of 1 is one segment, and nothing else.

    @classmethod
    def of(cls, tokens: int, segments: int | None, chunks: int) -> "Budgets":
        return cls(tokens, min(segments or tokens, tokens) | _FLAG, _FLAG, [1] * chunks)

    def and_also(self, limit: int, costs: Iterable[int]) -> "Budgets":
        """Adds a budget. No chunk may cost more than the limit."""
        shift = self.flags.bit_length()
        both = [own | cost << shift for own, cost in zip(self.costs, costs, strict=True)]
        return Budgets(self.tokens, self.room | (limit | _FLAG) << shift, self.flags | _FLAG << shift, both)

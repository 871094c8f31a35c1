"""What a payload declares. A row stores each of its payloads after its columns, as one *part* for each segment."""

import struct
from collections.abc import Sequence
from typing import Any, ClassVar

from shard_format.arithmetic import Array
from shard_format.rows.layout import Layout
from shard_format.rows.segments import Rows

_SIZE = struct.Struct("<I")


class Payload:
    """By default it is made of one column of a record, and each part starts with its size."""

    name: ClassVar[str]  # it is stored, so never change one
    column: ClassVar[str | None] = None  # a new dataset has the payload if its first record has this
    most_in_a_row: ClassVar[int | None] = None  # the budget under which rows are packed, in the unit of `cost`

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @property
    def is_stored(self) -> bool:
        return self.name in self.layout.payloads

    @property
    def batch_keys(self) -> tuple[str, ...]:
        return ()

    def encode(self, value: Any) -> bytes:
        """Takes its column's value. A `ValueError` or `TypeError` makes that a bad record."""
        raise NotImplementedError

    def decode(self, content: bytes) -> Any:
        raise NotImplementedError

    def cost(self, value: Any) -> int:
        return 0

    def arrays(self, values: list[Any], rows: Rows) -> dict[str, Array]:
        """Returns what it adds to a batch: for each of `batch_keys`, an array with an entry for each token."""
        return {}

    def as_columns(self, value: Any) -> dict[str, Any]:
        """Returns what `trace` and an export show of it, as plain JSON."""
        return {self.name: value}

    def part_of(self, value: Any) -> bytes:
        content = self.encode(value)
        return _SIZE.pack(len(content)) + content

    def values_of(self, parts: Sequence[bytes]) -> list[Any]:
        return [self.decode(part[_SIZE.size :]) for part in parts]

    def split(self, tails: list[bytes], segments: Array, counts: Array) -> tuple[list[bytes], list[bytes]]:
        """Takes its parts off the start of what is left of each row. Returns those, and the rests."""
        parts, rests = [], []
        for tail, count in zip(tails, counts.tolist(), strict=True):
            stop = 0
            for _ in range(count):
                start, stop = stop, stop + _SIZE.size + int.from_bytes(tail[stop : stop + _SIZE.size], "little")
                parts.append(tail[start:stop])
            if stop > len(tail):
                raise ValueError(f"its {self.name} are cut short")
            rests.append(tail[stop:])
        return parts, rests

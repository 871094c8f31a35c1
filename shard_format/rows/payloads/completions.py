"""A prompt's reference completion: tokens that are stored with it, but are not in its row."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from shard_format.arithmetic import Array, bounds_of
from shard_format.rows.payloads.payload import Payload

COMPLETIONS = "completions"


class Completions(Payload):
    """A part's size is in its segment's `completion`."""

    name = COMPLETIONS

    @property
    def is_stored(self) -> bool:
        return not self.layout.row_kind.has_loss

    def as_columns(self, value: Array) -> dict[str, Any]:
        return {}

    def part_of(self, value: Array) -> bytes:
        return value.astype(self.layout.columns[0].dtype).tobytes()

    def values_of(self, parts: Sequence[bytes]) -> list[Array]:
        return [np.frombuffer(part, self.layout.columns[0].dtype).astype(np.int32) for part in parts]

    def split(self, tails: list[bytes], segments: Array, counts: Array) -> tuple[list[bytes], list[bytes]]:
        edges = bounds_of(segments["completion"]) * self.layout.columns[0].width
        sizes = np.diff(edges[bounds_of(counts)]).tolist()
        joined = b"".join([tail[:size] for tail, size in zip(tails, sizes, strict=True)])
        if len(joined) < edges[-1]:
            raise ValueError("its completions are cut short")
        parts = [joined[start:stop] for start, stop in pairwise(edges.tolist())]
        return parts, [tail[size:] for tail, size in zip(tails, sizes, strict=True)]

"""A hash of each example, stored beside its shard. A removal finds exact copies by these, and reads no other shard."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
import xxhash

from shard_format.arithmetic import Array
from shard_format.attachments import Attachment, Kind, Place, load_array

_RAW = 0x9E3779B97F4A7C15


def hash_of(content: bytes) -> int:
    return int.from_bytes(xxhash.xxh3_128_digest(content)[:8], "little")


def as_raw(value: int) -> int:
    """Turns an example's hash into that of the same example before a formatter, or back. They must not match."""
    return value ^ _RAW


@dataclass(frozen=True)
class Hashes:
    """Each is the first half of the hash in the example's signature, so a block that has only those can be searched.

    Other hashes by which an example can be found come first, and its own last.
    """

    values: Array
    steps: Array  # from each example's piece and record to the next one's, which compress to almost nothing

    @classmethod
    def of(cls, places: Sequence[Place], contents: Iterable[bytes], others: Iterable[tuple[Place, int]]) -> Self:
        own = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, contents)), "<u8")[::2]
        more = ((*place, value) for place, value in others)
        lines = np.concatenate([_table(more, 3), np.column_stack([_table(places, 2), own])])
        return cls(lines[:, 2], np.diff(lines[:, :2], axis=0, prepend=np.uint64(0)))

    @classmethod
    def load(cls, root: str, attachment: Attachment) -> Self:
        stored = load_array(root, attachment)
        if attachment.kind == Kind.HASHES:
            return cls(stored[:, 0], stored[:, 1:])
        places = np.column_stack([stored["piece"], stored["record"]]).astype("<u8")
        return cls(stored["hash"][:, 0], np.diff(places, axis=0, prepend=np.uint64(0)))

    def stored(self) -> Array:
        return np.asfortranarray(np.column_stack([self.values, self.steps]))

    def among(self, hashes: Collection[int]) -> list[tuple[Place, int]]:
        """Returns each of these hashes that it has, after its example's place."""
        is_found = np.isin(self.values, np.fromiter(hashes, np.uint64, len(hashes)))
        if not is_found.any():
            return []
        places = map(tuple, self.steps.cumsum(axis=0)[is_found].tolist())
        return list(zip(places, self.values[is_found].tolist(), strict=True))

    def places_with(self, hashes: Collection[int]) -> set[Place]:
        return {place for place, _ in self.among(hashes)}

    def all_at(self, places: Collection[Place]) -> list[tuple[Place, int]]:
        """Returns every hash that it has for these places."""
        own = self.steps.cumsum(axis=0)
        likely = np.isin(own[:, 1], np.array([record for _, record in places], np.uint64))
        found, wanted = zip(map(tuple, own[likely].tolist()), self.values[likely].tolist(), strict=True), set(places)
        return [(place, value) for place, value in found if place in wanted]

    def at(self, places: Collection[Place]) -> dict[Place, int]:
        """Returns the examples' own hashes, for those of the places that it has."""
        return dict(self.all_at(places))


def _table(lines: Iterable[Sequence[int]], width: int) -> Array:
    return np.fromiter(chain.from_iterable(lines), "<u8").reshape(-1, width)

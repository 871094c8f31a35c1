"""A hash of each example, stored beside its shard. A removal finds exact copies by these, and reads no other shard."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash

from shard_format.arithmetic import Array
from shard_format.attachments import Attachment, Kind, Place, load_array


@dataclass(frozen=True)
class Hashes:
    """Each is the first half of the hash in the example's signature, so a block that has only those can be searched."""

    values: Array
    steps: Array  # from each example's piece and record to the next one's, which compress to almost nothing

    @classmethod
    def of(cls, pieces: Iterable[int], records: Iterable[int], contents: Iterable[bytes]) -> Self:
        values = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, contents)), "<u8")[::2]
        places = np.column_stack([np.asarray(pieces, "<u8"), np.asarray(records, "<u8")])
        return cls(values, np.diff(places, axis=0, prepend=np.uint64(0)))

    @classmethod
    def load(cls, root: str, attachment: Attachment) -> Self:
        stored = load_array(root, attachment)
        if attachment.kind == Kind.HASHES:
            return cls(stored[:, 0], stored[:, 1:])
        places = np.column_stack([stored["piece"], stored["record"]]).astype("<u8")
        return cls(stored["hash"][:, 0], np.diff(places, axis=0, prepend=np.uint64(0)))

    def stored(self) -> Array:
        return np.asfortranarray(np.column_stack([self.values, self.steps]))

    def places_with(self, hashes: Collection[int]) -> set[Place]:
        is_found = np.isin(self.values, np.fromiter(hashes, np.uint64, len(hashes)))
        return set(map(tuple, self.steps.cumsum(axis=0)[is_found].tolist())) if is_found.any() else set()

    def at(self, places: Collection[Place]) -> dict[Place, int]:
        """Returns the hashes of those of the places that it has."""
        own = self.steps.cumsum(axis=0)
        likely = np.isin(own[:, 1], np.array([record for _, record in places], np.uint64))
        found = dict(zip(map(tuple, own[likely].tolist()), self.values[likely].tolist(), strict=True))
        return {place: found[place] for place in places if place in found}

"""Two hashes of each example, stored beside its shard so that its copies can be found, and choices made by hash.

One is of its exact content, for removals. The other is its *essence*: a hash of what a model would be tested on, which
is a document's text or a chat's opening question, whatever its case and spacing. That decides its side of the holdout.
Every job stores essences, so that `verify` and --dedup-against can compare datasets with no shard decoded.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import xxhash

from beam_jobs.compiled import compiled
from beam_jobs.utf8 import CharacterSearch, batches_of
from shard_format.arithmetic import Array
from shard_format.rows.places import Place, packed, unpacked
from shard_format.tables.attachments import Attachment, Kind, load_array

UNKNOWN = 0  # in the place of a hash that was not made
_RAW = 0x9E3779B97F4A7C15
_FEW = 4  # characters that are quicker to replace one by one
_ASCII = bytes(range(128))
_SPACES = bytes(each for each in _ASCII if chr(each).isspace())
_LOWER_CASE = bytes(range(256)).lower()
_AS_LOWER_CASE, _IS_KEPT = np.frombuffer(_LOWER_CASE, np.uint8), ~np.isin(np.arange(256), list(_SPACES))
_WORTH_LOADING_NUMBA = 4 << 20  # characters in a block, which suggest a long job
# Each use has its own seed, or a sample would take just the documents that are rearranged.
SAMPLE_SEED = 1
FIM_SEEDS = range(2, 6)  # whether, in which order, and the two cuts


def hash_of(content: bytes) -> int:
    return int.from_bytes(xxhash.xxh3_128_digest(content)[:8], "little")


def essence_of(text: str) -> int:
    """Hashes it in lower case and with no white space. Bytes are quicker, where little but ASCII has to change."""
    data = text.encode(errors="surrogatepass")
    if not text.isascii():
        beyond_ascii = data.translate(None, _ASCII).decode(errors="surrogatepass")
        is_folded = _folded(beyond_ascii) == beyond_ascii
        changing = [] if is_folded else [each for each in set(beyond_ascii) if _folded(each) != each]
        if len(changing) > _FEW:
            return xxhash.xxh3_64_intdigest(_folded(text).encode(errors="surrogatepass"))
        for each in changing:
            data = data.replace(each.encode(), _folded(each).encode())
    return xxhash.xxh3_64_intdigest(data.translate(_LOWER_CASE, _SPACES))


def essences_of(texts: Sequence[str]) -> list[int]:
    """Returns each one's `essence_of`, in a third of the time if they are many."""
    if sum(map(len, texts)) < _WORTH_LOADING_NUMBA:
        return list(map(essence_of, texts))
    essences: list[int] = []
    for batch in batches_of(texts):
        kept, bounds = np.empty(len(batch.data), np.uint8), np.zeros(len(batch.bounds), np.int64)
        _fold_ascii(batch.data, batch.bounds, kept, bounds)
        view = kept.data
        essences += [xxhash.xxh3_64_intdigest(view[start:stop]) for start, stop in pairwise(bounds.tolist())]
        for number in _CHANGED_BY_FOLDING.texts_in(batch):
            essences[number] = essence_of(texts[number])
    return essences


@compiled
def _fold_ascii(data: Array, bounds: Array, kept: Array, kept_bounds: Array) -> None:
    """It has no branch for a space, which is what makes `bytes.translate` slow. Unsigned indices have none either."""
    size = np.uint64(0)
    for text in range(1, len(bounds)):
        for place in range(np.uint64(bounds[text - 1]), np.uint64(bounds[text])):
            kept[size] = _AS_LOWER_CASE[data[place]]
            size += np.uint64(_IS_KEPT[data[place]])
        kept_bounds[text] = size


def _folded(text: str) -> str:
    return "".join(text.casefold().split())


_CHANGED_BY_FOLDING = CharacterSearch(lambda characters: [_folded(each) != each for each in characters])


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
    essences: Array  # beside an example's own hash. Token ids have none unless the job decoded them.

    @classmethod
    def of(
        cls, places: Sequence[Place], contents: Iterable[bytes], essences: Array, others: Iterable[tuple[Place, int]]
    ) -> Self:
        own = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, contents)), "<u8")[::2]
        more = ((*place.packed, value) for place, value in others)
        lines = np.concatenate([np.array(list(more), "<u8").reshape(-1, 3), np.column_stack([packed(places), own])])
        steps = np.diff(lines[:, :2], axis=0, prepend=np.uint64(0))
        return cls(lines[:, 2], steps, np.pad(essences, (len(lines) - len(own), 0)))

    @classmethod
    def load(cls, root: str, attachment: Attachment) -> Self:
        stored = load_array(root, attachment)
        if attachment.kind == Kind.HASHES:
            return cls(stored[:, 0], stored[:, 1:3], stored[:, 3:].sum(axis=1, dtype=np.uint64))
        places = np.column_stack([stored["piece"], stored["record"]]).astype("<u8")
        return cls(stored["hash"][:, 0], np.diff(places, axis=0, prepend=np.uint64(0)), np.zeros(len(stored), "<u8"))

    def stored(self) -> Array:
        return np.asfortranarray(np.column_stack([self.values, self.steps, self.essences]))

    def essences_by_place(self) -> dict[Place, int]:
        return dict(self._by_place(self.essences, self.essences != UNKNOWN))

    def among(self, hashes: Collection[int]) -> list[tuple[Place, int]]:
        """Returns each of these hashes that it has, after its example's place."""
        is_found = np.isin(self.values, np.fromiter(hashes, np.uint64, len(hashes)))
        return self._by_place(self.values, is_found) if is_found.any() else []

    def places_with(self, hashes: Collection[int]) -> set[Place]:
        return {place for place, _ in self.among(hashes)}

    def all_at(self, places: Collection[Place]) -> list[tuple[Place, int]]:
        """Returns every hash that it has for these places."""
        likely, wanted = np.isin(self.steps[:, 1].cumsum(), packed(places)[:, 1]), set(places)
        return [(place, value) for place, value in self._by_place(self.values, likely) if place in wanted]

    def at(self, places: Collection[Place]) -> dict[Place, int]:
        """Returns the examples' own hashes, for those of the places that it has."""
        return dict(self.all_at(places))

    def _by_place(self, values: Array, is_wanted: Array) -> list[tuple[Place, int]]:
        places = unpacked(*self.steps.cumsum(axis=0)[is_wanted].T)
        return list(zip(places, values[is_wanted].tolist(), strict=True))


def share_by_hash(content: bytes, seed: int) -> float:
    """Returns a number from 0 to 1 that looks random, and depends only on the content and the seed."""
    return (xxhash.xxh3_64_intdigest(content, seed) >> 11) / (1 << 53)

"""A signature is all that is kept of a record to find its duplicates. A block's signatures are one array, a *sheet*."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from beam_jobs.curation.dedup.sketches import BINS, band_keys, bands_and_rows, similarity, sketch
from beam_jobs.curation.wording import Wording
from beam_jobs.recipe_choices import Dedup
from shard_format.arithmetic import Array
from shard_format.attachments import Place

_KEY_PARTS_ALIKE = 0.5
_SKETCHES_AT_ONCE = 4096


@dataclass(frozen=True)
class Likeness:
    """When two records are duplicates."""

    dedup: Dedup
    dedup_threshold: float

    @property
    def needs_wording(self) -> bool:
        return self.dedup is Dedup.NEAR

    @property
    def keys_for_each(self) -> int:
        bands, _ = bands_and_rows(self.dedup_threshold)
        return 1 if self.dedup is Dedup.EXACT else 1 + bands

    def sign(self, places: Sequence[Place], contents: Iterable[bytes], wordings: Sequence[Wording]) -> Array:
        """Returns the records' signatures. A chat or pair has a sketch of each key part, after that of the whole."""
        fields = list(zip(*((each.text, *each.key_parts) for each in wordings), strict=True))
        layout = [("piece", "<u4"), ("record", "<u8"), ("hash", "<u8", 2), ("sketches", "u1", (len(fields), BINS))]
        signatures = np.zeros(len(places), layout)
        signatures["piece"], signatures["record"] = zip(*places, strict=True)
        signatures["hash"] = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, contents)), "<u8").reshape(-1, 2)
        for number, texts in enumerate(fields):
            signatures["sketches"][:, number] = sketch(texts)
        return signatures

    def keys(self, signatures: Array) -> Array:
        """Returns a row of keys for each signature. Only records that share a key are ever compared."""
        exact = signatures["hash"][:, :1]
        if self.dedup is Dedup.EXACT:
            return exact
        starts = range(0, max(1, len(signatures)), _SKETCHES_AT_ONCE)
        sketches = (signatures["sketches"][start : start + _SKETCHES_AT_ONCE, 0] for start in starts)
        return np.hstack([exact, np.concatenate([band_keys(some, self.dedup_threshold) for some in sketches])])

    def similarity(self, first: Array, second: Array) -> Array:
        """Returns the similarity of each pair of signatures, or 0 if they are not duplicates.

        Chats that quote one long passage are alike as wholes, so their key parts must be half alike too.
        """
        if self.dedup is Dedup.EXACT:
            return are_equal(first, second).astype(np.float64)
        shares = similarity(first["sketches"], second["sketches"])
        are_duplicates = (shares[:, 0] >= self.dedup_threshold) & (shares[:, 1:] >= _KEY_PARTS_ALIKE).all(axis=1)
        return np.where(are_duplicates, shares[:, 0], 0)


def are_equal(first: Array, second: Array) -> Array:
    equal: Array = (first["hash"] == second["hash"]).all(axis=-1)
    return equal


def first_copies(signatures: Array) -> Array:
    """Returns the first row that each row is an exact copy of, which may be itself."""
    hashes = np.ascontiguousarray(signatures["hash"]).view("V16").ravel()
    _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
    rows: Array = firsts[groups]
    return rows

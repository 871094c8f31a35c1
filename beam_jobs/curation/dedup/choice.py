"""Decides which duplicates go: a record is dropped if it has a checked pair with an earlier one that is kept.

If A is like B and B like C, but A is not like C, then B goes and C stays. As each decision rests on the earlier ones,
one worker makes them all, in order. It reads one block at a time, and remembers a bit for each record.
"""

from collections import OrderedDict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from beam_jobs.curation.dedup.blocks import BlockSignatures, block_of, row_of
from beam_jobs.curation.dedup.buckets import CANDIDATE, duplicates_among
from beam_jobs.curation.dedup.signatures import DuplicateRule, first_copies
from beam_jobs.hashes import UNKNOWN
from shard_format.arithmetic import Array
from shard_format.reasons import Drop
from shard_format.rows.places import Place, places_in
from shard_format.tables.attachments import DroppedRecord, Match

_SURVIVORS_OF_A_KEY = 8
_MOST_KEYS = 1 << 19


class _Pair(NamedTuple):
    """A row of a `PAIR` array."""

    later: int
    earlier: int
    piece: int
    record: int
    similarity: float
    is_exact: bool


class Chooser:
    def __init__(self, blocks: Sequence[BlockSignatures], rule: DuplicateRule) -> None:
        self._blocks = blocks
        self._rule = rule
        self._survivors = _Survivors(rule)
        self._dropped: dict[int, bytearray] = {}  # a bit for each row, by the block's number

    def duplicates(self, block: BlockSignatures, signatures: Array, pairs: Array) -> list[DroppedRecord]:
        """Returns a block's drops. Blocks must come in order."""
        bits = self._dropped[block.number] = bytearray(len(signatures) // 8 + 1)
        matches: dict[int, _Pair] = {}
        paired, starts, counts = np.unique(pairs["later"], return_index=True, return_counts=True)
        keys = cache(lambda: self._rule.keys(signatures[row_of(paired)]))  # most blocks never need them
        for place, (later, start, count) in enumerate(zip(paired.tolist(), starts, counts, strict=True)):
            row = row_of(later)
            own = map(_Pair._make, pairs[start : start + count].tolist())
            match = next((pair for pair in own if self._is_kept(pair.earlier)), None)
            match = match or self._survivors.find_or_add(later, signatures[row : row + 1], keys()[place])
            if match:
                matches[row] = match
                bits[row >> 3] |= 1 << (row & 7)
        return self._with_copies(block, signatures, matches)

    def _is_kept(self, number: int) -> bool:
        bits = self._dropped.get(block_of(number))
        row = row_of(number)
        return bits is None or not bits[row >> 3] & (1 << (row & 7))

    def _with_copies(self, block: BlockSignatures, signatures: Array, matches: dict[int, _Pair]) -> list[DroppedRecord]:
        """An exact copy goes for the record that its first copy went for, or else for that first copy."""
        places = places_in(signatures)
        drops = []
        for row, first in enumerate(first_copies(signatures).tolist()):
            if pair := matches.get(first):
                drops.append(self._drop(places[row], pair))
            elif first != row:
                piece, record = places[first].packed
                match = Match(block.signatures.unit, block.signatures.block, piece, record, 1.0)
                drops.append(DroppedRecord(*places[row].packed, Drop.EXACT_DUPLICATE.value, match=match))
        return drops

    def _drop(self, place: Place, pair: _Pair) -> DroppedRecord:
        theirs, similarity = self._blocks[block_of(pair.earlier)], round(pair.similarity, 3)
        if elsewhere := theirs.elsewhere(Place.unpacked(pair.piece, pair.record), similarity):
            return DroppedRecord(*place.packed, Drop.IN_OTHER_DATASET.value, elsewhere=elsewhere)
        match = Match(theirs.signatures.unit, theirs.signatures.block, pair.piece, pair.record, similarity)
        reason = Drop.EXACT_DUPLICATE if pair.is_exact else Drop.NEAR_DUPLICATE
        return DroppedRecord(*place.packed, reason.value, match=match)


class _Survivors:
    """The latest records that were kept only because all that they were paired with had been dropped.

    Such a record is seldom the first of its buckets, so its own duplicates may never have been paired with it.
    """

    def __init__(self, rule: DuplicateRule) -> None:
        self._rule = rule
        self._by_key: OrderedDict[int, list[tuple[int, bytes]]] = OrderedDict()

    def find_or_add(self, number: int, signature: Array, all_keys: Array) -> _Pair | None:
        """Returns the record's pair with a survivor. If it has none, it becomes one."""
        keys = [key for key in all_keys.tolist() if key != UNKNOWN]
        survivors = dict(sorted(survivor for key in keys for survivor in self._by_key.get(key, ())))
        candidates = np.array([(number, earlier) for earlier in survivors], CANDIDATE)
        theirs = np.frombuffer(b"".join(survivors.values()), signature.dtype)
        for pair in duplicates_among(candidates, signature, theirs, self._rule).tolist():
            return _Pair(*pair)
        survivor = (number, signature.tobytes())
        for key in keys:
            self._by_key[key] = [*self._by_key.pop(key, ()), survivor][-_SURVIVORS_OF_A_KEY:]
        while len(self._by_key) > _MOST_KEYS:
            self._by_key.popitem(last=False)
        return None

"""Decides which duplicates go: a record is dropped if it has a checked pair with an earlier one that is kept.

If A is like B and B like C, but A is not like C, then B goes and C stays. As each decision rests on the earlier ones,
one worker makes them all, in order. It reads one sheet at a time, and remembers a bit for each record.
"""

from collections import OrderedDict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from beam_jobs.curation.dedup.buckets import CANDIDATE, duplicates_among
from beam_jobs.curation.dedup.sheets import BlockSignatures, row_of, sheet_of
from beam_jobs.curation.dedup.signatures import DuplicateRule, first_copies
from shard_format.arithmetic import Array
from shard_format.reasons import Drop
from shard_format.rows.places import Place, places_in
from shard_format.tables.attachments import DroppedRecord, Match

_HEIRS_OF_A_KEY = 8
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
    def __init__(self, sheets: Sequence[BlockSignatures], rule: DuplicateRule) -> None:
        self._sheets = sheets
        self._rule = rule
        self._heirs = _Heirs(rule)
        self._dropped: dict[int, bytearray] = {}  # a bit for each row, by the sheet's number

    def duplicates(self, sheet: BlockSignatures, signatures: Array, pairs: Array) -> list[DroppedRecord]:
        """Returns a sheet's drops. Sheets must come in order."""
        bits = self._dropped[sheet.number] = bytearray(len(signatures) // 8 + 1)
        matches: dict[int, _Pair] = {}
        paired, starts, counts = np.unique(pairs["later"], return_index=True, return_counts=True)
        keys = cache(lambda: self._rule.keys(signatures[row_of(paired)]))  # most sheets never need them
        for place, (later, start, count) in enumerate(zip(paired.tolist(), starts, counts, strict=True)):
            row = row_of(later)
            own = map(_Pair._make, pairs[start : start + count].tolist())
            match = next((pair for pair in own if self._is_kept(pair.earlier)), None)
            if match := match or self._heirs.find_or_add(
                later, signatures[row : row + 1], list(filter(None, keys()[place].tolist()))
            ):
                matches[row] = match
                bits[row >> 3] |= 1 << (row & 7)
        return self._with_copies(sheet, signatures, matches)

    def _is_kept(self, number: int) -> bool:
        bits = self._dropped.get(sheet_of(number))
        row = row_of(number)
        return bits is None or not bits[row >> 3] & (1 << (row & 7))

    def _with_copies(self, sheet: BlockSignatures, signatures: Array, matches: dict[int, _Pair]) -> list[DroppedRecord]:
        """An exact copy goes for the record that its first copy went for, or else for that first copy."""
        places = places_in(signatures)
        unit = sheet.signatures.unit
        drops = []
        for row, first in enumerate(first_copies(signatures).tolist()):
            if pair := matches.get(first):
                drops.append(self._drop(places[row], pair))
            elif first != row:
                piece, record = places[first].packed
                match = Match(unit, sheet.signatures.block, piece, record, 1.0)
                drops.append(DroppedRecord(*places[row].packed, Drop.EXACT_DUPLICATE.value, match=match))
        return drops

    def _drop(self, place: Place, pair: _Pair) -> DroppedRecord:
        theirs, similarity = self._sheets[sheet_of(pair.earlier)], round(pair.similarity, 3)
        if elsewhere := theirs.elsewhere(Place.unpacked(pair.piece, pair.record), similarity):
            return DroppedRecord(*place.packed, Drop.IN_OTHER_DATASET.value, elsewhere=elsewhere)
        match = Match(theirs.signatures.unit, theirs.signatures.block, pair.piece, pair.record, similarity)
        return DroppedRecord(
            *place.packed, (Drop.EXACT_DUPLICATE if pair.is_exact else Drop.NEAR_DUPLICATE).value, match=match
        )


class _Heirs:
    """The latest records that were kept only because all that they were paired with had been dropped.

    Such a record is seldom the first of its buckets, so its own duplicates may never have been paired with it.
    """

    def __init__(self, rule: DuplicateRule) -> None:
        self._rule = rule
        self._by_key: OrderedDict[int, list[tuple[int, bytes]]] = OrderedDict()

    def find_or_add(self, number: int, signature: Array, keys: list[int]) -> _Pair | None:
        """Returns the record's pair with an heir. If it has none, it becomes one."""
        heirs = dict(sorted(heir for key in keys for heir in self._by_key.get(key, ())))
        candidates = np.array([(number, earlier) for earlier in heirs], CANDIDATE)
        theirs = np.frombuffer(b"".join(heirs.values()), signature.dtype)
        for pair in duplicates_among(candidates, signature, theirs, self._rule).tolist():
            return _Pair(*pair)
        heir = (number, signature.tobytes())
        for key in keys:
            self._by_key[key] = [*self._by_key.pop(key, ()), heir][-_HEIRS_OF_A_KEY:]
        while len(self._by_key) > _MOST_KEYS:
            self._by_key.popitem(last=False)
        return None

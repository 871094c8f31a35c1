"""Finds any of many strings of letters in a text. With thousands, this is four times as quick as an automaton.

Each *anchor* is filed under eight of its letters, and is compared in full wherever a text has eight with their hash.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from beam_jobs.compiled import compiled
from beam_jobs.curation.characters import BASE
from beam_jobs.curation.decontamination.evidence import ANCHOR_LETTERS
from shard_format.arithmetic import Array, bounds_of, text_lengths

_KEYS_TRIED = 24
_SLOTS_FOR_EACH = 32
_MOST_SLOT_BITS = 24


class Anchors:
    def __init__(self, anchors: Sequence[bytes]) -> None:
        """Each is filed under the letters that the fewest others have, as many start alike."""
        uses = Counter(key for anchor in anchors for key in _keys_of(anchor))
        bits = min(_MOST_SLOT_BITS, (_SLOTS_FOR_EACH * len(anchors)).bit_length())
        firsts = np.full(1 << bits, -1, np.int32)  # the first anchor of each slot
        nexts, key_stops = np.empty((2, len(anchors)), np.int32)
        for number, anchor in enumerate(anchors):
            key = min(_keys_of(anchor), key=uses.__getitem__)
            slot = int.from_bytes(key) * int(BASE) % 2**64 >> 64 - bits
            nexts[number], firsts[slot] = firsts[slot], number
            key_stops[number] = anchor.find(key) + len(key)
        self._table = (b"".join(anchors), bounds_of(text_lengths(anchors)), key_stops, firsts, nexts, 64 - bits)

    def find(self, letters: bytes) -> list[tuple[int, int, int]]:
        """Returns each match as its anchor's number, its start and its stop. They may overlap."""
        return _matches(letters, *self._table)


def _keys_of(anchor: bytes) -> list[bytes]:
    starts = range(min(_KEYS_TRIED, len(anchor) - ANCHOR_LETTERS + 1))
    return [anchor[start : start + ANCHOR_LETTERS] for start in starts]


@compiled
def _matches(
    letters: bytes, anchors: bytes, bounds: Array, key_stops: Array, firsts: Array, nexts: Array, shift: int
) -> list[tuple[int, int, int]]:
    found = []
    key = np.uint64(0)  # the last eight letters
    for place in range(len(letters)):
        key = key << 8 | np.uint64(letters[place])
        number = int(firsts[key * BASE >> shift])
        while number >= 0:
            start, size = place + 1 - key_stops[number], bounds[number + 1] - bounds[number]
            if start >= 0 and start + size <= len(letters):
                same = 0
                while same < size and letters[start + same] == anchors[bounds[number] + same]:
                    same += 1
                if same == size:
                    found.append((number, start, start + size))
            number = nexts[number]
    return found

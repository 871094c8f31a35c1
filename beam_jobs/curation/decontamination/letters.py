"""Reduces texts to their folded letters and digits. A dataset stores a hash of its benchmarks' letters."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from beam_jobs.compiled import compiled
from beam_jobs.curation.characters import CHARACTERS_AT_ONCE, ONE
from beam_jobs.curation.folding import ENTRIES, IS_SYLLABLE, WINDOW, entry_of, fold, spelled_out, windows
from shard_format.arithmetic import Array, groups


def letters_in(text: str) -> bytes:
    """`"Don't pay 1,000!"` gives `dontpay1000`. Any other script's letter is a byte too, and a syllable is three."""
    return text.translate(_TRANSLATION).encode("latin-1")


class _Translation(dict[int, str | None]):
    def __missing__(self, code: int) -> str | None:
        entries = filter(None, (entry_of(ord(each)) for each in fold(code)))
        self[code] = "".join(chr(_byte_of(entry)) * (3 if entry & IS_SYLLABLE else 1) for entry in entries) or None
        return self[code]


_TRANSLATION = _Translation()


def _byte_of(entry: int) -> int:
    return entry if entry < 128 else entry & 127 | 128


def letters_of(texts: Sequence[str]) -> list[bytes]:
    """Gives the same for a block's texts. It is many times as quick on those, but has to load numba."""
    found: list[bytes] = []
    for group in groups(texts, CHARACTERS_AT_ONCE):
        if max(map(len, group), default=0) <= WINDOW:
            found += _letters(group)
        else:
            found += (b"".join(_letters([part])[0] for part in windows(text)) for text in group)
    return found


def _letters(texts: Sequence[str]) -> list[bytes]:
    letters, bounds = _as_bytes(*spelled_out(texts), ENTRIES.values)
    data = letters.tobytes()
    return [data[start:stop] for start, stop in pairwise(bounds.tolist())]


@compiled
def _as_bytes(codes: Array, edges: Array, entries: Array) -> tuple[Array, Array]:
    """Returns all the texts' letters, and their bounds."""
    letters, bounds = np.empty(3 * len(codes), np.uint8), np.empty(len(edges), np.int64)
    count = bounds[0] = np.uint64(0)
    for text in range(len(edges) - 1):
        for place in range(np.uint64(edges[text]), np.uint64(edges[text + 1])):
            entry = entries[codes[place]]
            if entry < 128:
                letters[count] = entry
                count += np.uint64(entry != 0)
            else:
                for _ in range(3 if entry & IS_SYLLABLE else 1):
                    letters[count] = entry & 127 | 128
                    count += ONE
        bounds[text + 1] = count
    return letters[:count], bounds

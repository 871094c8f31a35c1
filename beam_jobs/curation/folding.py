"""*Folded* text has no case, accents or punctuation. Deduplication reads its words, and decontamination its letters.

All that is here is part of the format.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from beam_jobs.compiled import compiled
from beam_jobs.curation.characters import UNICODE, CharacterTable, category, code_points, is_in
from shard_format.arithmetic import Array

WINDOW = 1 << 20  # a longer text is taken in parts, to bound the memory

# A character's entry in `ENTRIES` is its folded code point, or 0 between words, and these flags.
IS_SYLLABLE = 1 << 21  # it says as much as three letters do
IS_A_WORD = 1 << 22  # its script has no spaces
_IS_NOT_ONE = 1 << 23  # it folds to several characters, or to none

_HANGUL = ((0xAC00, 0xD7A4),)
_HAN_AND_KANA = ((0x3005, 0x3100), (0x3400, 0xA000), (0xF900, 0xFB00), (0x20000, 0x40000))
_THAI_LAO_BURMESE_KHMER = ((0x0E00, 0x0F00), (0x1000, 0x10A0), (0x1780, 0x1800))
_ACCENTS = ((0x0300, 0x0370), (0x3099, 0x309B))
_SOFT_HYPHEN = 0xAD


def windows(text: str) -> list[str]:
    return [text[start : start + WINDOW] for start in range(0, max(1, len(text)), WINDOW)]


def spelled_out(texts: Sequence[str]) -> tuple[Array, Array]:
    """As `code_points`, but a character that folds to several, or to none, is replaced by those.

    `ENTRIES` then has a single letter, or 0, for each.
    """
    codes, edges = code_points(texts)
    places, _ = ENTRIES.find(codes, _IS_NOT_ONE)
    if not len(places):
        return codes, edges
    inserted, bounds = code_points(list(map(fold, codes[places].tolist())))
    ENTRIES.of(inserted)
    earlier = np.searchsorted(places, edges)
    edges = edges + bounds[earlier] - 2 * earlier  # less a newline and a replaced character for each
    return _spliced(codes, places, inserted, bounds), edges


@compiled
def _spliced(codes: Array, places: Array, inserted: Array, bounds: Array) -> Array:
    """Returns the codes with one of the inserted texts in each of the places."""
    result = np.empty(len(codes) + len(inserted), np.uint32)
    done = written = 0
    for number, place in enumerate(places):
        written += _copy(codes[done:place], result[written:])
        written += _copy(inserted[bounds[number] + 1 : bounds[number + 1]], result[written:])
        done = place + 1
    return result[: written + _copy(codes[done:], result[written:])]


@compiled
def _copy(source: Array, target: Array) -> int:
    """An assignment to a slice would take seconds to compile."""
    for place in range(len(source)):
        target[place] = source[place]
    return len(source)


def entry_of(code: int) -> int:
    folded = fold(code)
    if folded.isspace():
        return 0
    if len(folded) != 1:
        return _IS_NOT_ONE
    code = ord(folded)
    if is_in(code, _HAN_AND_KANA):
        return code | IS_SYLLABLE | IS_A_WORD
    if is_in(code, _HANGUL):
        return code | IS_SYLLABLE
    return code | IS_A_WORD if is_in(code, _THAI_LAO_BURMESE_KHMER) else code


ENTRIES = CharacterTable(entry_of, np.uint32)


@cache
def fold(code: int) -> str:
    """`É` gives `e`, `ß` gives `ss`, `!` gives a space, and an accent or an invisible character gives nothing."""
    if code == _SOFT_HYPHEN or category(code) == "Cf":
        return ""
    plain = chr(code)
    if UNICODE.category(plain) != "Cn" and not is_in(code, _HANGUL):
        plain = UNICODE.normalize("NFKD", UNICODE.normalize("NFKD", plain).upper().casefold())
    unaccented = [each for each in plain if not is_in(ord(each), _ACCENTS)]
    return "".join(each if category(ord(each))[0] in "LNM" else " " for each in unaccented)

"""Many texts as one array of code points, tables of those, and hashes. All that is here is part of the format."""

import sys
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from beam_jobs.compiled import compiled
from shard_format.arithmetic import Array, bounds_of, text_lengths

CHARACTERS_AT_ONCE = 1 << 17  # so that a batch's arrays stay in the processor's cache
UNICODE = unicodedata.ucd_3_2_0  # the only tables that are the same in every Python
BASE = np.uint64(0x9E3779B97F4A7C15)  # of the polynomials
ONE = np.uint64(1)  # for counting: compiled code tests each signed index, as a negative one counts from the end

_Numbers = TypeVar("_Numbers", Array, np.uint64)

_LATER_SYMBOLS = ((0x2000, 0x2C00), (0x2E00, 0x2E80), (0xFE00, 0xFE20), (0x1F000, 0x20000), (0xE0000, 0xF0000))


def category(code: int) -> str:
    """Returns a general category, such as `Lu`. A newer character is a symbol or a letter, by its block."""
    known = UNICODE.category(chr(code))
    if known != "Cn":
        return known
    return "So" if is_in(code, _LATER_SYMBOLS) else "Lo"


@compiled
def _look_up(table: Array, codes: Array) -> Array:
    found = np.empty(len(codes), table.dtype)
    for place in range(len(codes)):
        found[place] = table[codes[place]]
    return found


@compiled
def _places_from(table: Array, codes: Array, lowest: int) -> Array:
    places, count = np.empty(len(codes), np.int64), 0
    for place in range(len(codes)):
        if table[codes[place]] >= lowest:
            places[count] = place
            count += 1
    return places[:count]


@dataclass
class CharacterTable:
    """A number for each code point, which is worked out when that is first seen."""

    value_of: Callable[[int], int]
    dtype: type[np.unsignedinteger]
    look_up: Callable[[Array, Array], Array] = _look_up  # `np.take` is slower, but needs no numba

    def of(self, codes: Array) -> Array:
        values, unknown = self.look_up(self.values, codes), np.iinfo(self.dtype).max
        if values.max(initial=0) < unknown:
            return values
        for code in np.unique(codes[values == unknown]).tolist():
            self.values[code] = self.value_of(code)
        return self.of(codes)

    def find(self, codes: Array, lowest: int) -> tuple[Array, Array]:
        """Returns the places of the few codes whose values are at least `lowest`, and those. It sees all the codes."""
        places = _places_from(self.values, codes, lowest)
        values = self.of(codes[places])
        are_found = values >= lowest  # the others were only new
        return places[are_found], values[are_found]

    @cached_property
    def values(self) -> Array:
        """By code point. One that has not been seen has all its bits set."""
        blank = np.full(sys.maxunicode + 1, np.iinfo(self.dtype).max, self.dtype)
        return vars(self).setdefault("values", blank)  # another thread may have begun to fill one


def code_points(texts: Sequence[str]) -> tuple[Array, Array]:
    """Returns the texts with a newline around each, and the places of those: `["ab", "c"]` gives `[0, 3, 5]`."""
    codes = np.array(["\n".join(["", *texts, ""])]).view(np.uint32)  # three times as quick as `encode`
    return codes, bounds_of(text_lengths(texts) + 1)


@compiled
def gram_hashes(hashes: Array, size: int) -> Array:
    """Returns a hash of each run of `size` of the hashes."""
    grams = np.empty(max(0, len(hashes) - size + 1), np.uint64)
    gram, weight_of_first = np.uint64(0), np.uint64(1)
    for place in range(min(size - 1, len(hashes))):
        gram = gram * BASE + hashes[place]
        weight_of_first *= BASE
    for first in range(len(grams)):
        gram = gram * BASE + hashes[first + size - 1]
        grams[first] = mixed_one(gram)
        gram -= hashes[first] * weight_of_first
    return grams


def mixed(numbers: _Numbers) -> _Numbers:
    """Returns 64-bit numbers in which each bit depends on all of the given ones' bits."""
    result = (numbers ^ (numbers >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    result ^= result >> np.uint64(32)
    result *= np.uint64(0xD6E8FEB86659FD93)
    result ^= result >> np.uint64(32)
    return result


mixed_one = compiled(mixed)


def is_in(code: int, ranges: tuple[tuple[int, int], ...]) -> bool:
    return any(start <= code < stop for start, stop in ranges)

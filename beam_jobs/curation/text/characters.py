"""Many texts as one array of code points, and hashes of stretches of it. All that is here is part of the format."""

import sys
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from shard_format.arithmetic import Array, bounds_of, text_lengths

CHARACTERS_AT_ONCE = 1 << 17  # so that a batch's arrays stay in the processor's cache
UNICODE = unicodedata.ucd_3_2_0  # the only tables that are the same in every Python
BASE = np.uint64(0x9E3779B97F4A7C15)  # of the polynomials

_LATER_SYMBOLS = ((0x2000, 0x2C00), (0x2E00, 0x2E80), (0xFE00, 0xFE20), (0x1F000, 0x20000), (0xE0000, 0xF0000))


def category(code: int) -> str:
    """Returns a general category, such as `Lu`. A newer character is a symbol or a letter, by its block."""
    known = UNICODE.category(chr(code))
    if known != "Cn":
        return known
    return "So" if any(start <= code < stop for start, stop in _LATER_SYMBOLS) else "Lo"


@dataclass
class CharacterTable:
    """A number for each code point, which is worked out when that is first seen."""

    value_of: Callable[[int], int]
    dtype: type[np.unsignedinteger]

    def of(self, codes: Array) -> Array:
        values, unknown = self._values.take(codes, mode="clip"), np.iinfo(self.dtype).max
        if values.max(initial=0) < unknown:
            return values
        for code in np.unique(codes[values == unknown]).tolist():
            self._values[code] = self.value_of(code)
        return self.of(codes)

    @cached_property
    def _values(self) -> Array:
        return np.full(sys.maxunicode + 1, np.iinfo(self.dtype).max, self.dtype)


def code_points(texts: Sequence[str]) -> tuple[Array, Array]:
    """Returns the texts with a newline around each, and the places of those: `["ab", "c"]` gives `[0, 3, 5]`."""
    joined = "\n".join(["", *texts, ""])
    codes = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4")
    return codes, bounds_of(text_lengths(texts) + 1)


def stretch_hashes(values: Array, starts: Array, stops: Array) -> Array:
    """Returns a hash of each `values[start:stop]`, from the running sums of one polynomial. No start may be 0."""
    powers, inverse_powers = powers_of(BASE, 1 << len(values).bit_length())
    sums = values.astype(np.uint64)
    sums *= powers[: len(values)]
    np.cumsum(sums, out=sums)
    return mixed((sums.take(stops - 1) - sums.take(starts - 1)) * inverse_powers.take(starts))


def gram_hashes(hashes: Array, size: int) -> Array:
    """Returns a hash of each run of `size` of the hashes."""
    count = max(0, len(hashes) - size + 1)
    grams = hashes[:count].copy()
    for offset in range(1, size):
        grams *= BASE
        grams += hashes[offset : offset + count]
    return mixed(grams)


def mixed(numbers: Array) -> Array:
    """Returns 64-bit numbers in which each bit depends on all of the given ones' bits."""
    result = (numbers ^ (numbers >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    result ^= result >> np.uint64(32)
    result *= np.uint64(0xD6E8FEB86659FD93)
    result ^= result >> np.uint64(32)
    return result


@cache
def powers_of(base: np.unsignedinteger, count: int) -> tuple[Array, ...]:
    """Returns the powers of a base and those of its inverse, in as many bits as it has."""
    inverse = pow(int(base), -1, 1 << 8 * base.itemsize)
    return tuple(np.cumprod(np.full(count, each, base.dtype), dtype=base.dtype) for each in (base, inverse))

"""Many texts as one array of code points, and hashes of stretches of it. All that is here is part of the format.

*Folded* text has no case, accents or punctuation: as words for deduplication, and as letters for decontamination.
"""

import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shard_format.arithmetic import Array, bounds_of, groups, text_lengths

CHARACTERS_AT_ONCE = 1 << 17  # so that a batch's arrays stay in the processor's cache
UNICODE = unicodedata.ucd_3_2_0  # the only tables that are the same in every Python
BASE = np.uint64(0x9E3779B97F4A7C15)  # of the polynomials

_LATER_SYMBOLS = ((0x2000, 0x2C00), (0x2E00, 0x2E80), (0xFE00, 0xFE20), (0x1F000, 0x20000), (0xE0000, 0xF0000))
_WINDOW = 1 << 20  # a longer text is taken in parts, to bound the memory

# A character's entry in `_ENTRIES` is its folded code point, or 0 between words, and these flags.
_IS_SYLLABLE = 1 << 21  # it says as much as three letters do
_IS_A_WORD = 1 << 22  # its script has no spaces
_IS_NOT_ONE = 1 << 23  # it folds to several characters, or to none

_HANGUL = ((0xAC00, 0xD7A4),)
_HAN_AND_KANA = ((0x3005, 0x3100), (0x3400, 0xA000), (0xF900, 0xFB00), (0x20000, 0x40000))
_THAI_LAO_BURMESE_KHMER = ((0x0E00, 0x0F00), (0x1000, 0x10A0), (0x1780, 0x1800))
_ACCENTS = ((0x0300, 0x0370), (0x3099, 0x309B))
_SOFT_HYPHEN = 0xAD
_LOWER_CASE = bytes(range(256)).lower()
_ASCII = bytes(range(128))
_NO_LETTERS = bytes(code for code in range(256) if not bytes([code]).isalnum())


def category(code: int) -> str:
    """Returns a general category, such as `Lu`. A newer character is a symbol or a letter, by its block."""
    known = UNICODE.category(chr(code))
    if known != "Cn":
        return known
    return "So" if _is_in(code, _LATER_SYMBOLS) else "Lo"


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


class Words(NamedTuple):
    """The words of some texts, end to end. Text t has the words `bounds[t]` to `bounds[t + 1]`."""

    hashes: Array
    starts: Array  # in `codes`
    stops: Array
    bounds: Array
    codes: Array  # with `edges`, as `code_points` gives them
    edges: Array
    is_letter: Array  # for each of those


def in_batches(texts: Sequence[str]) -> Iterator[tuple[list[str], Iterable[Words]]]:
    """Yields a few texts at a time with their words, or a very long one with those of each of its windows."""
    for group in filter(None, groups(texts, CHARACTERS_AT_ONCE)):
        if max(map(len, group)) <= _WINDOW:
            yield group, [words_of(group)]
        else:
            yield from (([text], (words_of([part]) for part in _windows(text))) for text in group)


def words_of(texts: Sequence[str]) -> Words:
    """`"Crème brûlée, 水車!"` has the words `creme`, `brulee`, `水` and `車`."""
    codes, values, edges = _folded(texts)
    is_letter = values != 0
    is_break = is_letter[1:] != is_letter[:-1]
    if values.max() >= _IS_A_WORD:
        is_alone = values >= _IS_A_WORD
        is_break |= is_alone[1:] | is_alone[:-1]
        breaks = np.flatnonzero(is_break) + 1
        starting = np.flatnonzero(is_letter[breaks])
        starts, stops = breaks[starting], breaks[starting + 1]
    else:  # starts and stops come by turns
        starts, stops = np.ascontiguousarray(np.flatnonzero(is_break).reshape(-1, 2).T) + 1
    hashes = stretch_hashes(values, starts, stops)
    return Words(hashes, starts, stops, np.searchsorted(starts, edges), codes, edges, is_letter)


def letters_of(texts: Sequence[str]) -> list[bytes]:
    """`"Don't pay 1,000!"` gives `dontpay1000`. Any other script's letter is a byte too, and a syllable is three."""
    quickly = list(map(_ascii_letters, texts))
    found: list[bytes] = []
    for group in groups([text for text, own in zip(texts, quickly, strict=True) if own is None], CHARACTERS_AT_ONCE):
        if max(map(len, group), default=0) <= _WINDOW:
            found += _letters(group)
        else:
            found += (b"".join(_letters([part])[0] for part in _windows(text)) for text in group)
    others = iter(found)
    return [next(others) if own is None else own for own in quickly]


def _windows(text: str) -> list[str]:
    return [text[start : start + _WINDOW] for start in range(0, max(1, len(text)), _WINDOW)]


def _ascii_letters(text: str) -> bytes | None:
    """Returns a text's letters, if all that it has beyond ASCII is a little punctuation."""
    data = text.encode(errors="surrogatepass")
    if len(data) > len(text):
        if len(data) - len(text) > len(text) // 16:
            return None
        if any(_fold(ord(each)).strip() for each in set(data.translate(None, _ASCII).decode(errors="surrogatepass"))):
            return None
    return data.translate(_LOWER_CASE, _NO_LETTERS)


def _letters(texts: Sequence[str]) -> list[bytes]:
    _, values, edges = _folded(texts)
    as_bytes = values.astype(np.uint8)
    highest = values.max()
    if highest > 127:
        as_bytes[values > 127] |= 128
    if highest >= _IS_SYLLABLE:
        is_syllable = (values & _IS_SYLLABLE) != 0
        as_bytes = np.repeat(as_bytes, 1 + 2 * is_syllable)
        edges = edges + 2 * np.searchsorted(np.flatnonzero(is_syllable), edges)
    data = as_bytes.tobytes()
    return [data[start:stop].translate(None, b"\0") for start, stop in pairwise(edges.tolist())]


def _folded(texts: Sequence[str]) -> tuple[Array, Array, Array]:
    """Returns each character, its entry in the table, and the edges, as `code_points` lays them out."""
    codes, edges = code_points(texts)
    values = _ENTRIES.of(codes)
    if values.max() < _IS_NOT_ONE:
        return codes, values, edges
    odd = np.flatnonzero(values >= _IS_NOT_ONE)
    owners = np.searchsorted(edges, odd) - 1
    texts = list(texts)
    for owner, code in set(zip(owners.tolist(), codes[odd].tolist(), strict=True)):
        texts[owner] = texts[owner].replace(chr(code), _fold(code))
    new_codes, new_edges = code_points(texts)
    parts, done = [], 0
    for owner in np.unique(owners).tolist():  # the other texts' entries need no second look
        parts += [values[done : edges[owner]], _ENTRIES.of(new_codes[new_edges[owner] : new_edges[owner + 1]])]
        done = edges[owner + 1]
    return new_codes, np.concatenate([*parts, values[done:]]), new_edges


def _entry(code: int) -> int:
    folded = _fold(code)
    if folded.isspace():
        return 0
    if len(folded) != 1:
        return _IS_NOT_ONE
    code = ord(folded)
    if _is_in(code, _HAN_AND_KANA):
        return code | _IS_SYLLABLE | _IS_A_WORD
    if _is_in(code, _HANGUL):
        return code | _IS_SYLLABLE
    return code | _IS_A_WORD if _is_in(code, _THAI_LAO_BURMESE_KHMER) else code


_ENTRIES = CharacterTable(_entry, np.uint32)


@cache
def _fold(code: int) -> str:
    """`É` gives `e`, `ß` gives `ss`, `!` gives a space, and an accent or an invisible character gives nothing."""
    if code == _SOFT_HYPHEN or category(code) == "Cf":
        return ""
    plain = chr(code)
    if UNICODE.category(plain) != "Cn" and not _is_in(code, _HANGUL):
        plain = UNICODE.normalize("NFKD", UNICODE.normalize("NFKD", plain).upper().casefold())
    unaccented = [each for each in plain if not _is_in(ord(each), _ACCENTS)]
    return "".join(each if category(ord(each))[0] in "LNM" else " " for each in unaccented)


def _is_in(code: int, ranges: tuple[tuple[int, int], ...]) -> bool:
    return any(start <= code < stop for start, stop in ranges)

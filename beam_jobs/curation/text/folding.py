"""Text without its case, accents and punctuation: as words for deduplication, and as letters for decontamination."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from beam_jobs.curation.text.characters import (
    CHARACTERS_AT_ONCE,
    UNICODE,
    CharacterTable,
    category,
    code_points,
    stretch_hashes,
)
from shard_format.arithmetic import Array, groups

_WINDOW = 1 << 20  # a longer text is taken in parts, to bound the memory

# A character's entry in the table is its folded code point, or 0 between words, and these flags.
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

"""A text's *details* are its numbers, operators, signs and brackets. One of them can change all that it says.

A sketch cannot show so small a change, so they are summed exactly. A *gap* is the place between two words, and is
known by those. Numbers and single letters are no such words, so a formula lies in one gap. Each gap falls into one of
32 bins, which sums its gaps, and the symbols and the numbers in them. If a bin's gaps are equal in two texts and its
symbols are not, then a symbol has changed where no word has. All that is summed here is part of the format.
"""

from functools import cache

import numpy as np

from beam_jobs.curation.characters import UNICODE, CharacterTable, category
from beam_jobs.curation.folding import Words
from shard_format.arithmetic import Array

_BIN_BITS = 5
_BINS = 1 << _BIN_BITS
DETAILS = np.dtype(
    [
        *((name, "<u4") for name in ("words", "count", "sequence")),  # the last is a hash of the details in order
        *((name, "<u2", _BINS) for name in ("gaps", "symbols", "numbers")),
    ]
)

_SYMBOLS = "+-*/%^=<>&|~:()[]{}"
_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212"
_DIGIT, _LATIN, _POINT, _BANG, _FIRST_SYMBOL = range(1, 6)  # kinds of character
_EDGE, _BASE = np.uint32(0xF767814F), np.uint32(0x9E3779B5)
_YEARS = (b"22", b"00", b"13", b"09")  # the range of each digit
_FEWEST_WORDS_WITH_A_STAMP = 50


def details_of(words: Words, *, minds_dates: bool) -> Array:
    """Returns each text's sums. Unless it `minds_dates`, a page's time stamp is the same as any other."""
    kinds = _kinds().of(words.codes)
    first_kinds = kinds.take(words.starts)
    is_number = (first_kinds == _DIGIT) | (kinds.take(words.stops - 1) == _DIGIT)
    is_variable = (first_kinds == _LATIN) & (words.stops - words.starts == 1)
    # From here on, the edges of the texts count as words. A *run* is the symbols between two words of any kind.
    hashes = np.insert(words.hashes.astype(np.uint32), words.bounds, _EDGE)
    starts_a_gap = np.insert(~(is_number | is_variable), words.bounds, True)
    first_runs, gap_of = np.flatnonzero(starts_a_gap), np.cumsum(starts_a_gap) - 1
    run_bounds = words.bounds + np.arange(len(words.bounds))
    neighbours = hashes.take(first_runs)
    gaps = neighbours[:-1] * _BASE + neighbours[1:]
    details = np.zeros(len(run_bounds) - 1, DETAILS)
    cells = np.repeat(np.arange(len(details)) << _BIN_BITS, np.diff(gap_of[run_bounds])) + (gaps >> (32 - _BIN_BITS))
    details["words"] = np.diff(words.bounds)
    details["gaps"] = _sums(cells, gaps, len(details))

    numbers = np.flatnonzero(is_number)
    texts = np.searchsorted(words.bounds, numbers, "right") - 1
    values = hashes.take(numbers + texts + 1)
    if not minds_dates:
        values[_are_stamps(words, numbers) & (details["words"][texts] >= _FEWEST_WORDS_WITH_A_STAMP)] = _EDGE
    runs = _runs_of_symbols(kinds, words)
    filled = np.flatnonzero(runs != 0)
    for name, at, own in (("symbols", filled, runs.take(filled)), ("numbers", numbers + texts, values)):
        gap = gap_of.take(at)
        in_place = own * (2 * (gaps.take(gap) + (at - first_runs.take(gap)).astype(np.uint32)) + 1)
        details[name] = _sums(cells.take(gap), in_place >> 16, len(details))
        bounds = np.searchsorted(at, run_bounds)
        details["sequence"] += _stretch_hashes(own, bounds)
        details["count"] += np.diff(bounds).astype(np.uint32)
    return details


def added_up(windows: list[Array]) -> Array:
    """Returns the sums of a long text from those of its parts."""
    total, *others = windows
    for other in others:
        for name in DETAILS.names or ():
            total[name] += other[name]
    return total


def changed_symbols(first: Array, second: Array) -> Array:
    """Counts the bins in which a symbol differs between the same words."""
    return np.count_nonzero((first["gaps"] == second["gaps"]) & (first["symbols"] != second["symbols"]), axis=-1)


def changed_numbers(first: Array, second: Array) -> Array:
    """Likewise. A change of a word can hide one, so details that are as many but not the same count as one too."""
    in_place = np.count_nonzero((first["gaps"] == second["gaps"]) & (first["numbers"] != second["numbers"]), axis=-1)
    changes: Array = np.maximum(
        in_place, (first["count"] == second["count"]) & (first["sequence"] != second["sequence"])
    )
    return changes


def changed_words(first: Array, second: Array) -> Array:
    """Estimates few changes well: a word that is replaced takes two gaps away, and makes two."""
    changes: Array = np.count_nonzero(first["gaps"] != second["gaps"], axis=-1) / 4
    return changes


def _sums(cells: Array, values: Array, texts: int) -> Array:
    sums = np.zeros(texts * _BINS, np.uint32)
    np.add.at(sums, cells, values)
    return sums.reshape(texts, _BINS)


def _runs_of_symbols(kinds: Array, words: Words) -> Array:
    """Hashes the symbols between each two words or numbers, or gives 0. Those of `.5`, `!x`, `!=` and `5!` count."""
    before, own, after = kinds[:-2], kinds[1:-1], kinds[2:]
    is_operator = (before == _DIGIT) | (after >= _FIRST_SYMBOL) | words.is_letter[2:]
    is_taken = np.zeros(len(kinds), bool)
    is_taken[1:-1] = (own >= _FIRST_SYMBOL) | ((own == _POINT) & (after == _DIGIT)) | ((own == _BANG) & is_operator)
    is_taken &= ~words.is_letter
    symbols = kinds * is_taken
    is_taken[words.starts] = is_taken[words.edges] = True
    in_a_row = symbols.take(np.flatnonzero(is_taken))
    return _stretch_hashes(in_a_row, np.flatnonzero(in_a_row == 0))


def _stretch_hashes(values: Array, bounds: Array) -> Array:
    """As `stretch_hashes`, for stretches that lie end to end, and in 32 bits, which is quicker."""
    powers, inverse_powers = _powers(1 << len(values).bit_length())
    sums = np.zeros(len(values) + 1, np.uint32)
    np.cumsum(values * powers[: len(values)], out=sums[1:])
    hashes: Array = np.diff(sums.take(bounds)) * inverse_powers.take(bounds[:-1]) * _BASE
    return hashes


@cache
def _powers(count: int) -> tuple[Array, Array]:
    bases = (_BASE, pow(int(_BASE), -1, 1 << 32))
    powers, inverse_powers = (np.cumprod(np.full(count, base, np.uint32), dtype=np.uint32) for base in bases)
    return powers, inverse_powers


def _are_stamps(words: Words, numbers: Array) -> Array:
    """Finds a year from 2010 to 2039, and the short numbers in a row with it, such as a day's and a time's."""
    starts = words.starts.take(numbers)
    lengths = words.stops.take(numbers) - starts
    is_year = lengths == len(_YEARS)
    for offset, (lowest, highest) in enumerate(_YEARS):
        digits = words.codes.take(starts[is_year] + offset)
        is_year[is_year] = (digits >= lowest) & (digits <= highest)
    if not is_year.any():
        return is_year
    rows = np.cumsum(np.diff(numbers, prepend=-2) > 1)
    has_year = np.zeros(rows[-1] + 1, bool)
    has_year[rows[is_year]] = True
    are_stamps: Array = is_year | (has_year[rows] & (lengths <= 2))
    return are_stamps


@cache
def _kinds() -> CharacterTable:
    return CharacterTable(_kind, np.uint8)


def _kind(code: int) -> int:
    plain = "-" if chr(code) in _DASHES else UNICODE.normalize("NFKC", chr(code))[0]
    if category(ord(plain)) == "Nd":
        return _DIGIT
    if plain.isascii() and plain.isalpha():
        return _LATIN
    if chr(code) in ".!":
        return _POINT if plain == "." else _BANG
    if plain in _SYMBOLS:
        return _FIRST_SYMBOL + _SYMBOLS.index(plain)
    is_mathematical = category(code) == "Sm" or (category(code) == "Sc" and plain != "$")  # LaTeX adds dollars
    return 32 + code % 223 if is_mathematical else 0

"""A text's *details* are its symbols and its values (see `symbols.py`). One of them can change all that it says.

A sketch cannot show so small a change, so they are summed exactly. A *gap* is the place between two words, and is
known by those. Values are no such words, so a formula lies in one gap. Each gap falls into one of
32 bins, which sums its gaps, and the symbols and the values in them. If a bin's gaps are equal in two texts and its
symbols are not, then a symbol has changed where no word has. All that is summed here is part of the format.
"""

from functools import cache

import numpy as np

from beam_jobs.curation.dedup.symbols import OPERATORS, kinds_of, symbols_in, values_in
from beam_jobs.curation.text.folding import Words
from shard_format.arithmetic import Array

_BIN_BITS = 5
_BINS = 1 << _BIN_BITS
DETAILS = np.dtype(
    [
        *((name, "<u4") for name in ("words", "count")),
        ("sequence", "<u8"),  # a hash of the details in order. In 32 bits, a million variants of a page would collide.
        *((name, "<u2", _BINS) for name in ("gaps", "symbols", "values")),
        ("operators", "<i2", len(OPERATORS)),  # how many of each
        ("kinds", "i1", _BINS),  # how many details there are of each hash, wherever they stand
    ]
)

_EDGE, _BASE = np.uint32(0xF767814F), np.uint32(0x9E3779B5)
_YEARS = (b"22", b"00", b"13", b"09")  # the range of each digit
_FEWEST_WORDS_WITH_A_STAMP = 50


def details_of(words: Words, *, is_a_chat: bool) -> Array:
    """Returns each text's sums. In a document, a page's time stamp is the same as any other."""
    kinds = kinds_of(words)
    valued, may_be_prose, are_citations = values_in(kinds, words, is_a_chat)
    symbols = symbols_in(kinds, words)
    symbols[words.starts[valued[are_citations]] - 1] = symbols[words.stops[valued[are_citations]]] = 0
    is_plain = np.ones(len(words.hashes), bool)
    is_plain[valued] = False

    # From here on, the edges of the texts count as words. A *run* is the symbols between two words of any kind.
    hashes = np.insert(words.hashes.astype(np.uint32), words.bounds, _EDGE)
    starts_a_gap = np.insert(is_plain, words.bounds, True)
    first_runs, gap_of = np.flatnonzero(starts_a_gap), np.cumsum(starts_a_gap) - 1
    run_bounds = words.bounds + np.arange(len(words.bounds))
    neighbours = hashes.take(first_runs)
    gaps = neighbours[:-1] * _BASE + neighbours[1:]
    details = np.zeros(len(run_bounds) - 1, DETAILS)
    cells = np.repeat(np.arange(len(details)) << _BIN_BITS, np.diff(gap_of[run_bounds])) + (gaps >> (32 - _BIN_BITS))
    details["words"] = np.diff(words.bounds)
    details["gaps"] = _sums(cells, gaps, len(details))

    texts = np.searchsorted(words.bounds, valued, "right") - 1
    values = words.hashes.take(valued)
    if not is_a_chat:
        values[_are_stamps(words, valued) & (details["words"][texts] >= _FEWEST_WORDS_WITH_A_STAMP)] = _EDGE
    high_halves, values = (values >> 32).astype(np.uint32), values.astype(np.uint32)
    details["sequence"] = _stretch_hashes(high_halves, np.searchsorted(valued, words.bounds)).astype(np.uint64) << 32
    runs, details["operators"] = _runs_and_operators(symbols, words)
    filled = np.flatnonzero(runs != 0)
    for name, at, own in (("symbols", filled, runs.take(filled)), ("values", valued + texts, values)):
        gap = gap_of.take(at)
        in_place = own * (2 * (gaps.take(gap) + (at - first_runs.take(gap)).astype(np.uint32)) + 1)
        if name == "values":  # such a one may be added or lost, but not replaced
            in_place[may_be_prose] = 0
        details[name] = _sums(cells.take(gap), in_place >> 16, len(details))
        bounds = np.searchsorted(at, run_bounds)
        details["sequence"] += _stretch_hashes(own, bounds)
        first_cells = np.repeat(np.arange(len(details)) << _BIN_BITS, np.diff(bounds))
        details["kinds"] += _sums(first_cells + (own >> (32 - _BIN_BITS)), np.uint32(1), len(details)).astype(np.int8)
        details["count"] += np.diff(bounds).astype(np.uint32)
    return details


def added_up(windows: list[Array]) -> Array:
    """Returns the sums of a long text from those of its parts."""
    total, *others = windows
    for other in others:
        for name in DETAILS.names or ():
            total[name] += other[name]
    return total


def have_other_symbols(first: Array, second: Array) -> Array:
    """Other edits can hide a change in its bin, but not that there are more of one operator and fewer of another."""
    in_place = (first["gaps"] == second["gaps"]) & (first["symbols"] != second["symbols"])
    more = first["operators"] - second["operators"]
    differ: Array = in_place.any(axis=-1) | ((more > 0).any(axis=-1) & (more < 0).any(axis=-1))
    return differ


def changed_values(first: Array, second: Array) -> Array:
    """Counts those between the same words. Details that are as many but not the same count as one too.

    So do all but one of those that are exchanged for others, as between two pages with the same long preamble.
    """
    in_place = np.count_nonzero((first["gaps"] == second["gaps"]) & (first["values"] != second["values"]), axis=-1)
    is_replaced = (first["count"] == second["count"]) & (first["sequence"] != second["sequence"])
    more = first["kinds"] - second["kinds"]
    exchanged = np.minimum(np.sum(more, axis=-1, where=more > 0), -np.sum(more, axis=-1, where=more < 0))
    changes: Array = np.maximum(np.maximum(in_place, is_replaced), exchanged - 1)
    return changes


def is_one_word_apart(first: Array, second: Array) -> Array:
    """A word that is replaced takes two gaps away, and makes two."""
    is_close: Array = np.count_nonzero(first["gaps"] != second["gaps"], axis=-1) <= 4
    return is_close


def _sums(cells: Array, values: Array | np.uint32, texts: int) -> Array:
    sums = np.zeros(texts * _BINS, np.uint32)
    np.add.at(sums, cells, values)
    return sums.reshape(texts, _BINS)


def _runs_and_operators(symbols: Array, words: Words) -> tuple[Array, Array]:
    """Returns a hash of each run, or 0 for an empty one, and each text's count of each operator."""
    is_taken = symbols != 0
    places = np.flatnonzero(is_taken)
    texts = np.repeat(np.arange(len(words.edges) - 1), np.diff(np.searchsorted(places, words.edges)))
    counts = np.bincount(texts * 32 + np.minimum(symbols.take(places), 31), minlength=32 * (len(words.edges) - 1))
    is_taken[words.starts] = is_taken[words.edges] = True
    in_a_row = symbols.take(np.flatnonzero(is_taken))
    return _stretch_hashes(in_a_row, np.flatnonzero(in_a_row == 0)), counts.reshape(-1, 32)[:, OPERATORS]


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

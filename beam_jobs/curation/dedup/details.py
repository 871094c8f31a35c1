"""A text's *details* are its *symbols* (operators, signs, brackets) and its *values*. One can change all that it says.

A value is a word with a digit, a number's name, a variable such as `x`, a LaTeX command, `true`, `false` or `not`, and
in a chat `yes` or `no`. Bold type, bullets, hyphens and dashes are no symbols.

A sketch cannot show so small a change, so they are summed exactly. A *gap* is the place between two words, and is
known by those. Values are no such words, so a formula lies in one gap. Each gap falls into one of
32 bins, which sums its gaps, and the symbols and the values in them. If a bin's gaps are equal in two texts and its
symbols are not, then a symbol has changed where no word has. All that is here is part of the format.
"""

from collections.abc import Iterable
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from beam_jobs.compiled import compiled
from beam_jobs.curation.dedup.symbols import (
    BACKSLASH,
    DIGIT,
    KINDS,
    LATIN,
    OPERATORS,
    POINT,
    erase_markup,
    is_a_citation,
)
from beam_jobs.curation.dedup.words import Words, words_of
from shard_format.arithmetic import Array

_VALUES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion trillion "
    "half twice true false not"
)
_ANSWERS = "yes no"
_ONE_LETTER_WORDS = "a i s t"  # the last two as in `it's` and `can't`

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

_EDGE, _BASE = np.uint64(0xF767814F), np.uint64(0x9E3779B5)  # of hashes of which only the low 32 bits count
_FEWEST_WORDS_WITH_A_STAMP = 50
_ZERO = ord("0")
_KNOWN_BITS = 10  # enough to give each known word a place of its own

# A word's flags. A plain word has none.
_IS_A_VALUE = 1
_MAY_BE_PROSE = 2  # such a value may be added or lost, but not replaced
_IS_A_STAMP = 4


def details_of(words: Words, *, is_a_chat: bool) -> Array:
    """Returns each text's sums. In a document, a page's time stamp is the same as any other."""
    places, symbols = KINDS.find(words.codes, BACKSLASH)
    flags = _flags_of(words, KINDS.values, _known_words(is_a_chat))
    _flag_commands_and_numbers(flags, symbols, places, words, KINDS.values)
    erase_markup(symbols, places, words, KINDS.values)
    if not is_a_chat:
        _flag_stamps(flags, np.flatnonzero(flags != 0), words)
    details, are_left = np.zeros(len(words.bounds) - 1, DETAILS), symbols >= POINT
    _add_up(details, words, flags, symbols[are_left], places[are_left])
    return details


def added_up(windows: Iterable[Array]) -> Array:
    """Returns the sums of a long text from those of its parts."""
    total, *others = windows
    for other, name in product(others, DETAILS.names or ()):
        total[name] += other[name]
    return total


def have_other_symbols(first: Array, second: Array) -> Array:
    """Other edits can hide a change in its bin, but not that there are more of one operator and fewer of another."""
    in_place = (first["gaps"] == second["gaps"]) & (first["symbols"] != second["symbols"])
    more = first["operators"] - second["operators"]
    return in_place.any(axis=-1) | ((more > 0).any(axis=-1) & (more < 0).any(axis=-1))


def changed_values(first: Array, second: Array) -> Array:
    """Counts those between the same words. Details that are as many but not the same count as one too.

    So do all but one of those that are exchanged for others, as between two pages with the same long preamble.
    """
    in_place = np.count_nonzero((first["gaps"] == second["gaps"]) & (first["values"] != second["values"]), axis=-1)
    is_replaced = (first["count"] == second["count"]) & (first["sequence"] != second["sequence"])
    more = first["kinds"] - second["kinds"]
    exchanged = np.minimum(np.sum(more, axis=-1, where=more > 0), -np.sum(more, axis=-1, where=more < 0))
    return np.maximum(np.maximum(in_place, is_replaced), exchanged - 1)


def is_one_word_apart(first: Array, second: Array) -> Array:
    """A word that is replaced takes two gaps away, and makes two."""
    return np.count_nonzero(first["gaps"] != second["gaps"], axis=-1) <= 4


@compiled
def _add_up(details: Array, words: Words, flags: Array, symbols: Array, places: Array) -> None:
    """Takes the symbols with their places. A text's edges count as plain words.

    A *run* is the symbols between two words of any kind. So a gap holds runs, which may be empty, and values by turns.
    """
    hashes, starts, edges = words.hashes, words.starts, words.edges
    done = 0  # of the symbols
    for text in range(len(details)):
        sums, first, stop = details[text], words.bounds[text], words.bounds[text + 1]
        sums["words"] = stop - first
        stamp = _IS_A_STAMP if stop - first >= _FEWEST_WORDS_WITH_A_STAMP else 0
        runs = low_halves = high_halves = np.uint64(0)  # polynomials, of the runs and of the values
        run_power = value_power = _BASE
        before = _EDGE
        for last in range(first, stop + 1):
            if last < stop and flags[last]:
                continue
            after = hashes[last] if last < stop else _EDGE
            gap = before * _BASE + after
            sums["gaps"][_bin_of(gap)] += gap
            for word in range(first, last + 1):
                weight = np.uint64(2) * (gap + np.uint64(word - first)) + np.uint64(1)
                run, power = np.uint64(0), _BASE
                run_stop = starts[word] if word < stop else edges[text + 1]
                while done < len(places) and places[done] < run_stop:
                    power *= _BASE
                    run += symbols[done] * power
                    _count_operator(sums, symbols[done])
                    done += 1
                if np.uint32(run):
                    _count_detail(sums, run)
                    sums["symbols"][_bin_of(gap)] += run * weight >> 16
                    runs += run * run_power
                    run_power *= _BASE
                if word < last:
                    value = _EDGE if flags[word] & stamp else hashes[word]
                    _count_detail(sums, value)
                    if not flags[word] & _MAY_BE_PROSE:
                        sums["values"][_bin_of(gap)] += value * weight >> 16
                    low_halves += value * value_power
                    high_halves += (value >> 32) * value_power
                    value_power *= _BASE
            before, first = after, last + 1
        sums["sequence"] = (high_halves << 32) + np.uint32(runs) + np.uint32(low_halves)


@compiled
def _bin_of(hashed: np.uint64) -> np.uint32:
    return np.uint32(hashed) >> (32 - _BIN_BITS)


@compiled
def _count_detail(sums: Any, hashed: np.uint64) -> None:
    sums["count"] += 1
    sums["kinds"][_bin_of(hashed)] += 1


@compiled
def _count_operator(sums: Any, symbol: int) -> None:
    for number, operator in enumerate(OPERATORS):
        sums["operators"][number] += symbol == operator


@compiled
def _flags_of(words: Words, kinds: Array, known: Array) -> Array:
    """Flags the values that are a single letter, a number's name or a verdict such as `false`."""
    hashes, starts, stops, codes = words.hashes, words.starts, words.stops, words.codes
    flags = np.empty(len(hashes), np.uint8)
    for word in range(len(hashes)):
        is_letter = (kinds[codes[starts[word]]] == LATIN) & (stops[word] - starts[word] == 1)
        is_known = known[hashes[word] >> (64 - _KNOWN_BITS)] == hashes[word]
        flags[word] = (is_letter | is_known) * _IS_A_VALUE | (is_letter & is_known) * _MAY_BE_PROSE
    return flags


@compiled
def _flag_commands_and_numbers(flags: Array, marks: Array, places: Array, words: Words, kinds: Array) -> None:
    """A LaTeX command and a word with a digit are values. A citation may be prose, and its brackets are no symbols."""
    starts, stops, codes = words.starts, words.stops, words.codes
    word = 0  # that the place is in, or else the next
    closing = -1
    for number, place in enumerate(places):
        while word < len(stops) and stops[word] <= place:
            word += 1
        if place == closing:
            marks[number] = 0
        elif word < len(stops) and starts[word] <= place + 1:
            if (marks[number] == DIGIT) | (marks[number] == BACKSLASH):
                flags[word] |= _IS_A_VALUE
            elif is_a_citation(starts[word], stops[word], codes, kinds):
                flags[word] |= _MAY_BE_PROSE
                marks[number], closing = 0, stops[word]


@compiled
def _flag_stamps(flags: Array, values: Array, words: Words) -> None:
    """Finds a year from 2010 to 2039, and the short values in a row with it, such as a day's and a time's."""
    starts, stops, codes = words.starts, words.stops, words.codes
    text, first, has_year = 0, 0, False
    for number, word in enumerate(values):
        if stops[word] - starts[word] == 4 and _is_a_year(codes[starts[word] : stops[word]]):
            flags[word] |= _IS_A_STAMP
            has_year = True
        while words.bounds[text + 1] <= word:
            text += 1
        if number + 1 == len(values) or values[number + 1] != word + 1 or words.bounds[text + 1] == word + 1:
            for each in range(values[first], word + 1):
                if has_year and stops[each] - starts[each] <= 2:
                    flags[each] |= _IS_A_STAMP
            first, has_year = number + 1, False


@compiled
def _is_a_year(codes: Array) -> bool:
    digits = codes[0] - _ZERO, codes[1] - _ZERO, codes[2] - _ZERO, codes[3] - _ZERO
    return bool(digits[0] == 2 and digits[1] == 0 and 1 <= digits[2] <= 3 and 0 <= digits[3] <= 9)


@cache
def _known_words(is_a_chat: bool) -> Array:
    """Each hash is at the place that its high bits give."""
    table = np.zeros(1 << _KNOWN_BITS, np.uint64)
    hashes = words_of([_VALUES, _ONE_LETTER_WORDS, _ANSWERS if is_a_chat else ""]).hashes
    table[hashes >> (64 - _KNOWN_BITS)] = hashes
    return table

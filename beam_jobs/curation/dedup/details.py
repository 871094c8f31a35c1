"""A text's *details* are its *symbols* (operators, signs, brackets) and its *values*. One can change all that it says.

Markup is made of the same characters, and differs between two copies of a page. It is told apart by its neighbours.

A sketch cannot show so small a change, so they are summed exactly. A *gap* is the place between two words, and is
known by those. Values are no such words, so a formula lies in one gap. Each gap falls into one of
32 bins, which sums its gaps, and the symbols and the values in them. If a bin's gaps are equal in two texts and its
symbols are not, then a symbol has changed where no word has. All that is here is part of the format.
"""

from collections.abc import Iterable
from functools import cache, reduce
from itertools import product

import numpy as np

from beam_jobs.curation.characters import UNICODE, CharacterTable, Words, category, powers_of, words_of
from shard_format.arithmetic import Array

# The kinds of character. From `_POINT` on they are symbols in some places, and from `_PLUS` on in all.
# `_LATIN` has the Greek letters too, which are variables as often.
_SPACE, _NEWLINE, _DIGIT, _LATIN, _BACKSLASH, _SEMICOLON = range(1, 7)
_MARKS = ".!':[]-*>+<=/%^&|~(){}·@"
_POINT, _BANG, _PRIME, _COLON, _OPEN, _CLOSE, _MINUS, _STAR, _GREATER, _PLUS, _LESS, _EQUALS = range(7, 19)
_ROUND, _CLOSE_ROUND = (_POINT + _MARKS.index(bracket) for bracket in "()")
_OPERATORS = (_MINUS, _STAR, _GREATER, _PLUS, _LESS, _EQUALS, _BANG)

_DASHES = "\u2010\u2011\u2012\u2013\u2212"
_NUMERALS = "零一二两三四五六七八九十百千万亿"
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
        ("operators", "<i2", len(_OPERATORS)),  # how many of each
        ("kinds", "i1", _BINS),  # how many details there are of each hash, wherever they stand
    ]
)

_EDGE, _BASE = np.uint32(0xF767814F), np.uint32(0x9E3779B5)
_YEARS = (b"22", b"00", b"13", b"09")  # the range of each digit
_FEWEST_WORDS_WITH_A_STAMP = 50


def details_of(words: Words, *, is_a_chat: bool) -> Array:
    """Returns each text's sums. In a document, a page's time stamp is the same as any other."""
    kinds = _KINDS.of(words.codes)
    valued, may_be_prose, are_citations = _values_in(kinds, words, is_a_chat)
    symbols = _symbols_in(kinds, words)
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
    return _stretch_hashes(in_a_row, np.flatnonzero(in_a_row == 0)), counts.reshape(-1, 32)[:, _OPERATORS]


def _stretch_hashes(values: Array, bounds: Array) -> Array:
    """As `stretch_hashes`, for stretches that lie end to end, and in 32 bits, which is quicker."""
    powers, inverse_powers = powers_of(_BASE, 1 << len(values).bit_length())
    sums = np.zeros(len(values) + 1, np.uint32)
    np.cumsum(values * powers[: len(values)], out=sums[1:])
    return np.diff(sums.take(bounds)) * inverse_powers.take(bounds[:-1]) * _BASE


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
    return is_year | (has_year[rows] & (lengths <= 2))


def _values_in(kinds: Array, words: Words, is_a_chat: bool) -> tuple[Array, Array, Array]:
    """Returns the numbers of the words that are values. Flags those that may be prose, and the citations.

    A value is a word with a digit, a number's name, a verdict such as `false`, a single letter, or a LaTeX command.
    """
    first = kinds.take(words.starts)
    is_letter = (first == _LATIN) & (words.stops - words.starts == 1)
    is_known = _known_words(is_a_chat).take((words.hashes & np.uint64(0xFFFF)).view(np.int64)) == words.hashes
    is_value = is_letter | is_known | (first == _DIGIT) | (kinds.take(words.starts - 1) == _BACKSLASH)
    is_digit = (kinds == _DIGIT) & words.is_letter
    is_value[np.searchsorted(words.starts, np.flatnonzero(is_digit[1:] & ~is_digit[:-1]) + 1, "right") - 1] = True
    values = np.flatnonzero(is_value)
    are_citations = _are_citations(kinds, words.starts.take(values), words.stops.take(values))
    return values, (is_letter & is_known).take(values) | are_citations, are_citations


def _symbols_in(kinds: Array, words: Words) -> Array:
    """Returns the kinds with 0 for all that is no symbol.

    A minus between two terms looks like a hyphen or a dash, and is left out. Any other operator in its place shows.
    """
    places = np.flatnonzero((kinds >= _POINT) & (kinds < _PLUS))
    own = kinds.take(places)
    earlier, before, after, later = (kinds.take(places + offset, mode="clip") for offset in (-2, -1, 1, 2))
    ends_a_word, starts_a_word = (words.is_letter.take(places + offset) for offset in (-1, 1))
    is_doubled = (before == own) | (after == own)
    left, right = np.where(before == own, earlier, before), np.where(after == own, later, after)  # of such a pair
    is_apart, has_space = ((each == _SPACE) | (each == _NEWLINE) for each in (left, right))

    is_layout = (left == own) | (right == own) | ((left == _NEWLINE) & has_space)  # a rule, a bullet or a quotation
    is_bold = np.zeros(len(places), bool)
    stars = np.flatnonzero((own == _STAR) & (after == _STAR) & ~is_layout)
    stars = stars[_are_bold_marks(places.take(stars), left.take(stars), right.take(stars), words)]
    is_bold[stars] = is_bold[stars + 1] = True
    is_sign = starts_a_word & ~ends_a_word & (before != _CLOSE) & (before != _CLOSE_ROUND)
    is_minus = is_sign | (after == _EQUALS) | (after == _GREATER) | (np.where(after == _SPACE, later, after) == _ROUND)
    is_minus |= (before == _SPACE) & (earlier == _EQUALS)
    is_decrement = (left == _LATIN) & ((right == _SEMICOLON) | (right == _CLOSE_ROUND) | (right == _CLOSE))
    is_decrement |= (is_apart != has_space) | (left == _ROUND) | (left == _OPEN)  # a dash has two spaces, or none
    counts = {
        _POINT: after == _DIGIT,
        _BANG: (before == _DIGIT) | (after == _EQUALS) | (after == _ROUND) | starts_a_word,
        _PRIME: (before == _LATIN) & (earlier != _LATIN) & (after == _ROUND),
        _COLON: ~has_space,
        _MINUS: ~is_layout & np.where(is_doubled, is_decrement, is_minus),
        _STAR: ~is_layout & ~is_bold,
        _GREATER: ~is_layout,
    }
    symbols = kinds * ((kinds >= _POINT) & ~words.is_letter)
    symbols[places[reduce(np.logical_or, ((own == kind) & ~does for kind, does in counts.items()))]] = 0
    return symbols


def _are_bold_marks(places: Array, left: Array, right: Array, words: Words) -> Array:
    """Takes each `**` with its neighbours. One that could open bold type does so only if the next one closes it."""
    opens = ~np.isin(left, (_LATIN, _DIGIT, _CLOSE, _CLOSE_ROUND)) & ~np.isin(right, (_SPACE, _NEWLINE))
    closes = ~np.isin(left, (_SPACE, _NEWLINE, _ROUND))
    closes &= ~np.isin(right, (_LATIN, _DIGIT, _ROUND)) | np.isin(left, (_COLON, _POINT))
    firsts = np.flatnonzero(opens[:-1] & closes[1:] & (np.diff(np.searchsorted(words.edges, places, "right")) == 0))
    are_marks = np.zeros(len(places), bool)
    are_marks[firsts] = are_marks[firsts + 1] = True
    return are_marks


def _are_citations(kinds: Array, starts: Array, stops: Array) -> Array:
    """Flags the words that may be a note's number, as in `mill.[1]`."""
    before, earlier = (kinds.take(starts - offset, mode="clip") for offset in (2, 3))
    is_enclosed = (kinds.take(starts - 1) == _OPEN) & (kinds.take(stops) == _CLOSE) & (kinds.take(starts) == _DIGIT)
    follows_a_word = (before == _SPACE) & ((earlier == _LATIN) | (earlier == _POINT) | (earlier == _STAR))
    return is_enclosed & ((before == _POINT) | follows_a_word)


@cache
def _known_words(is_a_chat: bool) -> Array:
    """Each hash is at the place that its low bits give."""
    table = np.zeros(1 << 16, np.uint64)
    hashes = words_of([_VALUES, _ONE_LETTER_WORDS, _ANSWERS if is_a_chat else ""]).hashes
    table[hashes & np.uint64(0xFFFF)] = hashes
    return table


def _kind(code: int) -> int:
    given = chr(code)
    plain = "-" if given in _DASHES else given if given == "…" else UNICODE.normalize("NFKC", given)[0]
    if category(ord(plain)) == "Nd" or plain in _NUMERALS:
        return _DIGIT
    if plain.isalpha() and (plain.isascii() or "Α" <= plain <= "ω"):
        return _LATIN
    if plain in " \t\r\n\\;":
        return {"\n": _NEWLINE, "\\": _BACKSLASH, ";": _SEMICOLON}.get(plain, _SPACE)
    if plain in _MARKS and given not in "！：":  # Chinese and Japanese put no space after those
        return _POINT + _MARKS.index(plain)
    is_mathematical = category(code) == "Sm" or (category(code) == "Sc" and plain != "$")  # LaTeX adds dollars
    return 40 + code % 215 if is_mathematical else 0


_KINDS = CharacterTable(_kind, np.uint8)

"""Which characters of a text are operators, signs and brackets, and which words are values. This is part of the format.

Markup is made of the same characters, and differs between two copies of a page. It is told apart by its neighbours.
"""

from functools import cache, reduce

import numpy as np

from beam_jobs.curation.text.characters import UNICODE, CharacterTable, category
from beam_jobs.curation.text.folding import Words, words_of
from shard_format.arithmetic import Array

# The kinds of character. From `_POINT` on they are symbols in some places, and from `_PLUS` on in all.
# `_LATIN` has the Greek letters too, which are variables as often.
_SPACE, _NEWLINE, _DIGIT, _LATIN, _BACKSLASH, _SEMICOLON = range(1, 7)
_MARKS = ".!':[]-*>+<=/%^&|~(){}·@"
_POINT, _BANG, _PRIME, _COLON, _OPEN, _CLOSE, _MINUS, _STAR, _GREATER, _PLUS, _LESS, _EQUALS = range(7, 19)
_ROUND, _CLOSE_ROUND = (_POINT + _MARKS.index(bracket) for bracket in "()")
OPERATORS = (_MINUS, _STAR, _GREATER, _PLUS, _LESS, _EQUALS, _BANG)

_DASHES = "\u2010\u2011\u2012\u2013\u2212"
_NUMERALS = "零一二两三四五六七八九十百千万亿"
_VALUES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion trillion "
    "half twice true false not"
)
_ANSWERS = "yes no"
_ONE_LETTER_WORDS = "a i s t"  # the last two as in `it's` and `can't`


def kinds_of(words: Words) -> Array:
    return _kinds().of(words.codes)


def values_in(kinds: Array, words: Words, is_a_chat: bool) -> tuple[Array, Array, Array]:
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


def symbols_in(kinds: Array, words: Words) -> Array:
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
    symbols: Array = kinds * ((kinds >= _POINT) & ~words.is_letter)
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
    are_citations: Array = is_enclosed & ((before == _POINT) | follows_a_word)
    return are_citations


@cache
def _known_words(is_a_chat: bool) -> Array:
    """Each hash is at the place that its low bits give."""
    table = np.zeros(1 << 16, np.uint64)
    hashes = words_of([_VALUES, _ONE_LETTER_WORDS, _ANSWERS if is_a_chat else ""]).hashes
    table[hashes & np.uint64(0xFFFF)] = hashes
    return table


@cache
def _kinds() -> CharacterTable:
    return CharacterTable(_kind, np.uint8)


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

"""Tells a text's *symbols* (operators, signs, brackets) from markup. All that is here is part of the format.

Markup is made of the same characters, and differs between two copies of a page. It is told apart by its neighbours.
Conditions are joined by `&` and `|`, which compile sooner than `and` and `or`.
"""

import numpy as np

from beam_jobs.compiled import compiled
from beam_jobs.curation.characters import UNICODE, CharacterTable, category
from beam_jobs.curation.dedup.words import Words
from shard_format.arithmetic import Array

# The kinds of character. From `POINT` on they are symbols in some places, and from `_PLUS` on in all.
# `LATIN` has the Greek letters too, which are variables as often.
_SPACE, _NEWLINE, LATIN, _SEMICOLON, BACKSLASH, DIGIT = range(1, 7)
_MARKS = ".!':[]-*>+<=/%^&|~(){}·@"
POINT, _BANG, _PRIME, _COLON, _OPEN, _CLOSE, _MINUS, _STAR, _GREATER, _PLUS, _LESS, _EQUALS = range(7, 19)
_ROUND, _CLOSE_ROUND = (POINT + _MARKS.index(bracket) for bracket in "()")
OPERATORS = (_MINUS, _STAR, _GREATER, _PLUS, _LESS, _EQUALS, _BANG)

_DASHES = "\u2010\u2011\u2012\u2013\u2212"
_NUMERALS = "零一二两三四五六七八九十百千万亿"


@compiled
def erase_markup(marks: Array, places: Array, words: Words, kinds: Array) -> None:
    """Sets to 0 the marks that are no symbols.

    A `**` that could open bold type does so only if the next one in its text closes it.
    """
    edges, codes, entries = words.edges, words.codes, words.entries
    text, opening = 0, -1
    for number, place in enumerate(places):
        if not POINT <= kinds[codes[place]] < _PLUS:
            continue
        while edges[text + 1] < place:
            text, opening = text + 1, -1
        around = _around(place, codes, kinds)
        if not _is_a_symbol(around, entries[codes[place - 1]] != 0, entries[codes[place + 1]] != 0):
            marks[number] = 0
        elif (around[2] == _STAR) & (around[3] == _STAR):
            left, right = _sides_of(around)
            if opening >= 0 and _may_close_bold(left, right):
                marks[opening] = marks[opening + 1] = marks[number] = marks[number + 1] = 0
            opening = number if _may_open_bold(left, right) else -1


@compiled
def _around(place: int, codes: Array, kinds: Array) -> tuple[int, ...]:
    """Returns a mark's kind, between those of two neighbours on each side. None beyond a text's edge ever counts."""
    before, after = codes[place - 1], codes[place + 1]
    earlier, later = codes[max(place - 2, 0)], codes[min(place + 2, len(codes) - 1)]
    return kinds[earlier], kinds[before], kinds[codes[place]], kinds[after], kinds[later]


@compiled
def _is_a_symbol(around: tuple[int, ...], ends_a_word: bool, starts_a_word: bool) -> bool:
    """Judges a mark by its neighbours.

    A minus between two terms looks like a hyphen or a dash, and is left out. Any other operator in its place shows.
    """
    earlier, before, own, after, later = around
    left, right = _sides_of(around)
    if own == POINT:
        return after == DIGIT
    if own == _BANG:
        return (before == DIGIT) | (after == _EQUALS) | (after == _ROUND) | starts_a_word
    if own == _PRIME:
        return (before == LATIN) & (earlier != LATIN) & (after == _ROUND)
    if own == _COLON:
        return not _is_blank(right)
    if (own == _OPEN) | (own == _CLOSE):
        return True
    if (left == own) | (right == own) | ((left == _NEWLINE) & _is_blank(right)):  # a rule, a bullet or a quotation
        return False
    if own != _MINUS:
        return True
    if (before == own) | (after == own):  # a decrement, or a dash, which has two spaces or none
        follows_a_name = (left == LATIN) & ((right == _SEMICOLON) | _closes(right))
        return follows_a_name | (_is_blank(left) != _is_blank(right)) | (left == _ROUND) | (left == _OPEN)
    is_sign = starts_a_word & (not ends_a_word) & (not _closes(before))
    negates_a_term = ((later if after == _SPACE else after) == _ROUND) | ((before == _SPACE) & (earlier == _EQUALS))
    return is_sign | negates_a_term | (after == _EQUALS) | (after == _GREATER)


@compiled
def _sides_of(around: tuple[int, ...]) -> tuple[int, int]:
    """Returns the kinds to the left and the right of a mark, or of its pair if it is doubled."""
    earlier, before, own, after, later = around
    return earlier if before == own else before, later if after == own else after


@compiled
def _may_open_bold(left: int, right: int) -> bool:
    return not ((left == LATIN) | (left == DIGIT) | _closes(left) | _is_blank(right))


@compiled
def _may_close_bold(left: int, right: int) -> bool:
    if _is_blank(left) | (left == _ROUND):
        return False
    return ((right != LATIN) & (right != DIGIT) & (right != _ROUND)) | (left == _COLON) | (left == POINT)


@compiled
def _is_blank(kind: int) -> bool:
    return (kind == _SPACE) | (kind == _NEWLINE)


@compiled
def _closes(kind: int) -> bool:
    return (kind == _CLOSE) | (kind == _CLOSE_ROUND)


@compiled
def is_a_citation(start: int, stop: int, codes: Array, kinds: Array) -> bool:
    """Tells whether a word is a note's number, as in `mill.[1]`."""
    earlier, before, own, after, _ = _around(start - 1, codes, kinds)
    follows_a_word = (before == _SPACE) & ((earlier == LATIN) | (earlier == POINT) | (earlier == _STAR))
    is_enclosed = (own == _OPEN) & (after == DIGIT) & (kinds[codes[stop]] == _CLOSE)
    return is_enclosed & ((before == POINT) | follows_a_word)


def _kind(code: int) -> int:
    given = chr(code)
    plain = "-" if given in _DASHES else given if given == "…" else UNICODE.normalize("NFKC", given)[0]
    if category(ord(plain)) == "Nd" or plain in _NUMERALS:
        return DIGIT
    if plain.isalpha() and (plain.isascii() or "Α" <= plain <= "ω"):
        return LATIN
    if plain in " \t\r\n\\;":
        return {"\n": _NEWLINE, "\\": BACKSLASH, ";": _SEMICOLON}.get(plain, _SPACE)
    if plain in _MARKS and given not in "！：":  # Chinese and Japanese put no space after those
        return POINT + _MARKS.index(plain)
    is_mathematical = category(code) == "Sm" or (category(code) == "Sc" and plain != "$")  # LaTeX adds dollars
    return 40 + code % 215 if is_mathematical else 0


KINDS = CharacterTable(_kind, np.uint8)

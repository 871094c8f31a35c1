"""Puts a stand-in in place of addresses, also where characters that nobody sees lie inside one.

That holds for addresses in Latin, Greek or Cyrillic letters. A word that only such a character parts from one is masked
with it. A stand-in is never masked again.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

_JOINERS_AND_DIRECTIONS = (*range(0x200B, 0x2010), *range(0x202A, 0x202F), *range(0x2060, 0x206A))
_INVISIBLES = "".join(map(chr, (0xAD, 0x061C, 0x180E, *_JOINERS_AND_DIRECTIONS, 0xFEFF)))
INVISIBLE = f"[{_INVISIBLES}]"
# Latin, Greek and Cyrillic. Beside any other script, such a character may be what parts two words.
_SPACED = "[!-~À-ԯ]"
_INSIDE_A_WORD = re.compile(f"{INVISIBLE}(?<={_SPACED}.){INVISIBLE}*+(?={_SPACED})")

Span = tuple[int, int]
Finder = Callable[[str], Iterable[Span]]


class Search(NamedTuple):
    find: Finder
    stand_in: str

    def plain_spans(self, text: str) -> list[Span]:
        """Returns those of its addresses, masked or not."""
        return [*self.find(text), *(each.span() for each in re.finditer(re.escape(self.stand_in), text))]


def replaced(text: str, searches: Sequence[Search]) -> tuple[str, list[Search]]:
    """Also returns the searches that have changed it."""
    may_hide = not text.isascii() and any(map(text.__contains__, _INVISIBLES))  # far quicker than a pattern
    changing = []
    for search in searches:
        spans = [*search.find(text), *(_hidden(text, search.find, searches) if may_hide else ())]
        if spans and (new := _with_stand_ins(text, spans, search.stand_in)) != text:
            text = new
            changing.append(search)
    return text, changing


def _hidden(text: str, find: Finder, searches: Sequence[Search]) -> list[Span]:
    """Each may hold a plain address of any kind, but cuts none."""
    if not (seen := list(_as_it_looks(text, find))):
        return []
    plain = (span for each in searches for span in each.plain_spans(text))
    inside = {at for start, end in plain for at in range(start + 1, end)}
    return [span for span in seen if inside.isdisjoint(span)]


def _with_stand_ins(text: str, spans: list[Span], stand_in: str) -> str:
    parts, done = list[str](), 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= done:
            parts += (text[done:start], stand_in)
            done = end
    return "".join([*parts, text[done:]])


def _as_it_looks(text: str, find: Finder) -> Iterator[Span]:
    places = [at for run in _INSIDE_A_WORD.finditer(text) for at in range(*run.span())]
    if not places:
        return
    gaps = [at - number for number, at in enumerate(places)]  # in the text without them
    for start, end in find(_INSIDE_A_WORD.sub("", text)):
        yield start + bisect_right(gaps, start), end + bisect_right(gaps, end - 1)

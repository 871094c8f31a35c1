"""Puts a stand-in in place of addresses, also where characters that nobody sees lie inside one."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

INVISIBLE = "[\xad\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]"  # soft hyphens, joiners, directions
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


def replaced(text: str, search: Search, all_searches: Iterable[Search]) -> str:
    spans = list(search.find(text))
    if not text.isascii() and (seen := list(_as_it_looks(text, search.find))):
        plain = (span for each in all_searches for span in each.plain_spans(text))
        inside = {at for start, end in plain for at in range(start + 1, end)}
        spans += (span for span in seen if inside.isdisjoint(span))  # it may hold a plain one, but cuts none
    parts, done = list[str](), 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= done:
            parts += (text[done:start], search.stand_in)
            done = end
    return "".join([*parts, text[done:]]) if parts else text


def _as_it_looks(text: str, find: Finder) -> Iterator[Span]:
    places = [at for run in _INSIDE_A_WORD.finditer(text) for at in range(*run.span())]
    gaps = [at - number for number, at in enumerate(places)]  # in the text without them
    for start, end in find(_INSIDE_A_WORD.sub("", text)) if places else ():
        yield start + bisect_right(gaps, start), end + bisect_right(gaps, end - 1)

"""Puts stand-ins in place of addresses, also where characters that nobody sees lie inside one."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable

INVISIBLE = re.compile("[\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")  # soft hyphens, joiners, directions

Found = tuple[int, int, str]  # a start, an end and a stand-in


def replaced(text: str, find: Callable[[str], Iterable[Found]]) -> str:
    """Searches the text as it looks, and then as it is, since such a character may also be all that parts two words."""
    if not text.isascii() and (hidden := [each.start() - n for n, each in enumerate(INVISIBLE.finditer(text))]):
        seen = find(INVISIBLE.sub("", text))
        places = ((at + bisect_right(hidden, at), end + bisect_right(hidden, end - 1), new) for at, end, new in seen)
        text = _with(text, places)
    return _with(text, find(text))


def _with(text: str, found: Iterable[Found]) -> str:
    parts, done = list[str](), 0
    for start, end, stand_in in found:
        parts += (text[done:start], stand_in)
        done = end
    return "".join([*parts, text[done:]]) if parts else text

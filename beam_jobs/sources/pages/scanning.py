"""Finds where a page's tags, comments, scripts and entities end, as an HTML parser does."""

import numpy as np

from beam_jobs.compiled import compiled
from shard_format.arithmetic import Array

LESS, GREATER, SLASH, _EQUALS, BANG, QUESTION, _DASH, _QUOTE, _APOSTROPHE, LOWER_CASE = b"<>/=!?-\"' "
AMPERSAND, _HASH, _SEMICOLON, _X, _BLANK, LAST_ASCII = b"&#;x \x7f"
SPACE, _ENDS_VALUE, ENDS_NAME, _ENDS_ATTRIBUTE, LETTER, _DIGIT = (1 << bit for bit in range(6))
_CHARACTERS = {
    SPACE: b" \t\n\r\f",
    _ENDS_VALUE: b" \t\n\r\f>",
    ENDS_NAME: b" \t\n\r\f>/",
    _ENDS_ATTRIBUTE: b" \t\n\r\f>/=",
    LETTER: bytes(filter(lambda byte: bytes([byte]).isalpha(), range(128))),
    _DIGIT: b"0123456789",
}
CLASSES = np.array([sum(bit for bit, some in _CHARACTERS.items() if byte in some) for byte in range(256)], np.uint8)
END = b" " * 4  # follows a page, so that a look ahead needs no test


@compiled
def after_attributes(page: Array, at: int, end: int) -> tuple[int, int, bool]:
    """Returns the place after a tag, which is past the end if it has none, its attributes, and if it ends in `/>`."""
    count, is_empty = 0, False
    while at < end and page[at] != GREATER:
        is_empty = page[at] == SLASH
        if CLASSES[page[at]] & ENDS_NAME:
            at += 1
            continue
        count += 1
        at = _after_spaces(page, next_of(page, at + 1, end, _ENDS_ATTRIBUTE), end)
        if page[at] == _EQUALS:
            at = _after_spaces(page, at + 1, end)
            is_quoted = page[at] == _QUOTE or page[at] == _APOSTROPHE
            at = find(page, at + 1, end, page[at]) + 1 if is_quoted else next_of(page, at, end, _ENDS_VALUE)
    return at + 1, count, is_empty


@compiled
def end_tag_of(page: Array, name: int, name_end: int, is_a_script: bool, at: int, end: int) -> int:
    """In a script's comment, a script that it writes has an end tag of its own."""
    is_in_comment = is_in_another = False
    while (at := at if is_in_comment else find(page, at, end, LESS)) < end:
        if page[at] == LESS:
            is_end_tag = page[at + 1] == SLASH
            if are_alike(page, name, name_end, at + 1 + is_end_tag):
                if is_end_tag and not is_in_another:
                    break
                is_in_another = is_in_comment and not is_end_tag
            is_in_comment |= is_a_script and _starts_comment(page, at)
        elif is_in_comment and _ends_comment(page, at):
            is_in_comment = is_in_another = False
        at += 1
    return at


@compiled
def after_comment(page: Array, at: int, end: int) -> int:
    """A declaration or an instruction ends at its first `>`."""
    is_comment = _starts_comment(page, at)
    while at < end and not (_ends_comment(page, at) if is_comment else page[at] == GREATER):
        at += 1
    return at + 1


@compiled
def _starts_comment(page: Array, at: int) -> bool:
    return bool(page[at + 1] == BANG and page[at + 2] == _DASH and page[at + 3] == _DASH)


@compiled
def _ends_comment(page: Array, at: int) -> bool:
    if page[at] != GREATER:
        return False
    dashes = at - 2 - (page[at - 1] == BANG)
    return bool(page[dashes] == _DASH and page[dashes + 1] == _DASH)


@compiled
def after_entity(page: Array, at: int) -> tuple[int, bool]:
    """Starts after the `&`. Returns the place after it, and whether it is a space's or a line end's number."""
    is_number = page[at] == _HASH
    is_hex = is_number and page[at + 1] | LOWER_CASE == _X
    at, value = at + is_number + is_hex, 0
    while CLASSES[page[at]] & (LETTER | _DIGIT):
        digit = (page[at] & 15) + (9 if CLASSES[page[at]] & LETTER else 0)
        at, value = at + 1, min(value * (16 if is_hex else 10) + digit, LAST_ASCII)
    return at + (page[at] == _SEMICOLON), is_number and value <= _BLANK


@compiled
def are_alike(page: Array, name: int, name_end: int, other: int) -> bool:
    """Returns whether the same name, in any letter case, starts at `other`."""
    while name < name_end and not CLASSES[page[other]] & ENDS_NAME:
        if page[name] | LOWER_CASE != page[other] | LOWER_CASE:
            return False
        name, other = name + 1, other + 1
    return bool(name == name_end and CLASSES[page[other]] & ENDS_NAME)


@compiled
def next_of(page: Array, at: int, end: int, wanted: int) -> int:
    while at < end and not CLASSES[page[at]] & wanted:
        at += 1
    return at


@compiled
def _after_spaces(page: Array, at: int, end: int) -> int:
    while at < end and CLASSES[page[at]] & SPACE:
        at += 1
    return at


@compiled
def find(page: Array, at: int, end: int, byte: int) -> int:
    while at < end and page[np.uint64(at)] != byte:  # an index that cannot be negative is twice as fast
        at += 1
    return at

"""One pass over a page's tags, before any parser sees them. It applies the limits, and makes a copy that is safe.

An HTML parser takes quadratic time in a tag's attributes, in the open elements, and in the formatting tags that it must
open again in each paragraph. Its rules for closing elements are too many to predict, so the copy leaves it no choice:
whatever this pass takes for closed has an end tag there, and whatever it does not look into is left out.
"""

import numpy as np

from beam_jobs.bad_records import Dropped
from beam_jobs.compiled import compiled
from beam_jobs.sources.pages.elements import (
    BULLETS,
    ENDED,
    PARAGRAPH,
    RENAMED,
    ROOT,
    SCRIPT,
    UNSEEN,
    VOID,
    WRAPPED,
    after_end,
    before_start,
    is_in_an_article,
    kind_of,
)
from beam_jobs.sources.pages.scanning import (
    AMPERSAND,
    BANG,
    CLASSES,
    END,
    ENDS_NAME,
    GREATER,
    LAST_ASCII,
    LESS,
    LETTER,
    QUESTION,
    SLASH,
    SPACE,
    after_attributes,
    after_comment,
    after_entity,
    end_tag_of,
    find,
    next_of,
)
from shard_format.arithmetic import Array
from shard_format.reasons import Drop

MOST_ELEMENTS = 50_000
DEEPEST = 256
MOST_ATTRIBUTES_OF_A_TAG, MOST_ATTRIBUTES = 512, 250_000

_TOO_MANY_ELEMENTS, _TOO_DEEP, _TOO_MANY_ATTRIBUTES, _CROWDED_TAG = -1, -2, -3, -4
_EXCESSES = {
    _TOO_MANY_ELEMENTS: (Drop.PAGE_TOO_COMPLEX, f"over {MOST_ELEMENTS:,} elements"),
    _TOO_DEEP: (Drop.PAGE_TOO_DEEP, f"over {DEEPEST} levels"),
    _TOO_MANY_ATTRIBUTES: (Drop.PAGE_TOO_COMPLEX, f"over {MOST_ATTRIBUTES:,} attributes"),
    _CROWDED_TAG: (Drop.PAGE_TOO_COMPLEX, f"over {MOST_ATTRIBUTES_OF_A_TAG} attributes in a tag"),
}

_Z = ord("z")  # starts a name that means nothing
_ICON_BYTES = 3
# resiliparse takes every `ul` with fewer elements around it for a menu. One in an article is wrapped in two more.
_AROUND_A_LIST, _WRAPPER, _WRAPPERS_END = 3, tuple(b"<z><z>"), tuple(b"</z></z>")


def bounded_copy(html: str, mark: str = "") -> str:
    """Returns the page with the same text, but no scripts, styles or comments. Raises `Dropped` if past a limit.

    The mark, an ASCII character, is put after each text between tags that may be as short as an icon.
    """
    page = np.frombuffer(html.encode() + END, np.uint8)
    copy = np.empty(6 * len(page), np.uint8)  # `<ul>` may gain an end tag and a wrapper
    size = _copy(page, len(page) - len(END), copy, np.empty((DEEPEST, 3), np.int64), ord(mark or "\0"))
    if size < 0:
        raise Dropped(*_EXCESSES[size])
    return str(copy.data[:size], "utf-8")


@compiled
def _copy(page: Array, end: int, copy: Array, opened: Array, mark: int) -> int:
    """Returns the copy's size, or the excess."""
    at = size = depth = elements = all_attributes = root_attributes = 0
    while at < end:
        following = page[at + 1]
        is_end_tag = following == SLASH
        name = at + 1 + is_end_tag
        if page[at] != LESS or not (CLASSES[following] & LETTER or following in (SLASH, BANG, QUESTION)):
            text_end = find(page, at + 1, end, LESS)
            marked = _after_short_text(page, at, text_end) if mark else 0
            while at < text_end:
                copy[size] = page[at]
                at, size = at + 1, size + 1
                if at == marked:
                    copy[size] = mark
                    size += 1
            continue
        if not CLASSES[page[name]] & LETTER:
            at, size = after_comment(page, at, end), _put_nothing(copy, size)
            continue
        name_end = next_of(page, name, end, ENDS_NAME)
        kind = kind_of(page, name, name_end)
        tag_end, attributes, is_empty = after_attributes(page, name_end, end)
        root_attributes += attributes if kind & ROOT else 0
        all_attributes += attributes
        staying = after_end(page, name, name_end, kind, opened, depth) if is_end_tag else depth
        is_copied = not is_end_tag or (staying == depth and kind & (VOID | PARAGRAPH) != 0)
        elements += is_copied  # a lone `</p>` or `</br>` makes an element, which ends a line
        if max(attributes, root_attributes) > MOST_ATTRIBUTES_OF_A_TAG:
            return _CROWDED_TAG
        if all_attributes > MOST_ATTRIBUTES:
            return _TOO_MANY_ATTRIBUTES
        if elements > MOST_ELEMENTS:
            return _TOO_MANY_ELEMENTS
        if tag_end > end:  # a parser ignores half a tag
            break
        if kind & UNSEEN:
            is_a_script = kind & SCRIPT != 0
            at = tag_end if is_end_tag or is_empty else end_tag_of(page, name, name_end, is_a_script, tag_end, end)
            size = _put_nothing(copy, size)
            continue

        if not is_end_tag:
            staying = before_start(page, name, name_end, kind, opened, depth)
        while depth > staying or (depth and opened[depth - 1, 0] & ENDED):
            depth -= 1
            size = _put_end_tag(page, opened[depth, 1], opened[depth, 2], opened[depth, 0], copy, size)
        if is_copied and kind & BULLETS and depth < _AROUND_A_LIST and is_in_an_article(opened, depth):
            kind, size = kind | WRAPPED, _put(_WRAPPER, copy, size)
        if is_copied:
            for offset in range(tag_end - at):
                copy[size + offset] = page[at + offset]
            if kind & RENAMED:
                copy[size + name - at] = _Z
            size += tag_end - at
        else:
            size = _put_nothing(copy, size)
        at = tag_end
        if is_end_tag or kind & (VOID | ROOT):
            continue
        if is_empty:  # as XHTML and SVG mean it
            size = _put_end_tag(page, name, name_end, kind, copy, size)
        elif depth == DEEPEST:
            return _TOO_DEEP
        else:
            opened[depth, 0], opened[depth, 1], opened[depth, 2] = kind, name, name_end
            depth += 1
    return size


@compiled
def _after_short_text(page: Array, at: int, end: int) -> int:
    """Returns the end of a text, less its spaces, if it may have no more bytes than an icon and not be ASCII, or 0."""
    size, after, is_ascii = 0, 0, True
    while at < end and size <= _ICON_BYTES:
        byte, is_blank = page[at], CLASSES[page[at]] & SPACE != 0
        at += 1
        if byte == AMPERSAND:
            at, is_blank = after_entity(page, at)
        if not is_blank:
            size, after, is_ascii = size + 1, at, is_ascii and byte <= LAST_ASCII and byte != AMPERSAND
    return 0 if is_ascii or size > _ICON_BYTES else after


@compiled
def _put_end_tag(page: Array, name: int, name_end: int, kind: int, copy: Array, size: int) -> int:
    copy[size], copy[size + 1] = LESS, SLASH
    for offset in range(name_end - name):
        copy[size + 2 + offset] = _Z if kind & RENAMED and not offset else page[name + offset]
    size += 2 + name_end - name
    copy[size] = GREATER
    return _put(_WRAPPERS_END, copy, size + 1) if kind & WRAPPED else size + 1


@compiled
def _put(markup: tuple[int, ...], copy: Array, size: int) -> int:
    for offset in range(len(markup)):
        copy[size + offset] = markup[offset]
    return size + len(markup)


@compiled
def _put_nothing(copy: Array, size: int) -> int:
    """A parser ignores `</>`, which keeps what is on its two sides from forming a tag."""
    copy[size], copy[size + 1], copy[size + 2] = LESS, SLASH, GREATER
    return size + 3

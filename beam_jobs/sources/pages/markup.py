"""One pass over a page's tags, before any parser sees them. It applies the limits, and makes a copy that is safe.

An HTML parser takes quadratic time in a tag's attributes, in the open elements, and in the formatting tags that it must
open again in each paragraph. Its rules for closing elements are too many to predict, so the copy leaves it no choice:
whatever this pass takes for closed has an end tag there, and whatever it does not look into is left out.
"""

import numpy as np

from beam_jobs.bad_records import Dropped
from beam_jobs.compiled import compiled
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

_VOID, _ROOT, _UNSEEN, _SCRIPT, _RENAMED, _BLOCK, _PARAGRAPH, _LIST, _ITEM, _SIBLING = (1 << bit for bit in range(10))
_TABLE, _SECTION, _ROW, _CELL = (1 << bit for bit in range(10, 14))  # each goes in those before it
_HEADING, _ENDED = 1 << 14, 1 << 15  # the second is an open element whose end tag came too early
_ARTICLE, _BULLETS, _WRAPPED = 1 << 16, 1 << 17, 1 << 18
_IN_TABLE = _SECTION | _ROW | _CELL
_TAGS = {
    _VOID: "area base basefont bgsound br col embed frame hr image img input keygen link meta param source track wbr",
    _ROOT: "html head body",  # a second one only adds its attributes to the first
    _UNSEEN: "script style title textarea iframe noembed noframes",  # they hold no tags, and no main text
    _SCRIPT: "script",
    # These get a name that means nothing. A parser keeps lists of the first, and sees no tags in the last two.
    _RENAMED: "b big code em font i nobr option s small strike strong tt u plaintext xmp",
    _BLOCK: "address article aside blockquote center dd details dialog dir div dl dt fieldset figcaption figure footer "
    "form h1 h2 h3 h4 h5 h6 header hgroup hr li listing main menu nav ol p pre search section summary table ul",
    _PARAGRAPH: "p",
    _HEADING: "h1 h2 h3 h4 h5 h6",
    _LIST: "dir dl menu ol ul",
    _ARTICLE: "article main",
    _BULLETS: "ul",
    _ITEM: "dd dt li",
    _SIBLING: "a optgroup option rb rp rt",  # the next one closes it
    _TABLE: "table",
    _SECTION: "caption colgroup tbody tfoot thead",
    _ROW: "tr",
    _CELL: "td th",
}
_LESS, _GREATER, _SLASH, _EQUALS, _BANG, _QUESTION, _DASH, _QUOTE, _APOSTROPHE, _LOWER_CASE, _Z = b"<>/=!?-\"' z"
_AMPERSAND, _HASH, _SEMICOLON, _X, _BLANK, _LAST_ASCII = b"&#;x \x7f"
_SPACE, _ENDS_VALUE, _ENDS_NAME, _ENDS_ATTRIBUTE, _LETTER, _DIGIT = (1 << bit for bit in range(6))
_CHARACTERS = {
    _SPACE: b" \t\n\r\f",
    _ENDS_VALUE: b" \t\n\r\f>",
    _ENDS_NAME: b" \t\n\r\f>/",
    _ENDS_ATTRIBUTE: b" \t\n\r\f>/=",
    _LETTER: bytes(filter(lambda byte: bytes([byte]).isalpha(), range(128))),
    _DIGIT: b"0123456789",
}
_CLASSES = np.array([sum(bit for bit, some in _CHARACTERS.items() if byte in some) for byte in range(256)], np.uint8)
_NAMES = sorted({name for names in _TAGS.values() for name in names.split()})
_SPELLINGS = np.frombuffer("".join(_NAMES).encode(), np.uint8)
_STARTS = np.cumsum([0, *map(len, _NAMES)])
_FIRST_BY_LETTER = np.searchsorted([ord(name[0]) for name in _NAMES], np.arange(129))
_KINDS = np.array([sum(kind for kind, names in _TAGS.items() if name in names.split()) for name in _NAMES])
_END = b" " * 4  # so that a look ahead needs no test
_ICON_BYTES = 3
# resiliparse takes every `ul` with fewer elements around it for a menu. One in an article is wrapped in two more.
_AROUND_A_LIST, _WRAPPER, _WRAPPERS_END = 3, tuple(b"<z><z>"), tuple(b"</z></z>")


def bounded_copy(html: str, mark: str = "") -> str:
    """Returns the page with the same text, but no scripts, styles or comments. Raises `Dropped` if past a limit.

    The mark, an ASCII character, is put after each text between tags that may be as short as an icon.
    """
    page = np.frombuffer(html.encode() + _END, np.uint8)
    copy = np.empty(6 * len(page), np.uint8)  # `<ul>` may gain an end tag and a wrapper
    size = _copy(page, len(page) - len(_END), copy, np.empty((DEEPEST, 3), np.int64), ord(mark or "\0"))
    if size < 0:
        raise Dropped(*_EXCESSES[size])
    return str(copy.data[:size], "utf-8")


@compiled
def _copy(page: Array, end: int, copy: Array, opened: Array, mark: int) -> int:
    """Returns the copy's size, or the excess. `opened` has each open element's kind, name's start and name's end."""
    at = size = depth = elements = all_attributes = root_attributes = 0
    while at < end:
        following = page[at + 1]
        is_end_tag = following == _SLASH
        name = at + 1 + is_end_tag
        if page[at] != _LESS or not (_CLASSES[following] & _LETTER or following in (_SLASH, _BANG, _QUESTION)):
            text_end = _find(page, at + 1, end, _LESS)
            marked = _after_short_text(page, at, text_end) if mark else 0
            while at < text_end:
                copy[size] = page[at]
                at, size = at + 1, size + 1
                if at == marked:
                    copy[size] = mark
                    size += 1
            continue
        if not _CLASSES[page[name]] & _LETTER:
            at, size = _after_comment(page, at, end), _put_nothing(copy, size)
            continue
        name_end = _next_of(page, name, end, _ENDS_NAME)
        kind = _kind_of(page, name, name_end)
        tag_end, attributes, is_empty = _attributes(page, name_end, end)
        root_attributes += attributes if kind & _ROOT else 0
        all_attributes += attributes
        staying = _after_end(page, name, name_end, kind, opened, depth) if is_end_tag else depth
        is_copied = not is_end_tag or (staying == depth and kind & (_VOID | _PARAGRAPH) != 0)
        elements += is_copied  # a lone `</p>` or `</br>` makes an element, which ends a line
        if max(attributes, root_attributes) > MOST_ATTRIBUTES_OF_A_TAG:
            return _CROWDED_TAG
        if all_attributes > MOST_ATTRIBUTES:
            return _TOO_MANY_ATTRIBUTES
        if elements > MOST_ELEMENTS:
            return _TOO_MANY_ELEMENTS
        if tag_end > end:  # a parser ignores half a tag
            break
        if kind & _UNSEEN:
            at = tag_end if is_end_tag or is_empty else _end_tag_of(page, name, name_end, kind, tag_end, end)
            size = _put_nothing(copy, size)
            continue

        if not is_end_tag:
            staying = _before_start(page, name, name_end, kind, opened, depth)
        while depth > staying or (depth and opened[depth - 1, 0] & _ENDED):
            depth -= 1
            size = _put_end_tag(page, opened[depth, 1], opened[depth, 2], opened[depth, 0], copy, size)
        if is_copied and kind & _BULLETS and depth < _AROUND_A_LIST and _is_in_an_article(opened, depth):
            kind, size = kind | _WRAPPED, _put(_WRAPPER, copy, size)
        if is_copied:
            for offset in range(tag_end - at):
                copy[size + offset] = page[at + offset]
            if kind & _RENAMED:
                copy[size + name - at] = _Z
            size += tag_end - at
        else:
            size = _put_nothing(copy, size)
        at = tag_end
        if is_end_tag or kind & (_VOID | _ROOT):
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
        byte, is_blank = page[at], _CLASSES[page[at]] & _SPACE != 0
        at += 1
        if byte == _AMPERSAND:
            at, is_blank = _entity(page, at)
        if not is_blank:
            size, after, is_ascii = size + 1, at, is_ascii and byte <= _LAST_ASCII and byte != _AMPERSAND
    return 0 if is_ascii or size > _ICON_BYTES else after


@compiled
def _entity(page: Array, at: int) -> tuple[int, bool]:
    """Starts after the `&`. Returns the place after it, and whether it is a space's or a line end's number."""
    is_number = page[at] == _HASH
    is_hex = is_number and page[at + 1] | _LOWER_CASE == _X
    at, value = at + is_number + is_hex, 0
    while _CLASSES[page[at]] & (_LETTER | _DIGIT):
        digit = (page[at] & 15) + (9 if _CLASSES[page[at]] & _LETTER else 0)
        at, value = at + 1, min(value * (16 if is_hex else 10) + digit, _LAST_ASCII)
    return at + (page[at] == _SEMICOLON), is_number and value <= _BLANK


@compiled
def _is_in_an_article(opened: Array, depth: int) -> bool:
    while depth and not opened[depth - 1, 0] & _ARTICLE:
        depth -= 1
    return depth > 0


@compiled
def _before_start(page: Array, name: int, name_end: int, kind: int, opened: Array, depth: int) -> int:
    """Returns how many elements a start tag leaves open."""
    staying = depth
    for level in range(depth - 1, -1, -1):
        other = opened[level, 0]
        if kind & _IN_TABLE:
            if other & (_TABLE | _IN_TABLE) and other & (_TABLE | _IN_TABLE) < kind:
                return level + 1
        elif kind & _BLOCK and other & _PARAGRAPH:
            staying = level
        elif kind & other & _ITEM:
            return level
        elif other & (_LIST | _TABLE | _IN_TABLE) or (other & _BLOCK and not kind & _ITEM):
            break
        elif kind & other & _SIBLING and _are_alike(page, name, name_end, opened[level, 1]):
            return level
    return staying


@compiled
def _after_end(page: Array, name: int, name_end: int, kind: int, opened: Array, depth: int) -> int:
    """Returns how many elements an end tag leaves open. In `<b><p></b></p>`, the first ends with the second."""
    is_in_block = False
    for level in range(depth - 1, -1, -1):
        other = opened[level, 0]
        if kind & other & _HEADING or (not other & _ENDED and _are_alike(page, name, name_end, opened[level, 1])):
            if kind & (_BLOCK | _IN_TABLE) or not is_in_block:
                return level
            opened[level, 0] |= _ENDED
            break
        if other & (_TABLE if kind & (_TABLE | _IN_TABLE) else _TABLE | _IN_TABLE):
            break
        is_in_block |= other & _BLOCK != 0
    return depth


@compiled
def _attributes(page: Array, at: int, end: int) -> tuple[int, int, bool]:
    """Returns the place after a tag, which is past the end if it has none, its attributes, and if it ends in `/>`."""
    count, is_empty = 0, False
    while at < end and page[at] != _GREATER:
        is_empty = page[at] == _SLASH
        if _CLASSES[page[at]] & _ENDS_NAME:
            at += 1
            continue
        count += 1
        at = _after_spaces(page, _next_of(page, at + 1, end, _ENDS_ATTRIBUTE), end)
        if page[at] == _EQUALS:
            at = _after_spaces(page, at + 1, end)
            is_quoted = page[at] == _QUOTE or page[at] == _APOSTROPHE
            at = _find(page, at + 1, end, page[at]) + 1 if is_quoted else _next_of(page, at, end, _ENDS_VALUE)
    return at + 1, count, is_empty


@compiled
def _end_tag_of(page: Array, name: int, name_end: int, kind: int, at: int, end: int) -> int:
    """In a script's comment, a script that it writes has an end tag of its own."""
    is_in_comment = is_in_another = False
    while (at := at if is_in_comment else _find(page, at, end, _LESS)) < end:
        if page[at] == _LESS:
            is_end_tag = page[at + 1] == _SLASH
            if _are_alike(page, name, name_end, at + 1 + is_end_tag):
                if is_end_tag and not is_in_another:
                    break
                is_in_another = is_in_comment and not is_end_tag
            is_in_comment |= kind & _SCRIPT != 0 and _starts_comment(page, at)
        elif is_in_comment and _ends_comment(page, at):
            is_in_comment = is_in_another = False
        at += 1
    return at


@compiled
def _after_comment(page: Array, at: int, end: int) -> int:
    """A declaration or an instruction ends at its first `>`."""
    is_comment = _starts_comment(page, at)
    while at < end and not (_ends_comment(page, at) if is_comment else page[at] == _GREATER):
        at += 1
    return at + 1


@compiled
def _starts_comment(page: Array, at: int) -> bool:
    return bool(page[at + 1] == _BANG and page[at + 2] == _DASH and page[at + 3] == _DASH)


@compiled
def _ends_comment(page: Array, at: int) -> bool:
    if page[at] != _GREATER:
        return False
    dashes = at - 2 - (page[at - 1] == _BANG)
    return bool(page[dashes] == _DASH and page[dashes + 1] == _DASH)


@compiled
def _kind_of(page: Array, name: int, name_end: int) -> int:
    letter = page[name] | _LOWER_CASE
    for known in range(_FIRST_BY_LETTER[letter], _FIRST_BY_LETTER[letter + 1]):
        same, start = 0, _STARTS[known]
        length = _STARTS[known + 1] - start
        while same < length == name_end - name and page[name + same] | _LOWER_CASE == _SPELLINGS[start + same]:
            same += 1
        if same == length:
            return int(_KINDS[known])
    return 0


@compiled
def _are_alike(page: Array, name: int, name_end: int, other: int) -> bool:
    """Returns whether the same name, in any letter case, starts at `other`."""
    while name < name_end and not _CLASSES[page[other]] & _ENDS_NAME:
        if page[name] | _LOWER_CASE != page[other] | _LOWER_CASE:
            return False
        name, other = name + 1, other + 1
    return bool(name == name_end and _CLASSES[page[other]] & _ENDS_NAME)


@compiled
def _next_of(page: Array, at: int, end: int, wanted: int) -> int:
    while at < end and not _CLASSES[page[at]] & wanted:
        at += 1
    return at


@compiled
def _after_spaces(page: Array, at: int, end: int) -> int:
    while at < end and _CLASSES[page[at]] & _SPACE:
        at += 1
    return at


@compiled
def _find(page: Array, at: int, end: int, byte: int) -> int:
    while at < end and page[np.uint64(at)] != byte:  # an index that cannot be negative is twice as fast
        at += 1
    return at


@compiled
def _put_end_tag(page: Array, name: int, name_end: int, kind: int, copy: Array, size: int) -> int:
    copy[size], copy[size + 1] = _LESS, _SLASH
    for offset in range(name_end - name):
        copy[size + 2 + offset] = _Z if kind & _RENAMED and not offset else page[name + offset]
    size += 2 + name_end - name
    copy[size] = _GREATER
    return _put(_WRAPPERS_END, copy, size + 1) if kind & _WRAPPED else size + 1


@compiled
def _put(markup: tuple[int, ...], copy: Array, size: int) -> int:
    for offset in range(len(markup)):
        copy[size + offset] = markup[offset]
    return size + len(markup)


@compiled
def _put_nothing(copy: Array, size: int) -> int:
    """A parser ignores `</>`, which keeps what is on its two sides from forming a tag."""
    copy[size], copy[size + 1], copy[size + 2] = _LESS, _SLASH, _GREATER
    return size + 3

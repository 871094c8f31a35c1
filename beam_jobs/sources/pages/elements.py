"""The kinds of HTML element, and which open ones a tag closes. `opened` has each one's kind, name's start and end."""

import numpy as np

from beam_jobs.compiled import compiled
from beam_jobs.sources.pages.scanning import LOWER_CASE, are_alike
from shard_format.arithmetic import Array

VOID, ROOT, UNSEEN, SCRIPT, RENAMED, _BLOCK, PARAGRAPH, _LIST, _ITEM, _SIBLING = (1 << bit for bit in range(10))
_TABLE, _SECTION, _ROW, _CELL = (1 << bit for bit in range(10, 14))  # each goes in those before it
_HEADING, ENDED = 1 << 14, 1 << 15  # the second is an open element whose end tag came too early
_ARTICLE, BULLETS, WRAPPED = 1 << 16, 1 << 17, 1 << 18
_IN_TABLE = _SECTION | _ROW | _CELL
_TAGS = {
    VOID: "area base basefont bgsound br col embed frame hr image img input keygen link meta param source track wbr",
    ROOT: "html head body",  # a second one only adds its attributes to the first
    UNSEEN: "script style title textarea iframe noembed noframes",  # they hold no tags, and no main text
    SCRIPT: "script",
    # These get a name that means nothing. A parser keeps lists of the first, and sees no tags in the last two.
    RENAMED: "b big code em font i nobr option s small strike strong tt u plaintext xmp",
    _BLOCK: "address article aside blockquote center dd details dialog dir div dl dt fieldset figcaption figure footer "
    "form h1 h2 h3 h4 h5 h6 header hgroup hr li listing main menu nav ol p pre search section summary table ul",
    PARAGRAPH: "p",
    _HEADING: "h1 h2 h3 h4 h5 h6",
    _LIST: "dir dl menu ol ul",
    _ARTICLE: "article main",
    BULLETS: "ul",
    _ITEM: "dd dt li",
    _SIBLING: "a optgroup option rb rp rt",  # the next one closes it
    _TABLE: "table",
    _SECTION: "caption colgroup tbody tfoot thead",
    _ROW: "tr",
    _CELL: "td th",
}
_NAMES = sorted({name for names in _TAGS.values() for name in names.split()})
_SPELLINGS = np.frombuffer("".join(_NAMES).encode(), np.uint8)
_STARTS = np.cumsum([0, *map(len, _NAMES)])
_FIRST_BY_LETTER = np.searchsorted([ord(name[0]) for name in _NAMES], np.arange(129))
_KINDS = np.array([sum(kind for kind, names in _TAGS.items() if name in names.split()) for name in _NAMES])


@compiled
def kind_of(page: Array, name: int, name_end: int) -> int:
    letter = page[name] | LOWER_CASE
    for known in range(_FIRST_BY_LETTER[letter], _FIRST_BY_LETTER[letter + 1]):
        same, start = 0, _STARTS[known]
        length = _STARTS[known + 1] - start
        while same < length == name_end - name and page[name + same] | LOWER_CASE == _SPELLINGS[start + same]:
            same += 1
        if same == length:
            return int(_KINDS[known])
    return 0


@compiled
def before_start(page: Array, name: int, name_end: int, kind: int, opened: Array, depth: int) -> int:
    """Returns how many elements a start tag leaves open."""
    staying = depth
    for level in range(depth - 1, -1, -1):
        other = opened[level, 0]
        if kind & _IN_TABLE:
            if other & (_TABLE | _IN_TABLE) and other & (_TABLE | _IN_TABLE) < kind:
                return level + 1
        elif kind & _BLOCK and other & PARAGRAPH:
            staying = level
        elif kind & other & _ITEM:
            return level
        elif other & (_LIST | _TABLE | _IN_TABLE) or (other & _BLOCK and not kind & _ITEM):
            break
        elif kind & other & _SIBLING and are_alike(page, name, name_end, opened[level, 1]):
            return level
    return staying


@compiled
def after_end(page: Array, name: int, name_end: int, kind: int, opened: Array, depth: int) -> int:
    """Returns how many elements an end tag leaves open. In `<b><p></b></p>`, the first ends with the second."""
    is_in_block = False
    for level in range(depth - 1, -1, -1):
        other = opened[level, 0]
        if kind & other & _HEADING or (not other & ENDED and are_alike(page, name, name_end, opened[level, 1])):
            if kind & (_BLOCK | _IN_TABLE) or not is_in_block:
                return level
            opened[level, 0] |= ENDED
            break
        if other & (_TABLE if kind & (_TABLE | _IN_TABLE) else _TABLE | _IN_TABLE):
            break
        is_in_block |= other & _BLOCK != 0
    return depth


@compiled
def is_in_an_article(opened: Array, depth: int) -> bool:
    while depth and not opened[depth - 1, 0] & _ARTICLE:
        depth -= 1
    return depth > 0

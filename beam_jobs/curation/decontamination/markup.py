"""Takes off the markup that has letters of its own, from items and records alike. Other markup is only punctuation."""

import html
import re
from collections.abc import Sequence

from beam_jobs.curation.folding import letters_of

# Each starts with a fixed character, which is quick to find.
_TAG = re.compile(
    r"""<(?:/?[a-zA-Z][\w:-]*+(?:\s++[\w:-]++=(?:"[^"<>]*+"|'[^'<>]*+'|[^\s<>"']++))*+\s*+/?"""
    r"|\|\w+\|"  # a chat's marker
    r"|<[^<>=\n]{1,200}+=[^<>\n]{1,40}+>)>"  # a calculation, as in GSM8K's answers
)
_FORUM_TAG = re.compile(r"\[/?(?:b|i|u|su[bp]|code|quote|math|tex|url|size|color)(?:=[^\]\s]*+)?\]")
_ENTITY = re.compile(r"&#?\w{2,8};")
_COMMAND_OR_ESCAPE = re.compile(
    r"\\(?:(?:begin|end)\{[a-z*]+\}|[a-zA-Z]+(?=[{(\[])|(?:times|cdot|div|[lc]?dots|q?quad|right|circ)(?![a-z])|[nrt])"
)
_LINK_TARGET = re.compile(r"\]\((?:https?:|[/#])[^\s)]*+\)")


def plain_letters(texts: Sequence[str]) -> list[bytes]:
    """`<b>It&#39;s</b> $\\mathbf{16}$` gives `its16`."""
    return letters_of(list(map(without_markup, texts)))


def without_markup(text: str) -> str:
    if "<" in text:
        text = _TAG.sub(" ", text)
    if "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    if "\\" in text:
        text = _COMMAND_OR_ESCAPE.sub(" ", text)
    return _LINK_TARGET.sub(" ", _FORUM_TAG.sub(" ", text)) if "[" in text else text

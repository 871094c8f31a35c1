"""Takes web addresses and markup with letters of its own off items and records alike. Other markup is punctuation."""

import html
import json
import re
from collections.abc import Sequence

from beam_jobs.curation.text.folding import letters_of

# Each starts with a fixed character, which is quick to find, and cannot run on for long.
_ATTRIBUTE = r"""\s++[\w:-]++(?:=(?:"[^"<>]*+"|'[^'<>]*+'|[^\s<>"']++))?+"""
_TAG = re.compile(
    rf"<(?:/?[a-zA-Z][\w:-]*+(?:(?=[^<>=]*+=)(?:{_ATTRIBUTE})++)?+\s*+/?"  # without `=`, it may be `a <b and c> d`
    r"|\|\w++\|"  # a chat's marker
    r"|<[^<>=\n]{1,200}+=[^<>\n]{1,40}+>)>"  # a calculation, as in GSM8K's answers
)
_FORUM_TAG = re.compile(r"\[/?(?:b|i|u|su[bp]|code|quote|math|tex|url|size|color)(?:=[^\[\]\s]*+)?\]")
_ENTITY = re.compile(r"&(?:amp;)?(#?\w{2,8};)")
_CODE_POINTS = re.compile(r"\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*+")
_COMMAND_OR_ESCAPE = re.compile(
    r"\\(?:(?:begin|end)\{[a-z*]+\}|[a-zA-Z]++(?=[{(\[])|(?:times|cdot|div|[lc]?dots|q?quad|right|circ)(?![a-z])|[nrt])"
)
_ADDRESS = re.compile(r"""://[^\s()<>"'\]\x80-\U0010ffff]*+""")


def plain_letters(texts: Sequence[str]) -> list[bytes]:
    """`<b>It&#39;s</b> $\\mathbf{16}$` gives `its16`."""
    return letters_of(list(map(without_markup, texts)))


def without_markup(text: str) -> str:
    if "<" in text:
        text = _TAG.sub(" ", text)
    if "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(f"&{entity[1]}"), text)
    if "\\" in text:
        text = _COMMAND_OR_ESCAPE.sub(" ", _CODE_POINTS.sub(lambda escaped: json.loads(f'"{escaped[0]}"'), text))
    if "[" in text:
        text = _FORUM_TAG.sub(" ", text)
    return _ADDRESS.sub(" ", text) if "/" in text else text

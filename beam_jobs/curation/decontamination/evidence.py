"""Decides what shows that a record holds a test item. Texts are compared by their letters and digits.

A long question or answer is a *passage*, and is evidence by itself. A short question counts only with the item's other
texts next to it. What many items share, such as an instruction, is never evidence by itself.
"""

import html
import json
import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

import msgspec

from beam_jobs.curation.decontamination.letters import letters_in
from shard_format.tables.attachments import Hit

QUESTION_LETTERS = 32  # about seven words. Fewer would be found by chance.
START_LETTERS = 48  # for the start of a passage
PASSAGE_LETTERS = 64  # for any other text
_ANSWERED_LETTERS = 24  # for a question with its answer or choices
ANCHOR_LETTERS = 8  # at least, which fill 64 bits
QUESTION_MARKS = ("?", "？")

_LABEL = re.compile(r"^\s*[^\W\d]+(?: \w+)?[:：](?!\w)|\n[^\W\d]+[:：]\s*$")  # `Question:` and `Answer:`
_AFTER_A_SENTENCE = re.compile(r"(?<=[.?!:])\s|\n|(?<=[。？！：])")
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


class Texts(NamedTuple):
    """One item's."""

    questions: list[str]
    others: list[str]  # its choices, answers and passages


class ShortQuestion(msgspec.Struct, array_like=True):
    letters: bytes
    neighbours: list[bytes]  # the item's other texts
    needed: int  # letters of those
    is_asked: bool  # a question mark ends it, so its answer may stand further off
    anchors: list[bytes]  # one of these is in any text that holds it


class Item(msgspec.Struct, array_like=True):
    hit: Hit
    questions: list[bytes]  # passages, of which the item's own part is enough
    passages: list[bytes]
    short_questions: list[ShortQuestion]


class _Field(NamedTuple):
    """One text of an item."""

    is_question: bool
    sentences: tuple[bytes, ...]
    are_asked: tuple[bool, ...]
    is_prose: bool  # and not an id or a path

    @property
    def letters(self) -> bytes:
        return b"".join(self.sentences)


def evidence_of(items: list[tuple[Hit, Texts]]) -> list[Item]:
    """Takes all the items of one benchmark, and returns those that can be found."""
    fields = [_fields_of(texts) for _, texts in items]
    shared = _Shared(fields)
    found = (_item(hit, own, shared) for (hit, _), own in zip(items, fields, strict=True))
    return [item for item in found if item.questions or item.passages or item.short_questions]


def many_of(items: int) -> int:
    """Returns how many of a benchmark's items must share a text for it to be none's own."""
    return min(10, max(2, math.ceil(items / 5)))


class _Shared:
    """What many of a benchmark's items have. It counts distinct items, as a benchmark may list one twice."""

    def __init__(self, items: list[list[_Field]]) -> None:
        distinct = {frozenset(fields) for fields in items}
        sentences, texts = Counter[bytes](), Counter[bytes]()
        askers: dict[bytes, set[int]] = defaultdict(set)
        for fields in distinct:
            sentences.update({sentence for field in fields for sentence in field.sentences})
            texts.update({field.letters for field in fields})
            asked = hash(frozenset(field.letters for field in fields if field.is_question))
            for field in fields:
                askers[field.letters].add(asked)
        many = many_of(len(distinct))
        self.boilerplate = {sentence for sentence, count in sentences.items() if count >= many}
        self.common = {text for text, count in texts.items() if count >= many}
        self.with_several_questions = {text for text, questions in askers.items() if len(questions) > 1}


def _item(hit: Hit, fields: list[_Field], shared: _Shared) -> Item:
    item = Item(hit, [], [], [])
    for field in fields:
        lead, core, tail, is_asked = _without_boilerplate(field, shared)
        is_shared = field.letters in shared.with_several_questions or field.letters in shared.common
        is_its_own = field.is_prose and not is_shared
        if not field.is_question:
            if is_its_own and len(core) >= PASSAGE_LETTERS:
                item.passages.append(core)
        elif is_its_own and len(core) >= QUESTION_LETTERS:
            item.questions.append(core)
        elif not any(_is_part_of(other, field) for other in fields):
            others = [other.letters for other in fields if other is not field and not _is_part_of(field, other)]
            if is_its_own and len(field.letters) >= QUESTION_LETTERS:
                item.questions.append(field.letters)
            item.short_questions += _short_question(core, is_asked, [lead, tail, *others], shared, field.letters)
    return item


def _is_part_of(part: _Field, whole: _Field) -> bool:
    """A question is there whole, and without its examples or choices. Those cannot stand next to each other."""
    return part.is_question and whole.is_question and part.letters != whole.letters and part.letters in whole.letters


def _without_boilerplate(field: _Field, shared: _Shared) -> tuple[bytes, bytes, bytes, bool]:
    """Returns the shared sentences before a text's own, its own, those after, and whether its own ask anything."""
    sentences = field.sentences
    own = [number for number, sentence in enumerate(sentences) if sentence not in shared.boilerplate]
    start, stop = (own[0], own[-1] + 1) if own else (0, len(sentences))
    lead, core, tail = map(b"".join, (sentences[:start], sentences[start:stop], sentences[stop:]))
    return lead, core, tail, field.are_asked[stop - 1]


def _short_question(
    core: bytes, is_asked: bool, others: list[bytes], shared: _Shared, whole: bytes
) -> list[ShortQuestion]:
    """Returns it if its neighbours have enough letters. A single letter is only the label of a choice."""
    neighbours = sorted({each for each in others if len(each) > 1}, key=lambda each: (-len(each), each))
    is_shared = whole in shared.common or len(core) >= QUESTION_LETTERS
    if is_shared:  # then it counts for nothing, and neither does an answer that many have
        neighbours = [each for each in neighbours if each not in shared.common]
    own = 0 if is_shared else len(core)
    total = own + sum(map(len, neighbours))
    needed = min(total, _ANSWERED_LETTERS if is_asked else QUESTION_LETTERS) - own
    if own >= ANCHOR_LETTERS:
        anchors = [core]
    else:
        anchors = [each for each in neighbours if len(each) >= ANCHOR_LETTERS and each not in shared.common]
    if total < _ANSWERED_LETTERS or not neighbours or not anchors:
        return []
    return [ShortQuestion(core, neighbours, max(1, needed), is_asked, anchors)]


def _fields_of(texts: Texts) -> list[_Field]:
    found = []
    for number, text in enumerate([*texts.questions, *texts.others]):
        own = _AFTER_A_SENTENCE.split(_LABEL.sub("", text))
        pairs = ((letters_in(each), each.rstrip().endswith(QUESTION_MARKS)) for each in own)
        if filled := [(letters, is_asked) for letters, is_asked in pairs if letters]:
            is_prose = len(filled) > 1 or any(" " in each.strip() or not each.isascii() for each in own)
            sentences, are_asked = zip(*filled, strict=True)
            found.append(_Field(number < len(texts.questions), sentences, are_asked, is_prose))
    return list(dict.fromkeys(found))


def without_markup(text: str) -> str:
    """Of `<b>It&#39;s</b> $\\mathbf{16}$`, only the letters `its16` are left."""
    if "<" in text:
        text = _TAG.sub(" ", text)
    if "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(f"&{entity[1]}"), text)
    if "\\" in text:
        text = _COMMAND_OR_ESCAPE.sub(" ", _CODE_POINTS.sub(lambda escaped: json.loads(f'"{escaped[0]}"'), text))
    if "[" in text:
        text = _FORUM_TAG.sub(" ", text)
    return _ADDRESS.sub(" ", text) if "/" in text else text

"""What a record is about, where that can be a small part of it: a chat's questions, or the code under a licence.

What is hashed here is part of the format.
"""

import re
from collections.abc import Sequence

from beam_jobs.hashes import UNKNOWN, essence_of

WORDINGS = 4  # as it is; without a first `Hi!`; without a last `Thanks!`; without both
_PUNCTUATION = re.compile("[\u2010-\u205f、。，；！？「」«»]")
_ASCII_PUNCTUATION = str.maketrans("", "", ".,;!?'\"`-")
_SHORT_SENTENCE = r"[^\W\d]{1,12}(?: [^\W\d]{1,12})?"
_GREETING = re.compile(rf"\s*(?:{_SHORT_SENTENCE}[.!]|(?:hi|hello|hey|please),?)\s+(?=\S)", re.IGNORECASE)
_FAREWELL = re.compile(rf"(?<=[.!?\n])\s*{_SHORT_SENTENCE}[.!?]*\s*$")
_SENTENCE = re.compile(r"[^.!?:。！？：]+[.!?:。！？：]*")
_PASSAGE_CHARACTERS = 250  # in a line
_INSTRUCTION_CHARACTERS = 80
_COMMENTS = re.compile(
    r"""(?:\s*+(?:(?:\#(?![a-z])|//|--|;|%|\*)[^\n]*+|/\*.*?\*/|<!--.*?-->|\(\*.*?\*\)|\"\"\".*?\"\"\"))++""", re.DOTALL
)
_LICENCE = re.compile(r"licen[cs]e|copyright|\(c\)|©|warrant|redistribut", re.IGNORECASE)
_LONGEST_LICENCE = 40_000


def question_hashes(turns: Sequence[str]) -> list[list[int]]:
    """Hashes a prompt's turns, and then their questions alone. Each has a hash for each of the `WORDINGS`."""
    whole = _with_and_without_courtesies(turns)
    questions = ["\n".join(map(_without_passage, turn.split("\n"))) for turn in turns]
    return [whole, whole if questions == list(turns) else _with_and_without_courtesies(questions)]


def code_hash(text: str) -> int:
    """Hashes what follows a licence at the top of a file, if that is less than the licence."""
    header = _COMMENTS.match(text, 0, _LONGEST_LICENCE) if len(text) < 2 * _LONGEST_LICENCE else None
    if header and header.end() > len(text) / 2 and _LICENCE.search(header[0]):
        return words_hash(text[header.end() :])
    return UNKNOWN


def words_hash(text: str) -> int:
    """Hashes a text, whatever its case, spacing and punctuation."""
    return essence_of((text if text.isascii() else _PUNCTUATION.sub("", text)).translate(_ASCII_PUNCTUATION))


def _with_and_without_courtesies(turns: Sequence[str]) -> list[int]:
    wordings = ["\n".join(each) for each in zip(*map(_wordings, turns), strict=True)] or [""] * WORDINGS
    hashes = {wording: words_hash(wording) for wording in set(wordings)}
    return [hashes[wording] for wording in wordings]


def _wordings(turn: str) -> tuple[str, ...]:
    greeting, farewell = _GREETING.match(turn), _FAREWELL.search(turn, max(0, len(turn) - 32))
    start, stop = greeting.end() if greeting else 0, farewell.start() if farewell else len(turn)
    return turn, turn[start:], turn[:stop], turn[start:stop] or turn


def _without_passage(line: str) -> str:
    """Of a long line, keeps the questions, and a short first or last sentence, which may be an instruction."""
    if len(line) < _PASSAGE_CHARACTERS:
        return line
    sentences = _SENTENCE.findall(line.rstrip())
    return "".join(
        sentence
        for number, sentence in enumerate(sentences)
        if not sentence.endswith((".", "。"))
        or (number in (0, len(sentences) - 1) and len(sentence) < _INSTRUCTION_CHARACTERS)
    )

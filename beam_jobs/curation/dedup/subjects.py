"""What a record is about, where that can be a small part of it: a chat's questions, or the code under a licence.

What is hashed here is part of the format.
"""

import re
from collections.abc import Sequence

import numpy as np

from beam_jobs.hashes import UNKNOWN, essence_of
from shard_format.arithmetic import Array

_PUNCTUATION = re.compile("[\u2010-\u205f、。，；！？「」«»]")
_ASCII_PUNCTUATION = str.maketrans("", "", ".,;!?'\"`-")
_GREETING = re.compile(r"\s*(?:(?:(?:hi|hello|hey)(?: there)?[.!,]|please,?|q(?:uestion)?:)\s+)+", re.IGNORECASE)
_FAREWELL = re.compile(
    r"(?<=[^:\s])\s+(?:thanks|thank you)(?: in advance| a lot| so much| very much)?\W*$"
    r"|(?<=[.?!])\s+(?:well|please)\W*$",
    re.IGNORECASE,
)
_SENTENCE = re.compile(r"[^.!?:。！？：]+[.!?:。！？：]*")
_OTHER_SCRIPTS, LETTERS = 27, 64  # bins: one for all that is no letter, then a to z, then bytes beyond ASCII
_LETTER_BINS = np.zeros(256, np.int64)
_LETTER_BINS[ord("a") : ord("z") + 1] = np.arange(1, _OTHER_SCRIPTS)
_LETTER_BINS[128:] = _OTHER_SCRIPTS + np.arange(128) % (LETTERS - _OTHER_SCRIPTS)
_PASSAGE_CHARACTERS = 250  # in a line
_INSTRUCTION_CHARACTERS = 80
_COMMENTS = re.compile(
    r"""(?:\s*+(?:(?:\#(?![a-z])|//|--|;|%|\*)[^\n]*+|/\*.*?\*/|<!--.*?-->|\(\*.*?\*\)|\"\"\".*?\"\"\"))++""", re.DOTALL
)
_LICENCE = re.compile(r"licen[cs]e|copyright|\(c\)|©|warrant|redistribut", re.IGNORECASE)
_LONGEST_LICENCE = 40_000


def of_prompt(turns: Sequence[str]) -> tuple[int, int, Array]:
    """Returns a hash of a prompt, one of what it asks without its passages, and how often it has each letter."""
    bare = "\n".join(map(_without_courtesies, turns))
    questions = "\n".join(map(_without_passage, bare.split("\n")))
    plain = _words_of(bare)
    letters = np.bincount(_LETTER_BINS.take(np.frombuffer(plain.lower().encode(), np.uint8)), minlength=LETTERS)
    whole = essence_of(plain)
    return whole, whole if questions == bare else words_hash(questions), letters.astype(np.int8)


def is_a_typo_apart(first: Array, second: Array) -> Array:
    """Takes counts of letters. One may be added, lost or replaced, but none beyond ASCII, which may be a word."""
    more = (first - second).astype(np.int64)
    ascii_only = more[..., 1:_OTHER_SCRIPTS]
    is_close = (np.abs(ascii_only).sum(axis=-1) <= 2) & (np.abs(ascii_only.sum(axis=-1)) <= 1)
    return is_close & ~more[..., _OTHER_SCRIPTS:].any(axis=-1)


def code_hash(text: str) -> int:
    """Hashes what follows a licence at the top of a file, if that is less than the licence."""
    header = _COMMENTS.match(text, 0, _LONGEST_LICENCE) if len(text) < 2 * _LONGEST_LICENCE else None
    if header and header.end() > len(text) / 2 and _LICENCE.search(header[0]):
        return words_hash(text[header.end() :])
    return UNKNOWN


def words_hash(text: str) -> int:
    """Hashes a text, whatever its case, spacing and punctuation."""
    return essence_of(_words_of(text))


def _words_of(text: str) -> str:
    return (text if text.isascii() else _PUNCTUATION.sub("", text)).translate(_ASCII_PUNCTUATION)


def _without_courtesies(turn: str) -> str:
    greeting, farewell = _GREETING.match(turn), _FAREWELL.search(turn, max(0, len(turn) - 32))
    return turn[greeting.end() if greeting else 0 : farewell.start() if farewell else None] or turn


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

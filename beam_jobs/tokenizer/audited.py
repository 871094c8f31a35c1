"""The tuned path: a fast engine does the work, but for risky texts, and the reference checks a sample of its tokens.

A sample is a whole short document, or an excerpt of a long one. The end of a block's longest document is always among
them. A text on which the reference fails too is a bad record.
"""

import os
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version
from typing import AnyStr, TypeVar

import numpy as np

from beam_jobs.bad_records import BadRecord
from beam_jobs.settings.choices import Engine
from beam_jobs.tokenizer.engines import ENGINES
from beam_jobs.tokenizer.reference import Encoder, Reference, alias
from beam_jobs.tokenizer.risky import RiskyCharacters
from shard_format.arithmetic import Array, bounds_of, text_lengths
from shard_format.reasons import Note, Rejection
from shard_format.tally import Count, Group, Tally

AUDIT_EVERY = 1 << 21  # characters between samples
AUDIT_AT_LEAST = 8  # samples in a call
RENEW_AFTER = 1 << 29  # characters. An engine's word cache only grows, and a new instance starts empty.

_NOT_THE_TEXTS_FAULT = (KeyboardInterrupt, SystemExit, MemoryError)
_PROBES = (
    "",
    "The miller's daughter didn't count 1234567 sacks; SHE'LL weigh 3.14 kg.\n\nThen: lunch?!",
    "  leading, trailing   and\t\ttabbed \r\n\r\n space \u00a0\u2028\u3000 \n",
    "def f(x):\n        return {'a': x_y[0] >> 2}  # camelCaseName\n\n\n",
    "Größe e\u0301 ﬁne Привет 日本語のテキスト 中文 తెలుగు العربية 한국어 ½ ① 👩\u200d🔬🙂",
    "\x00\x01\x1b[0m\x7f\x85\ufeff\ufffd\U0010ffff ▁a▁ <0x41> <unk>",
    "a" * 300 + " " * 100 + "=" * 200 + "9" * 50,
)
_FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
T = TypeVar("T")
SAMPLE_LENGTH = 2048
_TOKENS_NEAR_A_CUT = 32  # these may depend on the text beyond it


class _FastEngine:
    def __init__(self, name: str, encode: Encoder, reference: Reference) -> None:
        self._label = f"{name} {version(name)}"
        self._name = name
        self._encode = encode
        self._reference = reference
        self._characters_encoded = 0
        self._risky = RiskyCharacters(self._agree, is_normalised=reference.is_normalised)

    def encode(self, texts: Sequence[str], tally: Tally) -> dict[int, Array]:
        """Returns ids by the texts' numbers: none for a risky or failing text, and none at all if the audit fails."""
        if self._characters_encoded > RENEW_AFTER:
            self._encode = ENGINES[self._name](self._reference.engine_model())
            self._characters_encoded = 0
        self._characters_encoded += sum(map(len, texts))
        risky = self._risky.texts_with_any(texts)
        numbers = [number for number in range(len(texts)) if number not in risky]
        results = _each_or_its_error(self._encode, [texts[number] for number in numbers])
        encoded = {number: ids for number, ids in zip(numbers, results, strict=True) if isinstance(ids, np.ndarray)}
        tally.mark(Group.ENGINE, self._label)
        numbers = list(encoded)
        for place, offsets in _sample_places(text_lengths([texts[number] for number in numbers])).items():
            if not _unless_it_fails(self._sample_agrees, texts[numbers[place]], encoded[numbers[place]], offsets):
                tally.mark(Group.NOTED, Note.BLOCK_REDONE)
                return {}
        return encoded

    def _sample_agrees(self, text: str, ids: Array, offsets: list[int]) -> bool:
        if len(text) <= 2 * SAMPLE_LENGTH:
            return np.array_equal(ids, self._reference.encode([text])[0])
        return _excerpts_agree(self._reference, self._encode, text, ids, offsets)  # all of it would take too long

    def _agree(self, texts: list[str]) -> list[bool]:
        ours = _each_or_its_error(self._encode, texts)
        expected = _each_or_its_error(self._reference.encode, texts)
        return [
            isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and first.tolist() == second.tolist()
            for first, second in zip(ours, expected, strict=True)
        ]


class AuditedTokenizer:
    def __init__(self, reference: Reference, engine: Engine, *, for_chats: bool) -> None:
        os.environ.setdefault("RAYON_NUM_THREADS", "1")  # there is a worker for each core
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self.reference = reference
        self._fast = _first_agreeing_engine(reference, for_chats) if engine is Engine.AUTO else None

    def encode(self, texts: Sequence[str], tally: Tally, documents: int | None = None) -> list[Array | BadRecord]:
        """Returns the reference's tokens for each text, with nothing added, or why it has none.

        `tally` is told what made them. If only the first texts are documents, `documents` says how many.
        """
        encoded: dict[int, Array | BadRecord] = {}
        if self._fast:
            encoded.update(self._fast.encode(texts, tally))
        else:
            tally.mark(Group.ENGINE, self.reference.name)
        left = [number for number in range(len(texts)) if number not in encoded]
        if self._fast:
            tally[Count.DOCUMENTS_TO_REFERENCE] += len(left) if documents is None else bisect_left(left, documents)
        results = _each_or_its_error(self.reference.encode, [texts[number] for number in left])
        for number, result in zip(left, results, strict=True):
            if isinstance(result, BaseException):
                encoded[number] = BadRecord(Rejection.TOKENIZER_FAILED, f"{self.reference.name}: {str(result)[:200]}")
            else:
                encoded[number] = result
        return [encoded[number] for number in range(len(texts))]


def _each_or_its_error(encode: Encoder, texts: Sequence[str]) -> Sequence[Array | BaseException]:
    """Encodes the texts together. After a failure it halves them, until it has the ones that fail alone."""
    if not texts:
        return []
    try:
        encoded = encode(texts)
        if len(encoded) != len(texts):
            raise RuntimeError(f"it gave {len(encoded)} results for {len(texts)} texts")
        return encoded
    except _NOT_THE_TEXTS_FAULT:
        raise
    except BaseException as error:  # a Rust panic is not an Exception
        if len(texts) == 1:
            return [error]
    half = len(texts) // 2
    return [*_each_or_its_error(encode, texts[:half]), *_each_or_its_error(encode, texts[half:])]


def _sample_places(lengths: Array) -> dict[int, list[int]]:
    """Returns the offsets to check in each text, by its number: places spread evenly, and the longest text's end."""
    bounds = bounds_of(lengths)
    total = int(bounds[-1])
    if total == 0:
        return {}
    count = max(AUDIT_AT_LEAST, total // AUDIT_EVERY)
    offsets = {int(lengths.argmax()): [int(lengths.max()) - 1]}
    for place in np.linspace(0, total - 1, count).astype(np.int64).tolist():
        number = int(np.searchsorted(bounds, place, side="right")) - 1
        offsets.setdefault(number, []).append(place - int(bounds[number]))
    return offsets


def _first_agreeing_engine(reference: Reference, for_chats: bool) -> _FastEngine | None:
    """Returns the first engine that loads the model and encodes the probes as the reference does."""
    markers = list(reference.markers.items())
    some_markers = markers[:8] + markers[-8:]
    probes = [*_PROBES, *(f"{text}a{text} b {text}" for text, _ in some_markers)]
    probes += [f"{text}a {text} b{text}" for word in reference.added_words for text in _spellings(word)]
    if for_chats:
        aliases = [alias(token_id) for _, token_id in some_markers]
        probes += [f"{name}a\n {name} b\n{name}\n" for name in aliases]
    model = reference.engine_model()
    expected = _unless_it_fails(reference.encode, probes)
    if expected is None:
        return None
    for name, load in ENGINES.items():
        encode = _unless_it_fails(load, model)
        found = _unless_it_fails(encode, probes) if encode else None
        if encode and found and len(found) == len(expected) and all(map(np.array_equal, found, expected)):
            return _FastEngine(name, encode, reference)
    return None


def _spellings(word: str) -> set[str]:
    """Returns texts that a normaliser may turn into an added token. An engine may look for the token before that."""
    return {word, word.upper(), word.translate(_FULL_WIDTH), unicodedata.normalize("NFD", word)}


def _unless_it_fails(work: Callable[..., T], *arguments: object) -> T | None:
    """Calls into an engine, and returns None if that raises."""
    try:
        return work(*arguments)
    except _NOT_THE_TEXTS_FAULT:
        raise
    except BaseException:  # an engine that is absent or refuses the model; a Rust panic is not an Exception
        return None


def _excerpts_agree(reference: Reference, engine: Encoder, text: str, ids: Array, offsets: list[int]) -> bool:
    """Returns whether the `ids` of a long text hold the reference's tokens for an excerpt at each offset.

    A cut can change every token of an excerpt, as in a long number whose digits go in threes. Then the engine must
    agree on the excerpt alone, and the stored tokens must decode to its text.
    """
    stored = ids.astype(np.uint32, copy=False).tobytes()
    stored_text = cache(lambda: reference.model.decode(ids.tolist()))
    for offset in offsets:
        start = min(offset, len(text) - SAMPLE_LENGTH)
        excerpt = text[start : start + SAMPLE_LENGTH]
        is_first = start == 0
        is_last = start + SAMPLE_LENGTH == len(text)
        (expected,) = reference.encode([excerpt])
        margin = min(_TOKENS_NEAR_A_CUT, len(expected) // 4)
        inner = expected[0 if is_first else margin : len(expected) if is_last else len(expected) - margin]
        if _holds(stored, inner.tobytes(), is_first, is_last):
            continue
        inner_text = reference.model.decode(inner.tolist()).strip("\ufffd")
        is_in_the_stored_text = _holds(stored_text(), inner_text, is_first, is_last)
        if not is_in_the_stored_text or not np.array_equal(engine([excerpt])[0], expected):
            return False
    return True


def _holds(whole: AnyStr, part: AnyStr, at_start: bool, at_end: bool) -> bool:
    if at_start:
        return whole.startswith(part)
    return whole.endswith(part) if at_end else part in whole

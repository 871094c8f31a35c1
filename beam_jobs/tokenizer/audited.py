"""The tuned path: a fast engine does the work, and the reference checks a sample of all that it returns."""

from collections import Counter
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import TypeVar

import numpy as np

from beam_jobs.recipe import Engine
from beam_jobs.tokenizer.engines import ENGINES
from beam_jobs.tokenizer.reference import Encoder, Reference, alias
from shard_format.rows import Array

AUDIT_EVERY = 1 << 21  # characters between samples
AUDIT_AT_LEAST = 8  # samples in a call
SAMPLE_LENGTH = 2048
RENEW_AFTER = 1 << 29  # characters. An engine's word cache only grows, and a new instance starts empty.
REDONE = "noted/blocks that the reference redid, as the fast engine disagreed"

_PROBES = (
    "",
    "The miller's daughter didn't count 1234567 sacks; SHE'LL weigh 3.14 kg.\n\nThen: lunch?!",
    "  leading, trailing   and\t\ttabbed \r\n\r\n space \u00a0\u2028\u3000 \n",
    "def f(x):\n        return {'a': x_y[0] >> 2}  # camelCaseName\n\n\n",
    "Größe e\u0301 ﬁne Привет 日本語のテキスト 中文 తెలుగు العربية 한국어 ½ ① 👩\u200d🔬🙂",
    "\x00\x01\x1b[0m\x7f\x85\ufeff\ufffd\U0010ffff ▁a▁ <0x41> <unk>",
    "a" * 300 + " " * 100 + "=" * 200 + "9" * 50,
)
T = TypeVar("T")


class AuditedTokenizer:
    def __init__(self, reference: Reference, engine: Engine, *, for_chats: bool) -> None:
        self.reference = reference
        self._engine: Encoder | None = None
        self._name, self._label, self._encoded = "", "", 0
        if engine is Engine.AUTO:
            self._choose(for_chats)

    def encode(self, texts: Sequence[str], tally: Counter[str]) -> list[Array]:
        """The reference's tokens for each text, with nothing added. Notes in `tally` which engine made them."""
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        if self._engine:
            if self._encoded > RENEW_AFTER:
                self._engine, self._encoded = ENGINES[self._name](self.reference.engine_model()), 0
            engine = self._engine
            self._encoded += int(lengths.sum())
            encoded = _unless_it_fails(lambda: self._audited(engine, texts, lengths))
            if encoded is not None:
                tally[f"engine/{self._label}"] = 1
                return encoded
            tally[REDONE] = 1
        tally[f"engine/{self.reference.name}"] = 1
        return self.reference.encode(texts)

    def _choose(self, for_chats: bool) -> None:
        markers = list(self.reference.markers.items())
        markers = markers[:8] + markers[-8:]
        probes = [*_PROBES, *(f"{text}a{text} b {text}" for text, _ in markers)]
        if for_chats:
            probes += [f"{alias(number)}a\n {alias(number)} b\n{alias(number)}\n" for _, number in markers]
        model, expected = self.reference.engine_model(), self.reference.encode(probes)
        for name, load in ENGINES.items():
            engine = _unless_it_fails(load, model)
            if engine and _same(_unless_it_fails(engine, probes), expected):
                self._name, self._engine, self._label = name, engine, f"{name} {version(name)}"
                return

    def _audited(self, engine: Encoder, texts: Sequence[str], lengths: Array) -> list[Array] | None:
        encoded = engine(texts)
        ends = np.cumsum(lengths)
        total = int(lengths.sum())
        count = max(AUDIT_AT_LEAST, total // AUDIT_EVERY) if total else 0
        samples = {}
        for place in np.linspace(0, total - 1, count).astype(np.int64).tolist():
            number = int(np.searchsorted(ends, place, side="right"))
            text = texts[number]
            if len(text) <= 2 * SAMPLE_LENGTH:
                samples[text] = encoded[number]
            else:  # the reference would take too long over all of it
                start = min(place - int(ends[number]) + len(text), len(text) - SAMPLE_LENGTH)
                excerpt = text[start : start + SAMPLE_LENGTH]
                samples[excerpt] = engine([excerpt])[0]
        agrees = _same(list(samples.values()), self.reference.encode(list(samples)))
        return encoded if agrees and len(encoded) == len(texts) else None


def _same(found: list[Array] | None, expected: list[Array]) -> bool:
    return found is not None and len(found) == len(expected) and all(map(np.array_equal, found, expected))


def _unless_it_fails(work: Callable[..., T], *arguments: object) -> T | None:
    try:
        return work(*arguments)
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException:  # an engine that is absent or refuses the model; a Rust panic is not an Exception
        return None

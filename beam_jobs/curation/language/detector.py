"""Finds a text's language with py3langid's model: naive Bayes over runs of bytes, which an automaton finds.

The model is applied here, compiled and in integers. That is over ten times as fast, and the same on every machine.

It reads eight windows spread over the text, of 48 characters, or of 320 where it is unsure. A text that is dense with
`the`, `of` and the like is English at once, with a score of 1. It takes Tibetan for Dzongkha and Yiddish for Hebrew.
"""

import math
import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np

from beam_jobs.compiled import compiled
from beam_jobs.curation.language.codes import ENGLISH, UNDETERMINED, code_of
from beam_jobs.curation.signs import count_signs
from beam_jobs.document import LANGUAGE, LANGUAGE_SCORE, Document
from shard_format.arithmetic import Array

_WINDOWS = 8  # of a sample, spread evenly over its text
_FIRST_LOOK, _SECOND_LOOK, _LONGEST_LOOK = 48, 320, 8192  # characters in each
_SURE = 0.98  # a lower score gets the second look
_LEAST_SCORE = 0.2  # for any language to be named
# The model takes all languages to be about equally common. These are rare, and much like a common one.
_RARE, _ODDS_OF_RARE = ("an", "ary", "arz", "ext", "hbo", "pcm", "wuu", "yue"), 0.05
# A text in which these are dense is English, or about half of it is at least. That spares the model most of a crawl.
_ENGLISH_SIGNS = (" the", " and", " of ", " to ", " you", "that", "with", " is ", " for", "ing ")
_FEWEST_THES, _BYTES_A_THE, _BYTES_A_SIGN = 3, 250, 40
_LEAST_KNOWN = 0.3  # of a sample's bytes must end a feature, or it is in a script that the model has not seen
_STEPS = 16  # in a unit of the model's logarithms, and of the weight of a feature's count
_WEIGHTS = np.round(np.log1p(np.arange(256)) * _STEPS).astype(np.uint8)
_LANES = 4  # walks of the automaton that take turns, so that they wait for the memory together
_LONGEST_FEATURE = 8  # bytes, at most
_NO_CODE = -1


def sample_of(text: str, window: int) -> str:
    """Returns a short text whole, and else some windows of it. So a menu or a quotation does not decide."""
    if len(text) > _WINDOWS * window:
        stride = len(text) // _WINDOWS
        starts = range((stride - window) // 2, _WINDOWS * stride, stride)
        text = " ".join([text[start : start + window] for start in starts])
    return " ".join(text.split()) if "  " in text else text.replace("\n", " ")


class Model:
    def __init__(self) -> None:
        from py3langid import langid, modelio

        logarithms, priors, labels, moves, rows, features = modelio.load_model(langid.MODEL_DIR / langid.MODEL_FILE)
        self.codes = sorted({UNDETERMINED, *map(code_of, labels)})
        every_half_float = np.nan_to_num(np.arange(1 << 16, dtype=np.uint16).view(np.float16)).astype(float)
        costs = np.round(-_STEPS * every_half_float).clip(0, 255).astype(np.uint8)
        self._arrays = (
            np.asarray(moves),
            np.stack([np.asarray(rows, np.int32) << 8, np.asarray(features, np.int32)], axis=1),
            costs[logarithms.view(np.uint16)],
            np.round(-_STEPS * _STEPS * priors).astype(np.int32),
            np.array([self.codes.index(code_of(label)) for label in labels]),
            np.array([_ODDS_OF_RARE if label in _RARE else 1.0 for label in labels]),
        )

    def classify(self, sample: str) -> tuple[str, float]:
        data = unicodedata.normalize("NFC", sample.lower() if sample.isupper() else sample).encode(errors="replace")
        number, score = _likeliest(data, *self._arrays)
        return UNDETERMINED if number == _NO_CODE else self.codes[number], score


@cache
def model() -> Model:
    return Model()


def detect(texts: Sequence[str]) -> list[tuple[str, float]]:
    """Returns each one's code, and the probability of that. That of `und` is 0."""
    samples = [text if len(text) <= _WINDOWS * _LONGEST_LOOK else sample_of(text, _LONGEST_LOOK) for text in texts]
    counts, sizes = count_signs(samples, _ENGLISH_SIGNS)
    has_thes = counts[:, 0] >= np.maximum(_FEWEST_THES, sizes / _BYTES_A_THE)
    found = zip(texts, (has_thes & (counts.sum(axis=1) >= sizes / _BYTES_A_SIGN)).tolist(), strict=True)
    return [(ENGLISH, 1.0) if is_english else _by_the_model(text) for text, is_english in found]


def note_languages(documents: Sequence[Document]) -> None:
    """One that has a language keeps it."""
    lacking = [document for document in documents if not document.measures.get(LANGUAGE)]
    for document, (code, score) in zip(lacking, detect([document.text for document in lacking]), strict=True):
        document.measure({LANGUAGE: code, LANGUAGE_SCORE: score})


def _by_the_model(text: str) -> tuple[str, float]:
    code, score = model().classify(sample_of(text, _FIRST_LOOK))
    if score < _SURE and len(text) > _WINDOWS * _FIRST_LOOK:
        code, score = model().classify(sample_of(text, _SECOND_LOOK))
    return (code, round(score, 3)) if code != UNDETERMINED and score >= _LEAST_SCORE else (UNDETERMINED, 0.0)


@compiled
def _likeliest(
    data: bytes, moves: Array, states: Array, costs: Array, priors: Array, code_numbers: Array, factors: Array
) -> tuple[int, float]:
    """`states` has each one's row in `moves`, and its feature or -1. Threads share the arrays, so it writes to none."""
    counts = np.zeros(len(costs), np.uint8)
    found, distinct, known = np.empty(len(data), np.int32), 0, 0
    stretch = (len(data) + _LANES - 1) // _LANES
    rows = np.empty(_LANES, np.int32)
    rows[:] = states[0, 0]
    for step in range(-_LONGEST_FEATURE, stretch):  # each lane starts early, to be in the right state at its stretch
        for lane in range(_LANES):
            place = lane * stretch + step
            if 0 <= place < len(data):
                state = moves[rows[lane] + data[place]]
                rows[lane], feature = states[state, 0], states[state, 1]
                if step >= 0 and feature >= 0:
                    found[distinct], known = feature, known + 1
                    distinct += counts[feature] == 0
                    counts[feature] += counts[feature] < 255

    totals = priors.copy()
    for feature in found[:distinct]:
        weight, row = np.int32(_WEIGHTS[counts[feature]]), costs[feature]
        for label in range(len(totals)):
            totals[label] += weight * np.int32(row[label])

    if known <= _LEAST_KNOWN * len(data):
        return _NO_CODE, 0.0
    # As py3langid does, it tempers the odds by the root of the length, and adds those of a language's scripts.
    least, temperature = totals.min(), _STEPS * _STEPS * math.sqrt(len(data))
    odds, all_odds, best = np.zeros(len(totals) + 1), 0.0, 0
    for label in range(len(totals)):
        if totals[label] - least < 16 * temperature:
            own, code = factors[label] * math.exp((least - totals[label]) / temperature), code_numbers[label]
            odds[code] += own
            all_odds += own
            best = code if odds[code] > odds[best] else best
    return best, odds[best] / all_odds

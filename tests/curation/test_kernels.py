"""The compiled loops of deduplication and decontamination, against plain Python."""

import random
import sys

import numpy as np
import pytest

from beam_jobs.curation import folding
from beam_jobs.curation.decontamination import letters
from beam_jobs.curation.decontamination.anchors import Anchors
from beam_jobs.curation.decontamination.passages import _every_eighth_gram, _Index
from beam_jobs.curation.dedup import sketches, words
from beam_jobs.curation.dedup.details import added_up, details_of
from tests.curation import plain_signatures as plain

MARKS = [*".!':[]-*>+<=/(){}\\;,\n\n    ***---", "**", "**", "--", "…", "＊", "！", "−", "≤", "€", "$", "\t", "\0"]
VALUES = [
    "a",
    "I",
    "x",
    "α",
    "5",
    "12",
    "2021",
    "2009",
    "2040",
    "２０２１",
    "b2b",
    "[1]",
    ".[23]",
    "yes",
    "not",
    "三",
    "٣",
]
SCRIPTS = ["The", "mill", "Größe", "МУКА", "أَرُزّ", "పిండి", "水車", "がカﾞ", "방아", "โรงสี", "🌾", "𠀋", "\U000e0041"]
ODD = ["ﬁ", "½", "㍿", "ﷺ", "™", "\u0301", "\u200b", "\xad", "\ud800", "\udfff", "\U0010ffff"]


def texts_of(seed, count=60):
    chance = random.Random(seed)
    texts = []
    for _ in range(count):
        parts = chance.choice([MARKS + VALUES[:3], MARKS + VALUES + SCRIPTS + ODD, VALUES + SCRIPTS + [" "] * 20])
        texts.append("".join(chance.choices(parts, k=chance.choice([0, 1, 2, 5, 30, 200, 400]))))
    return texts


def check(texts, window=sys.maxsize):
    windows = [[text[start : start + window] for start in range(0, len(text) or 1, window)] for text in texts]
    assert letters.letters_of(texts) == list(map(letters.letters_in, texts)) == list(map(plain.letters, texts))
    for row, parts in zip(sketches.sketch(texts), windows, strict=True):
        expected = plain.sketch(parts)
        assert row.tolist() == expected if expected else row.all(), parts
    for is_a_chat in (False, True):
        batches = (own for _, own in words.in_batches(texts))
        found = np.concatenate([added_up(details_of(each, is_a_chat=is_a_chat) for each in own) for own in batches])
        for sums, parts in zip(found, windows, strict=True):
            assert sums == added_up(plain.details(part, is_a_chat) for part in parts)[0], parts


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 15))])
def test_random_texts_of_many_scripts(seed):
    check(texts_of(seed))


def test_a_long_text_is_taken_in_windows(monkeypatch):
    for module in (folding, words, letters):
        monkeypatch.setattr(module, "WINDOW", 200)
    check(texts_of(0, 30), window=200)


@pytest.mark.parametrize("texts", [[""], ["\u200b"], ["*"], ["1"], ["\\"], ["[1]"], ["**a", "b**"], ["+" * 33_000]])
def test_a_text_may_start_and_end_with_anything(texts):
    expected = np.concatenate([plain.details(text, False) for text in texts])
    assert (details_of(words.words_of(texts), is_a_chat=False) == expected).all()


def test_a_stamp_ends_with_its_text():
    check(["Posted in 2021", "5 " + "mill " * 60 + "7", "2021"])


def test_no_texts_give_nothing():
    assert letters.letters_of([]) == []
    assert sketches.band_keys(sketches.sketch([]), 0.8).shape == (0, 16)


@pytest.mark.slow
def test_every_character_of_the_first_plane_and_a_sample_of_the_others():
    codes = [*range(0x10000), *range(0x1D400, 0x1D800), *range(0x10000, sys.maxunicode + 1, 97)]
    check([" ".join(f"b{chr(code)}" for code in codes[start : start + 500]) for start in range(0, len(codes), 500)])


@pytest.mark.parametrize(("threshold", "bands", "rows"), [(0.5, 44, 4), (0.7, 16, 5), (0.8, 16, 8), (1, 16, 16)])
def test_band_keys(threshold, bands, rows):
    chance = np.random.default_rng(0)
    in_use = chance.random((4, 256)) < np.array([[0], [0.05], [0.5], [1]])
    some = chance.integers(1, 256, in_use.shape, np.uint8) * in_use
    assert sketches.band_keys(some, threshold).tolist() == [plain.band_keys(row, bands, rows) for row in some.tolist()]


@pytest.mark.parametrize("alphabet", [b"ab", b"abc\xff"])
def test_every_anchor_is_found_wherever_it_is(alphabet):
    chance = random.Random(0)
    text = bytes(chance.choices(alphabet, k=600))
    sizes = chance.choices([8, 9, 12, 40], k=100)
    anchors = sorted({text[:9], text[-9:], *(text[chance.randrange(500) :][: size - 1] + b"a" for size in sizes)})
    finder = Anchors(anchors)
    for own in (b"", text[:8], text[1:-1], text):
        pairs = ((number, anchor, start) for number, anchor in enumerate(anchors) for start in range(len(own)))
        expected = [(n, start, start + len(anchor)) for n, anchor, start in pairs if own.startswith(anchor, start)]
        assert sorted(finder.find(own)) == expected


@pytest.mark.parametrize("size", [1, 7, 3000])
def test_the_index_finds_every_gram_that_it_has(size):
    chance = random.Random(size)
    pieces = [chance.randbytes(8) for _ in range(12)]
    indexed = [b"".join(chance.choices(pieces, k=3)) for _ in range(size)]
    text = b"".join([*chance.choices(pieces, k=200), indexed[0], b"rest"])
    index = _Index(np.concatenate(list(map(_every_eighth_gram, indexed))), np.arange(size))
    places, numbers = index.look_up(_every_eighth_gram(text))
    grams = [text[start : start + 24] for start in range(0, len(text), 8)]
    expected = [(place, n) for place, gram in enumerate(grams) for n, own in enumerate(indexed) if own == gram]
    assert sorted(zip(places.tolist(), numbers.tolist(), strict=True)) == expected

"""The compiled measures, against plain Python."""

import random
import re
import unicodedata
from collections import Counter
from itertools import groupby, pairwise

import pytest

from beam_jobs.curation.quality.measures import NAMES, Vocabulary, measured
from tests.curation.languages import TEXTS

STOPS = ".!?。！？؟।‼⁇⁈⁉"
PIECES = [
    *("a", "bb", "the", "The", "of", "1", "é", "水", "ж", "\U0001f600", "\0", "\ud800"),
    *(" ", " ", " ", "\n", "\n", "\r\n", "\r", "\t", "\x1c", "\xa0", "\u200b"),
    *(".", "...", "…", "-", "--", ":", "/", "://", "'", "’", ",", "—", "#", "•", "。", "!", "@", "(", "{", "~"),
]


def is_a_mark(character):
    return unicodedata.category(character)[0] not in "LMN"


def words_of(text):
    return [word for chunk in text.split() for word in cut(chunk)]


def cut(chunk):
    """Cuts what lies between two spaces."""
    cuts, stop = {0, len(chunk)}, 0
    for are_marks, run in groupby(chunk, is_a_mark):
        start, stop = stop, stop + len(list(run))
        is_inside, is_single = start > 0 and stop < len(chunk), stop - start == 1
        for place in range(start, stop) if are_marks else ():
            mark = chunk[place]
            goes_on, is_continued = (
                mark in ".-" and mark == each for each in (chunk[:place][-1:], chunk[place + 1 :][:1])
            )
            if is_inside:
                is_in_a_range = mark == "-" and chunk[start - 1].isdigit()
                parts = is_single and mark in "-/~:<>=,–—" and (chunk[stop].isalpha() or is_in_a_range)
                is_cut = (parts or goes_on or is_continued) and ":/" not in chunk[: place + 2]
            else:
                is_cut = mark not in "@\\|^+`-/~" and mark not in "\0\ud800"
            if (is_cut or (is_inside and is_single and mark in "'’")) and not goes_on:
                cuts.add(place)
            if is_cut and not is_continued:
                cuts.add(place + 1)
    places = sorted(cuts)
    return [chunk[start:stop] for start, stop in pairwise(places)]


def repeats(parts):
    """Returns the share that came before, and their characters."""
    return share(len(parts) - len(set(parts)), len(parts)), sum(map(len, parts)) - sum(map(len, set(parts)))


def share(part, whole):
    return part / max(whole, 1)


def in_later_copies(grams, n):
    seen, characters, last, in_stretch = set(), 0, -n - 1, 0
    for place, gram in enumerate(grams):
        if gram in seen:
            in_stretch, last = 0 if place - last > n else in_stretch + 1, place
            characters += len("".join(gram)) if in_stretch % n == 0 else 0
        seen.add(gram)
    return characters


def sentences_in(line):
    signs = "".join("w" if any(map(str.isalnum, word)) else "." * (word in list(STOPS)) for word in words_of(line))
    return 1 + signs.count(".w")


def plainly(text):
    words, newlines = words_of(text), text.count("\n")
    true_words = [word for word in words if any(map(str.isalnum, word))]
    lines, line_count = text.split("\n"), newlines + (not text.endswith("\n"))
    text_lines = [line for line in text.replace("\r\n", "\n").split("\n") if line.strip()]
    stop_words = len({"the", "be", "to", "of", "and", "that", "have", "with"} & set(words))
    found = {
        "words": len(true_words),
        "word_length": share(len("".join(true_words)), len(true_words)),
        "words_with_letters": share(sum(any(map(str.isalpha, word)) for word in words), len(words)),
        "hashes_per_word": share(text.count("#"), len(words)),
        "ellipses_per_word": share(text.count("...") + text.count("…"), len(words)),
        "newlines_per_word": share(newlines, len(words)),
        "stop_words": stop_words,
        "english_stop_words": stop_words,
        "sentences": sum(map(sentences_in, text_lines)),
        "curly_brackets": text.count("{"),
        "bullet_lines": share(sum(line.lstrip(" \t").startswith(("-", "•")) for line in lines), line_count),
        "ellipsis_lines": share(sum(line.rstrip().endswith(("...", "…")) for line in lines), line_count),
        "punctuated_lines": share(sum(line[-1] in STOPS for line in text_lines), len(text_lines)),
        "short_lines": share(sum(len(line) <= 30 for line in text_lines), len(text_lines)),
        "duplicate_line_characters": share(repeats(text_lines)[1], len(text) - newlines),
    }
    for name, parts in {
        "line": re.split(r"\n(?:\s*\n)?", text),
        "paragraph": re.split(r"\n\s*\n", text.strip()),
    }.items():
        found[f"repeated_{name}s"], characters = repeats(parts)
        found[f"repeated_{name}_characters"] = share(characters, len(text))
    for n in range(2, 11):
        grams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
        if n <= 4:
            characters = sum(len(" ".join(gram)) * count for gram, count in Counter(grams).most_common(1))
            found[f"top_{n}_gram"] = share(characters, len(text))
        else:
            found[f"repeated_{n}_grams"] = share(in_later_copies(grams, n), len(text))
    return found


def compiled(texts, stop_words=None):
    return [dict(zip(NAMES, row, strict=True)) for row in measured(texts, Vocabulary.of(stop_words)).tolist()]


def random_texts(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        pieces = rng.sample(PIECES, rng.randint(1, len(PIECES)))
        phrases = ["".join(rng.choices(pieces, k=rng.randrange(1, 16))) for _ in range(rng.randint(1, 6))]
        yield "".join(rng.choices(phrases, k=rng.randrange(12)))


def test_words_are_cut_as_the_rules_expect():
    expected = ["It", "'s", "(", "well", "-", "known", ")", "...", "3.14", ",", "https://a.org/b-c", "--", "x"]
    assert words_of("It's (well-known)... 3.14, https://a.org/b-c -- x") == expected


@pytest.mark.parametrize("count", [600, pytest.param(20_000, marks=pytest.mark.slow)])
def test_each_measure_is_what_plain_python_gives(count):
    texts = [*random_texts(count, count), TEXTS["en"], TEXTS["ru"], TEXTS["zh"]]
    for text, found in zip(texts, compiled(texts), strict=True):
        assert found == plainly(text), text


def test_a_text_is_measured_alike_alone_and_among_others():
    texts = [*random_texts(1, 200), *TEXTS.values(), "水" * 99, "ก" * 99, "." * 99, "\n" * 99]
    for stop_words in (None, ("bb", "é")):
        assert compiled(texts, stop_words) == [compiled([text], stop_words)[0] for text in texts]


def test_other_languages_differ_only_in_hyphens_blank_lines_and_their_own_characters():
    texts = [re.sub("[-水\u200b]", "", text) for text in random_texts(2, 200)]
    for text, found in zip(texts, compiled(texts, ("BB", "of")), strict=True):
        words, breaks = words_of(text), max(sum(1 for line in text.split("\n") if line.strip()) - 1, 0)
        own = {"stop_words": len({"bb", "of"} & set(words)), "newlines_per_word": share(breaks, len(words))}
        assert found == plainly(text) | own, text


@pytest.mark.parametrize(("name", "words"), [("zh", 75), ("ja", 85), ("th", 90)])
def test_a_script_with_no_spaces_has_about_its_words_and_shows_its_repeats(name, words):
    text = TEXTS[name].replace("\n", "")
    once, twice = compiled([text, text + text[1:]], ())
    assert once["words"] == pytest.approx(words, rel=0.2)
    assert once["repeated_5_grams"] == 0 and 0.4 < twice["repeated_10_grams"] < 0.55


@pytest.mark.parametrize("piece", [".", ":/", "\n", "a\n\n", "a-", "哈"])
def test_a_million_of_one_thing_are_measured(piece):
    """A step that took quadratic time would never end."""
    (found,) = compiled([piece * 1_000_000], ())
    assert found["words"] >= 1_000_000 / 12 if piece in ("a\n\n", "哈") else found["words"] <= 1

"""What the quality rules measure, for a batch of texts. Each measure is an array with a number for each text."""

import re
from collections.abc import Callable, Iterable
from functools import cache, cached_property

import numpy as np

from beam_jobs.curation.characters import mixed
from beam_jobs.curation.quality.english_words import EnglishWords
from shard_format.arithmetic import Array, bounds_of, places_in_runs, text_lengths

_SENTENCE_ENDS = tuple(".!?。！？؟।‼⁇⁈⁉")
_BULLET_LINE = re.compile(r"\n[ \t]*+[-•]")
_ELLIPSIS_AT_LINE_END = re.compile(r"(?:\.\.\.|…)[^\S\n]*$", re.MULTILINE)
_BETWEEN_PARAGRAPHS = re.compile(r"\n\s*\n")
_BETWEEN_LINES = re.compile(r"\n(?:\s*\n)?")  # a line of white space is blank
_SHORT_LINE = 30
_LONGEST_TOP_GRAM, _LONGEST_GRAM = 4, 10  # words


class Measures:
    def __init__(self, texts: list[str]) -> None:
        self._texts = texts
        self._lengths = text_lengths(texts)

    def words(self) -> Array:
        """Counts the words that are not only marks."""
        return self._word_counts

    def word_length(self) -> Array:
        words = self._words
        return _share(words.sums(words.lengths * words.have_a_letter_or_digit), self._word_counts)

    def hashes_per_word(self) -> Array:
        return _share(self._each(lambda text: text.count("#")), self._words.counts)

    def ellipses_per_word(self) -> Array:
        return _share(self._each(lambda text: text.count("...") + text.count("…")), self._words.counts)

    def bullet_lines(self) -> Array:
        return _share(self._each(lambda text: len(_BULLET_LINE.findall("\n" + text))), self._line_counts)

    def ellipsis_lines(self) -> Array:
        def count(text: str) -> int:
            return len(_ELLIPSIS_AT_LINE_END.findall(text)) if "..." in text or "…" in text else 0

        return _share(self._each(count), self._line_counts)

    def words_with_letters(self) -> Array:
        return _share(self._words.sums(self._words.have_a_letter), self._words.counts)

    def stop_words(self) -> Array:
        """Counts how many of the eight a text has."""
        words = self._words
        present = [np.searchsorted(np.flatnonzero(words.hashes == each), words.bounds) for each in _stop_word_hashes()]
        return (np.diff(present) > 0).sum(axis=0)

    def repeated_paragraphs(self) -> Array:
        return self._paragraph_repeats[0]

    def repeated_paragraph_characters(self) -> Array:
        return _share(self._paragraph_repeats[1], self._lengths)

    def repeated_lines(self) -> Array:
        return self._line_repeats[0]

    def repeated_line_characters(self) -> Array:
        return _share(self._line_repeats[1], self._lengths)

    def repeated_grams(self, size: int) -> Array:
        return _share(self._repeated_characters[size], self._lengths)

    def punctuated_lines(self) -> Array:
        return self._share_of_lines(lambda lines: [line for line in lines if line.endswith(_SENTENCE_ENDS)])

    def short_lines(self) -> Array:
        return self._share_of_lines(lambda lines: [line for line in lines if len(line) <= _SHORT_LINE])

    def repeated_text_line_characters(self) -> Array:
        """As `repeated_line_characters`, but blank lines and the newlines themselves do not count."""
        return _share(_repeats(self._text_lines)[1], self._lengths - self._newlines)

    def newlines_per_word(self) -> Array:
        return _share(self._newlines, self._words.counts)

    @cached_property
    def _words(self) -> EnglishWords:
        return EnglishWords(self._texts)

    @cached_property
    def _word_counts(self) -> Array:
        return self._words.sums(self._words.have_a_letter_or_digit)

    @cached_property
    def _repeated_characters(self) -> dict[int, Array]:
        return repeated_characters(self._words)

    @cached_property
    def _newlines(self) -> Array:
        return self._each(lambda text: text.count("\n"))

    @cached_property
    def _line_counts(self) -> Array:
        return self._newlines + self._each(lambda text: 0 if text.endswith("\n") else 1)

    @cached_property
    def _text_lines(self) -> list[list[str]]:
        return [list(filter(str.strip, text.replace("\r\n", "\n").split("\n"))) for text in self._texts]

    @cached_property
    def _paragraph_repeats(self) -> tuple[Array, Array]:
        return _repeats(_BETWEEN_PARAGRAPHS.split(text.strip()) for text in self._texts)

    @cached_property
    def _line_repeats(self) -> tuple[Array, Array]:
        return _repeats(map(_BETWEEN_LINES.split, self._texts))

    def _share_of_lines(self, chosen: Callable[[list[str]], list[str]]) -> Array:
        return np.array([len(chosen(lines)) / max(1, len(lines)) for lines in self._text_lines])

    def _each(self, count: Callable[[str], int]) -> Array:
        return np.fromiter(map(count, self._texts), np.int64, len(self._texts))


def _repeats(texts_in_parts: Iterable[list[str]]) -> tuple[Array, Array]:
    """Returns the share of each text's parts that came before, and the characters in those."""
    shares, characters = [], []
    for parts in texts_in_parts:
        distinct = set(parts)
        repeats = len(parts) - len(distinct)
        shares.append(repeats / max(1, len(parts)))
        characters.append(sum(map(len, parts)) - sum(map(len, distinct)) if repeats else 0)
    return np.array(shares), np.array(characters)


def _share(part: Array, whole: Array) -> Array:
    return part / np.maximum(whole, 1)


@cache
def _stop_word_hashes() -> Array:
    return EnglishWords(["the be to of and that have with"]).hashes


def repeated_characters(words: EnglishWords) -> dict[int, Array]:
    """For n up to 4, each text's characters in its commonest n-gram. From 5 on, those in n-grams that came before.

    An n-gram can be repeated only if its start is, so there is less and less to sort.
    """
    owners = np.repeat(np.arange(len(words.counts)), words.counts)
    ends = bounds_of(words.lengths)
    found = {}
    place_bits = np.uint64(len(owners).bit_length())
    room = words.bounds[1:][owners] - np.arange(len(owners))
    places = np.arange(len(owners))
    hashes = words.hashes + owners.astype(np.uint64)
    for size in range(2, _LONGEST_GRAM + 1):
        fitting = room[places] >= size
        places = places[fitting]
        hashes = mixed(hashes[fitting]) + words.hashes[places + size - 1]
        both = np.sort((hashes >> place_bits << place_bits) | places.astype(np.uint64))  # faster than an argsort
        hashes = both >> place_bits
        places = (both - (hashes << place_bits)).astype(np.int64)
        is_first = np.ones(len(hashes) + 1, bool)
        is_first[1:-1] = hashes[1:] != hashes[:-1]
        is_repeated = ~(is_first[:-1] & is_first[1:])
        places, hashes = places[is_repeated], hashes[is_repeated]
        # `places` are now the first words of the n-grams that their text has more than once. Equal ones lie together.
        measure = _in_commonest if size <= _LONGEST_TOP_GRAM else _in_later_copies
        found[size] = measure(words, owners, ends, size, places, is_first[:-1][is_repeated])
    return found


def _in_commonest(words: EnglishWords, owners: Array, ends: Array, n: int, repeated: Array, is_first: Array) -> Array:
    """Of equally common n-grams, the earliest counts. So in a text with no repeat, that is its first."""
    firsts = np.flatnonzero(is_first)
    places = repeated[firsts]
    counts = np.diff(firsts, append=len(repeated))
    span = len(owners) + 1
    ranks = 2 * span - 1 - words.bounds[:-1]  # a count and then a place, in one number
    np.maximum.at(ranks, owners[places], (counts + 1) * span - 1 - places)
    counts, from_the_end = np.divmod(ranks, span)
    places = span - 1 - from_the_end
    lengths = ends[np.minimum(places + n, len(owners))] - ends[places] + n - 1
    return np.where(words.counts >= n, lengths * counts, 0)


def _in_later_copies(
    words: EnglishWords, owners: Array, ends: Array, n: int, repeated: Array, is_first: Array
) -> Array:
    """Covers each repeated stretch with whole n-grams, from its start."""
    places = np.sort(repeated[~is_first])
    stretch_starts = np.flatnonzero(np.diff(places, prepend=-n - 1) > n)
    stretch_lengths = np.diff(stretch_starts, append=len(places))
    counted = places[places_in_runs(stretch_lengths) % n == 0]
    return np.bincount(owners[counted], ends[counted + n] - ends[counted], len(words.counts))

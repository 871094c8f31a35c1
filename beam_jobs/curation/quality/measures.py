"""What the quality rules measure, in a compiled pass over a text's words and one over its lines."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from beam_jobs.compiled import compiled
from beam_jobs.curation.characters import ONE, code_points
from beam_jobs.curation.quality import words
from beam_jobs.curation.quality.words import DOT, ELLIPSIS, FACTOR, SEED, SPACE, STOP, stirred
from shard_format.arithmetic import Array

_LONGEST_TOP_GRAM, _LONGEST_GRAM = 4, 10  # words
_OF_WORDS = (
    *("words", "word_length", "words_with_letters", "hashes_per_word", "ellipses_per_word", "newlines_per_word"),
    *("stop_words", "english_stop_words", "sentences", "curly_brackets"),
)
_OF_LINES = (
    *("bullet_lines", "ellipsis_lines", "punctuated_lines", "short_lines", "repeated_lines"),
    *("repeated_line_characters", "repeated_paragraphs", "repeated_paragraph_characters", "duplicate_line_characters"),
)
_OF_GRAMS = tuple(f"top_{n}_gram" if n <= _LONGEST_TOP_GRAM else f"repeated_{n}_grams" for n in range(2, 11))
NAMES = (*_OF_WORDS, *_OF_LINES, *_OF_GRAMS)
_FIRST_OF_LINES, _FIRST_OF_GRAMS, _COUNT = len(_OF_WORDS), len(_OF_WORDS) + len(_OF_LINES), len(NAMES)

ENGLISH_STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")
_ENGLISH_BITS, _MOST_STOP_WORDS, _SLOT_BITS = len(ENGLISH_STOP_WORDS), 55, 12
_SHORT_LINE = 30
_SLOTS_A_KEY = 16  # at most. The table has room for four times the characters, so it is never half full.
_NEWLINE, _RETURN, _TAB, _BLANK, _HYPHEN, _BULLET = map(ord, "\n\r\t -•")


class Vocabulary(NamedTuple):
    """How a language's words are cut, and its stop words: a hash table in which each has a bit, after English's."""

    is_english: bool
    hashes: Array
    bits: Array

    @classmethod
    def of(cls, stop_words: Sequence[str] | None) -> "Vocabulary":
        """None is for English, whose stop words count only in lower case. Those of the others count in any."""
        forms = [[word] for word in ENGLISH_STOP_WORDS]
        forms += forms if stop_words is None else map(_spellings, stop_words[:_MOST_STOP_WORDS])
        hashes, bits = np.zeros(1 << _SLOT_BITS, np.uint64), np.zeros(1 << _SLOT_BITS, np.int64)
        for number, spellings in enumerate(forms):
            for hashed in map(words.hash_of, spellings):
                slot = hashed >> (64 - _SLOT_BITS)
                while bits[slot] and hashes[slot] != hashed:
                    slot = (slot + 1) % len(hashes)
                hashes[slot], bits[slot] = hashed, bits[slot] | 1 << number
        return cls(stop_words is None, hashes, bits)


def _spellings(word: str) -> list[str]:
    cases = [word, word.lower(), word.capitalize(), word.upper()]
    return [unicodedata.normalize(form, each) for form in ("NFC", "NFD") for each in cases] + [word]


def measured(texts: Sequence[str], vocabulary: Vocabulary) -> Array:
    """Returns a row for each text, with a column for each of `NAMES`."""
    codes, edges = code_points(texts)
    kinds = (words.KINDS_IN_ENGLISH if vocabulary.is_english else words.KINDS).of(codes)
    found = np.zeros((len(texts), _COUNT))
    room = max(map(len, texts), default=0) + 2  # of which only what is used takes memory
    hashes, numbers = np.empty((2, room), np.uint64), np.empty((8, room), np.int32)
    _measure(codes, kinds, edges, *vocabulary, hashes, numbers, found)
    return found


@compiled
def _measure(
    all_codes: Array,
    all_kinds: Array,
    edges: Array,
    is_english: bool,
    stop_hashes: Array,
    stop_bits: Array,
    both_hashes: Array,
    numbers: Array,
    found: Array,
) -> None:
    hashes, keys = both_hashes[0], both_hashes[1]
    ends, firsts, counts, places, table = numbers[0], numbers[1], numbers[2], numbers[3], numbers[4:].reshape(-1)
    for number in range(len(edges) - 1):
        start, stop, row = edges[number], edges[number + 1] + 1, found[number]
        codes, kinds = all_codes[start:stop], all_kinds[start:stop]  # with a newline on each side
        own = words.split(codes, kinds, hashes, ends, places)
        lines = _of_lines(codes, kinds, places[: own.newlines + 1], keys, firsts, counts, table, row[_FIRST_OF_LINES:])
        breaks = own.newlines if is_english else max(lines - 1, 0)  # FineWeb 2's text has no blank lines
        all_words, its_hashes = max(own.all_words, 1), hashes[: own.all_words]
        row[0], row[1], row[2] = own.words, own.characters / max(own.words, 1), own.with_letters / all_words
        row[3], row[4], row[5] = own.hash_marks / all_words, own.ellipses / all_words, breaks / all_words
        row[6], row[7] = _stop_words(its_hashes, stop_hashes, stop_bits)
        row[8], row[9] = lines + own.inner_stops, own.curly_brackets
        _of_grams(its_hashes, ends, keys, places, firsts, counts, table, len(codes) - 2, row[_FIRST_OF_GRAMS:])


@compiled
def _stop_words(hashes: Array, stop_hashes: Array, stop_bits: Array) -> tuple[int, int]:
    """Returns how many of the language's it has, and how many of English's."""
    bits = own = english = 0
    for word in range(len(hashes)):
        slot = hashes[word] >> np.uint64(64 - _SLOT_BITS)
        while min(np.uint64(stop_bits[slot]), stop_hashes[slot] ^ hashes[word]):  # it is taken, and by another
            slot = (slot + ONE) % np.uint64(1 << _SLOT_BITS)
        bits |= stop_bits[slot]
    for bit in range(_ENGLISH_BITS + _MOST_STOP_WORDS):
        own, english = own + (bits >> bit & (bit >= _ENGLISH_BITS)), english + (bits >> bit & (bit < _ENGLISH_BITS))
    return own, english


@compiled
def _of_lines(
    codes: Array, kinds: Array, stops: Array, keys: Array, firsts: Array, copies: Array, table: Array, row: Array
) -> int:
    """Takes the place at which each line stops. Returns how many are not blank."""
    last, newlines = len(codes) - 1, len(stops) - 1
    # Where each part starts and stops: the lines but for blank ones inside, the paragraphs, and the lines with text.
    spans, counts = np.empty((3, newlines + 1, 2), np.int32), np.zeros(3, np.int64)
    bullets = ellipses = punctuated = short = text_stop = 0
    start, follows_text = 1, False
    for line in range(len(stops)):
        stop = trimmed = int(np.int64(stops[line]))
        while trimmed > start and kinds[trimmed - 1] == SPACE:
            trimmed -= 1
        has_text = trimmed > start
        if has_text or start == 1 or stop == last:
            spans[0, counts[0], 0], spans[0, counts[0], 1] = start, stop
            counts[0] += 1
        if has_text:
            first = start
            while codes[first] == _BLANK or codes[first] == _TAB:
                first += 1
            bullets += codes[first] == _HYPHEN or codes[first] == _BULLET
            has_dots = kinds[trimmed - 1] == DOT and kinds[trimmed - 2] == DOT and kinds[trimmed - 3] == DOT
            ellipses += has_dots or codes[trimmed - 1] == ELLIPSIS
            if not follows_text:
                while kinds[first] == SPACE:
                    first += 1
                spans[1, counts[1], 0] = start if counts[1] else first
                counts[1] += 1
            spans[1, counts[1] - 1, 1], text_stop = stop, trimmed
            end = stop - (codes[stop - 1] == _RETURN and stop < last)
            punctuated += kinds[end - 1] == DOT or kinds[end - 1] == STOP
            short += end - start <= _SHORT_LINE
            spans[2, counts[2], 0], spans[2, counts[2], 1] = start, end
            counts[2] += 1
        start, follows_text = stop + 1, has_text
    if counts[1]:
        spans[1, counts[1] - 1, 1] = text_stop

    lines, text_lines = max(newlines + (codes[last - 1] != _NEWLINE), 1), max(counts[2], 1)
    row[0], row[1], row[2], row[3] = bullets / lines, ellipses / lines, punctuated / text_lines, short / text_lines
    for kind in range(3):
        count, repeats, characters = counts[kind], 0, 0
        for is_by_content in (False, True):  # only parts of the same length need a hash
            for part in range(count):
                start, stop = spans[kind, part, 0], spans[kind, part, 1]
                needs_a_hash = is_by_content and copies[firsts[part]] > 1
                keys[part] = _hash(codes[start:stop]) if needs_a_hash else np.uint64(stop - start)
            _find_copies(keys[:count], firsts, copies, table)
        for part in range(count):
            if firsts[part] != part:
                repeats, characters = repeats + 1, characters + spans[kind, part, 1] - spans[kind, part, 0]
        if kind < 2:
            row[4 + 2 * kind], row[5 + 2 * kind] = repeats / max(count, 1), characters / max(last - 1, 1)
        else:
            row[8] = characters / max(last - 1 - newlines, 1)
    return counts[2]


@compiled
def _of_grams(
    hashes: Array,
    ends: Array,
    keys: Array,
    places: Array,
    firsts: Array,
    counts: Array,
    table: Array,
    length: int,
    row: Array,
) -> None:
    """For n up to 4, the share of characters in the commonest n-gram. From 5 on, that in n-grams that came before.

    An n-gram can be repeated only if its start is, so there are fewer and fewer to look up.
    """
    left = len(hashes)
    for word in range(left):
        keys[word], places[word] = hashes[word], word
    for n in range(2, min(len(hashes), _LONGEST_GRAM) + 1):
        left -= left > 0 and places[left - 1] + n > len(hashes)
        for gram in range(left):
            keys[gram] = stirred(keys[gram]) + hashes[np.uint64(places[gram] + n - 1)]
        _find_copies(keys[:left], firsts, counts, table)
        commonest, most = 0, 1  # of equally common ones, the earliest counts
        characters, last_copy, in_stretch, repeated = 0, -n - 1, 0, 0
        for gram in range(left):
            place, count = places[gram], counts[np.uint64(firsts[gram])]
            if count > most:
                commonest, most = place, count
            if n > _LONGEST_TOP_GRAM and firsts[gram] != gram:  # a repeated stretch is covered with whole n-grams
                in_stretch, last_copy = 0 if place - last_copy > n else in_stretch + 1, place
                characters += ends[place + n] - ends[place] if in_stretch % n == 0 else 0
            keys[repeated], places[repeated] = keys[gram], place
            repeated += count > 1
        if n <= _LONGEST_TOP_GRAM:
            characters = most * (ends[commonest + n] - ends[commonest] + n - 1)
        row[n - 2], left = characters / length, repeated


@compiled
def _find_copies(keys: Array, firsts: Array, counts: Array, table: Array) -> None:
    """Writes for each key the number of the first that is equal, and for each of those how many there are."""
    bits = 1
    while 2 << bits <= min(_SLOTS_A_KEY * len(keys), len(table)):
        bits += 1
    for place in range(1 << bits):
        table[place] = -1
    for number in range(len(keys)):
        key, first = keys[number], number
        slot = key * FACTOR >> np.uint64(64 - bits)
        while table[slot] >= 0:
            if keys[np.uint64(table[slot])] == key:
                first = table[slot]
                break
            slot = (slot + ONE) & np.uint64((1 << bits) - 1)
        table[slot], firsts[number], counts[number] = first, first, 0
        counts[np.uint64(first)] += 1


@compiled
def _hash(codes: Array) -> np.uint64:
    found, whole = SEED + np.uint64(len(codes)), len(codes) // 3
    for step in range(whole):
        three = np.uint64(codes[3 * step]) | np.uint64(codes[3 * step + 1]) << np.uint64(21)
        found = stirred(found) ^ (three | np.uint64(codes[3 * step + 2]) << np.uint64(42))
    for code in codes[3 * whole :]:
        found = stirred(found) ^ np.uint64(code)
    return found

"""Words, letters, sketches and details of one text, in plain Python: the oracle for the compiled code.

Only what is decided for a single character comes from the source.
"""

import re
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from beam_jobs.curation.dedup import symbols
from beam_jobs.curation.dedup.details import DETAILS
from beam_jobs.curation.folding import IS_A_WORD, IS_SYLLABLE, entry_of, fold

BASE, SMALL_BASE, EDGE = 0x9E3779B97F4A7C15, 0x9E3779B5, 0xF767814F
MARKS = ".!':[]-*>+<=/%^&|~(){}·@"
KIND_NAMES = dict(enumerate(" \na;\\0" + MARKS, 1))
KNOWN = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion trillion "
    "half twice true false not a i s t"
)


class Word(NamedTuple):
    start: int
    stop: int
    hash: int


def mixed(number):
    for _ in range(2):
        number %= 2**64
        number = (number ^ number >> 32) * 0xD6E8FEB86659FD93 % 2**64
    return number ^ number >> 32


def polynomial(numbers, base, bits):
    """The first has the lowest power."""
    total = 0
    for number in reversed(numbers):
        total = (total * base + number) % 2**bits
    return total


def small_hash(numbers):
    return polynomial([0, *numbers], SMALL_BASE, 32)


def spelled_out(text):
    return "".join(each if len(fold(ord(each))) == 1 or fold(ord(each)).isspace() else fold(ord(each)) for each in text)


def letters(text):
    found = bytearray()
    for entry in filter(None, (entry_of(ord(each)) for each in spelled_out(text))):
        found += bytes([entry if entry < 128 else entry % 128 + 128]) * (3 if entry & IS_SYLLABLE else 1)
    return bytes(found)


def words(text):
    """Their places are in the text as it is spelled out."""
    entries = [entry_of(ord(each)) for each in spelled_out(text)]
    shape = "".join("W" if entry & IS_A_WORD else "l" if entry else " " for entry in entries)
    spans = (each.span() for each in re.finditer("W|l+", shape))
    return [Word(start, stop, mixed(polynomial(entries[start:stop], BASE, 64))) for start, stop in spans]


def sketch(windows):
    """Returns None for a text that has too few words."""
    minima, count = {}, 0
    for own in map(words, windows):
        count += sum(word.stop - word.start for word in own)
        for first in range(len(own) - 4):
            shingle = mixed(polynomial([word.hash for word in own[first : first + 5]][::-1], BASE, 64))
            minima[shingle >> 56] = min(minima.get(shingle >> 56, 2**32), shingle % 2**32)
    if len(minima) < 8 or count < 0.1 * sum(map(len, windows)):
        return None
    return [max(1, minima[place] % 256) if place in minima else 0 for place in range(256)]


def band_keys(sketch, bands, rows):
    keys, width = [], 256 // rows
    for band in range(1, bands + 1):
        order, key = sorted(range(256), key=lambda place: mixed(place + 256 * band)), band
        for row in range(rows):
            values = [sketch[place] for place in order[row * width : (row + 1) * width]]
            key = key * BASE + max(rank * 256 + value if value else 0 for rank, value in enumerate(values))
        keys.append(mixed(key))
    return keys


def symbols_in(shape, in_words):
    """Returns their places. `shape` has a character for each kind: `a` for a Latin letter, `0` for a digit."""
    found, stars = set(), []
    for place in (place for place, own in enumerate(shape) if own in MARKS + "±"):
        earlier, before, own, after, later = shape[place - 2 : place + 3]
        left, right = earlier if before == own else before, later if after == own else after
        is_layout = own in (left, right) or (left == "\n" and right in " \n")
        is_sign = place + 1 in in_words and place - 1 not in in_words and before not in "])"
        is_minus = is_sign or after in "=>(" or after + later == " (" or earlier + before == "= "
        is_decrement = (left == "a" and right in ";)]") or (left in " \n") != (right in " \n") or left in "(["
        counts = {
            ".": after == "0",
            "!": before == "0" or after in "=(" or place + 1 in in_words,
            "'": before == "a" and earlier != "a" and after == "(",
            ":": right not in " \n",
            "-": not is_layout and (is_decrement if own in (before, after) else is_minus),
            "*": not is_layout,
            ">": not is_layout,
        }
        if counts.get(own, True):
            found.add(place)
        if own + after == "**" and not is_layout:
            stars.append((place, left, right))
    for (first, left, right), (second, last_left, last_right) in pairwise(stars):
        opens = left not in "a0])" and right not in " \n"
        if opens and last_left not in " \n(" and (last_right not in "a0(" or last_left in ":."):
            found -= {first, first + 1, second, second + 1}
    return found


def stamps_in(text, all_words, values):
    rows = [[]]
    for word in all_words:
        rows[-1].append(word) if word in values else rows.append([])
    years = {word for word in values if re.fullmatch("20[123][0-9]", text[word.start : word.stop])}
    return years | {word for row in rows if years & set(row) for word in row if word.stop - word.start <= 2}


def details(text, is_a_chat):
    text = f"\n\n{spelled_out(text)}\n\n"
    kinds = [symbols.KINDS.value_of(ord(each)) for each in text]
    shape = "".join(KIND_NAMES.get(kind, "±" if kind else "?") for kind in kinds)
    all_words = words(text)
    places = symbols_in(shape, {place for word in all_words for place in range(word.start, word.stop)})
    known = {word.hash for word in words(KNOWN + " yes no" * is_a_chat)}
    values, may_be_prose = set(), set()
    for word in all_words:
        own, ahead = shape[word.start : word.stop], shape[max(0, word.start - 3) : word.start]
        if own == "a" or word.hash in known or "0" in own or ahead.endswith("\\"):
            values.add(word)
        if own == "a" and word.hash in known:
            may_be_prose.add(word)
        if own[0] == "0" and shape[word.stop] == "]" and ahead.endswith((".[", "a [", ". [", "* [")):
            may_be_prose.add(word)
            places -= {word.start - 1, word.stop}
    stamps = set() if is_a_chat or len(all_words) < 50 else stamps_in(text, all_words, values)

    sums = {name: np.zeros(DETAILS[name].shape, np.int64) for name in ("gaps", "symbols", "values", "kinds")}
    runs, hashes = [], []
    in_order = [Word(0, 0, EDGE), *all_words, Word(len(text), len(text), EDGE)]
    for first, last in pairwise(number for number, word in enumerate(in_order) if word not in values):
        gap = (in_order[first].hash * SMALL_BASE + in_order[last].hash) % 2**32
        sums["gaps"][gap >> 27] += gap
        for offset, (before, word) in enumerate(pairwise(in_order[first : last + 1])):
            weight = 2 * (gap + offset) + 1
            if run := small_hash([0, *(kinds[place] for place in range(before.stop, word.start) if place in places)]):
                runs.append(run)
                sums["symbols"][gap >> 27] += run * weight % 2**32 >> 16
            if word in values:
                hashes.append(EDGE if word in stamps else word.hash)
                sums["values"][gap >> 27] += 0 if word in may_be_prose else hashes[-1] * weight % 2**32 >> 16
    for each in runs + hashes:
        sums["kinds"][each % 2**32 >> 27] += 1
    result = np.zeros(1, DETAILS)
    for name, own in sums.items():
        result[name] = own
    result["words"], result["count"] = len(all_words), len(runs) + len(hashes)
    result["sequence"] = (
        (small_hash([each >> 32 for each in hashes]) << 32) + small_hash(runs) + small_hash(hashes)
    ) % 2**64
    result["operators"] = np.array([sum(shape[place] == operator for place in places) for operator in "-*>+<=!"])
    return result

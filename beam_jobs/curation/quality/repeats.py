"""How much of each text is repeated runs of words."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from beam_jobs.curation.quality.english_words import EnglishWords
from beam_jobs.curation.text.characters import mixed
from shard_format.arithmetic import Array, bounds_of, places_in_runs

_LONGEST_TOP = 4
_LONGEST = 10


@dataclass(frozen=True)
class _Repeated:
    """The n-grams that their text has more than once, by their first words' numbers. Equal ones lie together."""

    places: Array
    is_first: Array


def repeated_characters(words: EnglishWords) -> dict[int, Array]:
    """For n up to 4, each text's characters in its commonest n-gram. From 5 on, those in n-grams that came before."""
    owners = np.repeat(np.arange(len(words.counts)), words.counts)
    ends = bounds_of(words.lengths)
    found = {}
    for size, repeated in _repeated_grams(words, owners):
        measure = _in_commonest if size <= _LONGEST_TOP else _in_later_copies
        found[size] = measure(words, owners, ends, size, repeated)
    return found


def _repeated_grams(words: EnglishWords, owners: Array) -> Iterator[tuple[int, _Repeated]]:
    """Yields each size from 2. An n-gram can be repeated only if its start is, so there is less and less to sort."""
    place_bits = np.uint64(len(owners).bit_length())
    room = words.bounds[1:][owners] - np.arange(len(owners))
    places = np.arange(len(owners))
    hashes = words.hashes + owners.astype(np.uint64)
    for size in range(2, _LONGEST + 1):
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
        yield size, _Repeated(places, is_first[:-1][is_repeated])


def _in_commonest(words: EnglishWords, owners: Array, ends: Array, size: int, repeated: _Repeated) -> Array:
    """Of equally common n-grams, the earliest counts. So in a text with no repeat, that is its first."""
    firsts = np.flatnonzero(repeated.is_first)
    places = repeated.places[firsts]
    counts = np.diff(firsts, append=len(repeated.places))
    span = len(owners) + 1
    ranks = 2 * span - 1 - words.bounds[:-1]  # a count and then a place, in one number
    np.maximum.at(ranks, owners[places], (counts + 1) * span - 1 - places)
    counts, from_the_end = np.divmod(ranks, span)
    places = span - 1 - from_the_end
    lengths = ends[np.minimum(places + size, len(owners))] - ends[places] + size - 1
    return np.where(words.counts >= size, lengths * counts, 0)


def _in_later_copies(words: EnglishWords, owners: Array, ends: Array, size: int, repeated: _Repeated) -> Array:
    """Covers each repeated stretch with whole n-grams, from its start."""
    places = np.sort(repeated.places[~repeated.is_first])
    stretch_starts = np.flatnonzero(np.diff(places, prepend=-size - 1) > size)
    stretch_lengths = np.diff(stretch_starts, append=len(places))
    counted = places[places_in_runs(stretch_lengths) % size == 0]
    return np.bincount(owners[counted], ends[counted + size] - ends[counted], len(words.counts))

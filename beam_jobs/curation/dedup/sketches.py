"""A sketch is 256 bytes, from which the Jaccard similarity of two texts' 5-word shingles can be estimated.

It is one-permutation MinHash: each shingle's hash falls into one of 256 bins, and a bin keeps a byte of its smallest.
So a shingle is hashed once, where classic MinHash hashes it a hundred times. An empty bin is 0.

Case, accents and punctuation do not count, and in a script with no spaces each character is a word. A text of under
about twelve words, or with under a tenth of letters, is like only those that differ from it in case and spacing.
"""

import math
from collections.abc import Sequence
from functools import cache, reduce

import numpy as np
import xxhash

from beam_jobs.compiled import compiled
from beam_jobs.curation.characters import BASE, gram_hashes, mixed, mixed_one
from beam_jobs.curation.dedup.words import Words, in_batches
from shard_format.arithmetic import Array, text_lengths

BINS = 256
_SHINGLE_WORDS = 5
_FEWEST_BINS = 8  # with fewer in use, unrelated texts could agree by chance
_LEAST_SHARE_OF_LETTERS = 0.1  # below this, the words say little about the text
_EMPTY = np.iinfo(np.uint32).max

_USUAL_BANDS = 16
_FEWEST_ROWS = 4
_MOST_ROWS = 16
_FOUND_AT_THE_THRESHOLD = 0.94


def sketch(texts: Sequence[str]) -> Array:
    """Returns a row for each text."""
    sketches = (sketch_from(batch, list(map(minima_of, windows))) for batch, windows in in_batches(texts))
    return np.concatenate([np.empty((0, BINS), np.uint8), *sketches])


def sketch_from(texts: list[str], windows: Sequence[tuple[Array, Array]]) -> Array:
    """Takes each window's minima. A text with too few words is like only those that differ in case and white space."""
    minima, letters = reduce(np.minimum, (own for own, _ in windows)), sum(own for _, own in windows)
    rows, bins_in_use = _as_bytes(minima)
    has_few_words = (bins_in_use < _FEWEST_BINS) | (letters < _LEAST_SHARE_OF_LETTERS * text_lengths(texts))
    if has_few_words.any():
        rows[has_few_words] = _as_wholes([texts[number] for number in np.flatnonzero(has_few_words).tolist()])
    return rows


@compiled
def _as_bytes(minima: Array) -> tuple[Array, Array]:
    rows, bins_in_use = np.empty(minima.shape, np.uint8), np.empty(len(minima), np.int64)
    for text in range(len(minima)):
        count = 0
        for place in range(BINS):
            is_used = minima[text, place] != _EMPTY
            rows[text, place] = max(minima[text, place] & 255, 1) * is_used
            count += is_used
        bins_in_use[text] = count
    return rows, bins_in_use


def similarity(first: Array, second: Array) -> Array:
    """Returns the share of the bins in use on which two sketches agree."""
    in_use = np.count_nonzero(first | second, axis=-1)
    return 1 - np.count_nonzero(first != second, axis=-1) / np.maximum(in_use, 1)


def band_keys(sketches: Array, threshold: float) -> Array:
    """Returns some hashes of each sketch. Two sketches that are alike are likely to have one of them in common.

    Each band shuffles the bins and cuts them into rows. A row's value is that of its last bin in use, so that a short
    text, whose bins are mostly empty, is found as surely as a long one.
    """
    return _keys(np.ascontiguousarray(sketches), _shuffled_bins(*_bands_and_rows(threshold)))


@cache
def _shuffled_bins(bands: int, rows: int) -> Array:
    """Returns the bins of each band's each row."""
    orders = np.argsort(mixed(np.arange(BINS, (bands + 1) * BINS, dtype=np.uint64)).reshape(bands, BINS))
    return orders[:, : BINS // rows * rows].astype(np.uint8).reshape(bands, rows, -1)


@compiled
def _keys(sketches: Array, bins: Array) -> Array:
    bands, rows, width = bins.shape
    keys = np.empty((len(sketches), bands), np.uint64)
    for number in range(len(sketches)):
        for band in range(bands):
            key = np.uint64(band + 1)
            for row in range(rows):
                rank = width - 1
                while rank and not sketches[number, bins[band, row, rank]]:
                    rank -= 1
                key = key * BASE + np.uint64(rank << 8 | sketches[number, bins[band, row, rank]])
            keys[number, band] = mixed_one(key)
    return keys


def _bands_and_rows(threshold: float) -> tuple[int, int]:
    """More rows give fewer needless pairs, and more bands find more. A threshold of 0.8 gets 16 bands of 8 rows."""

    def bands_needed(rows: int) -> int:
        missed_by_one = 1 - threshold**rows
        return math.ceil(math.log(1 - _FOUND_AT_THE_THRESHOLD, missed_by_one)) if missed_by_one else 1

    fitting = [rows for rows in range(_FEWEST_ROWS, _MOST_ROWS + 1) if bands_needed(rows) <= _USUAL_BANDS]
    rows = max(fitting, default=_FEWEST_ROWS)
    return max(_USUAL_BANDS, bands_needed(rows)), rows


def minima_of(words: Words) -> tuple[Array, Array]:
    """Returns the smallest hash in each bin of each text, and each text's number of letters."""
    minima = np.full((len(words.bounds) - 1, BINS), _EMPTY, np.uint32)
    letters = np.zeros(len(minima), np.int64)
    _fill(minima, letters, gram_hashes(words.hashes, _SHINGLE_WORDS), words)
    return minima, letters


@compiled
def _fill(minima: Array, letters: Array, shingles: Array, words: Words) -> None:
    for text in range(len(minima)):
        first, stop = words.bounds[text], words.bounds[text + 1]
        for shingle in shingles[first : max(first, stop - _SHINGLE_WORDS + 1)]:
            minima[text, shingle >> 56] = min(minima[text, shingle >> 56], np.uint32(shingle))
        count = 0
        for word in range(np.uint64(first), np.uint64(stop)):
            count += words.stops[word] - words.starts[word]
        letters[text] = count


def _as_wholes(texts: list[str]) -> Array:
    """Returns a full sketch for each text that depends on all of it."""
    plain = (" ".join(text.lower().split()).encode(errors="surrogatepass") for text in texts)
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, plain), np.uint64, len(texts))
    spread = mixed(hashes[:, None] + np.arange(BINS // 8, dtype=np.uint64))
    return np.maximum(spread.astype("<u8").view(np.uint8), 1)

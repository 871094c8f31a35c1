"""A sketch is 256 bytes, from which the Jaccard similarity of two texts' 5-word shingles can be estimated.

It is one-permutation MinHash: each shingle's hash falls into one of 256 bins, and a bin keeps a byte of its smallest.
So a shingle is hashed once, where classic MinHash hashes it a hundred times. An empty bin is 0.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import xxhash

from beam_jobs.curation.characters import BASE, Words, gram_hashes, in_batches, mixed
from shard_format.arithmetic import Array, bounds_of, text_lengths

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
    is_used = minima != _EMPTY
    rows = np.maximum(minima.astype(np.uint8), 1) * is_used
    has_few_words = (is_used.sum(axis=1) < _FEWEST_BINS) | (letters < _LEAST_SHARE_OF_LETTERS * text_lengths(texts))
    rows[has_few_words] = _as_wholes([texts[number] for number in np.flatnonzero(has_few_words).tolist()])
    return rows


def similarity(first: Array, second: Array) -> Array:
    """Returns the share of the bins in use on which two sketches agree."""
    in_use = np.count_nonzero(first | second, axis=-1)
    return 1 - np.count_nonzero(first != second, axis=-1) / np.maximum(in_use, 1)


def band_keys(sketches: Array, threshold: float) -> Array:
    """Returns some hashes of each sketch. Two sketches that are alike are likely to have one of them in common.

    Each band shuffles the bins and cuts them into rows. A row's value is that of its last bin in use, so that a short
    text, whose bins are mostly empty, is found as surely as a long one.
    """
    bands, rows = _bands_and_rows(threshold)
    width = BINS // rows
    ranks = (np.arange(width, dtype=np.uint16) << 8)[:, None]
    by_bin = np.ascontiguousarray(sketches.T)
    keys = np.empty((bands, len(sketches)), np.uint64)
    for band in range(bands):
        order = np.argsort(mixed(np.arange(BINS, dtype=np.uint64) + np.uint64((band + 1) * BINS)))
        key = np.full(len(sketches), band + 1, np.uint64)
        for bins in order[: rows * width].reshape(rows, width):
            values = by_bin[bins]
            key = key * BASE + ((ranks | values) * (values != 0)).max(axis=0)
        keys[band] = mixed(key)
    return keys.T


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
    count = len(words.bounds) - 1
    first_cells = np.repeat(np.arange(count) * BINS, np.diff(words.bounds))
    shingles = gram_hashes(words.hashes, _SHINGLE_WORDS)
    values = shingles.astype(np.uint32)
    spanning = (words.bounds[1:, None] - np.arange(1, _SHINGLE_WORDS)).ravel()  # two texts
    values[spanning[(spanning >= 0) & (spanning < len(values))]] = _EMPTY
    cells = first_cells[: len(shingles)] + (shingles >> np.uint64(56)).view(np.int64)
    minima = np.full(count * BINS, _EMPTY, np.uint32)
    np.minimum.at(minima, cells, values)
    letters = np.diff(bounds_of(words.stops - words.starts)[words.bounds])
    return minima.reshape(-1, BINS), letters


def _as_wholes(texts: list[str]) -> Array:
    """Returns a full sketch for each text that depends on all of it."""
    plain = (" ".join(text.lower().split()).encode(errors="surrogatepass") for text in texts)
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, plain), np.uint64, len(texts))
    spread = mixed(hashes[:, None] + np.arange(BINS // 8, dtype=np.uint64))
    return np.maximum(spread.astype("<u8").view(np.uint8), 1)

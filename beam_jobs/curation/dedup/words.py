"""The folded words of texts, and their hashes, which are part of the format."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beam_jobs.compiled import compiled
from beam_jobs.curation.characters import BASE, CHARACTERS_AT_ONCE, ONE, mixed_one
from beam_jobs.curation.folding import ENTRIES, IS_A_WORD, WINDOW, spelled_out, windows
from shard_format.arithmetic import Array, groups


class Words(NamedTuple):
    """The words of some texts, end to end. Text t has the words `bounds[t]` to `bounds[t + 1]`."""

    hashes: Array
    starts: Array  # in `codes`
    stops: Array
    bounds: Array
    codes: Array  # with `edges`, as `spelled_out` gives them
    edges: Array
    entries: Array  # by code point: 0 for one that is no letter


def in_batches(texts: Sequence[str]) -> Iterator[tuple[list[str], Iterable[Words]]]:
    """Yields a few texts at a time with their words, or a very long one with those of each of its windows."""
    for group in filter(None, groups(texts, CHARACTERS_AT_ONCE)):
        if max(map(len, group)) <= WINDOW:
            yield group, [words_of(group)]
        else:
            yield from (([text], (words_of([part]) for part in windows(text))) for text in group)


def words_of(texts: Sequence[str]) -> Words:
    """`"Crème brûlée, 水車!"` has the words `creme`, `brulee`, `水` and `車`."""
    codes, edges = spelled_out(texts)
    hashes, starts, stops = _split(codes, ENTRIES.values)
    return Words(hashes, starts, stops, np.searchsorted(starts, edges.astype(np.uint32)), codes, edges, ENTRIES.values)


@compiled
def _split(codes: Array, entries: Array) -> tuple[Array, Array, Array]:
    """Returns each word's hash, start and stop. The hash is a polynomial, whose first letter has the lowest power."""
    hashes = np.empty(len(codes), np.uint64)
    starts, stops = np.empty(len(codes), np.uint32), np.empty(len(codes), np.uint32)
    count = place = np.uint64(0)
    while place < np.uint64(len(codes)):
        first = entries[codes[place]]
        starts[count] = place
        place += ONE
        if first:
            total, power = np.uint64(first), BASE
            while first < IS_A_WORD and 0 < entries[codes[place]] < IS_A_WORD:
                total += power * entries[codes[place]]
                power *= BASE
                place += ONE
            hashes[count], stops[count] = mixed_one(total), place
            count += ONE
    return hashes[:count], starts[:count], stops[:count]

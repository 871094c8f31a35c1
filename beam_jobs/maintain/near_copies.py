"""Finds the kept records that hold most of a removed one's text. A removal names them, and leaves them to the user.

A near copy has 60% of the removed record's runs of six tokens. The search reads every shard.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beam_jobs.snapshots.search.lookup import Located, StoredBlock
from shard_format.arithmetic import Array
from shard_format.rows.places import Place, places_in
from shard_format.rows.segments import TOKENS, Chunks
from shard_format.snapshot import Snapshot
from shard_format.tables.drop_lists import DropLists

_RUN = 6  # tokens
_RUN_OF_BYTES = 24  # in a corpus
_FEWEST_RUNS = 4
_FEWEST_TO_SHARE = 5
_LEAST_SHARE = 0.6
_FILTER_BITS = 24
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class NearCopy(NamedTuple):
    record: Located
    share: float


def matches_of(duplicates: Sequence[Located], snapshot: Snapshot) -> Iterator[NearCopy]:
    """Yields the kept records that these were dropped for."""
    lists, units = DropLists(snapshot), {line.unit for line in snapshot.inputs}
    for duplicate in duplicates:
        if (match := duplicate.drop and duplicate.drop.match) and duplicate.block.unit in units:
            for block in StoredBlock(snapshot, snapshot, lists.first_line_of(match.unit), match.block).in_each_split():
                yield from (NearCopy(kept, match.similarity) for kept in block.kept([match.place]))


def holders_of(removed: Sequence[list[Array]], blocks: Iterable[StoredBlock]) -> Iterator[NearCopy]:
    """Reads each block's shard, and yields each record that has most of a removed one's runs of a few tokens."""
    own_runs = [np.unique(_runs(np.concatenate(parts))) for parts in removed]
    runs, firsts = np.unique(np.concatenate([np.empty(0, np.uint64), *own_runs]), return_index=True)
    owners = np.repeat(np.arange(len(own_runs)), list(map(len, own_runs)))[firsts]  # a shared run counts for the first
    if np.bincount(owners).max(initial=0) < _FEWEST_RUNS:
        return
    may_be_there = np.zeros(1 << _FILTER_BITS, bool)
    may_be_there[_filter_places(runs)] = True
    for block in blocks:
        if chunks := block.chunks():
            places, records, found = _found_runs(chunks, runs, may_be_there)
            is_own = np.ones(len(runs), bool)
            if not block.main.manifest.layout.row_kind.holds_documents:  # what most chats have is their template
                too_many = max(_FEWEST_TO_SHARE, len(block.places()) / 2)
                is_own = np.bincount(found, minlength=len(runs)) < too_many
            records, found = records[is_own[found]], found[is_own[found]]
            totals = np.bincount(owners[is_own], minlength=len(own_runs))
            pairs, counts = np.unique(np.column_stack([records, owners[found]]), axis=0, return_counts=True)
            shares = np.zeros(len(places))
            np.maximum.at(shares, pairs[:, 0], np.where(counts >= _FEWEST_RUNS, counts / totals[pairs[:, 1]], 0))
            near = {places[number]: shares[number] for number in np.flatnonzero(shares >= _LEAST_SHARE)}
            yield from (NearCopy(kept, float(near[kept.place])) for kept in block.kept(near))


def _found_runs(chunks: Chunks, runs: Array, may_be_there: Array) -> tuple[list[Place], Array, Array]:
    """Returns the records that may have any of the runs, and each distinct pair of such a record and a run."""
    segments = chunks.segments
    order = np.lexsort((segments["offset"], segments["record"], segments["piece"]))  # so each document is whole again
    in_order = chunks.take(order)
    starts, lengths = in_order.starts.tolist(), in_order.segments["length"].tolist()
    tokens = chunks.values[TOKENS]
    parts = (tokens[at : at + size] for at, size in zip(starts, lengths, strict=True))
    theirs = _runs(np.concatenate([tokens[:0], *parts]))
    likely = np.flatnonzero(may_be_there[_filter_places(theirs)])
    numbers = runs.searchsorted(theirs[likely]) % len(runs)
    is_found = runs[numbers] == theirs[likely]
    holding = places_in(in_order.segments[np.cumsum(lengths).searchsorted(likely[is_found], side="right")])
    places = {place: number for number, place in enumerate(dict.fromkeys(holding))}
    records = np.array([places[each] for each in holding], np.int64)
    pairs = np.unique(np.column_stack([records, numbers[is_found]]), axis=0)
    return list(places), pairs[:, 0], pairs[:, 1]


def _runs(tokens: Array) -> Array:
    """Returns a hash of each run of tokens."""
    length = _RUN_OF_BYTES if tokens.itemsize == 1 else _RUN
    count = max(0, len(tokens) - length + 1)
    hashes = np.zeros(count, np.uint64)
    for start in range(length):
        hashes += tokens[start : start + count]
        hashes *= _MULTIPLIER
    return hashes


def _filter_places(runs: Array) -> Array:
    places: Array = (runs >> np.uint64(64 - _FILTER_BITS)).view(np.int64)
    return places

"""Finds the pairs of duplicates, in four steps with a shuffle between each two. Only arrays of hashes cross those.

    scatter   a block            → its keys, by partition
    pair_up   a partition's keys → candidate pairs, by the earlier record's block
    fetch     those              → the same with the earlier signature, by the later record's block
    check     those              → the pairs that are duplicates

The records that share a key are a bucket. Each is paired only with its bucket's first record and with the one before
it, so a bucket of a million costs two million pairs, not a million squared.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from beam_jobs.curation.dedup.blocks import ROW_BITS, BlockSignatures, block_of, row_of
from beam_jobs.curation.dedup.signatures import DuplicateRule, are_equal
from beam_jobs.hashes import UNKNOWN
from shard_format.arithmetic import Array

KEYS_IN_A_PARTITION = 1 << 20
_PAIRS_AT_ONCE = 1 << 15

ENTRY = np.dtype([("key", "<u8"), ("number", "<i8")])
CANDIDATE = np.dtype([("later", "<i8"), ("earlier", "<i8")])
PAIR = np.dtype([*CANDIDATE.descr, ("piece", "<u4"), ("record", "<u8"), ("similarity", "<f4"), ("is_exact", "?")])


class Fetched(NamedTuple):
    candidates: Array
    signatures: Array | None  # of their earlier records, each once; None if those are in the later ones' block
    which: Array  # each candidate's row of those


def scatter(root: str, block: BlockSignatures, rule: DuplicateRule, partitions: int) -> Iterator[tuple[int, Array]]:
    signatures = block.load(root, rule)
    rows = block.rows_to_compare(root, signatures)
    keys = rule.keys(signatures[rows])
    entries = np.empty(keys.size, ENTRY)
    entries["key"] = keys.ravel()
    entries["number"] = np.repeat((block.number << ROW_BITS) + rows, keys.shape[1])
    entries = entries[entries["key"] != UNKNOWN]
    return _by_group(entries, entries["key"] % np.uint64(partitions))


def pair_up(parts: Iterable[Array], first_new_block: int) -> Iterator[tuple[int, Array]]:
    """The high bits of each key that it gives are the earlier record's block."""
    entries = np.concatenate(list(parts))
    entries = entries[np.argsort(entries["key"])]
    is_as_before = np.zeros(len(entries) + 1, bool)
    is_as_before[1:-1] = entries["key"][1:] == entries["key"][:-1]
    entries = entries[is_as_before[:-1] | is_as_before[1:]]  # only those whose keys are shared need the slower sort
    entries = entries[np.lexsort((entries["number"], entries["key"]))]
    numbers = entries["number"]
    starts_a_bucket = np.ones(len(entries), bool)
    starts_a_bucket[1:] = entries["key"][1:] != entries["key"][:-1]
    firsts = np.flatnonzero(starts_a_bucket)[np.cumsum(starts_a_bucket) - 1]
    later = np.flatnonzero(~starts_a_bucket & (block_of(numbers) >= first_new_block))
    candidates = np.empty(2 * len(later), CANDIDATE)
    candidates["later"] = np.tile(numbers[later], 2)
    candidates["earlier"] = np.concatenate([numbers[firsts[later]], numbers[later - 1]])
    candidates = _distinct(candidates[candidates["earlier"] < candidates["later"]])
    for block, own in _by_group(candidates, block_of(candidates["earlier"])):
        if len(own) <= _PAIRS_AT_ONCE:
            yield block << ROW_BITS, own
        else:  # no one worker may get all of a huge bucket's pairs
            for later_block, some in _by_group(own, block_of(own["later"])):
                yield (block << ROW_BITS) + 1 + later_block, some


def fetch(
    root: str, block: BlockSignatures, parts: Iterable[Array], rule: DuplicateRule
) -> Iterator[tuple[int, Fetched]]:
    signatures = block.load(root, rule)
    for batch in _joined(parts, KEYS_IN_A_PARTITION):
        batch = _distinct(batch)
        for later_block, candidates in _by_group(batch, block_of(batch["later"])):
            if later_block == block.number:
                yield later_block, Fetched(candidates, None, row_of(candidates["earlier"]).astype(np.uint32))
                continue
            rows, which = np.unique(row_of(candidates["earlier"]), return_inverse=True)
            yield later_block, Fetched(candidates, signatures[rows], which.astype(np.uint32))


def check(root: str, block: BlockSignatures, parts: Iterable[Fetched], rule: DuplicateRule) -> Array:
    """Returns the pairs that are duplicates, ordered by their later records and then their earlier ones."""
    signatures = block.load(root, rule)
    found = [np.empty(0, PAIR)]
    for part in parts:
        theirs = signatures if part.signatures is None else part.signatures
        for start in range(0, len(part.candidates), _PAIRS_AT_ONCE):
            some = slice(start, start + _PAIRS_AT_ONCE)
            candidates = part.candidates[some]
            later, earlier = signatures[row_of(candidates["later"])], theirs[part.which[some]]
            found.append(duplicates_among(candidates, later, earlier, rule))
    return _distinct(np.concatenate(found))


def duplicates_among(candidates: Array, later: Array, earlier: Array, rule: DuplicateRule) -> Array:
    """Compares the candidates' signatures. Each pair that passes says where its earlier record is."""
    pairs = np.empty(len(candidates), PAIR)
    pairs["later"], pairs["earlier"] = candidates["later"], candidates["earlier"]
    pairs["piece"], pairs["record"] = earlier["piece"], earlier["record"]
    pairs["similarity"] = rule.similarity(later, earlier)
    pairs["is_exact"] = are_equal(later, earlier)
    return pairs[pairs["similarity"] > 0]


def _distinct(pairs: Array) -> Array:
    pairs = pairs[np.lexsort((pairs["earlier"], pairs["later"]))]
    is_new = np.ones(len(pairs), bool)
    is_new[1:] = (np.diff(pairs["later"]) != 0) | (np.diff(pairs["earlier"]) != 0)
    return pairs[is_new]


def _by_group(array: Array, groups: Array) -> Iterator[tuple[int, Array]]:
    order = np.argsort(groups.astype(np.min_scalar_type(groups.max(initial=0))), kind="stable")
    names, starts = np.unique(groups[order], return_index=True)
    return zip(names.tolist(), np.split(array[order], starts)[1:], strict=True)


def _joined(parts: Iterable[Array], size: int) -> Iterator[Array]:
    """Joins small arrays into ones of about this size."""
    waiting, count = [], 0
    for part in parts:
        waiting.append(part)
        count += len(part)
        if count >= size:
            yield np.concatenate(waiting)
            waiting, count = [], 0
    if waiting:
        yield np.concatenate(waiting)

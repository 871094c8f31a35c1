"""Finds the held-out records of a run's sources that one of its sources trains."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beam_jobs.snapshots.search.essences import essences_of, is_of_0_2
from beam_jobs.snapshots.search.lookup import Located, Lookup, StoredBlock
from shard_format.arithmetic import Array
from shard_format.rows.places import Place
from shard_format.snapshot import Snapshot

KeysOf = Callable[[StoredBlock], dict[Place, int]]


class Leak(NamedTuple):
    holder: Snapshot
    trainer: Snapshot
    records: int  # that are held out
    held_out: Located  # one of those
    trained: Located  # and its copy


def leaks_among(sources: Sequence[Snapshot]) -> Iterator[Leak]:
    """Compares essences. Chats of 0.2 have none, and a --holdout-key may part a question: then whole texts decide."""
    for holder in sources:
        if not (holdout := holder.held_out()):
            continue
        held_out: dict[KeysOf, Array] = {}
        for trainer in sources:
            keys_of: KeysOf = StoredBlock.text_keys if _needs_whole_texts(holder, trainer) else essences_of
            if keys_of not in held_out:
                keys = (key for block in _blocks(holder, holdout) for key in keys_of(block).values())
                held_out[keys_of] = np.sort(np.fromiter(keys, np.uint64))
            if len(held_out[keys_of]) and (leak := _leak(holder, trainer, held_out[keys_of], keys_of)):
                yield leak


def _leak(holder: Snapshot, trainer: Snapshot, held_out: Array, keys_of: KeysOf) -> Leak | None:
    is_trained = np.zeros(len(held_out), bool)
    first = None
    for block in _blocks(trainer, trainer):
        by_place = keys_of(block)
        keys = np.fromiter(by_place.values(), np.uint64, len(by_place))
        places = held_out.searchsorted(keys) % len(held_out)
        are_found = held_out[places] == keys
        is_trained[places[are_found]] = True
        if first is None and are_found.any():
            first = block, int(keys[are_found][0])
    if first is None:
        return None
    block, key = first
    (copy, *_), holdout = _with_key(block, key, keys_of), holder.splits()[-1]
    original = next(record for each in _blocks(holder, holdout) for record in _with_key(each, key, keys_of))
    return Leak(holder, trainer, int(np.isin(held_out, held_out[is_trained]).sum()), original, copy)


def _needs_whole_texts(holder: Snapshot, trainer: Snapshot) -> bool:
    if holder.manifest.layout.row_kind.holds_documents:
        return False
    has_own_key = holder is trainer and holder.manifest.row_setting("holdout_key")
    return bool(has_own_key) or any(is_of_0_2(block) for each in (holder, trainer) for block in Lookup(each).blocks())


def _blocks(main: Snapshot, split: Snapshot) -> Iterator[StoredBlock]:
    return (block for block in Lookup(main).blocks() if block.split is split)


def _with_key(block: StoredBlock, key: int, keys_of: KeysOf) -> list[Located]:
    return block.kept([place for place, own in keys_of(block).items() if own == key])

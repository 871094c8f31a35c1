"""The essences of a dataset's kept records (see `hashes.py`), by which other datasets are compared with it."""

from functools import lru_cache

import numpy as np

from beam_jobs.hashes import essence_of
from beam_jobs.job import ROWS_OF_0_2
from beam_jobs.snapshots.search.lookup import StoredBlock
from beam_jobs.tasks.pretraining import fim
from shard_format.rows.places import Place
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Kind


def is_of_0_2(block: StoredBlock) -> bool:
    """Such a block stores no essences, and those of its chats cannot be worked out from their tokens."""
    return block.split.inputs[block.first_line].algorithms <= ROWS_OF_0_2


def essences_of(block: StoredBlock) -> dict[Place, int]:
    """Reads no shard, unless it is of documents whose essences were not stored."""
    if not block.shards:
        return {}
    essences: dict[Place, int] = {}
    for hashes in map(block.load_hashes, block.attached(Kind.HASHES)):
        essences = hashes.essences_by_place()
    if not essences and block.main.manifest.layout.row_kind.holds_documents:
        return _decoded_essences(block)
    gone = {drop.place for drop in block.drops()}
    return {place: essence for place, essence in essences.items() if place not in gone}


def _decoded_essences(block: StoredBlock) -> dict[Place, int]:
    snapshot, manifest = block.main, block.main.manifest
    added = 1 if manifest.row_setting("bos_every_chunk") else 0  # a later chunk's BOS
    essences = {}
    for place, (first, *others) in block.records():
        ids = manifest.tokenizer.without_edges(np.concatenate([first, *(each[added:] for each in others)]).tolist())
        if manifest.row_setting("fim_rate"):  # of 0.2, whose documents are each one piece
            ids = fim.in_first_order(ids, _fim_markers(snapshot))
        essences[place] = essence_of(snapshot.model.decode(ids))
    return essences


@lru_cache(maxsize=4)
def _fim_markers(snapshot: Snapshot) -> list[int]:
    ids = {text: token_id for token_id, text in snapshot.model.markers().items()}
    return list(fim.markers(ids, snapshot.manifest.row_setting("fim_tokens") or ()).values())

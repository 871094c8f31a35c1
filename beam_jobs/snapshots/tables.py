"""Writes the tables of a split's next snapshot, so that storage grows in step with the appends.

The first 32 snapshots each get whole tables, which take one read to open. A later one keeps its base's parts and adds
one. Every 16th joins the last 16 parts into one, every 256th the last 256, and so on. After 1,000 appends a table has
at most 33 parts, and each of its lines has been written at most three times.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any, TypeVar

import numpy as np

from shard_format.arithmetic import Array, as_npy
from shard_format.io import storage
from shard_format.manifest import HOLDOUT, Manifest, Table, load_manifest
from shard_format.snapshot import Snapshot, table_for
from shard_format.tables.inputs import InputEntry, InputsWriter, as_table
from shard_format.tables.shards import INDEX, Shard, index_digest, index_entry
from shard_format.tally import Tally

SNAPSHOTS_WITH_WHOLE_TABLES = 32
_PARTS_JOINED = 16
_INDEX_NAME = "tables/index-{}.npy"
_INPUTS_NAME = "tables/inputs-{}.json.gz"
REJECTS_NAME = "rejects-{}.jsonl"

T = TypeVar("T")


class NextTables:
    def __init__(self, folder: str, base: Snapshot | None) -> None:
        self._folder = folder
        self._base = base
        self._inputs = InputsWriter()
        self._line_count = 0
        self._entries = bytearray()
        self._kept_index, self._kept_inputs, self._kept_rejects = _kept_parts(base) if base else ((), (), ())
        if base:
            self._line_count = sum(1 for _ in base.read_inputs(self._kept_inputs))
            self.add(base.read_inputs(base.manifest.inputs_parts[len(self._kept_inputs) :]), shards=[])

    def add(self, lines: Iterable[InputEntry], shards: list[tuple[int, Shard]]) -> None:
        """Adds a unit's lines, and its shards by their blocks' numbers."""
        entries = [index_entry(shard, self._line_count, block) for block, shard in shards]
        self._entries += np.array(entries, INDEX).tobytes()
        for line in lines:
            self._inputs.add(line)
            self._line_count += 1

    def save(self, rejects: bytes) -> dict[str, Any]:
        """Writes each table's last part, and returns the manifest's fields that describe the tables."""
        index = last_part = np.frombuffer(self._entries, INDEX)
        if base := self._base:
            index = np.concatenate([base.index, index])
            joined = base.manifest.index_parts[len(self._kept_index) :]
            last_part = np.concatenate([*map(base.read_index, joined), last_part])
            names = base.manifest.rejects[len(self._kept_rejects) :]
            rejects = b"".join(storage.read(f"{self._folder}/{name}") for name in names) + rejects
        index_parts = [*self._kept_index, save_table(self._folder, _INDEX_NAME, as_npy(last_part))]
        inputs_parts = [*self._kept_inputs, save_table(self._folder, _INPUTS_NAME, self._inputs.finish())]
        new_rejects = [save_table(self._folder, REJECTS_NAME, rejects).path] if rejects else []
        return _manifest_fields(index, index_parts, inputs_parts) | {"rejects": [*self._kept_rejects, *new_rejects]}


def _kept_parts(base: Snapshot) -> tuple[tuple[Table, ...], tuple[Table, ...], tuple[str, ...]]:
    """Returns the parts of the index, the inputs and the rejects that the next snapshot does not write again."""
    manifest, number = base.manifest, base.manifest.snapshot + 1
    if number <= SNAPSHOTS_WITH_WHOLE_TABLES:
        return (), (), tuple(manifest.rejects)
    span = 1
    while number % (span * _PARTS_JOINED) == 0:
        span *= _PARTS_JOINED
    if span == number:
        return (), (), ()
    earlier = load_manifest(base.main_root, number - span)
    if manifest.split == HOLDOUT and earlier.holdout:
        earlier = earlier.holdout
    return (
        _shared_start(manifest.index_parts, earlier.index_parts),  # all the earlier's, but after an undo
        _shared_start(manifest.inputs_parts, earlier.inputs_parts),
        _shared_start(manifest.rejects, earlier.rejects),
    )


def save_table(folder: str, name_pattern: str, content: bytes) -> Table:
    """Writes a file with its checksum in its name, so that no other run's file can replace it."""
    name = name_pattern.format(hashlib.sha256(content).hexdigest()[:16])
    storage.write(f"{folder}/{name}", content)
    return table_for(name, content)


def with_tables(split: Snapshot, index: Array, lines: list[InputEntry], tally: Tally) -> Manifest:
    """Returns a split's manifest with edited tables of the same lengths. Only the parts that differ are written."""
    index_parts, inputs_parts, entries_left, lines_left = [], [], index, iter(lines)
    for part in split.manifest.index_parts:
        old = split.read_index(part)
        new, entries_left = np.split(entries_left, [len(old)])
        index_parts.append(part if new.tobytes() == old.tobytes() else save_table(split.root, _INDEX_NAME, as_npy(new)))
    for part in split.manifest.inputs_parts:
        stored = list(split.read_inputs([part]))
        edited = list(islice(lines_left, len(stored)))
        inputs_parts.append(part if edited == stored else save_table(split.root, _INPUTS_NAME, as_table(edited)))
    return replace(split.manifest, tally=tally.stored(), **_manifest_fields(index, index_parts, inputs_parts))


def _manifest_fields(index: Array, index_parts: list[Table], inputs_parts: list[Table]) -> dict[str, Any]:
    return {
        "digest": index_digest(index),
        "shards": len(index),
        "bytes": int(index["bytes"].sum()),
        "earlier_index": tuple(index_parts[:-1]),
        "index": index_parts[-1],
        "earlier_inputs": tuple(inputs_parts[:-1]),
        "inputs": inputs_parts[-1],
    }


def _shared_start(first: Sequence[T], second: Sequence[T]) -> tuple[T, ...]:
    return tuple(ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))

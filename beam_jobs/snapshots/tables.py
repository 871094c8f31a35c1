"""Writes the tables of a split's next snapshot, so that storage grows in step with the appends.

The first 32 snapshots each get whole tables, which take one read to open. A later one keeps its base's parts and adds
one. Every 16th joins the last 16 parts into one, every 256th the last 256, and so on. After 1,000 appends a table has
at most 33 parts, and each of its lines has been written at most three times.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import TypeVar

import numpy as np

from shard_format.arithmetic import Array, as_npy
from shard_format.io import storage
from shard_format.manifest import HOLDOUT, Manifest, Table, load_manifest
from shard_format.snapshot import Snapshot, table_for
from shard_format.tables.inputs import InputEntry, InputsWriter
from shard_format.tables.shards import INDEX, Shard, index_digest, index_entry
from shard_format.tally import Tally

SNAPSHOTS_WITH_WHOLE_TABLES = 32
_PARTS_JOINED = 16
INDEX_NAME = "tables/index-{}.npy"
INPUTS_NAME = "tables/inputs-{}.json.gz"
REMOVALS_NAME = "tables/removals-{}.json"
SKIPPED_NAME = "tables/skipped-{}.npy"
REJECTS_NAME = "rejects-{}.jsonl"

T = TypeVar("T")


class NextTables:
    def __init__(self, root: str, split: str, base: Snapshot | None) -> None:
        """`root` is the dataset's folder, whichever the split."""
        self._folder = f"{root}/{split}" if split else root
        self.base = base
        self._inputs = InputsWriter()
        self._line_count = 0
        self._entries = bytearray()
        self.kept_index: tuple[Table, ...] = ()
        self.kept_inputs: tuple[Table, ...] = ()
        self._kept_rejects: tuple[str, ...] = ()
        if base:
            self._choose_kept_parts(root, base.manifest)
            self._line_count = sum(1 for _ in base.read_inputs(self.kept_inputs))
            for line in base.read_inputs(base.manifest.inputs_parts[len(self.kept_inputs) :]):
                self._add_line(line)

    def add_unit(self, lines: list[InputEntry], shards: list[tuple[int, Shard]]) -> None:
        """Adds a unit's lines, and its shards by their blocks' numbers."""
        entries = [index_entry(shard, self._line_count, block) for block, shard in shards]
        self._entries += np.array(entries, INDEX).tobytes()
        for line in lines:
            self._add_line(line)

    def whole_index(self) -> Array:
        added = np.frombuffer(self._entries, INDEX)
        return np.concatenate([self.base.index, added]) if self.base else added

    def save_index(self) -> Table:
        """Writes the index's last part."""
        joined = []
        if self.base:
            joined = list(map(self.base.read_index, self.base.manifest.index_parts[len(self.kept_index) :]))
        return save_table(
            self._folder, INDEX_NAME, as_npy(np.concatenate([*joined, np.frombuffer(self._entries, INDEX)]))
        )

    def save_inputs(self) -> Table:
        return save_table(self._folder, INPUTS_NAME, self._inputs.finish())

    def save_rejects(self, new_lines: bytes) -> list[str]:
        """Writes the new rejects, and returns the names of all the snapshot's rejects files."""
        joined = self.base.manifest.rejects[len(self._kept_rejects) :] if self.base else []
        content = b"".join(storage.read(f"{self._folder}/{name}") for name in joined) + new_lines
        new_files = [save_table(self._folder, REJECTS_NAME, content).path] if content else []
        return [*self._kept_rejects, *new_files]

    def _choose_kept_parts(self, root: str, base: Manifest) -> None:
        number = base.snapshot + 1
        if number <= SNAPSHOTS_WITH_WHOLE_TABLES:
            self._kept_rejects = tuple(base.rejects)
            return
        span = 1
        while number % (span * _PARTS_JOINED) == 0:
            span *= _PARTS_JOINED
        if span == number:
            return
        earlier = load_manifest(root, number - span)
        if base.split == HOLDOUT and earlier.holdout:
            earlier = earlier.holdout
        self.kept_index = _shared_start(base.index_parts, earlier.index_parts)  # all the earlier's, but after an undo
        self.kept_inputs = _shared_start(base.inputs_parts, earlier.inputs_parts)
        self._kept_rejects = _shared_start(base.rejects, earlier.rejects)

    def _add_line(self, line: InputEntry) -> None:
        self._inputs.add(line)
        self._line_count += 1


def save_table(folder: str, name_pattern: str, content: bytes) -> Table:
    """Writes a file with its checksum in its name, so that no other run's file can replace it."""
    name = name_pattern.format(hashlib.sha256(content).hexdigest()[:16])
    storage.write(f"{folder}/{name}", content)
    return table_for(name, content)


def with_tables(split: Snapshot, index: Array, lines: list[InputEntry], tally: Tally) -> Manifest:
    """Returns a split's manifest with edited tables of the same lengths. Only the parts that differ are written."""
    *earlier_index, last_index = _index_parts(split, index)
    *earlier_inputs, last_inputs = _inputs_parts(split, lines)
    return replace(
        split.manifest,
        digest=index_digest(index),
        bytes=int(index["bytes"].sum()),
        tally=tally.stored(),
        earlier_index=tuple(earlier_index),
        index=last_index,
        earlier_inputs=tuple(earlier_inputs),
        inputs=last_inputs,
    )


def _index_parts(split: Snapshot, index: Array) -> Iterator[Table]:
    start = 0
    for part in split.manifest.index_parts:
        old = split.read_index(part)
        new = index[start : start + len(old)]
        start += len(old)
        yield part if new.tobytes() == old.tobytes() else save_table(split.root, INDEX_NAME, as_npy(new))


def _inputs_parts(split: Snapshot, lines: list[InputEntry]) -> Iterator[Table]:
    start = 0
    for part in split.manifest.inputs_parts:
        old = list(split.read_inputs([part]))
        new = lines[start : start + len(old)]
        start += len(old)
        if new == old:
            yield part
            continue
        writer = InputsWriter()
        for line in new:
            writer.add(line)
        yield save_table(split.root, INPUTS_NAME, writer.finish())


def _shared_start(first: Sequence[T], second: Sequence[T]) -> tuple[T, ...]:
    return tuple(ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))

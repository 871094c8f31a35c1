"""An open snapshot of a dataset: its manifest, and its tables on first use."""

import os
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from shard_format.arithmetic import Array, from_npy
from shard_format.errors import DatasetError, UsageError
from shard_format.images.files import images_path
from shard_format.io import storage
from shard_format.io.shard_readers import LocalShard, RemoteShard, RowReader, whole_shard
from shard_format.manifest import HOLDOUT, Manifest, Table, check_paths, load_manifest, newest_number
from shard_format.rows.places import Place
from shard_format.saved_tokenizer import MODELS, TokenizerModel, read_tokenizer
from shard_format.tables.attachments import Kind, RecordId, attachments_of_kind, load_ids
from shard_format.tables.inputs import InputEntry, from_table
from shard_format.tables.shards import Shard, decode_index, index_digest, indexed_shard
from shard_format.tally import Count

_cached_ids = lru_cache(maxsize=16)(load_ids)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Rows are numbered through the shards in index order. An append only adds to the end."""

    root: str
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str], snapshot: int | None = None) -> "Snapshot":
        root = storage.locate(path)
        return cls(root, load_manifest(root, snapshot))

    @classmethod
    def newest(cls, root: str) -> "Snapshot | None":
        """Opens the newest snapshot that was committed, if there is one. Whatever changes a dataset starts from it."""
        number = newest_number(root)
        return cls.open(root, number) if number else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles no table and no tokenizer: they are read again on first use."""
        return Snapshot, (self.root, self.manifest)

    def refuse_if_a_corpus(self) -> None:
        if self.manifest.layout.is_a_corpus:
            raise UsageError(
                f"{self.root} is a corpus, which has text and no tokens. Its files are in {self.root}/data. For rows "
                f"to train on, run `tokenmill prepare --input {self.root}`."
            )

    @property
    def main_root(self) -> str:
        """The dataset's folder, which for a held-out split is the one above."""
        return self.root.removesuffix(f"/{HOLDOUT}") if self.manifest.split else self.root

    def main(self) -> "Snapshot":
        """Returns the snapshot that a held-out split was committed with. Any other snapshot is its own."""
        return Snapshot.open(self.main_root, self.manifest.snapshot) if self.manifest.split else self

    def held_out(self) -> "Snapshot | None":
        """Returns the held-out split that was committed with this snapshot, if there is one."""
        return self._held_out

    @cached_property
    def _held_out(self) -> "Snapshot | None":
        return Snapshot(f"{self.root}/{HOLDOUT}", self.manifest.holdout) if self.manifest.holdout else None

    def splits(self) -> list["Snapshot"]:
        """Returns this snapshot, and then its held-out split if there is one."""
        held_out = self.held_out()
        return [self, held_out] if held_out else [self]

    @cached_property
    def index(self) -> Array:
        """The shards, in the order of their rows."""
        index = np.concatenate([self.read_index(part) for part in self.manifest.index_parts])
        listed = int(index["rows"].sum())
        if listed != self.manifest.rows:
            raise DatasetError(
                f"The manifest of {self.root} counts {self.manifest.rows:,} rows, but the index gives {listed:,}."
            )
        return index

    @cached_property
    def inputs(self) -> list[InputEntry]:
        return list(self.read_inputs())

    @cached_property
    def skipped(self) -> Array:
        """The rows that a new run passes over, as a set of `row_sets.py`."""
        return from_npy(self.read_table(self.manifest.skipped)) if self.manifest.skipped else np.empty(0, np.int64)

    @cached_property
    def model(self) -> TokenizerModel:
        """The dataset's tokenizer, to decode with."""
        info = self.manifest.tokenizer
        return MODELS[info.kind](read_tokenizer(self.root, info))

    def read_index(self, part: Table) -> Array:
        """Reads one part of the index, and checks its paths."""
        content = self.read_table(part)
        try:
            index = decode_index(content)
        except (ValueError, EOFError) as error:
            raise DatasetError(f"{self.root}/{part.path} is not an index of shards: {error}") from None
        check_paths((path.decode("latin-1") for path in index["path"].tolist()), f"{self.root}/{part.path}")
        return index

    def read_inputs(self, parts: Iterable[Table] | None = None) -> Iterator[InputEntry]:
        """Yields the lines of the inputs table, or of some of its parts, without holding them."""
        for part in self.manifest.inputs_parts if parts is None else parts:
            yield from from_table(self.read_table(part), InputEntry)

    def lines_of_unit(self, shard: int) -> list[InputEntry]:
        """Returns the lines of the inputs table for the work unit that a shard came from."""
        first = stop = int(self.index["first_piece"][shard])
        while stop < len(self.inputs) and self.inputs[stop].unit == self.inputs[first].unit:
            stop += 1
        return self.inputs[first:stop]

    def units(self) -> Iterator[tuple[int, list[InputEntry]]]:
        """Yields each work unit's lines of the inputs table, with the number of the first."""
        first = 0
        for _, run in groupby(self.inputs, key=lambda line: line.unit):
            lines = list(run)
            yield first, lines
            first += len(lines)

    def extends(self, earlier: "Snapshot") -> bool:
        """Returns whether this starts with an earlier snapshot's rows, but for removals. An undo can break that."""
        start = self.index[: earlier.manifest.shards]
        if index_digest(start) == earlier.manifest.digest:
            return True
        has_removals = any(each.manifest.counts[Count.RECORDS_REMOVED] for each in (self, earlier))
        return has_removals and _blocks_of(start) == _blocks_of(earlier.index)

    def has_been_purged(self) -> bool:
        """Returns whether a purge has rewritten this snapshot's shards since it was opened."""
        return self.manifest.digest in load_manifest(self.root, self.manifest.snapshot).digests_before_purges

    def shards_of(self, first_line: int, block: int | None = None) -> list[int]:
        """Returns the shards of the unit that starts at this line of the inputs table, or that of one block."""
        shards = range(bisect_left(self._first_lines, first_line), bisect_right(self._first_lines, first_line))
        return [shard for shard in shards if block in (None, self.index["block"][shard])]

    @cached_property
    def _first_lines(self) -> list[int]:
        return self.index["first_piece"].tolist()

    def shard_path(self, shard: int) -> str:
        return f"{self.root}/{self.index['path'][shard].decode()}"

    def files_of(self, shard: int) -> list[str]:
        """Returns the paths of a shard, and of its images if the dataset has any."""
        path = self.shard_path(shard)
        return [path, images_path(path)] if self.manifest.layout.images else [path]

    def shard(self, shard: int) -> Shard:
        return indexed_shard(self.index[shard])

    def open_shard(self, shard: int) -> RowReader:
        kind = LocalShard if storage.is_local(self.root) else RemoteShard
        return kind(self.shard_path(shard), self.shard(shard))

    def read_shard(self, shard: int) -> list[bytes]:
        """Returns all of a shard's records, once its checksum has been checked."""
        stored = self.shard(shard)
        with whole_shard(self.shard_path(shard), stored.bytes, stored.sha256) as reader:
            return reader.read_all()

    def input_line(self, shard: int, piece: int) -> InputEntry:
        """Returns the line of the inputs table for a segment's piece."""
        return self.inputs[int(self.index["first_piece"][shard]) + piece]

    def ids(self, shard: int) -> Mapping[Place, RecordId]:
        """Returns the ids of a shard's records. There are none unless the dataset has an id column."""
        entry = self.index[shard]
        first_line = self.inputs[int(entry["first_piece"])]
        return _cached_ids(self.root, tuple(attachments_of_kind(first_line.attachments, Kind.IDS, int(entry["block"]))))

    def read_table(self, table: Table) -> bytes:
        """Reads a table, and checks it against the manifest."""
        path = f"{self.root}/{table.path}"
        content = storage.read_dataset_file(path)
        if zlib.crc32(content) != table.crc32:
            raise DatasetError(f"{path} is damaged: its checksum is not the manifest's.")
        return content


def _blocks_of(index: Array) -> list[tuple[str, int]]:
    return [(indexed_shard(entry).stem, int(entry["rows"])) for entry in index]


def table_for(name: str, content: bytes) -> Table:
    return Table(name, zlib.crc32(content))

"""What the reader can read: a snapshot of a dataset, or synthetic rows."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from shard_format import DatasetError, UsageError, storage
from shard_format.rows import NO_TOKEN, SEGMENT, TOKENS, Array, Chunks, Layout, encode_rows, token_column
from shard_format.snapshot import Snapshot


class RowReader(Protocol):
    def read(self, row: int) -> bytes: ...


@dataclass(frozen=True, eq=False)
class Source:
    name: str  # as the user spelled it
    id: str
    snapshot: int
    digest: str
    rows: int
    tokens: int
    layout: Layout
    stored: Snapshot | None = None  # None for synthetic rows

    @classmethod
    def open(cls, path: str | os.PathLike[str], snapshot: int | None = None) -> Self:
        stored = Snapshot.open(path, snapshot)
        if not storage.is_local(stored.root) and not stored.root.startswith("gs://"):
            raise UsageError(f"ArrayRecord reads local paths and gs://, not {stored.root}. Mount it or copy it.")
        manifest = stored.manifest
        if not manifest.rows:
            raise DatasetError(f"{stored.root} has no rows.")
        facts = manifest.id, manifest.snapshot, manifest.digest, manifest.rows, manifest.tokens, manifest.layout
        return cls(os.fspath(path), *facts, stored)

    @classmethod
    def synthetic(cls, length: int, vocab_size: int, rows: int) -> Self:
        layout = Layout("pretrain", length, None, vocab_size, 0, (token_column(vocab_size),))
        name = f"synthetic-{length}-{vocab_size}-{rows}"
        return cls(name, name, 1, "", rows, rows * length, layout)

    def at(self, snapshot: int | None) -> "Source":
        """Another snapshot of the same dataset; `None` is the newest."""
        if self.stored is None or snapshot == self.snapshot:
            return self
        other = Source.open(self.stored.root, snapshot)
        if other.id != self.id:
            raise DatasetError(f"{self.name} was replaced by another dataset while it was open.")
        return replace(other, name=self.name)

    @property
    def is_remote(self) -> bool:
        return self.stored is not None and not storage.is_local(self.stored.root)

    @cached_property
    def row_bounds(self) -> Array:
        """Shard s holds the rows `row_bounds[s]` to `row_bounds[s + 1]`."""
        return np.append(0, np.cumsum(self.stored.index["rows"] if self.stored else self.rows, dtype=np.int64))

    def locate(self, rows: Array) -> tuple[Array, Array]:
        """The shard of each row, and the row's number in it."""
        shards = np.searchsorted(self.row_bounds, rows, side="right") - 1
        return shards, rows - self.row_bounds[shards]

    def open_shard(self, shard: int) -> RowReader:
        return self.stored.open_shard(shard) if self.stored else _SyntheticRows(self.layout)


class _SyntheticRows:
    """Full rows of one segment, from a small seeded set that is held in memory."""

    def __init__(self, layout: Layout, count: int = 251) -> None:
        tokens = np.random.default_rng(0).integers(layout.vocab_size, size=count * layout.length)
        segments = np.zeros(count, SEGMENT)
        segments["length"], segments["next"] = layout.length, NO_TOKEN
        chunks = Chunks({TOKENS: tokens}, np.arange(count) * layout.length, segments)
        self._records = list(encode_rows(layout, chunks, np.arange(count + 1)))

    def read(self, row: int) -> bytes:
        return self._records[row % len(self._records)]

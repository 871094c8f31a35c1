"""What the reader can read: a snapshot of a dataset, or synthetic rows."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from reader.ordering.numbering import Layer, Numbering, View
from shard_format import DatasetError, UsageError
from shard_format.arithmetic import Array, bounds_of
from shard_format.io import storage
from shard_format.io.shard_readers import RowReader
from shard_format.manifest import Manifest
from shard_format.rows import row_sets
from shard_format.rows.codec import encode_rows
from shard_format.rows.kinds import Task
from shard_format.rows.layout import Layout, token_column
from shard_format.rows.payloads.table import payloads_of
from shard_format.rows.segments import NO_TOKEN, SEGMENT, TOKENS, Chunks
from shard_format.snapshot import Snapshot
from shard_format.tally import Count


@dataclass(frozen=True, eq=False)
class Source:
    name: str  # as the user spelled it
    id: str
    snapshot: int
    digest: str
    stored_rows: int
    layout: Layout
    stored: Snapshot | None = None  # None for synthetic rows
    view: View = View()
    number: int = 0  # its place in mix()
    label: str | None = None  # a mixture's short name for it, in a trainer's metrics

    @classmethod
    def open(cls, path: str | os.PathLike[str], snapshot: int | None = None) -> Self:
        """Reads a dataset's manifest, and gives it as a new run sees it. Its index is read on first use."""
        stored = Snapshot.open(path, snapshot)
        manifest = stored.manifest
        payloads_of(manifest.layout)  # refuses a task or a payload that this release does not know
        stored.refuse_if_a_corpus()
        if not manifest.rows:
            raise DatasetError(f"{stored.root} has no rows.")
        return cls(
            name=os.fspath(path),
            id=manifest.id,
            snapshot=manifest.snapshot,
            digest=manifest.digest,
            stored_rows=manifest.rows,
            layout=manifest.layout,
            stored=stored,
            view=View(
                layers=(Layer(manifest.snapshot, 0),) if manifest.skipped else (),
                tokens_gone=manifest.counts[Count.TOKENS_REMOVED],
                examples_gone=_examples(manifest)[1],
            ),
        )

    @classmethod
    def synthetic(cls, length: int, vocab_size: int, rows: int) -> Self:
        layout = Layout(Task.PRETRAIN.value, length, None, vocab_size, pad_id=0, columns=(token_column(vocab_size),))
        name = f"synthetic-{length}-{vocab_size}-{rows}"
        return cls(name, id=name, snapshot=1, digest="", stored_rows=rows, layout=layout)

    def at(self, snapshot: int | None) -> "Source":
        """Opens another snapshot of the same dataset; `None` is the newest."""
        if self.stored is None or snapshot == self.snapshot:
            return self
        other = Source.open(self.stored.root, snapshot)
        if other.id != self.id:
            raise DatasetError(f"{self.name} was replaced by another dataset while it was open. Open it again.")
        return replace(other, name=self.name, number=self.number, label=self.label)

    def moved_to(self, snapshot: int | None) -> "Source":
        """Opens a later snapshot, as a run sees it that comes from this one."""
        later = self.at(snapshot)
        if later.snapshot < self.snapshot:
            raise UsageError(f"The reader is at snapshot {self.snapshot}, and cannot go back to {snapshot}.")
        if later.stored and not later.stored.extends(self.snapshot_on_disk()):
            raise UsageError(
                f"The reader is at snapshot {self.snapshot} of {self.name}, some of whose rows were undone "
                f"by snapshot {later.snapshot}. Stay on this snapshot, or first restore a state from before those "
                "rows were added."
            )
        if later.stored is None or later.snapshot == self.snapshot:
            return self
        layers, lacking = self.view.layers, self.numbering.lacking(later.stored)
        if not np.array_equal(lacking, row_sets.between(self.stored_rows, later.stored_rows)):
            layers += (Layer(later.snapshot, self.stored_rows),)
        return replace(later, view=replace(later.view if len(lacking) else self.view, layers=layers))

    def snapshot_on_disk(self) -> Snapshot:
        """Returns the stored snapshot, for whatever looks past the rows to where they came from."""
        if self.stored is None:
            raise UsageError("Synthetic rows have no source to trace.")
        return self.stored

    @property
    def manifest(self) -> Manifest:
        return self.snapshot_on_disk().manifest

    @cached_property
    def numbering(self) -> Numbering:
        if self.stored is None:
            return Numbering([row_sets.between(0, self.stored_rows)])
        return Numbering.of(self.view.layers, self.stored)

    @cached_property
    def rows(self) -> int:
        """How many rows the run reads in an epoch."""
        return self.numbering.count

    @cached_property
    def tokens(self) -> int:
        """Those that count in its weight."""
        if self.stored is None:
            return self.stored_rows * self.layout.length
        counts = self.stored.manifest.counts
        return counts[Count.TOKENS] + counts[Count.TOKENS_REMOVED] - self.view.tokens_gone

    @property
    def examples(self) -> int:
        """The documents, chats or pairs that count in its weight."""
        return sum(_examples(self.manifest)) - self.view.examples_gone

    @property
    def is_packed(self) -> bool:
        """Whether a row may hold several examples, now or after an append."""
        if self.stored is None or self.layout.row_kind.roles:
            return False
        setting = self.stored.manifest.row_setting
        return bool(setting("packing") != "none" and setting("max_segments_per_seq") != 1)

    @property
    def trains_answers_only(self) -> bool:
        """For chats."""
        return bool(self.manifest.row_setting("train_on") != "everything")

    @cached_property
    def is_remote(self) -> bool:
        return self.stored is not None and not storage.is_local(self.stored.root)

    @cached_property
    def shard_bounds(self) -> Array:
        """In the run's numbering, where each shard's rows begin, and where the last one's end."""
        return self.numbering.shard_bounds(self._stored_bounds)

    @cached_property
    def _stored_bounds(self) -> Array:
        return bounds_of(self.stored.index["rows"] if self.stored else np.array([self.stored_rows]))

    def locate(self, rows: Array) -> tuple[Array, Array]:
        """Returns the shard of each stored row, and the row's number in it."""
        shards = np.searchsorted(self._stored_bounds, rows, side="right") - 1
        return shards, rows - self._stored_bounds[shards]

    def open_shard(self, shard: int) -> RowReader:
        return self.stored.open_shard(shard) if self.stored else _SyntheticRows(self.layout)


def _examples(manifest: Manifest) -> tuple[int, int]:
    """Counts the documents, chats or pairs that are kept, and those that were removed."""
    kind, counts = manifest.layout.row_kind, manifest.counts
    kept = kind.examples_in(counts[Count.RECORDS_KEPT], counts[Count.SEGMENTS])
    return kept, kind.examples_in(counts[Count.RECORDS_REMOVED], counts[Count.SEGMENTS_REMOVED])


RowAddress = tuple[Source, int, int]  # a source, a shard of it, and a row of that shard


class _SyntheticRows:
    """Full rows of one segment, from a small seeded set that is held in memory."""

    def __init__(self, layout: Layout, count: int = 251) -> None:
        tokens = np.random.default_rng(0).integers(layout.vocab_size, size=count * layout.length)
        segments = np.zeros(count, SEGMENT)
        segments["length"] = layout.length
        segments["next"] = NO_TOKEN
        chunks = Chunks({TOKENS: tokens}, np.arange(count) * layout.length, segments)
        self._records = list(encode_rows(layout, chunks, np.arange(count + 1), {}))

    def read(self, row: int) -> bytes:
        return self._records[row % len(self._records)]

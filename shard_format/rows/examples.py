"""A shard's examples as they were before packing, for whatever reads a dataset as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shard_format.arithmetic import Array, bounds_of, starts_of
from shard_format.manifest import Manifest
from shard_format.rows.codec import decode_chunks, decode_payloads
from shard_format.rows.layout import Layout
from shard_format.rows.payloads.table import as_columns, decoded_payloads, payloads_of
from shard_format.rows.segments import TOKENS, Chunks


@dataclass(frozen=True)
class Unpacked:
    """A shard's segments in the order of the input. A pair's three stay in their own order."""

    chunks: Chunks
    payloads: dict[str, list[bytes]]  # each segment's part, by the payload's name

    @classmethod
    def of(cls, layout: Layout, records: Sequence[bytes]) -> "Unpacked":
        chunks = decode_chunks(layout, records)
        payloads = decode_payloads(layout, records) if payloads_of(layout) else {}
        return cls(chunks, payloads).take(layout.row_kind.in_input_order(chunks.segments))

    def take(self, numbers: Array) -> "Unpacked":
        payloads = {name: [parts[number] for number in numbers.tolist()] for name, parts in self.payloads.items()}
        return Unpacked(self.chunks.take(numbers), payloads)

    def columns(self, layout: Layout) -> list[dict[str, Any]]:
        """Returns each segment's payloads, as they are shown."""
        return as_columns(layout, decoded_payloads(layout, self.payloads), len(self.chunks.segments))

    def column(self, name: str = TOKENS) -> Array:
        """Returns a column's values for all the segments, end to end."""
        return _joined(self.chunks.values[name], self.chunks.starts, self.chunks.segments["length"])

    def documents(self, manifest: Manifest) -> "Unpacked":
        """Joins each document's chunks into one segment. A document never spans shards."""
        segments = self.chunks.segments
        is_later = segments["offset"] > 0
        added = is_later.astype(np.int64) if manifest.row_setting("bos_every_chunk") else 0  # a later chunk's BOS
        starts, lengths = self.chunks.starts + added, segments["length"].astype(np.int64) - added
        firsts = np.flatnonzero(~is_later)
        documents = segments[firsts]
        documents["length"] = np.diff(bounds_of(lengths)[[*firsts.tolist(), len(lengths)]])
        values = {name: _joined(column, starts, lengths) for name, column in self.chunks.values.items()}
        return Unpacked(Chunks(values, starts_of(documents["length"]), documents), self.take(firsts).payloads)


def _joined(values: Array, starts: Array, lengths: Array) -> Array:
    windows = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return np.concatenate([values[:0], *(values[start:stop] for start, stop in windows)])

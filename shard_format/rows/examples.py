"""A shard's examples as they were before packing, for whatever reads a dataset as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shard_format.arithmetic import Array, bounds_of, starts_of
from shard_format.manifest import Manifest
from shard_format.rows.codec import decode_chunks, decode_tail
from shard_format.rows.layout import PARTS, TOKENS, Chunks, Layout


@dataclass(frozen=True)
class Unpacked:
    """A shard's segments in the order of the input. A pair's three stay in their own order."""

    chunks: Chunks
    kept: list[bytes]  # each segment's line, if the dataset has kept values
    completions: list[Array]  # each segment's, if any has one

    @classmethod
    def of(cls, layout: Layout, records: Sequence[bytes]) -> "Unpacked":
        chunks = decode_chunks(layout, records)
        segments = chunks.segments
        parts, pieces = np.divmod(segments["piece"], PARTS)
        by_record = (parts, segments["record"], pieces)
        order = np.lexsort((segments["offset"], *by_record) if layout.row_kind.holds_documents else by_record)
        has_completions = segments["completion"].any()
        has_tails = layout.has_kept_values or has_completions
        tails = [decode_tail(layout, record) for record in records] if has_tails else []
        lines = [line for _, own in tails for line in own]
        completions = []
        if has_completions:
            tokens = np.concatenate([own for own, _ in tails])
            completions = np.split(tokens, bounds_of(segments["completion"])[1:-1])
        return cls(
            chunks.take(order),
            kept=[lines[number] for number in order.tolist()] if lines else [],
            completions=[completions[number] for number in order.tolist()] if completions else [],
        )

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
        kept = [self.kept[first] for first in firsts.tolist()] if self.kept else []
        return Unpacked(Chunks(values, starts_of(documents["length"]), documents), kept, completions=[])


def _joined(values: Array, starts: Array, lengths: Array) -> Array:
    windows = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return np.concatenate([values[:0], *(values[start:stop] for start, stop in windows)])

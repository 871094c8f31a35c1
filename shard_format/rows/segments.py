"""Segments, and the forms that they take in memory: before they are stored, and decoded."""

from dataclasses import dataclass, field

import numpy as np

from shard_format.arithmetic import Array, starts_of

TOKENS = "tokens"
TRAINED = "trained"  # 1 where a token is a training target. A layout without this column trains them all.
NO_TOKEN = 0xFFFFFFFF
NO_LOSS = -100  # as a label of transformers
SEGMENT = np.dtype(
    [
        ("length", "<u4"),
        ("next", "<u4"),  # the token that follows in the same document, or NO_TOKEN
        ("completion", "<u4"),  # tokens of a reference completion, which is a payload
        ("piece", "<u4"),  # which piece of its work unit the segment came from (see `places.py`),
        ("record", "<u8"),  # which record of that piece,
        ("offset", "<u8"),  # and which token of that record
    ]
)


@dataclass(frozen=True)
class Chunks:
    """Segments before they are stored, as windows on flat columns.

    Segment i is `values[name][starts[i]:][:length]`.
    """

    values: dict[str, Array]
    starts: Array
    segments: Array
    parts: dict[str, list[bytes]] = field(default_factory=dict)  # of the payloads in which a record's segments differ

    def take(self, indices: Array) -> "Chunks":
        """Returns these segments in this order. The columns are shared, not copied."""
        parts = {name: [own[number] for number in indices.tolist()] for name, own in self.parts.items()}
        return Chunks(self.values, self.starts[indices], self.segments[indices], parts)

    def count(self, flags: Array, first: int = 0) -> int:
        """Counts the flags of a column that are set inside the segments, from the `first` token of each."""
        is_filled = self.segments["length"] > first
        starts = self.starts[is_filled]
        edges = np.sort(np.concatenate([starts + first, starts + self.segments["length"][is_filled]]))
        stretches = np.diff(edges, prepend=0, append=len(flags))  # outside a segment and inside one, by turns
        is_inside = (np.arange(len(stretches)) % 2 == 1).repeat(stretches)
        return int(np.count_nonzero(np.logical_and(flags, is_inside)))


@dataclass(frozen=True)
class Rows:
    """Decoded rows. `values` are `[rows, capacity, ...]`, padded; `segments` run through the rows in order."""

    values: dict[str, Array]
    lengths: Array
    segment_counts: Array
    segments: Array
    payloads: dict[str, list[bytes]]  # each segment's part, by the payload's name

    def segment_rows(self) -> Array:
        """Returns the row that each segment is in."""
        return np.repeat(np.arange(len(self.lengths)), self.segment_counts)

    def by_row(self, values: Array) -> Array:
        """Adds up a value of each segment."""
        return np.bincount(self.segment_rows(), values, len(self.lengths))

    def by_token(self, values: Array) -> Array:
        """Gives each token its segment's value, and padding 0."""
        is_filled = np.arange(self.values[TOKENS].shape[1]) < self.lengths[:, None]
        spread = np.zeros(is_filled.shape, values.dtype)
        spread[is_filled] = values.repeat(self.segments["length"])
        return spread

    def segment_starts(self) -> Array:
        """Returns where each segment starts in its row."""
        starts_overall = starts_of(self.segments["length"])
        row_starts = np.repeat(starts_of(self.lengths), self.segment_counts)
        starts: Array = starts_overall - row_starts
        return starts

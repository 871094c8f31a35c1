"""The row codec: one training row to one record, and many records to padded arrays.

A record is, in little-endian order:

    uint32 segments, uint32 tokens | a SEGMENT for each | each column's values | the completions' tokens
"""

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

TOKENS = "tokens"
TRAINED = "trained"  # 1 where a token is a training target. A layout without this column trains them all.
NO_TOKEN = 0xFFFFFFFF
SEGMENT = np.dtype(
    [
        ("length", "<u4"),
        ("next", "<u4"),  # the token that follows in the same document, or NO_TOKEN
        ("completion", "<u4"),  # tokens of a reference completion, stored after the columns
        ("piece", "<u4"),  # which piece of its work unit the segment came from,
        ("record", "<u8"),  # which record of that piece,
        ("offset", "<u8"),  # and which token of that record
    ]
)
RECORD_BITS = 44
_HEADER = struct.Struct("<II")


@dataclass(frozen=True)
class Column:
    """A value that each token has."""

    name: str
    dtype: str
    shape: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    """What the rows of a dataset hold. The first column is the tokens."""

    task: str
    length: int
    prompt_length: int | None
    vocab_size: int
    pad_id: int
    columns: tuple[Column, ...]

    @property
    def capacity(self) -> int:
        """The most tokens in a row. A DPO row holds the prompt once and both answers."""
        return 2 * self.length - (self.prompt_length or 0) if self.task == "dpo" else self.length

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Layout":
        columns = tuple(Column(c["name"], c["dtype"], tuple(c["shape"])) for c in fields["columns"])
        return cls(**{**fields, "columns": columns})


def distinct_records(segments: Array) -> Array:
    """The records that segments came from: one `piece << RECORD_BITS | record` for each."""
    return np.unique(segments["piece"].astype(np.int64) << RECORD_BITS | segments["record"].astype(np.int64))


def token_column(vocab_size: int) -> Column:
    return Column(TOKENS, "<u2" if vocab_size <= 1 << 16 else "<u4")


@dataclass(frozen=True)
class Chunks:
    """Segments as windows on flat columns.

    Segment i is `values[name][starts[i]:][:length]`, and its completion is the tokens right after it.
    """

    values: dict[str, Array]
    starts: Array
    segments: Array

    def take(self, indices: Array) -> "Chunks":
        return Chunks(self.values, self.starts[indices], self.segments[indices])


@dataclass(frozen=True)
class Rows:
    """Decoded rows. `values` are `[rows, capacity, ...]`, padded; `segments` run through the rows in order."""

    values: dict[str, Array]
    lengths: Array
    segment_counts: Array
    segments: Array
    completions: list[memoryview]

    def segment_rows(self) -> Array:
        return np.repeat(np.arange(len(self.lengths)), self.segment_counts)

    def segment_starts(self) -> Array:
        """Where each segment starts in its row."""
        lengths = self.segments["length"].astype(np.int64)
        return np.cumsum(lengths) - lengths - np.repeat(np.cumsum(self.lengths) - self.lengths, self.segment_counts)


def encode_rows(layout: Layout, chunks: Chunks, bounds: Array) -> Iterator[bytes]:
    """Row r holds the segments `bounds[r]` to `bounds[r + 1]`."""
    columns = [(_bytes(chunks.values[c.name].astype(c.dtype, copy=False)), c.width) for c in layout.columns]
    table = _bytes(chunks.segments)
    stops = chunks.starts + chunks.segments["length"]
    windows = list(zip(chunks.starts.tolist(), stops.tolist(), strict=True))
    completions = chunks.segments["completion"]
    tails = list(zip(stops.tolist(), (stops + completions).tolist(), strict=True)) if completions.any() else []
    sizes = np.diff(np.append(0, np.cumsum(chunks.segments["length"], dtype=np.int64))[bounds]).tolist()
    tokens, token_width = columns[0]
    for size, (first, last) in zip(sizes, pairwise(bounds.tolist()), strict=True):
        parts = [_HEADER.pack(last - first, size), table[first * SEGMENT.itemsize : last * SEGMENT.itemsize]]
        for data, width in columns:
            parts += [data[start * width : stop * width] for start, stop in windows[first:last]]
        parts += [tokens[start * token_width : stop * token_width] for start, stop in tails[first:last]]
        yield b"".join(parts)  # type: ignore[arg-type]


EMPTY_ROW = _HEADER.pack(0, 0)


def decode_rows(layout: Layout, records: Sequence[bytes]) -> Rows:
    """Raises `ValueError` if a record's size does not agree with its header."""
    views = [memoryview(record) for record in records]
    headers = np.frombuffer(b"".join([view[: _HEADER.size] for view in views]), "<u4")
    counts, lengths = headers.reshape(len(views), 2).astype(np.int64).T
    if (lengths > layout.capacity).any():
        raise ValueError(f"a row is longer than {layout.capacity} tokens")
    at = _HEADER.size + counts * SEGMENT.itemsize
    table = b"".join([view[_HEADER.size : stop] for view, stop in zip(views, at.tolist(), strict=True)])
    values = {}
    for column in layout.columns:
        fill = layout.pad_id if column.name == TOKENS else 0
        padding = _bytes(np.full((layout.capacity, *column.shape), fill, column.dtype))
        stops = at + lengths * column.width
        parts: list[memoryview] = []
        for view, start, stop in zip(views, at.tolist(), stops.tolist(), strict=True):
            parts += (view[start:stop], padding[stop - start :])
        flat = np.frombuffer(b"".join(parts), column.dtype)
        values[column.name] = flat.reshape(len(views), layout.capacity, *column.shape)
        at = stops
    completions = [view[start:] for view, start in zip(views, at.tolist(), strict=True)]
    return Rows(values, lengths, counts, np.frombuffer(table, SEGMENT), completions)


def _bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data

"""The row codec: one training row to one record, and many records to padded arrays.

A record is, in little-endian order:

    uint32 segments, uint32 tokens | a SEGMENT for each | each column's values | each payload's parts
"""

import struct
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, pairwise

import numpy as np
from numpy.typing import DTypeLike

from shard_format.arithmetic import Array, bounds_of, starts_of
from shard_format.rows.layout import Column, Layout
from shard_format.rows.payloads.images import IMAGES
from shard_format.rows.payloads.table import payloads_of
from shard_format.rows.places import Place, places_in
from shard_format.rows.segments import SEGMENT, TOKENS, Chunks, Rows

_HEADER = struct.Struct("<II")
EMPTY_ROW = _HEADER.pack(0, 0)

Parts = Mapping[str, Mapping[Place, bytes]]  # each record's, by the payload's name


def parts_of(name: str, chunks: Chunks, payloads: Parts) -> list[bytes]:
    """Returns each segment's part of a payload."""
    if name in chunks.parts:
        return chunks.parts[name]
    return [payloads[name][place] for place in places_in(chunks.segments)]


def encode_rows(layout: Layout, chunks: Chunks, bounds: Array, payloads: Parts) -> Iterator[bytes]:
    """Yields a record for each row. Row r holds the segments `bounds[r]` to `bounds[r + 1]`."""
    by_segment = [parts_of(each.name, chunks, payloads) for each in payloads_of(layout)]
    columns = [(_bytes(chunks.values[each.name], each.dtype), each.width) for each in layout.columns]
    table = _bytes(chunks.segments, SEGMENT)
    windows = list(zip(chunks.starts.tolist(), (chunks.starts + chunks.segments["length"]).tolist(), strict=True))
    tokens_before_row = bounds_of(chunks.segments["length"])[bounds]
    row_lengths = np.diff(tokens_before_row).tolist()

    for row_length, (first, last) in zip(row_lengths, pairwise(bounds.tolist()), strict=True):
        parts: list[bytes | memoryview] = [_HEADER.pack(last - first, row_length)]
        parts.append(table[first * SEGMENT.itemsize : last * SEGMENT.itemsize])
        for data, width in columns:
            parts += [data[start * width : stop * width] for start, stop in windows[first:last]]
        for own in by_segment:
            parts += own[first:last]
        yield b"".join(parts)


def decode_rows(layout: Layout, records: Sequence[bytes]) -> Rows:
    """Returns the records as padded arrays. Raises `ValueError` if a record's size disagrees with its header."""
    # Slices of bytes, though they copy: a memoryview for each would keep the garbage collector busy.
    headers = np.frombuffer(b"".join([record[: _HEADER.size] for record in records]), "<u4")
    counts, lengths = headers.reshape(len(records), 2).astype(np.int64).T
    capacity = layout.capacity or int(lengths.max(initial=0))
    if (lengths > capacity).any():
        raise ValueError(f"a row is longer than {capacity} tokens")

    starts = _HEADER.size + counts * SEGMENT.itemsize
    table = b"".join([record[_HEADER.size : stop] for record, stop in zip(records, starts.tolist(), strict=True)])
    values = {}
    for column in layout.columns:
        stops = starts + lengths * column.width
        values[column.name] = _padded_column(layout, column, capacity, records, starts, stops)
        starts = stops
    segments = np.frombuffer(table, SEGMENT)
    tails = [record[start:] for record, start in zip(records, starts.tolist(), strict=True)]
    return Rows(values, lengths, counts, segments, _split(layout, tails, segments, counts))


def decode_payloads(layout: Layout, records: Sequence[bytes]) -> dict[str, list[bytes]]:
    """Returns what `Rows.payloads` has, with no column decoded."""
    headers = [_HEADER.unpack_from(record) for record in records]
    width = sum(column.width for column in layout.columns)
    starts = (_HEADER.size + count * SEGMENT.itemsize + length * width for count, length in headers)
    tails = [record[start:] for record, start in zip(records, starts, strict=True)]
    segments = np.frombuffer(b"".join([decode_segments(record).tobytes() for record in records]), SEGMENT)
    return _split(layout, tails, segments, np.array([count for count, _ in headers], np.int64))


def _split(layout: Layout, tails: list[bytes], segments: Array, counts: Array) -> dict[str, list[bytes]]:
    parts = {}
    for payload in payloads_of(layout):
        parts[payload.name], tails = payload.split(tails, segments, counts)
    if any(tails):
        raise ValueError("its size does not fit its header")
    return parts


def decode_chunks(layout: Layout, records: Sequence[bytes]) -> Chunks:
    """Returns the records' segments end to end, with no padding, and no payload but their images."""
    tables = []
    parts: dict[str, list[memoryview]] = {column.name: [] for column in layout.columns}
    for record in [memoryview(each) for each in records]:
        segment_count, length = _HEADER.unpack_from(record)
        start = _HEADER.size + segment_count * SEGMENT.itemsize
        tables.append(record[_HEADER.size : start])
        for column in layout.columns:
            parts[column.name].append(record[start : start + length * column.width])
            start += length * column.width
    segments = np.frombuffer(b"".join(tables), SEGMENT)
    values = {
        column.name: np.frombuffer(b"".join(parts[column.name]), column.dtype).reshape(-1, *column.shape)
        for column in layout.columns
    }
    images = {IMAGES: decode_payloads(layout, records)[IMAGES]} if layout.images else {}
    return Chunks(values, starts_of(segments["length"]), segments, images)


def segment_counts(records: Sequence[bytes]) -> list[int]:
    return [_HEADER.unpack_from(record)[0] for record in records]


def decode_segments(record: bytes) -> Array:
    count, _ = _HEADER.unpack_from(record)
    return np.frombuffer(record, SEGMENT, count, _HEADER.size)


def without_segments(layout: Layout, record: bytes, removed: Container[Place]) -> bytes:
    """Returns a row without the segments of these records. The others close up."""
    _, length = _HEADER.unpack_from(record)
    segments = decode_segments(record)
    is_kept = np.array([place not in removed for place in places_in(segments)], bool)
    if is_kept.all():
        return record
    parts = [_HEADER.pack(is_kept.sum(), segments["length"][is_kept].sum()), segments[is_kept].tobytes()]
    start = _HEADER.size + segments.nbytes
    for column in layout.columns:
        values = np.frombuffer(record, f"V{column.width}", length, start)
        parts.append(values[is_kept.repeat(segments["length"])].tobytes())
        start += values.nbytes
    for own in decode_payloads(layout, [record]).values():
        parts += compress(own, is_kept)
    return b"".join(parts)


def with_parts(layout: Layout, record: bytes, name: str, change: Callable[[list[bytes]], Iterable[bytes]]) -> bytes:
    """Returns a row with other parts of one payload."""
    payloads = decode_payloads(layout, [record])
    head = record[: len(record) - sum(len(part) for own in payloads.values() for part in own)]
    payloads[name] = list(change(payloads[name]))
    return b"".join([head, *chain.from_iterable(payloads.values())])


def _padded_column(
    layout: Layout, column: Column, capacity: int, records: Sequence[bytes], starts: Array, stops: Array
) -> Array:
    """Joins one column of every record, each followed by its padding."""
    row_shape = (capacity, *column.shape)
    fill = layout.pad_id if column.name == TOKENS else 0
    padding = np.full(row_shape, fill, column.dtype).tobytes()
    parts: list[bytes] = []
    for record, start, stop in zip(records, starts.tolist(), stops.tolist(), strict=True):
        parts += (record[start:stop], padding[stop - start :])
    return np.frombuffer(b"".join(parts), column.dtype).reshape(len(records), *row_shape)


def _bytes(array: Array, dtype: DTypeLike) -> memoryview:
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data

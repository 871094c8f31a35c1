"""The row codec: one training row to one record, and many records to padded arrays.

A record is, in little-endian order:

    uint32 segments, uint32 tokens | a SEGMENT for each | each column's values | the completions' tokens | kept values
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress, pairwise

import numpy as np

from shard_format.arithmetic import Array, bounds_of, starts_of
from shard_format.rows.layout import SEGMENT, TOKENS, Chunks, Column, Layout, Rows
from shard_format.tables.attachments import Place

_HEADER = struct.Struct("<II")
EMPTY_ROW = _HEADER.pack(0, 0)


def encode_rows(
    layout: Layout, chunks: Chunks, bounds: Array, kept: Mapping[Place, bytes] | None = None
) -> Iterator[bytes]:
    """Yields a record for each row. Row r holds the segments `bounds[r]` to `bounds[r + 1]`.

    `kept` has the line of kept values for each record.
    """
    kept_lines = [kept[place] for place in chunks.segments[["piece", "record"]].tolist()] if kept else []
    columns = [(_column_bytes(chunks, column), column.width) for column in layout.columns]
    tokens, token_width = columns[0]
    table = _bytes(chunks.segments)
    stops = chunks.starts + chunks.segments["length"]
    windows = _pairs(chunks.starts, stops)
    completion_lengths = chunks.segments["completion"]
    completions = _pairs(stops, stops + completion_lengths) if completion_lengths.any() else []
    tokens_before_row = bounds_of(chunks.segments["length"])[bounds]
    row_lengths = np.diff(tokens_before_row).tolist()

    for row_length, (first, last) in zip(row_lengths, pairwise(bounds.tolist()), strict=True):
        parts: list[bytes | memoryview] = [_HEADER.pack(last - first, row_length)]
        parts.append(table[first * SEGMENT.itemsize : last * SEGMENT.itemsize])
        for data, width in columns:
            parts += [data[start * width : stop * width] for start, stop in windows[first:last]]
        parts += [tokens[start * token_width : stop * token_width] for start, stop in completions[first:last]]
        parts += kept_lines[first:last]
        yield b"".join(parts)


def decode_rows(layout: Layout, records: Sequence[bytes]) -> Rows:
    """Returns the records as padded arrays. Raises `ValueError` if a record's size disagrees with its header."""
    # Slices of bytes, though they copy: a memoryview for each would keep the garbage collector busy.
    headers = np.frombuffer(b"".join([record[: _HEADER.size] for record in records]), "<u4")
    counts, lengths = headers.reshape(len(records), 2).astype(np.int64).T
    if (lengths > layout.capacity).any():
        raise ValueError(f"a row is longer than {layout.capacity} tokens")

    starts = _HEADER.size + counts * SEGMENT.itemsize
    table = b"".join([record[_HEADER.size : stop] for record, stop in zip(records, starts.tolist(), strict=True)])
    values = {}
    for column in layout.columns:
        stops = starts + lengths * column.width
        values[column.name] = _padded_column(layout, column, records, starts, stops)
        starts = stops
    segments = np.frombuffer(table, SEGMENT)
    rests = [record[start:] for record, start in zip(records, starts.tolist(), strict=True)]
    if not layout.has_kept_values:
        return Rows(values, lengths, counts, segments, completions=rests)
    sizes = np.diff(bounds_of(segments["completion"])[bounds_of(counts)]) * layout.columns[0].width
    completions = [rest[:size] for rest, size in zip(rests, sizes.tolist(), strict=True)]
    kept = [rest[size:] for rest, size in zip(rests, sizes.tolist(), strict=True)]
    return Rows(values, lengths, counts, segments, completions, kept)


def decode_chunks(layout: Layout, records: Sequence[bytes]) -> Chunks:
    """Returns the records' segments end to end, with no padding and no completions."""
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
    return Chunks(values, starts_of(segments["length"]), segments)


def segment_counts(records: Sequence[bytes]) -> list[int]:
    return [_HEADER.unpack_from(record)[0] for record in records]


def decode_segments(record: bytes) -> Array:
    count, _ = _HEADER.unpack_from(record)
    return np.frombuffer(record, SEGMENT, count, _HEADER.size)


def decode_tail(layout: Layout, record: bytes) -> tuple[Array, list[bytes]]:
    """Returns what follows a row's columns: its completions' tokens, and each segment's line of kept values."""
    _, length = _HEADER.unpack_from(record)
    segments = decode_segments(record)
    start = _HEADER.size + segments.nbytes + length * sum(column.width for column in layout.columns)
    completions = np.frombuffer(record, layout.columns[0].dtype, segments["completion"].sum(), start)
    return completions, record[start + completions.nbytes :].splitlines(keepends=True)


def without_segments(layout: Layout, record: bytes, is_removed: Callable[[int, int], bool]) -> bytes:
    """Returns a row without the segments whose `piece` and `record` pass the test. The others close up."""
    _, length = _HEADER.unpack_from(record)
    segments = decode_segments(record)
    is_kept = np.array([not is_removed(*place) for place in segments[["piece", "record"]].tolist()], bool)
    if is_kept.all():
        return record
    parts = [_HEADER.pack(is_kept.sum(), segments["length"][is_kept].sum()), segments[is_kept].tobytes()]
    start = _HEADER.size + segments.nbytes
    for column in layout.columns:
        values = np.frombuffer(record, f"V{column.width}", length, start)
        parts.append(values[is_kept.repeat(segments["length"])].tobytes())
        start += values.nbytes
    completions, lines = decode_tail(layout, record)
    parts.append(completions[is_kept.repeat(segments["completion"])].tobytes())
    return b"".join([*parts, *compress(lines, is_kept)])


def _padded_column(layout: Layout, column: Column, records: Sequence[bytes], starts: Array, stops: Array) -> Array:
    """Joins one column of every record, each followed by its padding."""
    row_shape = (layout.capacity, *column.shape)
    fill = layout.pad_id if column.name == TOKENS else 0
    padding = np.full(row_shape, fill, column.dtype).tobytes()
    parts: list[bytes] = []
    for record, start, stop in zip(records, starts.tolist(), stops.tolist(), strict=True):
        parts += (record[start:stop], padding[stop - start :])
    return np.frombuffer(b"".join(parts), column.dtype).reshape(len(records), *row_shape)


def _pairs(starts: Array, stops: Array) -> list[tuple[int, int]]:
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def _column_bytes(chunks: Chunks, column: Column) -> memoryview:
    return _bytes(chunks.values[column.name].astype(column.dtype, copy=False))


def _bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data

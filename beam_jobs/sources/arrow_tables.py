"""Parquet, and Arrow files and streams."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from beam_jobs.sources.lines import even_ranges
from beam_jobs.sources.reading import BadRecord, Reading, Records, bad_encoding, too_large
from beam_jobs.sources.streams import open_bytes, open_stored
from shard_format import DataError
from shard_format.inputs import Piece

_BATCH_ROWS = 256
_BATCH_BYTES = 1 << 23


def parquet_ranges(piece: Piece, reading: Reading, target: int) -> list[tuple[int, int, int]]:
    with open_stored(piece) as file:
        metadata = pq.read_metadata(file)
    groups = metadata.num_row_groups
    return even_ranges(groups, sum(metadata.row_group(g).total_byte_size for g in range(groups)), target)


def read_parquet(piece: Piece, reading: Reading) -> Records:
    limit = reading.recipe.max_record_bytes
    with open_stored(piece) as file:
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        columns = _columns(table.schema_arrow.names, reading)
        position = sum(table.metadata.row_group(g).num_rows for g in range(piece.start))
        for number in range(piece.start, table.num_row_groups if piece.stop is None else piece.stop):
            group = table.metadata.row_group(number)
            chunks = map(group.column, range(group.num_columns))
            size = sum(c.total_uncompressed_size for c in chunks if c.path_in_schema.startswith(tuple(columns)))
            row_bytes = size // max(1, group.num_rows) + 1
            if row_bytes > limit:  # refused before a page is expanded
                raise DataError(f"record {position + 1}: {too_large(limit).cause}. {too_large(limit).remedy}.")
            rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes))
            yield from _records(table.iter_batches(rows, [number], columns, use_threads=False), position)
            position += group.num_rows


def read_arrow(piece: Piece, reading: Reading) -> Records:
    with open_bytes(piece) as file:
        if file.peek(6).startswith(b"ARROW1"):
            table = pa.ipc.open_file(file)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = table = pa.ipc.open_stream(file)
        columns = _columns(table.schema.names, reading)
        slices = (
            batch.select(columns).slice(start, _BATCH_ROWS)
            for batch in batches
            for start in range(0, len(batch), _BATCH_ROWS)
        )
        yield from _records(slices, 0)


def _columns(names: list[str], reading: Reading) -> list[str]:
    """If a wanted column is absent, all are read, so that the error can say which there are."""
    wanted = reading.wanted(names)
    tops = {column.partition(".")[0] for column in reading.columns}
    return wanted if reading.only_these and len(wanted) >= len(tops) else names


def _records(batches: Iterable[pa.RecordBatch], position: int) -> Records:
    for batch in batches:
        try:
            records = batch.to_pylist()
        except (UnicodeDecodeError, OverflowError):
            records = [_one(batch, row) for row in range(len(batch))]
        nested = [field.name for field in batch.schema if "struct<" in str(field.type)]
        for record in records:
            for name in nested if isinstance(record, dict) else ():
                record[name] = _without_nulls(record[name])
            yield position, record
            position += 1


def _one(batch: pa.RecordBatch, row: int) -> Any:
    try:
        return batch.slice(row, 1).to_pylist()[0]
    except UnicodeDecodeError as error:
        return bad_encoding(f"byte {error.start + 1} of a cell is not UTF-8")
    except OverflowError as error:
        return BadRecord("a cell is out of range", str(error))


def _without_nulls(value: Any) -> Any:
    """A struct column gives every object the keys of all the others, as nulls. They must not reach a prompt."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

"""Parquet, and Arrow files and streams.

Hugging Face's `Json` type is parsed. A Parquet row group whose average row is over the size limit is refused unread.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from beam_jobs.bad_records import BadRecord, bad_encoding, too_large
from beam_jobs.corpus.columns import MEASURES_KEY, OTHER_COLUMNS, whole_record
from beam_jobs.document import LANGUAGE, LANGUAGE_SCORE
from beam_jobs.sources.io.joined_files import PADDING, may_not_be_joined, skip_padding
from beam_jobs.sources.io.streams import open_bytes, open_stored
from beam_jobs.sources.marked_records import columns_with_marks
from beam_jobs.sources.reading import Range, Reading, Records, even_ranges
from shard_format import DataError
from shard_format.reasons import Rejection
from shard_format.tables.inputs import Piece

_BATCH_ROWS = 256
_BATCH_BYTES = 1 << 23
_JSON = "arrow.json"  # the extension type that holds Hugging Face's `Json`
_NOT_PLAIN = ("struct<", "binary", _JSON)
_PARQUET_MARK, _ARROW_MARK = b"PAR1", b"ARROW1"
_BYTES_AT_ONCE = 1 << 20
_OVERLAP = 1 << 12
_ALWAYS_OF_A_CORPUS = (LANGUAGE, LANGUAGE_SCORE, OTHER_COLUMNS)


def parquet_ranges(piece: Piece, reading: Reading, target: int) -> list[Range]:
    """Cuts a file into ranges of row groups."""
    with open_stored(piece) as file:
        metadata = pq.read_metadata(file)
    sizes = [metadata.row_group(number).total_byte_size for number in range(metadata.num_row_groups)]
    return even_ranges(len(sizes), sum(sizes), target)


def read_parquet(piece: Piece, reading: Reading) -> Records:
    with open_stored(piece) as file:
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        if piece.start == 0:
            _refuse_joined(file, _PARQUET_MARK, piece.size - _accounted_bytes(table.metadata))
        columns = _columns_to_read(table.schema_arrow, reading)
        measures = (table.schema_arrow.metadata or {}).get(MEASURES_KEY)
        if measures is not None:  # a corpus's, whose measures need not be named as unread
            columns = [name for name in table.schema_arrow.names if name in (*columns, *_ALWAYS_OF_A_CORPUS)]
        known = {*columns, *(measures or b"").decode().split()}
        unread = [name for name in table.schema_arrow.names if name not in known]
        position = sum(table.metadata.row_group(number).num_rows for number in range(piece.start))
        stop = table.num_row_groups if piece.stop is None else piece.stop
        for number in range(piece.start, stop):
            group = table.metadata.row_group(number)
            row_bytes = _mean_row_bytes(group, columns)
            if row_bytes > reading.max_record_bytes:  # refused before a page is expanded
                bad = too_large(reading.max_record_bytes)
                raise DataError(f"record {position + 1}: {bad.cause}. {bad.remedy}.")
            batch_rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes))
            end = position + group.num_rows
            for batch in table.iter_batches(batch_rows, [number], columns, use_threads=False):
                records = _records(batch, position, unread)
                yield from records if measures is None else _of_a_corpus(records)
                position += len(batch)
            if position != end or (number == table.num_row_groups - 1 and end < table.metadata.num_rows):
                raise EOFError("it has fewer rows than its footer says")


def _of_a_corpus(records: Records) -> Records:
    return ((position, whole_record(each) if isinstance(each, dict) else each) for position, each in records)


def _mean_row_bytes(group: Any, columns: list[str]) -> int:
    """Returns the size of these columns in a row group's average row, once expanded."""
    chunks = [group.column(number) for number in range(group.num_columns)]
    size = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema.startswith(tuple(columns)))
    return int(size // max(1, group.num_rows) + 1)


def _accounted_bytes(metadata: Any) -> int:
    """Returns the size of a Parquet file but for its indexes and filters."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = sum(group.column(number).total_compressed_size for group in groups for number in range(group.num_columns))
    return int(chunks + metadata.serialized_size + 3 * len(_PARQUET_MARK))


def _refuse_joined(file: Any, mark: bytes, unaccounted: int) -> None:
    """The footer of joined files is the last one's, whose offsets then lead into the first.

    The last file starts no later than there are bytes that this footer does not account for.
    """
    seam = re.compile(b"...\0%s[%s]*%s" % (mark, PADDING, mark), re.DOTALL)  # a footer's length, its end, and a start
    for start in range(0, unaccounted, _BYTES_AT_ONCE):
        file.seek(start)
        if seam.search(file.read(min(_BYTES_AT_ONCE, unaccounted - start) + _OVERLAP)):
            raise may_not_be_joined()


def read_arrow(piece: Piece, reading: Reading) -> Records:
    position = 0
    with open_bytes(piece) as file:
        try:
            for batch in _file_batches(file) if file.peek(1).startswith(_ARROW_MARK) else _stream_batches(file):
                columns = _columns_to_read(batch.schema, reading)
                unread = [name for name in batch.schema.names if name not in columns]
                _validate(wanted := batch.select(columns))
                for start in range(0, len(batch), _BATCH_ROWS):
                    yield from _records(wanted.slice(start, _BATCH_ROWS), position + start, unread)
                position += len(batch)
        except (MemoryError, OverflowError):
            raise OSError("a batch says that it is larger than the memory") from None


def _validate(batch: pa.RecordBatch) -> None:
    """Arrow has no checksums, and a damaged offset would crash the process. A bad byte costs only its record."""
    for column in batch.columns:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):
                raise


def _file_batches(file: Any) -> Iterator[pa.RecordBatch]:
    table = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
    end = 0
    for number in range(table.num_record_batches):
        yield table.get_batch(number)
        end = max(end, file.tell())
    _refuse_joined(file, _ARROW_MARK, file.seek(0, os.SEEK_END) - end)


def _stream_batches(file: Any) -> Iterator[pa.RecordBatch]:
    """Streams may have been joined."""
    yield from pa.ipc.open_stream(file)
    while skip_padding(file):
        yield from pa.ipc.open_stream(file)


def _columns_to_read(schema: Any, reading: Reading) -> list[str]:
    """Returns the wanted columns. If one is absent, all are read, so that the error can say which there are."""
    names: list[str] = schema.names
    found = reading.wanted(names)
    outermost = {column.partition(".")[0] for column in reading.wanted_columns}
    if reading.reads_only_wanted and len(found) >= len(outermost):
        optional = {name.casefold() for each in reading.optional_columns for name in (each, each.partition(".")[0])}
        found += columns_with_marks({each.name: getattr(each.type, "names", ()) for each in schema})
        return [name for name in names if name in found or name.casefold() in optional]
    return names


def _records(batch: pa.RecordBatch, first: int, unread: list[str]) -> Records:
    """Yields the rows as records, numbered from `first`. An unread column is there as null, so that it is named."""
    try:
        records = batch.to_pylist()
    except (UnicodeDecodeError, OverflowError):
        records = [_one_record(batch, row) for row in range(len(batch))]
    placeholders = dict.fromkeys(unread)
    nested = [field for field in batch.schema if any(word in str(field.type) for word in _NOT_PLAIN)]
    for position, record in enumerate(records, first):
        if placeholders and isinstance(record, dict):
            record |= placeholders
        yield position, _as_from_json(record, nested) if nested and isinstance(record, dict) else record


def _one_record(batch: pa.RecordBatch, row: int) -> Any:
    """Converts one row alone, so that a bad cell costs only its own record."""
    try:
        return batch.slice(row, 1).to_pylist()[0]
    except UnicodeDecodeError as error:
        return bad_encoding(f"byte {error.start + 1} of a cell is not UTF-8")
    except OverflowError as error:
        return BadRecord(Rejection.CELL_OUT_OF_RANGE, str(error))


def _as_from_json(record: dict[str, Any], nested: list[pa.Field]) -> Any:
    try:
        return record | {field.name: _plain(record[field.name], field.type) for field in nested}
    except (ValueError, RecursionError) as error:
        return BadRecord(Rejection.BAD_JSON_FIELD, str(error))


def _plain(value: Any, kind: pa.DataType) -> Any:
    """Parses cells of the JSON type, and removes null keys: a struct gives every object the keys of all the others.

    Impala and older writers store text as binary, so a binary cell stays bytes only if it is not UTF-8.
    """
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    if isinstance(value, str) and getattr(kind, "extension_name", None) == _JSON:
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _plain(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(item, kind.value_type) for item in value]
    return value

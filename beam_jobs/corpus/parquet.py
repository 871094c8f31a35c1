"""A corpus's rows as a Parquet file, and back. The footer says where each document came from in its work unit."""

import base64
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import cramjam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_jobs.corpus.columns import DATE, MEASURES_KEY, NAIVE_TIME, OTHER_COLUMNS, TEXT, UTC_TIME, Fields, Type
from beam_jobs.corpus.rows import COLUMNS, LAYOUT, cells_of, chunks_of
from shard_format.arithmetic import Array, as_npy, bounds_of, from_npy
from shard_format.rows.codec import decode_chunks, encode_rows, segment_counts
from shard_format.rows.payloads.corpus_columns import Cells
from shard_format.rows.places import places_in
from shard_format.rows.segments import TOKENS
from shard_format.rules import Rules

_PLACES_KEY = b"tokenmill.places"
_PLACE = [("is_kept", "?"), ("piece", "<u4"), ("record", "<u8")]  # for each row, as a removed document leaves its own
_ROW_GROUP_BYTES = 8 << 20
_TIMES = {NAIVE_TIME: pa.timestamp("us"), UTC_TIME: pa.timestamp("us", "UTC"), DATE: pa.date32()}


def as_parquet(rows: Sequence[bytes], rules: Rules) -> bytes:
    chunks, fields = decode_chunks(LAYOUT, rows), _with_the_rest(rules.corpus_columns)
    bounds = bounds_of(chunks.segments["length"].astype(np.int64))
    buffers = (pa.py_buffer(bounds.astype(np.int32)), pa.py_buffer(chunks.values[TOKENS]))
    columns = {TEXT: pa.StringArray.from_buffers(len(chunks.segments), *buffers)}
    lines = [cells.values for cells in cells_of(rows)]
    for number, (name, kind) in enumerate(fields):
        values = [line[number] for line in lines]
        columns[name] = pa.array(values, _arrow_type(kind, times={})).cast(_arrow_type(kind, _TIMES))
    table = pa.table(columns, metadata={MEASURES_KEY: " ".join(rules.measured)})

    places = np.zeros(len(rows), _PLACE)
    places["is_kept"] = segment_counts(rows)
    for name in ("piece", "record"):
        places[name][places["is_kept"]] = chunks.segments[name]
    short = [name for name, kind in fields if not isinstance(kind, dict)]
    settings = {"use_dictionary": short, "write_statistics": short, "write_page_checksum": True}
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, compression="zstd", **settings) as writer:
        starts = np.flatnonzero(np.diff(bounds[:-1] // _ROW_GROUP_BYTES, prepend=-1)).tolist()
        for start, stop in pairwise([*starts, len(table)]):
            writer.write_table(table[start:stop])
        writer.add_key_value_metadata({_PLACES_KEY: base64.b64encode(cramjam.zstd.compress(as_npy(places)))})
    return bytes(sink.getvalue())


def from_parquet(content: bytes) -> list[bytes]:
    """Raises `ValueError` if it is no shard of a corpus."""
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        places = _places_in(file.metadata)
        table = file.read(use_threads=False)
        texts = table[TEXT].cast(pa.binary()).to_pylist()
    except (pa.ArrowException, OSError, KeyError, TypeError, cramjam.DecompressionError) as error:
        raise ValueError(f"it is not a corpus's Parquet file: {error}") from None
    columns = (_without_times(column.to_pylist()) for column in table.drop_columns(TEXT).columns)
    parts = (COLUMNS.part_of(Cells(list(line))) for line in zip(*columns, strict=True))
    kept = places_in(places[places["is_kept"]])
    payloads = {COLUMNS.name: dict(zip(kept, parts, strict=True))}
    return list(encode_rows(LAYOUT, chunks_of(kept, texts), bounds_of(places["is_kept"].astype(np.int64)), payloads))


def places_of_rows(footer: pq.FileMetaData) -> Array:
    """Returns the `piece` and `record` of each row that the file still has."""
    try:
        places = _places_in(footer)
    except (KeyError, TypeError, ValueError, cramjam.DecompressionError):
        raise pa.ArrowInvalid("its footer does not say where its rows came from") from None
    kept: Array = places[places["is_kept"]]
    return kept


def _places_in(footer: pq.FileMetaData) -> Array:
    return from_npy(bytes(cramjam.zstd.decompress(base64.b64decode(footer.metadata[_PLACES_KEY]))))


def _with_the_rest(fields: Fields) -> Fields:
    return [*fields, (OTHER_COLUMNS, "string")]


def _arrow_type(kind: Type, times: dict[str, Any]) -> Any:
    """A time that is not among `times` is text, as a row has it."""
    if isinstance(kind, str):
        return times.get(kind, pa.string()) if kind in _TIMES else pa.type_for_alias(kind)
    if "list" in kind:
        return pa.list_(_arrow_type(kind["list"], times))
    return pa.struct([(name, _arrow_type(own, times)) for name, own in kind["struct"]])


def _without_times(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_times, value))
    if isinstance(value, dict):
        return {name: _without_times(each) for name, each in value.items()}
    return value.isoformat() if hasattr(value, "isoformat") else value

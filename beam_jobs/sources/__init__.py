"""Sources: each format is a module with `read`, and with `ranges` if a file can be split among workers."""

import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
from backports import zstd

from beam_jobs.sources import arrow_tables, delimited, json_records, lines, prepared, text, tf_records
from beam_jobs.sources.reading import Reading, Records
from beam_jobs.sources.streams import file_version
from shard_format import DataError, TokenmillError, storage
from shard_format.errors import UnreadableError
from shard_format.inputs import Piece

Ranges = list[tuple[int, int, int]]  # start, stop, and about how many bytes of data lie between


@dataclass(frozen=True)
class SourceFormat:
    read: Callable[[Piece, Reading], Records]
    ranges: Callable[[Piece, Reading, int], Ranges] | None = None
    counts_lines: Callable[[Piece, Reading], bool] = lambda piece, reading: False
    expansion: int = 1  # roughly, bytes of data for each byte of the file


FORMATS = {
    "json": SourceFormat(json_records.read, json_records.ranges, json_records.has_lines),
    "text": SourceFormat(text.read, text.ranges, lambda piece, reading: True),
    "csv": SourceFormat(delimited.read, counts_lines=lambda piece, reading: True),
    "tsv": SourceFormat(delimited.read, counts_lines=lambda piece, reading: True),
    "parquet": SourceFormat(arrow_tables.read_parquet, arrow_tables.parquet_ranges, expansion=2),
    "arrow": SourceFormat(arrow_tables.read_arrow),
    "tfrecord": SourceFormat(tf_records.read_tfrecord),
    "array_record": SourceFormat(tf_records.read_array_record, tf_records.array_record_ranges, expansion=2),
    prepared.FORMAT: SourceFormat(prepared.read),
}


def read_piece(piece: Piece, reading: Reading) -> Records:
    with naming(piece):
        yield from FORMATS[piece.format].read(piece, reading)
        check_unchanged(piece)


def check_unchanged(piece: Piece) -> None:
    is_immutable = piece.format == prepared.FORMAT or piece.address
    if not is_immutable and file_version(piece.url) != piece.version:
        raise DataError(f"{piece.path} has changed since it was listed. Run again when it is complete.")


def is_byte_range(piece: Piece) -> bool:
    """A worker that starts mid-file numbers its lines from 0. All other positions count from the file's start."""
    return piece.start > 0 and piece.format in ("json", "text")


def records_before(piece: Piece) -> int:
    return lines.count_before(piece) if is_byte_range(piece) else 0


@contextmanager
def naming(piece: Piece) -> Iterator[None]:
    """Turns what a parser raises into an error that names the file."""
    try:
        yield
    except TokenmillError as error:
        if piece.path in str(error):
            raise
        raise type(error)(f"{piece.path}: {error}") from None
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError, pa.ArrowException) as error:
        raise (DataError if storage.is_local(piece.url) else UnreadableError)(
            f"{piece.path} is cut short, damaged or unreadable as {piece.format}: {str(error).strip().rstrip('.')}. "
            "Fetch it again, or leave it out of --input."
        ) from None

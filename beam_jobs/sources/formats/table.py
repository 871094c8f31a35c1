"""The table of source formats. Each is a module with `read`, and with `ranges` if workers can share one file."""

import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa

from beam_jobs.corpus.data_folder import corpus_holding
from beam_jobs.settings.choices import ARCHIVES, PAGE_FORMATS, TEXT_FORMATS, Format
from beam_jobs.sources.discovery.file_names import format_of, is_program
from beam_jobs.sources.formats import (
    archives,
    arrow_tables,
    delimited,
    html_files,
    json_records,
    megatron,
    prepared,
    text,
    tf_records,
    token_arrays,
    warc,
)
from beam_jobs.sources.io import compression, lines, misnamed
from beam_jobs.sources.io.archive_entries import first_names, tar_entries, zip_entries
from beam_jobs.sources.io.streams import ArchiveMember, finish_hash, hashed, open_bytes, open_stored
from beam_jobs.sources.io.versions import changed_meanwhile, is_a_checksum, is_at_version
from beam_jobs.sources.pages.content import TEXT_SHARE
from beam_jobs.sources.reading import Range, Reading, Records
from shard_format import DataError, TokenmillError
from shard_format.errors import UnreadableError, one_line
from shard_format.io import storage
from shard_format.tables.inputs import OWN_RECORDS, Piece
from shard_format.tally import Tally

_ARCHIVE_ERRORS = (zlib.error, tarfile.TarError, zipfile.BadZipFile)
_PARSER_ERRORS: tuple[Any, ...] = (UnicodeError, pa.ArrowException, *compression.ERRORS, *_ARCHIVE_ERRORS)


@dataclass(frozen=True)
class SourceFormat:
    read: Callable[[Piece, Reading], Records]
    ranges: Callable[[Piece, Reading, int], list[Range]] = lambda *_: []  # none if the file must be read whole
    counts_lines: Callable[[Piece, Reading], bool] = lambda *_: False  # whether a record's position is a line number
    count_before: Callable[[Piece, Reading], int] | None = None  # the positions before a range, if ranges are bytes
    expansion: int = 1  # roughly, bytes of data for each byte of the file
    is_costly: bool = False  # whether reading is most of a job's work, as extracting pages is

    @property
    def ranges_are_bytes(self) -> bool:
        return self.count_before is not None


def _read_member(member: ArchiveMember, reading: Reading) -> Records:
    with errors_naming_file(member):
        yield from FORMATS[member.format].read(member, reading)


_TEXT = SourceFormat(text.read, text.ranges, counts_lines=lambda *_: True, count_before=lines.count_before)
FORMATS: dict[str, SourceFormat] = {
    "json": SourceFormat(json_records.read, json_records.ranges, json_records.has_lines, lines.count_before),
    "text": _TEXT,
    "code": _TEXT,
    "csv": SourceFormat(delimited.read, counts_lines=lambda *_: True),
    "tsv": SourceFormat(delimited.read, counts_lines=lambda *_: True),
    "parquet": SourceFormat(arrow_tables.read_parquet, arrow_tables.parquet_ranges, expansion=2),
    "arrow": SourceFormat(arrow_tables.read_arrow),
    "tfrecord": SourceFormat(tf_records.read_tfrecord),
    "array_record": SourceFormat(tf_records.read_array_record, tf_records.array_record_ranges, expansion=2),
    "warc": SourceFormat(warc.read, warc.ranges, count_before=warc.count_before, is_costly=True),
    "wet": SourceFormat(warc.read),
    "html": SourceFormat(html_files.read, is_costly=True),
    "tar": SourceFormat(partial(archives.read, _read_member, tar_entries)),
    "zip": SourceFormat(partial(archives.read, _read_member, zip_entries), expansion=compression.EXPANSION),
    "megatron": SourceFormat(megatron.read, megatron.ranges),
    "tokens": SourceFormat(token_arrays.read, token_arrays.ranges, count_before=token_arrays.count_before),
    prepared.FORMAT: SourceFormat(prepared.read),
}


def read_piece(
    piece: Piece, reading: Reading, remarks: Tally | None = None
) -> Generator[tuple[int, Any], None, str | None]:
    """Yields a piece's records, and then checks that its file did not change meanwhile. Returns its content's hash.

    A shard's version is a hash already. Nor is a column that nobody reads downloaded for the hash alone, if the file's
    version is a checksum.
    """
    with errors_naming_file(piece):
        watched = hashed(piece, remarks)
        yield from FORMATS[piece.format].read(watched, reading)
        is_known_by_version = piece.format == prepared.FORMAT or is_a_checksum(piece.url, piece.version)
        content = watched.hash.digest() if is_known_by_version else finish_hash(watched)
    check_unchanged(piece)
    return content


def content_of(piece: Piece) -> str | None:
    """Reads a piece's share of its file, only to hash it."""
    with errors_naming_file(piece):
        return finish_hash(hashed(piece))


def check_unchanged(piece: Piece) -> None:
    is_immutable = piece.format == prepared.FORMAT or piece.address is not None
    with errors_naming_file(piece):
        if not is_immutable and not is_at_version(piece.url, piece.version):
            raise changed_meanwhile(piece)


def data_bytes(file: Piece) -> int:
    """Estimates the size of a file's records, which for pages is that of their text."""
    return int(unpacked_bytes(file) * TEXT_SHARE) if FORMATS[file.format].is_costly else unpacked_bytes(file)


def unpacked_bytes(file: Piece) -> int:
    """Estimates the size of a file, or of a range of one, once it is decompressed."""
    start, stop = file.hashed_bytes
    return (stop - start) * (compression.EXPANSION if compression.codec(file.path) else FORMATS[file.format].expansion)


def is_costly_to_read(piece: Piece) -> bool:
    """Returns whether it pays to keep a piece's records, rather than to read it a second time."""
    if piece.format in ARCHIVES:
        return _starts_with_pages(piece)
    return piece.format != OWN_RECORDS and FORMATS[piece.format].is_costly


@lru_cache(maxsize=1024)
def _starts_with_pages(archive: Piece) -> bool:
    """Judges by the names of its first members."""
    with errors_naming_file(archive), open_bytes(archive) as stream:
        names = first_names(stream, is_zip=archive.format == Format.ZIP)
    formats = [format_of(name) for name in names if format_of(name) or is_program(name)]
    return sum(each in PAGE_FORMATS for each in formats) > len(formats) / 2


def counts_lines(piece: Piece, reading: Reading) -> bool:
    """Returns whether the piece's positions are line numbers, and not record numbers."""
    return piece.format != OWN_RECORDS and FORMATS[piece.format].counts_lines(piece, reading)


def starts_mid_file(piece: Piece) -> bool:
    """Returns whether the piece is a later byte range. Its lines are numbered from 0, not from the file's start."""
    return piece.start > 0 and FORMATS[piece.format].ranges_are_bytes


def records_before(piece: Piece, reading: Reading) -> int:
    """Returns what to add to a position in this piece to get its position in the file. It may read the file."""
    count_before = FORMATS[piece.format].count_before if piece.start > 0 else None
    return count_before(piece, reading) if count_before else 0


@contextmanager
def errors_naming_file(piece: Piece) -> Iterator[None]:
    """Turns what a parser raises into an error that names the file."""
    try:
        yield
    except TokenmillError as error:
        if one_line(piece.path) in str(error):
            raise
        raise type(error)(f"{piece.path}: {error}") from None
    except _PARSER_ERRORS as error:
        misnamed.check_readable(piece.path, _head(piece))
        if isinstance(error, UnicodeError) and piece.format in TEXT_FORMATS:
            raise DataError(f"{piece.path} is not in the encoding that --encoding gives: {error}.") from None
        kind = DataError if storage.is_local(piece.url) or isinstance(piece, ArchiveMember) else UnreadableError
        is_of_a_corpus = piece.format == Format.PARQUET and corpus_holding(piece.path.rpartition("/")[0])
        cause = str(error).strip().rstrip(".") or "it does not parse"
        raise kind(
            f"{piece.path} is cut short, damaged or unreadable as {piece.format}: {cause}. "
            + (
                "Run `tokenmill verify --repair` on its corpus."
                if is_of_a_corpus
                else "Fetch it again, or leave it out of --input."
            )
        ) from None


def _head(piece: Piece) -> bytes:
    """Returns a file's first stored bytes, if they can be had."""
    with suppress(*_PARSER_ERRORS, TokenmillError), open_stored(piece, likely_stop=0) as file:
        return bytes(file.read(misnamed.HEAD_BYTES))
    return b""

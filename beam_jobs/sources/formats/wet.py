"""Common Crawl's WET files: WARC files whose `conversion` records hold the text of a page each."""

from collections.abc import Iterator
from typing import Any

from warcio.archiveiterator import WARCIterator
from warcio.exceptions import ArchiveLoadFailed

from beam_jobs.bad_records import too_large
from beam_jobs.sources.io import misnamed
from beam_jobs.sources.io.compression import GZIP
from beam_jobs.sources.io.streams import BAD_BYTES, open_bytes
from beam_jobs.sources.reading import Reading, Records
from shard_format import DataError
from shard_format.tables.inputs import Piece

_COLUMNS = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}
_ABOUT_THE_CRAWL = ("warcinfo", "metadata")


def read(piece: Piece, reading: Reading) -> Records:
    with open_bytes(piece) as stream:
        if stream.peek(1).startswith(GZIP.magic):  # warcio would inflate it, and pass over what is cut short
            misnamed.check_signature(piece.path.removesuffix(".gz"), GZIP.magic)
        try:
            yield from enumerate(_pages(WARCIterator(stream, no_record_parse=True), reading))
        except ArchiveLoadFailed as error:
            raise OSError(str(error)[:100]) from None


def _pages(records: WARCIterator, reading: Reading) -> Iterator[Any]:
    for record in records:
        if record.rec_type in _ABOUT_THE_CRAWL:
            continue
        has_length = record.rec_headers.get_header("Content-Length", "").isdigit()
        is_whole = record.rec_type is not None and has_length and not _is_two_headers(record.rec_headers.headers)
        if not is_whole or records.err_count:
            raise EOFError("a record's header is incomplete, or its length is wrong")
        if record.rec_type != "conversion":
            raise DataError(f"it has `{record.rec_type}` records, which are raw pages. Give the crawl's WET files.")
        if record.length > reading.max_record_bytes:
            yield too_large(reading.max_record_bytes)
            continue
        text = record.raw_stream.read()
        if len(text) < record.length:
            raise EOFError("it ends inside a record")
        headers = {column: record.rec_headers.get_header(name) for column, name in _COLUMNS.items()}
        yield {column: value for column, value in headers.items() if value} | {"text": text.decode(errors=BAD_BYTES)}
    if records.err_count:
        raise EOFError("its last record's length is wrong")


def _is_two_headers(fields: list[tuple[str, str]]) -> bool:
    """A file that is cut inside a header may have been joined to another."""
    has_a_start = any(value.endswith(("WARC/1.0", "WARC/1.1")) for _, value in fields)
    return has_a_start or [name for name, _ in fields].count("WARC-Type") > 1

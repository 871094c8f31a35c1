"""WARC files. A crawl's hold each page as it was fetched, and Common Crawl's WET files hold its text.

Only pages are records. Requests, revisits and notes on the crawl are not, and have no number.
"""

import re
from collections.abc import Iterator
from typing import Any

from beam_jobs.bad_records import Dropped, too_large
from beam_jobs.sources.io import gzip_members, misnamed
from beam_jobs.sources.io.compression import EXPANSION, GZIP, codec
from beam_jobs.sources.io.streams import BAD_BYTES, open_bytes
from beam_jobs.sources.pages.content import LARGEST_PAGE, TEXT_SHARE, as_html
from beam_jobs.sources.pages.extractors import main_text
from beam_jobs.sources.pages.responses import body_and_type
from beam_jobs.sources.reading import DroppedBySource, Range, Reading, Records, even_ranges
from shard_format.reasons import Drop
from shard_format.tables.inputs import Piece

_COLUMNS = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}
_RECORD_START = b"WARC/1."
_TEXT, _FETCHED = "conversion", ("response", "resource")
_CRAWLERS_OWN = re.compile(r"(?!(https?|ftp|file):)[a-z][\w+.-]*:", re.IGNORECASE)  # as `dns:` and wget's `metadata:`
_ONCE_IN_A_HEADER = ("warc-type", "warc-record-id", "warc-target-uri", "warc-date")
_BYTES_AT_ONCE = 1 << 18


def ranges(piece: Piece, reading: Reading, target: int) -> list[Range]:
    """A file can be cut if its records are compressed one by one, as crawlers do it."""
    if codec(piece.path) is not GZIP or not gzip_members.has_many(piece, _RECORD_START):
        return []
    return even_ranges(piece.size, int(piece.size * EXPANSION * TEXT_SHARE), target)


def read(piece: Piece, reading: Reading) -> Records:
    for position, page in enumerate(_pages(piece, piece.start, piece.stop)):
        yield position, _as_record(page, reading) if reading.needs(position) else None


def count_before(piece: Piece, reading: Reading) -> int:
    return sum(1 for _ in _pages(piece, 0, piece.start))


def _pages(piece: Piece, start: int, stop: int | None) -> Iterator[Any]:
    """Yields warcio's records, and raises if any is incomplete."""
    from warcio.archiveiterator import WARCIterator
    from warcio.exceptions import ArchiveLoadFailed

    with open_bytes(piece) if stop is None else gzip_members.open_range(piece, start, stop, _RECORD_START) as stream:
        if stream.peek(1).startswith(GZIP.magic):  # warcio would inflate it, and pass over what is cut short
            misnamed.check_signature(piece.path.removesuffix(".gz"), GZIP.magic)
        records = WARCIterator(stream, no_record_parse=True, block_size=_BYTES_AT_ONCE)
        try:
            for record in records:
                if records.err_count or not _has_a_whole_header(record):
                    raise EOFError("a record's header is incomplete, or its length is wrong")
                record.rec_type = record.rec_type.lower()
                url = record.rec_headers.get_header(_COLUMNS["url"], "")
                if record.rec_type == _TEXT or (record.rec_type in _FETCHED and not _CRAWLERS_OWN.match(url)):
                    yield record
                _read_to_its_end(record)
        except ArchiveLoadFailed as error:
            raise OSError(str(error)[:100]) from None
    if records.err_count:
        raise EOFError("its last record's length is wrong")


def _has_a_whole_header(record: Any) -> bool:
    """A file that is cut inside a header may have been joined to another, whose first header repeats its fields."""
    fields = record.rec_headers.headers
    names = [name.lower() for name, _ in fields]
    maybe_cut = [name.lower() for name, value in fields if value.endswith(("WARC/1.0", "WARC/1.1"))]
    is_two = any(names.count(name) > 1 for name in (*_ONCE_IN_A_HEADER, *maybe_cut[:1]))
    return bool(record.rec_type) and record.rec_headers.get_header("Content-Length", "").isdigit() and not is_two


def _read_to_its_end(record: Any) -> None:
    while record.raw_stream.read(_BYTES_AT_ONCE):
        pass
    if record.raw_stream.limit:
        raise EOFError("it ends inside a record")


def _as_record(page: Any, reading: Reading) -> Any:
    columns = {column: value for column, name in _COLUMNS.items() if (value := page.rec_headers.get_header(name))}
    if page.rec_type == _TEXT:
        if page.length > reading.max_record_bytes:
            return too_large(reading.max_record_bytes)
        text = page.raw_stream.read()
        _read_to_its_end(page)
        return columns | {"text": text.decode(errors=BAD_BYTES)}
    try:
        return columns | {"text": main_text(_html_of(page, columns.get("url")), reading.extractor)}
    except Dropped as dropped:
        return DroppedBySource(columns, dropped)


def _html_of(page: Any, url: str | None) -> str:
    field = page.rec_headers.get_header
    content_type = field("Content-Type", "")
    is_over_http = page.rec_type == "response" and (url or "http").lower().startswith("http")
    if is_over_http or content_type.startswith("application/http"):
        body, content_type = body_and_type(page.raw_stream)
    else:
        body = page.raw_stream.read(LARGEST_PAGE + 1)
    _read_to_its_end(page)
    html = as_html(body, content_type, url)
    if field("WARC-Truncated") is not None or field("WARC-Segment-Number"):
        raise Dropped(Drop.PAGE_CUT_SHORT)
    return html

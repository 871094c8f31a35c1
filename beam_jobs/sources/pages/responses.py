"""An HTTP response as a crawler stored it: its status, its headers, and a body that may be chunked and compressed."""

import io
import re
import zlib
from typing import IO

from beam_jobs.bad_records import Dropped
from beam_jobs.sources.pages.content import LARGEST_PAGE, is_html, too_large
from shard_format.reasons import Drop

_LONGEST_HEADER = 1 << 18
_MOST_CODINGS = 4
_HEADER = re.compile(  # after any interim response
    rb"(?:HTTP/[\d.]+ +1\d\d.*?\n\r?\n)*+HTTP/[\d.]+ +(?P<status>\d\d\d)(?P<fields>.*?)\n\r?\n", re.DOTALL
)
_FIELD = re.compile(r"^(content-(?:type|length|encoding)|transfer-encoding)[ \t]*:(.*)", re.IGNORECASE | re.MULTILINE)
_WHOLE, _PARTIAL = (200, 203), 206
_STREAMS = {"chunked": "ChunkedReader", "br": "BrotliReader", "zstd": "ZstdReader"}
_DEFLATED = ("gzip", "x-gzip", "deflate")
_GZIP_OR_ZLIB, _BARE = 32 + zlib.MAX_WBITS, -zlib.MAX_WBITS
_GZIP_MAGIC, _BYTES_AT_ONCE = b"\x1f\x8b", 1 << 13
_PAGES_END = re.compile(rb"</(?:body|html)", re.IGNORECASE)
_LAST_TAGS_BYTES, _AFTER_THE_END_BYTES = 32, 4096


def body_and_type(response: IO[bytes]) -> tuple[bytes, str]:
    """The body is cut just past the largest page. Raises `Dropped` for an error, or if it cannot be decoded."""
    stored = response.read(_LONGEST_HEADER + LARGEST_PAGE + 1)
    header = _HEADER.match(stored, endpos=_LONGEST_HEADER)
    if not header:
        raise Dropped(Drop.PAGE_DAMAGED, "no HTTP header")
    if (status := int(header["status"])) not in _WHOLE:
        raise Dropped(Drop.PAGE_CUT_SHORT if status == _PARTIAL else Drop.PAGE_IS_AN_ERROR, f"status {status}")
    fields = {name.lower(): value.strip() for name, value in _FIELD.findall(header["fields"].decode("latin-1"))}
    body, content_type = stored[header.end() :], fields.get("content-type", "")
    named = f"{fields.get('content-encoding', '')} {fields.get('transfer-encoding', '')}"
    codings = re.findall(r"[\w-]+", named.lower())
    for coding in reversed(codings[-_MOST_CODINGS:]):
        if len(body) > LARGEST_PAGE:
            raise too_large()
        try:
            body = _decoded(body, coding)
        except (OSError, zlib.error):
            was_decoded = is_html(body, "")  # some crawlers store it so, and keep the header
            if not was_decoded and not (coding == "chunked" and not re.match(rb"[\da-fA-F]+[;\s]", body)):
                raise Dropped(Drop.PAGE_DAMAGED, f"not valid as {coding}") from None
    is_coded = any(coding in (*_STREAMS, *_DEFLATED) for coding in codings)
    if not is_coded and _lacks_its_end(body, fields.get("content-length", "")) and is_html(body, content_type):
        raise Dropped(Drop.PAGE_CUT_SHORT, "shorter than its Content-Length")
    return body, content_type


def _lacks_its_end(body: bytes, length: str) -> bool:
    """A crawler that changes a body may keep its old length, so a page that has its end tags is whole."""
    is_short = length.isdecimal() and len(body) + _LAST_TAGS_BYTES < float(length)
    return is_short and len(body) <= LARGEST_PAGE and not _PAGES_END.search(body[-_AFTER_THE_END_BYTES:])


def _decoded(body: bytes, coding: str) -> bytes:
    """An unknown coding is ignored, as browsers do: servers give a charset or `none` there."""
    from fastwarc import stream_io

    if coding in _STREAMS:
        return bytes(getattr(stream_io, _STREAMS[coding])(io.BytesIO(body)).read(LARGEST_PAGE + 1))
    return _inflated(body) if coding in _DEFLATED else body


def _inflated(body: bytes) -> bytes:
    """Reads each of gzip's members, and ignores other bytes after them. fastwarc takes half a stream for a whole."""
    data, at = bytearray(), 0
    while not at or body.startswith(_GZIP_MAGIC, at):
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB if body.startswith((_GZIP_MAGIC, b"\x78"), at) else _BARE)
        while not inflater.eof:
            if not (part := body[at : at + _BYTES_AT_ONCE]):
                raise OSError("it is cut short")
            data += inflater.decompress(part, LARGEST_PAGE + 1 - len(data))
            if len(data) > LARGEST_PAGE:
                return bytes(data)
            at += len(part) - len(inflater.unused_data)
    return bytes(data)

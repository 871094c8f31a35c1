"""Writes pages as a crawler would: a WARC file of HTTP responses."""

import gzip
import uuid
from collections.abc import Iterable
from pathlib import Path

DATE = "2025-01-01T00:00:00Z"


def response(url: str, html: str | bytes) -> bytes:
    """Returns one record. A `str` is sent as UTF-8, and `bytes` as they are, with no charset in the HTTP header."""
    body, charset = (html.encode(), "; charset=utf-8") if isinstance(html, str) else (html, "")
    http = f"HTTP/1.1 200 OK\r\nContent-Type: text/html{charset}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    header = (
        "WARC/1.1\r\nWARC-Type: response\r\n"
        f"WARC-Record-ID: <{uuid.uuid5(uuid.NAMESPACE_URL, url).urn}>\r\n"
        f"WARC-Target-URI: {url}\r\nWARC-Date: {DATE}\r\nWARC-Identified-Payload-Type: text/html\r\n"
        f"Content-Type: application/http; msgtype=response\r\nContent-Length: {len(http)}\r\n\r\n"
    )
    return header.encode() + http + b"\r\n\r\n"


def write_warc(path: str | Path, pages: Iterable[tuple[str, str | bytes]]) -> None:
    """Writes (url, html) pairs. If the name ends in .gz, each record is compressed by itself, as crawlers do it."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for url, html in pages:
            record = response(url, html)
            file.write(gzip.compress(record, 6, mtime=0) if path.suffix == ".gz" else record)

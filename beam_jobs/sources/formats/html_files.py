"""HTML files, as a page a file. Its `url` and `date` are what the page says of itself, or null.

The `url` is its canonical link, `og:url` or a browser's "saved from" note. The `date` must be in ISO 8601.
"""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from beam_jobs.bad_records import Dropped
from beam_jobs.sources.formats.text import PATH_COLUMN
from beam_jobs.sources.io import misnamed
from beam_jobs.sources.io.streams import open_bytes
from beam_jobs.sources.pages.content import HTML, LARGEST_PAGE, as_html
from beam_jobs.sources.pages.extractors import Page
from beam_jobs.sources.reading import DroppedBySource, Reading, Records
from shard_format.tables.inputs import Piece

# Each is a selector and its attribute. The first that gives a valid value counts.
_URL_PLACES = (('link[rel="canonical" i]', "href"), ('meta[property="og:url"], meta[name="og:url"]', "content"))
_DATE_PLACES = (
    ('meta[property="article:published_time"], meta[name="article:published_time"]', "content"),
    ('meta[itemprop~="datePublished"], meta[name="date" i], meta[name="dc.date" i]', "content"),
    ('time[itemprop~="datePublished"], time[pubdate]', "datetime"),
)
_SAVED_FROM = re.compile(r"<!-- saved from url=\(\d{4}\)(\S{1,9999})")  # a browser's note
_IN_JSON_LD = re.compile(r'"datePublished"\s*:\s*"([^"]{10,40})"')
_URL, _DATE = re.compile(r"https?://\S+", re.IGNORECASE), re.compile(r"\d{4}-\d\d-\d\d([T ].{0,30})?")


def read(piece: Piece, reading: Reading) -> Records:
    with open_bytes(piece) as stream:
        body = stream.read(LARGEST_PAGE + 1)
    misnamed.check_signature(piece.path, body[: misnamed.HEAD_BYTES])
    columns: dict[str, Any] = {PATH_COLUMN: piece.name} if piece.name and reading.may_use(PATH_COLUMN) else {}
    try:
        page = Page(as_html(body, HTML)) if reading.needs(0) else None
        if page is not None and (reading.may_use("url") or reading.may_use("date")):
            columns |= _url_and_date(page)
        record = None if page is None else columns | {"text": page.main_text(reading.extractor)}
    except Dropped as dropped:
        record = DroppedBySource(columns, dropped)
    yield 0, record


def _url_and_date(page: Page) -> dict[str, str | None]:
    document = page.tree.document

    def values(places: tuple[tuple[str, str], ...], in_the_source: re.Pattern[str]) -> Iterator[str]:
        elements = ((document.query_selector(selector), attribute) for selector, attribute in places)
        in_tags = ((element.getattr(attribute) or "").strip() for element, attribute in elements if element is not None)
        return chain(in_tags, (found[1] for found in in_the_source.finditer(page.html)))

    return {
        "url": next(filter(_URL.fullmatch, values(_URL_PLACES, _SAVED_FROM)), None),
        "date": next(filter(_DATE.fullmatch, values(_DATE_PLACES, _IN_JSON_LD)), None),
    }

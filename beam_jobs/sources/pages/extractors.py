"""The libraries that find a page's main text. Both leave out readers' comments, and keep no state between pages."""

import importlib
import re
import warnings
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from beam_jobs.bad_records import Dropped
from beam_jobs.settings.choices import PageExtractor
from beam_jobs.sources.pages.markup import bounded_copy
from shard_format.reasons import Drop

MOST_CELLS = 100_000
_WIDEST_SPAN = 100  # trafilatura's own limit, also on the columns to which it fills a row
_MOST_UNDECODED = 1 / 200  # of a text's characters, beside one stray byte. Accents are more in most languages.
_MARKS = [*map(chr, range(1, 9)), *map(chr, range(14, 28))]  # control characters that are no spaces
_ICON = re.compile("[\ue000-\uf8ff][\x01-\x08\x0e-\x1b](?:(?<!\\S..) )?")  # for private use, and marked


class Page:
    """It is parsed once, and only if that is asked for."""

    def __init__(self, html: str) -> None:
        self.html = html

    @cached_property
    def mark(self) -> str:
        """resiliparse takes texts of three bytes, as `不` or `où`, for icons. They get this, which the page lacks."""
        return next((each for each in _MARKS if each not in self.html), _MARKS[0])

    @cached_property
    def tree(self) -> Any:
        from resiliparse.parse.html import HTMLTree

        return HTMLTree.parse(bounded_copy(self.html, self.mark))

    def main_text(self, extractor: PageExtractor) -> str:
        """Raises `Dropped` if the page is past a limit, or has none that can be read."""
        text = _EXTRACTORS[extractor](self).strip()
        if not text:
            raise Dropped(Drop.PAGE_WITHOUT_TEXT)
        if text.count("\ufffd") > 1 + _MOST_UNDECODED * len(text):
            raise Dropped(Drop.PAGE_DAMAGED, "not valid in its charset")
        return text


def main_text(html: str, extractor: PageExtractor) -> str:
    return Page(html).main_text(extractor)


def _by_resiliparse(page: Page) -> str:
    from resiliparse.extract.html2text import extract_plain_text

    text = extract_plain_text(
        page.tree, main_content=True, list_bullets=False, alt_texts=False, comments=False, post_meta=False
    )
    return _ICON.sub("", text).replace(page.mark, "") if page.mark in text else text


def _by_trafilatura(page: Page) -> str:
    """It gets the page itself, as it looks into scripts for an article. Its parser opens no element again."""
    trafilatura = _trafilatura()
    bounded_copy(page.html)
    tree = trafilatura.load_html(f"<!DOCTYPE html>{page.html}")  # it refuses a short page that does not say so
    if tree is None:
        return ""
    if sum(map(_cells, tree.iter("table"))) > MOST_CELLS:
        raise Dropped(Drop.PAGE_TOO_COMPLEX, f"over {MOST_CELLS:,} table cells")
    return trafilatura.extract(tree, favor_precision=True, include_comments=False, deduplicate=False) or ""


@cache
def _trafilatura() -> Any:
    with warnings.catch_warnings(action="ignore"):  # of proxies, which only its downloader would use
        return importlib.import_module("trafilatura")


def _cells(table: Any) -> int:
    """Returns at least as many as trafilatura makes: one for each place that a cell spans, and more to fill rows."""
    rows = [[(_span(cell, "colspan"), _span(cell, "rowspan")) for cell in row] for row in table.xpath("tr | */tr")]
    widest = max((sum(width for width, _ in row) for row in rows), default=0)
    spanned = sum(width * height for row in rows for width, height in row if width * height > 1)
    return spanned + len(rows) * min(widest, _WIDEST_SPAN)


def _span(cell: Any, name: str) -> int:
    value = (cell.get(name) or "").strip()
    return min(int(value[:9]), _WIDEST_SPAN) or 1 if value.isdecimal() else 1


_EXTRACTORS: dict[PageExtractor, Callable[[Page], str]] = {
    PageExtractor.RESILIPARSE: _by_resiliparse,
    PageExtractor.TRAFILATURA: _by_trafilatura,
}

"""Tells whether some bytes are a page, and makes them text."""

import re

from beam_jobs.bad_records import Dropped
from shard_format.reasons import Drop

LARGEST_PAGE = 8 << 20
TEXT_SHARE = 1 / 20  # of a page's bytes, roughly
HTML = "text/html"
_HEAD_BYTES = 1024
_PROLOGUE = r"(?:\s+|<\?[^>]*>|<!--.*?-->)*+"
_SURELY_HTML = re.compile(_PROLOGUE + r"<(!doctype\s+html|html|head|body)[\s>]", re.IGNORECASE | re.DOTALL)
_LIKELY_HTML = re.compile(
    _PROLOGUE + r"<(!--|(a|article|b|br|div|font|h[1-6]|main|meta|p|script|style|table|title)[\s/>])",
    re.IGNORECASE | re.DOTALL,
)
_SOMETHING_ELSE = re.compile(
    _PROLOGUE + r"""(%PDF-|\[?\s*\{\s*"|<(rss|feed|rdf:rdf|urlset|sitemapindex)[\s>])""", re.IGNORECASE | re.DOTALL
)
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a]")
_BINARY_FROM = 0.02  # of control characters. Compressed bytes have four times as many.
_TYPES_OF_PAGES = (HTML, "application/xhtml+xml")
_SAY_NOTHING = ("", "*/*", "unknown/unknown", "application/unknown", "application/octet-stream")


def as_html(body: bytes, content_type: str, url: str | None = None) -> str:
    """Finds the charset as a browser does. Raises `Dropped` if it is not HTML, or too large."""
    from w3lib.encoding import html_to_unicode

    if not is_html(body, content_type):
        raise Dropped(Drop.PAGE_NOT_HTML)
    if len(body) > LARGEST_PAGE:
        raise too_large()
    return html_to_unicode(content_type, body, url=url)[1]


def is_html(body: bytes, content_type: str) -> bool:
    """Servers are often wrong, so a clear start counts for more than the type."""
    from w3lib.encoding import html_to_unicode

    head = html_to_unicode(content_type, body[:_HEAD_BYTES])[1]
    media_type = re.split("[;, ]", content_type.strip().lower())[0]
    if _SURELY_HTML.match(head):
        return True
    if media_type in _TYPES_OF_PAGES:
        return not _SOMETHING_ELSE.match(head) and len(_CONTROLS.findall(head)) <= _BINARY_FROM * len(head)
    return media_type in _SAY_NOTHING and _LIKELY_HTML.match(head) is not None


def too_large() -> Dropped:
    return Dropped(Drop.PAGE_TOO_LARGE, f"over {LARGEST_PAGE >> 20} MiB")

"""WikiExtractor's text files, where each page stands between `<doc id url title>` and `</doc>`."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from xml.sax.saxutils import unescape

from beam_jobs.bad_records import BadRecord, too_large
from beam_jobs.sources.io.lines import Line
from beam_jobs.sources.reading import Reading, Records
from shard_format import DataError

_OPENING = re.compile(r'<doc id="(?P<id>[^"\n]*)"(?: revid="\d*")? url="(?P<url>[^"\n]*)" title="(?P<title>.*)">')
_CLOSING = "</doc>"


def starts_a_page(text: str) -> bool:
    return _OPENING.match(text) is not None


def without_tags(lines: Iterator[Line]) -> Iterator[Line]:
    """Makes blank lines of the tags, if the file starts with one."""
    first = list(islice(lines, 1))
    if not any(isinstance(line, str) and starts_a_page(line) for _, line in first):
        return chain(first, lines)
    return ((at, _untagged(line) if isinstance(line, str) else line) for at, line in chain(first, lines))


def pages(lines: Iterable[Line], reading: Reading) -> Records:
    """Yields each page, at the position of its opening tag."""
    limit = reading.max_record_bytes
    opening = None
    body: list[str] = []
    start = size = 0
    for position, line in lines:
        if opening is None:
            opening = _OPENING.match(line) if isinstance(line, str) else None
            if line is not None and opening is None:
                raise DataError(f"line {position + 1} is outside any <doc>. Remove it, or fetch the file again.")
            body, start, size = [], position, 0
        elif isinstance(line, str) and line.rstrip() == _CLOSING:
            columns = {name: _unescaped(value) for name, value in opening.groupdict().items()}
            text = _unescaped("\n".join(body).strip("\n"))
            yield start, columns | {reading.text_column: text} if size <= limit else too_large(limit)
            opening = None
        elif isinstance(line, str) and starts_a_page(line):
            break
        else:
            size += limit + 1 if isinstance(line, BadRecord) else len(line or "") + 1
            if size <= limit:
                body.append(str(line or ""))
    if opening:
        raise EOFError(f"the <doc> of line {start + 1} has no end")


def _untagged(line: str) -> str | None:
    return None if line.rstrip() == _CLOSING or starts_a_page(line) else _unescaped(line)


def _unescaped(text: str) -> str:
    return unescape(text, {"&quot;": '"'})

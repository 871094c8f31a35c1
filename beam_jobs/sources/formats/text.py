"""Text files, as a document a file, a line or a paragraph. CRLF is a newline, and so is CR in a file with no LF.

In WikiExtractor's files, each page stands between `<doc id url title>` and `</doc>`, and takes the place of a file.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from beam_jobs.bad_records import BadRecord, too_large
from beam_jobs.settings.choices import TextUnit
from beam_jobs.sources.io import lines
from beam_jobs.sources.io.streams import BAD_BYTES, open_text
from beam_jobs.sources.reading import Range, Reading, Records
from shard_format import DataError
from shard_format.tables.inputs import Piece

PATH_COLUMN = "path"
_CHARACTERS_AT_ONCE = 1 << 16
_ASCII_SPACE = " \t\n\r\v\f"
_OPENING = re.compile(r'<doc id="(?P<id>[^"\n]*)"(?: revid="\d*")? url="(?P<url>[^"\n]*)" title="(?P<title>.*)">')
_CLOSING = "</doc>"

Line = tuple[int, str | BadRecord | None]  # with its position. None is a blank one.


def ranges(piece: Piece, reading: Reading, target: int) -> list[Range]:
    if reading.text_unit is not TextUnit.LINE:
        return []
    with open_text(piece, reading.encoding) as text:
        return [] if _OPENING.match(text.read(_CHARACTERS_AT_ONCE)) else lines.byte_ranges(piece, reading, target)


def read(piece: Piece, reading: Reading) -> Records:
    """Yields each document as a record. It has its file's `path` too, if anything may look at that."""
    column = reading.text_column
    of_the_file = {PATH_COLUMN: piece.name} if piece.name and reading.may_use(PATH_COLUMN) else {}
    if reading.text_unit is TextUnit.FILE:
        documents = _whole_file(piece, reading)
    else:
        found = _without_tags(_lines(piece, reading)) if piece.stop is None else _lines(piece, reading)
        documents = found if reading.text_unit is TextUnit.LINE else _paragraphs(found, reading.max_record_bytes)
    for position, document in documents:
        if isinstance(document, str):
            yield position, {**of_the_file, column: document}
        else:
            yield position, of_the_file | document if isinstance(document, dict) else document


def _whole_file(piece: Piece, reading: Reading) -> Records:
    limit = reading.max_record_bytes
    with open_text(piece, reading.encoding) as text:
        parts = [text.read(_CHARACTERS_AT_ONCE)]
        if _OPENING.match(parts[0]):
            yield from _pages(_lines(piece, reading), reading)
            return
        size = len(parts[0])
        while size <= limit and (part := text.read(_CHARACTERS_AT_ONCE)):
            parts.append(part)
            size += len(part)
    if size > limit:
        yield 0, too_large(limit, "Use --text-unit line or paragraph, or raise --max-record-bytes")
    else:
        whole = "".join(parts)
        yield 0, whole.replace("\r\n" if "\n" in whole else "\r", "\n")


def _lines(piece: Piece, reading: Reading) -> Iterator[Line]:
    for position, line in enumerate(lines.read_lines(piece, reading)):
        if type(line) is bytes:
            line = line.decode(errors=BAD_BYTES)
        if isinstance(line, BadRecord):
            yield position, line
        elif line.strip(_ASCII_SPACE):
            yield position, line.removesuffix("\n").removesuffix("\r")
        else:
            yield position, None


def _paragraphs(found: Iterable[Line], limit: int) -> Records:
    """Yields each run of lines that are not blank, at the position of its first line."""
    paragraph: list[str] = []
    first_line = size = 0
    is_refused = False
    for position, line in found:
        if line is None:
            if paragraph:
                yield first_line, "\n".join(paragraph)
            paragraph, first_line, size, is_refused = [], position + 1, 0, False
        elif is_refused:
            continue
        elif isinstance(line, BadRecord) or size + len(line) > limit:
            paragraph, is_refused = [], True
            yield first_line, too_large(limit)
        else:
            paragraph.append(line)
            size += len(line) + 1
    if paragraph:
        yield first_line, "\n".join(paragraph)


def _without_tags(found: Iterator[Line]) -> Iterator[Line]:
    """Makes blank lines of the tags, if the file starts with one."""
    first = list(islice(found, 1))
    if not any(isinstance(line, str) and _OPENING.match(line) for _, line in first):
        return chain(first, found)
    return ((at, _untagged(line) if isinstance(line, str) else line) for at, line in chain(first, found))


def _pages(found: Iterable[Line], reading: Reading) -> Records:
    """Yields each page, at the position of its opening tag."""
    limit = reading.max_record_bytes
    opening = None
    body: list[str] = []
    start = size = 0
    for position, line in found:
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
        elif isinstance(line, str) and _OPENING.match(line):
            break
        else:
            size += limit + 1 if isinstance(line, BadRecord) else len(line or "") + 1
            if size <= limit:
                body.append(str(line or ""))
    if opening:
        raise EOFError(f"the <doc> of line {start + 1} has no end")


def _untagged(line: str) -> str | None:
    return None if line.rstrip() == _CLOSING or _OPENING.match(line) else _unescaped(line)


def _unescaped(text: str) -> str:
    """WikiExtractor escapes only these. `html.unescape` would also change a page's own `&nbsp;`."""
    return text.replace("&lt;", "<").replace("&gt;", ">").replace("&quot;", '"').replace("&amp;", "&")

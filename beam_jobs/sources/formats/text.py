"""Text files, as a document a file, a line or a paragraph. CRLF is a newline, and so is CR in a file with no LF."""

from collections.abc import Iterable, Iterator

from beam_jobs.bad_records import BadRecord, too_large
from beam_jobs.recipe.choices import TextUnit
from beam_jobs.sources.formats import wiki_pages
from beam_jobs.sources.io import lines
from beam_jobs.sources.io.streams import open_text
from beam_jobs.sources.reading import Range, Reading, Records
from shard_format.tables.inputs import Piece

PATH_COLUMN = "path"
_STEP = 1 << 16


def ranges(piece: Piece, reading: Reading, target: int) -> list[Range]:
    if reading.text_unit is not TextUnit.LINE:
        return []
    with open_text(piece, reading.encoding) as text:
        return [] if wiki_pages.starts_a_page(text.read(_STEP)) else lines.byte_ranges(piece, reading, target)


def read(piece: Piece, reading: Reading) -> Records:
    """Yields each document as a record. It has its file's `path` too, if anything may look at that."""
    column = reading.text_column
    of_the_file = {PATH_COLUMN: piece.name} if piece.name and reading.may_use(PATH_COLUMN) else {}
    for position, document in _documents(piece, reading):
        if isinstance(document, str):
            yield position, {**of_the_file, column: document}
        else:
            yield position, of_the_file | document if isinstance(document, dict) else document


def _documents(piece: Piece, reading: Reading) -> Records:
    if reading.text_unit is TextUnit.FILE:
        return _whole_file(piece, reading)
    found = wiki_pages.without_tags(_lines(piece, reading)) if piece.stop is None else _lines(piece, reading)
    return iter(found) if reading.text_unit is TextUnit.LINE else _paragraphs(found, reading.max_record_bytes)


def _whole_file(piece: Piece, reading: Reading) -> Records:
    limit = reading.max_record_bytes
    with open_text(piece, reading.encoding) as text:
        parts = [text.read(_STEP)]
        if wiki_pages.starts_a_page(parts[0]):
            yield from wiki_pages.pages(_lines(piece, reading), reading)
            return
        size = len(parts[0])
        while size <= limit and (part := text.read(_STEP)):
            parts.append(part)
            size += len(part)
    if size > limit:
        yield 0, too_large(limit, "Use --text-unit line or paragraph, or raise --max-record-bytes")
    else:
        whole = "".join(parts)
        yield 0, whole.replace("\r\n" if "\n" in whole else "\r", "\n")


def _lines(piece: Piece, reading: Reading) -> Iterator[lines.Line]:
    for position, line in enumerate(lines.read_lines(piece, reading)):
        if isinstance(line, BadRecord):
            yield position, line
        elif line.strip(lines.ASCII_SPACE):
            yield position, line.removesuffix("\n").removesuffix("\r")
        else:
            yield position, None


def _paragraphs(found: Iterable[lines.Line], limit: int) -> Records:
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

"""Text files, as a document a file, a line or a paragraph. CRLF is a newline, and so is CR in a file with no LF."""

from beam_jobs.bad_records import BadRecord, too_large
from beam_jobs.recipe_choices import TextUnit
from beam_jobs.sources import lines
from beam_jobs.sources.reading import Range, Reading, Records
from beam_jobs.sources.streams import open_text
from shard_format.inputs import Piece


def ranges(piece: Piece, reading: Reading, target: int) -> list[Range]:
    return lines.byte_ranges(piece, reading, target) if reading.text_unit is TextUnit.LINE else []


def read(piece: Piece, reading: Reading) -> Records:
    """Yields each document as a record with one column."""
    readers = {TextUnit.FILE: _whole_file, TextUnit.LINE: _lines, TextUnit.PARAGRAPH: _paragraphs}
    column = reading.text_column
    for position, document in readers[reading.text_unit](piece, reading):
        yield position, {column: document} if isinstance(document, str | bytes) else document


def _whole_file(piece: Piece, reading: Reading) -> Records:
    limit = reading.max_record_bytes
    parts = []
    size = 0
    with open_text(piece, reading.encoding) as text:
        while size <= limit and (part := text.read(1 << 16)):
            parts.append(part)
            size += len(part)
    if size > limit:
        yield 0, too_large(limit, "Use --text-unit line or paragraph, or raise --max-record-bytes")
    else:
        whole = "".join(parts)
        yield 0, whole.replace("\r\n" if "\n" in whole else "\r", "\n")


def _lines(piece: Piece, reading: Reading) -> Records:
    for position, line in enumerate(lines.read_lines(piece, reading)):
        if isinstance(line, BadRecord):
            yield position, line
        elif line.strip():
            yield position, line.removesuffix(b"\n").removesuffix(b"\r")
        else:
            yield position, None


def _paragraphs(piece: Piece, reading: Reading) -> Records:
    """Yields each run of lines that are not blank, at the position of its first line."""
    limit = reading.max_record_bytes
    paragraph = bytearray()
    first_line = 0
    is_too_large = False
    for position, line in _lines(piece, reading):
        if line is None:
            if paragraph:
                yield first_line, bytes(paragraph[:-1])
            paragraph.clear()
            first_line = position + 1
            is_too_large = False
        elif is_too_large:
            continue
        elif isinstance(line, BadRecord) or len(paragraph) + len(line) > limit:
            paragraph.clear()
            is_too_large = True
            yield first_line, too_large(limit)
        else:
            paragraph += line + b"\n"
    if paragraph:
        yield first_line, bytes(paragraph[:-1])

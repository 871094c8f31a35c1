"""Text files, as a document a file, a line or a paragraph. CRLF is read as a newline."""

from beam_jobs.recipe import TextUnit
from beam_jobs.sources import lines
from beam_jobs.sources.reading import BadRecord, Reading, Records, too_large
from beam_jobs.sources.streams import open_text
from shard_format.inputs import Piece


def ranges(piece: Piece, reading: Reading, target: int) -> list[tuple[int, int, int]]:
    return lines.byte_ranges(piece, reading, target) if reading.recipe.text_unit is TextUnit.LINE else []


def read(piece: Piece, reading: Reading) -> Records:
    documents = {TextUnit.FILE: _whole, TextUnit.LINE: _lines, TextUnit.PARAGRAPH: _paragraphs}
    column = reading.recipe.columns[0] if reading.recipe.columns else "text"
    for position, document in documents[reading.recipe.text_unit](piece, reading):
        yield position, {column: document} if isinstance(document, str | bytes) else document


def _whole(piece: Piece, reading: Reading) -> Records:
    limit = reading.recipe.max_record_bytes
    with open_text(piece, reading.recipe.encoding) as text:
        parts, size = [], 0
        while size <= limit and (part := text.read(1 << 16)):
            parts.append(part)
            size += len(part)
    if size > limit:
        remedy = "Use --text-unit line or paragraph, or raise --max-record-bytes"
        yield 0, BadRecord(too_large(limit).reason, f"over {limit:,} bytes", remedy)
    else:
        yield 0, "".join(parts).replace("\r\n", "\n")


def _lines(piece: Piece, reading: Reading) -> Records:
    for position, line in enumerate(lines.read_lines(piece, reading)):
        if isinstance(line, bytes):
            yield position, line.removesuffix(b"\n").removesuffix(b"\r") if line.strip() else None
        else:
            yield position, line


def _paragraphs(piece: Piece, reading: Reading) -> Records:
    """A paragraph is a run of lines that are not blank. Its position is its first line's."""
    limit = reading.recipe.max_record_bytes
    paragraph, first, refused = bytearray(), 0, False
    for position, line in _lines(piece, reading):
        if line is None:
            if paragraph:
                yield first, bytes(paragraph[:-1])
            paragraph, first, refused = bytearray(), position + 1, False
        elif refused:
            continue
        elif isinstance(line, BadRecord) or len(paragraph) + len(line) > limit:
            paragraph, refused = bytearray(), True
            yield first, too_large(limit)
        else:
            paragraph += line + b"\n"
    if paragraph:
        yield first, bytes(paragraph[:-1])

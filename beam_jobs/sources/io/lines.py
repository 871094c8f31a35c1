"""Files of lines, whole or by byte range. A range owns the lines that start in it.

A lone CR ends a line only in a file that has no newline. A blank line is no record.
"""

import codecs
import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any, AnyStr

from beam_jobs.bad_records import BadRecord, too_large
from beam_jobs.sources.io.compression import codec
from beam_jobs.sources.io.streams import open_bytes, open_encoded, open_text
from beam_jobs.sources.reading import Range, Reading, even_ranges
from shard_format.tables.inputs import Piece

_BYTES_AT_ONCE = 1 << 20


def byte_ranges(piece: Piece, reading: Reading, target: int) -> list[Range]:
    """Cuts a file into equal ranges, if a reader can start in its middle."""
    if codec(piece.path) or reading.encoding != "utf-8":
        return []
    return even_ranges(piece.size, piece.size, target)


def read_lines(piece: Piece, reading: Reading) -> Iterator[Any]:
    """Returns each line with its line end. UTF-8 stays bytes. A line past the size limit is never held whole."""
    is_utf8 = reading.encoding == "utf-8"
    lines: Iterator[Any] = _utf8_lines(piece, reading.max_record_bytes) if is_utf8 else _other_lines(piece, reading)
    newline, carriage_return = (b"\n", b"\r") if is_utf8 else ("\n", "\r")
    first = list(islice(lines, 1))
    is_only_line = piece.start == 0 and first and not isinstance(first[0], BadRecord) and first[0][-1:] != newline
    if is_only_line:  # a file with no newline at all may end its lines with CR
        first = first[0].removesuffix(carriage_return).split(carriage_return)
    return chain(first, lines)


def _utf8_lines(piece: Piece, limit: int) -> Iterator[bytes | BadRecord]:
    offset = piece.start
    stop = math.inf if piece.stop is None else piece.stop
    with open_encoded(piece, "utf-8") as stream:
        if offset > 0:  # the line that holds the byte before the range belongs to the range before
            stream.seek(offset - 1)
            offset += _skip_line(stream, b"\n", stop - offset) - 1
        while offset < stop and (line := stream.readline(limit + 1)):
            if len(line) > limit and not line.endswith(b"\n"):
                yield too_large(limit)
                offset += _skip_line(stream, b"\n")
            else:
                yield line.removeprefix(codecs.BOM_UTF8)  # files that were joined have one on a later line too
            offset += len(line)


def _other_lines(piece: Piece, reading: Reading) -> Iterator[str | BadRecord]:
    with open_text(piece, reading.encoding) as text:
        yield from bounded_lines(text, reading.max_record_bytes)


def bounded_lines(text: IO[str], limit: int) -> Iterator[str | BadRecord]:
    """Yields each line, or a `BadRecord` in place of one that is longer than the limit."""
    while line := text.readline(limit + 1):
        if len(line) > limit and not line.endswith("\n"):
            yield too_large(limit)
            _skip_line(text, "\n")
        else:
            yield line.removeprefix("\ufeff")


def count_before(piece: Piece, reading: Reading) -> int:
    """Counts the lines that start before a byte range."""
    count = 1
    unread = piece.start - 1  # a newline in the last byte starts a line of the range itself
    with open_bytes(piece) as stream:
        while unread and (data := stream.read(min(unread, _BYTES_AT_ONCE))):
            count += data.count(b"\n")
            unread -= len(data)
    return count


def _skip_line(stream: IO[AnyStr], newline: AnyStr, at_most: float = math.inf) -> int:
    """Reads past the next newline, a little at a time, and returns how much it read."""
    skipped = 0
    while skipped <= at_most and (part := stream.readline(_BYTES_AT_ONCE)):
        skipped += len(part)
        if part.endswith(newline):
            break
    return skipped

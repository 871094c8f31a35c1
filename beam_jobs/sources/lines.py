"""Files of lines, whole or by byte range. A range owns the lines that start in it."""

import codecs
import math
from collections.abc import Iterator
from itertools import pairwise
from typing import IO, AnyStr

from beam_jobs.sources.reading import BadRecord, Reading, too_large
from beam_jobs.sources.streams import codec, open_bytes, open_text
from shard_format.inputs import Piece

_STEP = 1 << 20


def even_ranges(count: int, size: int, target: int) -> list[tuple[int, int, int]]:
    """Cuts `count` things, of `size` bytes in all, into equal ranges of at most about `target` bytes."""
    parts = max(1, min(count, math.ceil(size / target)))
    return [(a, b, size // parts) for a, b in pairwise(count * part // parts for part in range(parts + 1))]


def byte_ranges(piece: Piece, reading: Reading, target: int) -> list[tuple[int, int, int]]:
    splittable = not codec(piece.path) and reading.recipe.encoding == "utf-8"
    return even_ranges(piece.size, piece.size, target) if splittable else []


def read_lines(piece: Piece, reading: Reading) -> Iterator[bytes | BadRecord]:
    """Each line as UTF-8, with its line end. A line past the limit is never held whole."""
    limit = reading.recipe.max_record_bytes
    if reading.recipe.encoding != "utf-8":
        with open_text(piece, reading.recipe.encoding) as text:
            for characters in bounded_lines(text, limit):
                yield characters.encode(errors="surrogatepass") if isinstance(characters, str) else characters
        return
    with open_bytes(piece) as stream:
        at, stop = piece.start, math.inf if piece.stop is None else piece.stop
        if at:
            stream.seek(at - 1)
            at += _skip_line(stream, b"\n", stop - at) - 1
        while at < stop and (line := stream.readline(limit + 1)):
            if len(line) > limit and not line.endswith(b"\n"):
                yield too_large(limit)
                at += _skip_line(stream, b"\n")
            else:
                yield line.removeprefix(codecs.BOM_UTF8) if at == 0 else line
            at += len(line)


def bounded_lines(text: IO[str], limit: int) -> Iterator[str | BadRecord]:
    while line := text.readline(limit + 1):
        if len(line) > limit and not line.endswith("\n"):
            yield too_large(limit)
            _skip_line(text, "\n")
        else:
            yield line


def count_before(piece: Piece) -> int:
    """How many lines start before a byte range."""
    count, left = 1, piece.start - 1
    with open_bytes(piece) as stream:
        while left and (data := stream.read(min(left, _STEP))):
            count, left = count + data.count(b"\n"), left - len(data)
    return count


def _skip_line(stream: IO[AnyStr], newline: AnyStr, at_most: float = math.inf) -> int:
    skipped = 0
    while skipped <= at_most and (part := stream.readline(_STEP)):
        skipped += len(part)
        if part.endswith(newline):
            break
    return skipped

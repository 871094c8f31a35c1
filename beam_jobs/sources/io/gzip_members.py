"""Byte ranges of a gzip file whose records are compressed one by one. A range owns the members that start in it.

No index says where those start, and a crawled .gz file may lie unchanged inside a member, with members of its own. But
deflate stores at most 65,535 bytes unchanged in a row. So a start is known by a longer run of whole members after it.
Two ranges find their common edge in the same way, and so even a false one could only be an error, and lose no record.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from beam_jobs.sources.io.compression import ERRORS, GZIP, Decompressed
from beam_jobs.sources.io.streams import open_stored
from shard_format import DataError
from shard_format.errors import StorageError
from shard_format.tables.inputs import Piece

_LONGEST_UNCHANGED = 65_535
_BYTES_AT_ONCE = 1 << 20
_LOOKED_AT = 8 << 20


def has_many(piece: Piece, first_bytes: bytes) -> bool:
    """Returns whether a member that starts with a record comes soon after the first."""
    with open_stored(piece, likely_stop=0) as stored:
        end = min(piece.size, _LOOKED_AT)
        return _next_member(stored, 1, end, first_bytes) < end


@contextmanager
def open_range(piece: Piece, start: int, stop: int, first_bytes: bytes) -> Iterator[io.BufferedReader]:
    """Opens the data of a range's members. A record starts with `first_bytes`."""
    with open_stored(piece, likely_stop=stop) as stored:
        last = _next_member(stored, stop, piece.size, first_bytes)
        first = _next_member(stored, start, last, first_bytes) if start else 0
        data = Decompressed(stored, GZIP, first, last) if first < last else io.BytesIO()
        yield io.BufferedReader(data, _BYTES_AT_ONCE)


def _next_member(stored: IO[bytes], start: int, end: int, first_bytes: bytes) -> int:
    """Returns the first place from `start` where a member starts with a record, or else `end`."""
    for offset in range(start, end, _BYTES_AT_ONCE):
        stored.seek(offset)
        data, at = stored.read(min(_BYTES_AT_ONCE, end - offset) + len(GZIP.magic) - 1), -1
        while (at := data.find(GZIP.magic, at + 1)) >= 0:
            if _is_a_start(stored, offset + at, first_bytes):
                return offset + at
    return end


def _is_a_start(stored: IO[bytes], start: int, first_bytes: bytes) -> bool:
    members = Decompressed(stored, GZIP, start)
    try:
        if members.read(len(first_bytes)) != first_bytes:
            return False
        while members.last_end - start <= _LONGEST_UNCHANGED and members.read(_LONGEST_UNCHANGED):
            pass
    except StorageError:
        raise
    except (*ERRORS, DataError):
        return False
    return True

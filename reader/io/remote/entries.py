"""A shard as the cache keeps it: any row can be read with no index in memory and no descriptor kept open.

    each row's record | for each row: uint64 offset, uint32 length, uint32 CRC-32, seeded with the row's number

Opening an ArrayRecord file parses its whole footer, which is too slow when thousands of shards are in use at once.
"""

import os
import struct
import zlib
from collections.abc import Callable
from typing import Any

from shard_format.io.native_calls import native_call
from shard_format.manifest import Manifest
from shard_format.rows.codec import EMPTY_ROW
from shard_format.rows.layout import SEGMENT
from shard_format.tally import Count

_LINE = struct.Struct("<QII")
_ROWS_AT_ONCE = 256


class DamagedEntry(Exception):
    """The local disk, or someone's hand, has changed a cached file."""


def entry_name(sha256: str) -> str:
    return f"{sha256}.v1"  # another layout must take another ending, as releases may share a cache


def bytes_a_row(manifest: Manifest) -> int:
    """Estimates what a dataset's average row takes in an entry."""
    token_bytes = manifest.tokens * sum(column.width for column in manifest.layout.columns)
    segment_bytes = manifest.counts[Count.SEGMENTS] * SEGMENT.itemsize
    return (token_bytes + segment_bytes) // manifest.rows + len(EMPTY_ROW) + _LINE.size + 1


def write_entry(reader: Any, write: Callable[[bytes], None]) -> None:
    """Writes all the records of an ArrayRecord reader as an entry."""
    table = bytearray()
    offset = 0
    count = reader.num_records()
    for first in range(0, count, _ROWS_AT_ONCE):
        with native_call():
            records = reader.read(first, min(first + _ROWS_AT_ONCE, count))
        for row, record in enumerate(records, first):
            table += _LINE.pack(offset, len(record), zlib.crc32(record, row))
            offset += len(record)
        write(b"".join(records))
    write(bytes(table))


def read_row(path: str, row: int, rows: int) -> bytes:
    """Reads one of an entry's `rows` records, and checks it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        line_offset = os.lseek(descriptor, 0, os.SEEK_END) - (rows - row) * _LINE.size
        line = os.pread(descriptor, _LINE.size, line_offset) if line_offset >= 0 else b""
        if len(line) < _LINE.size:
            raise DamagedEntry(path)
        offset, length, checksum = _LINE.unpack(line)
        if length == 0 or offset + length > line_offset:
            raise DamagedEntry(path)
        record = os.pread(descriptor, length, offset)
    finally:
        os.close(descriptor)
    if zlib.crc32(record, row) != checksum:
        raise DamagedEntry(path)
    return record

"""A shard as the cache keeps it: any row can be read with no index in memory and no descriptor kept open.

    each row's record | for each row: uint64 offset, uint32 length, uint32 CRC-32, seeded with the row's number

Opening an ArrayRecord file parses its whole footer, which is too slow when thousands of shards are in use at once.
"""

import os
import struct
import zlib
from collections.abc import Generator

from shard_format.io.native_calls import native_call
from shard_format.io.shard_readers import check_row_count, whole_shard
from shard_format.manifest import Manifest
from shard_format.rows.codec import EMPTY_ROW
from shard_format.rows.layout import SEGMENT
from shard_format.snapshot import Snapshot
from shard_format.tally import Count

_LINE = struct.Struct("<QII")
_ROWS_AT_ONCE = 256


def entry_name(sha256: str) -> str:
    return f"{sha256}.v1"  # another layout must take another ending, as releases may share a cache


def bytes_a_row(manifest: Manifest) -> int:
    """Estimates what a dataset's average row takes in an entry."""
    token_bytes = manifest.tokens * sum(column.width for column in manifest.layout.columns)
    segment_bytes = manifest.counts[Count.SEGMENTS] * SEGMENT.itemsize
    return (token_bytes + segment_bytes) // manifest.rows + len(EMPTY_ROW) + _LINE.size + 1


def download(snapshot: Snapshot, number: int, timeout: float) -> Generator[bytes]:
    """Fetches a shard, and yields the bytes of its entry."""
    shard, path = snapshot.shard(number), snapshot.shard_path(number)
    table, offset = bytearray(), 0
    with whole_shard(path, shard.bytes, shard.sha256, timeout) as reader:
        check_row_count(path, shard, reader.num_records())
        for first in range(0, shard.rows, _ROWS_AT_ONCE):
            with native_call():
                records = reader.read(first, min(first + _ROWS_AT_ONCE, shard.rows))
            for row, record in enumerate(records, first):
                table += _LINE.pack(offset, len(record), zlib.crc32(record, row))
                offset += len(record)
            yield b"".join(records)
    yield bytes(table)


def read_row(path: str, row: int, rows: int) -> bytes:
    """Reads one of an entry's `rows` records. Raises `OSError` if the disk, or someone's hand, has changed it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        line_offset = os.lseek(descriptor, 0, os.SEEK_END) - (rows - row) * _LINE.size
        line = os.pread(descriptor, _LINE.size, line_offset) if line_offset >= 0 else b""
        if len(line) == _LINE.size:
            offset, length, checksum = _LINE.unpack(line)
            record = os.pread(descriptor, length, offset) if offset + length <= line_offset else b""
            if record and zlib.crc32(record, row) == checksum:
                return record
    finally:
        os.close(descriptor)
    raise OSError(f"{path} is damaged")

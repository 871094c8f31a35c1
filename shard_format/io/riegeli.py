"""Finds where an ArrayRecord file's chunks lie, from its footer. The library knows this, but does not tell.

ArrayRecord is built on Riegeli. A file is a run of chunks, each with a few records, cut by a header at every 64 KiB.
The last block holds a postscript chunk, which points to the footer chunk, which lists the others. Nothing here is
trusted: the library checks the hash of every chunk that it is then given.
"""

import struct
import zlib
from dataclasses import dataclass

import cramjam
import numpy as np

from shard_format.arithmetic import Array, ceil_div, places_in_runs
from shard_format.io.native_calls import native_call

BLOCK = 1 << 16
POSTSCRIPT_BYTES = 256
MARKED_BYTES = 4096
FOOTER_BYTES_A_CHUNK = 16
_BLOCK_HEADER_BYTES = 24
_CHUNK_HEADER = struct.Struct("<8xQ8xc15x")  # the size of the chunk's data, and its type
_SIMPLE_CHUNK = b"r"
_DECOMPRESS = {
    ord("s"): cramjam.snappy.decompress_raw,
    ord("z"): cramjam.zstd.decompress,
    ord("b"): cramjam.brotli.decompress,
}
_OFFSET_TAG, _RECORD_COUNT_TAG = 0x08, 0x18  # fields 1 and 3, as varints


class FormatError(ValueError):
    """The bytes are not the end of an ArrayRecord file."""


@dataclass(frozen=True)
class Footer:
    length: int  # of the footer itself, in the file
    record_count: int
    records_a_chunk: int
    chunk_bounds: Array  # chunk c is the bytes `chunk_bounds[c]` to `chunk_bounds[c + 1]`

    def bytes_of(self, first: int, stop: int) -> tuple[int, int]:
        """Returns the stretch of the file that holds the records `first` to `stop`."""
        if not 0 <= first <= stop <= self.record_count:
            raise RuntimeError(f"it has {self.record_count:,} records, not {stop:,}")
        first_chunk = first // self.records_a_chunk
        stop_chunk = ceil_div(stop, self.records_a_chunk)
        return int(self.chunk_bounds[first_chunk]), int(self.chunk_bounds[stop_chunk])


def footer_offset(tail: bytes) -> int:
    """Returns where the footer starts, from at least the last block of a file."""
    if len(tail) < BLOCK:
        raise FormatError("the file is too short")
    _, postscripts, _ = _read_chunk(tail[-BLOCK:], 0)
    offsets = _field(postscripts, _OFFSET_TAG)
    if len(offsets) == 0:
        raise FormatError("it has no postscript")
    return int(offsets[0])


def is_joined(footer_head: bytes, footer_start: int, file_size: int) -> bool:
    """Returns whether more than padding and a postscript follows a footer. Then it is the first of several files'."""
    size, _ = _CHUNK_HEADER.unpack_from(_without_block_headers(footer_head, footer_start))
    return bool(file_size - footer_start - size * BLOCK // (BLOCK - _BLOCK_HEADER_BYTES) > 2.5 * BLOCK)


def marked_range(footer_start: int) -> tuple[int, int]:
    """Returns where the end of the last records lies, and the footer's header, which has a hash of all their sizes."""
    return max(0, footer_start - MARKED_BYTES), footer_start + _CHUNK_HEADER.size + _BLOCK_HEADER_BYTES


def mark(marked: bytes) -> int:
    """Hashes the bytes of `marked_range`. That tells one file from another, at a fraction of a checksum's cost."""
    return zlib.crc32(marked)


def read_footer(tail: bytes, offset: int) -> Footer:
    """Parses the footer from the bytes of a file from `offset` on."""
    sizes, records, length = _read_chunk(tail, offset)
    entries = records[int(sizes[0]) :]  # the first record is metadata, and each of the others describes a chunk
    counts = _field(entries, _RECORD_COUNT_TAG)
    bounds = np.append(_field(entries, _OFFSET_TAG), np.uint64(offset))
    record_count = int(counts.sum())
    records_a_chunk = max(1, int(counts[0])) if len(counts) else 1
    is_ordered = (bounds[:-1] < bounds[1:]).all()
    if not is_ordered or len(bounds) != ceil_div(record_count, records_a_chunk) + 1:
        raise FormatError("its entries do not add up")
    return Footer(length, record_count, records_a_chunk, bounds)


def _read_chunk(data: bytes, offset: int) -> tuple[Array, bytes, int]:
    """Decodes the chunk that `data` starts with. Returns its records' sizes, the records, and at least its length."""
    chunk = _without_block_headers(data, offset)
    try:
        size, kind = _CHUNK_HEADER.unpack_from(chunk)
        body = chunk[_CHUNK_HEADER.size : _CHUNK_HEADER.size + size]
        if kind != _SIMPLE_CHUNK or len(body) < size:
            raise FormatError("a chunk is cut short, or of an unknown type")
        compression = body[0]
        sizes_length, rest = _take_varint(body[1:])
        sizes = _varints(_decompress(rest[:sizes_length], compression))
        records = _decompress(rest[sizes_length:], compression)
    except (struct.error, IndexError, KeyError, cramjam.DecompressionError) as error:
        raise FormatError(f"a chunk is damaged: {error!r}") from None
    if len(sizes) == 0:
        raise FormatError("a chunk is empty")
    unbroken = _CHUNK_HEADER.size + max(size, len(sizes))  # a chunk is padded to at least a byte for each record
    return sizes, records, unbroken + _BLOCK_HEADER_BYTES * (2 + unbroken // (BLOCK - _BLOCK_HEADER_BYTES))


def _without_block_headers(data: bytes, offset: int) -> bytes:
    """Removes the header at each multiple of 64 KiB, from bytes that start at `offset` in their file."""
    first_header = -offset % BLOCK
    later = (data[at + _BLOCK_HEADER_BYTES : at + BLOCK] for at in range(first_header, len(data), BLOCK))
    return b"".join([data[:first_header], *later])


def _decompress(data: bytes, compression: int) -> bytes:
    if compression == 0:
        return data
    _, compressed = _take_varint(data)  # the size once decompressed
    with native_call():
        return bytes(_DECOMPRESS[compression](compressed))


def _take_varint(data: bytes) -> tuple[int, bytes]:
    """Returns the first varint, and the bytes after it."""
    length = 1
    while data[length - 1] >= 0x80:
        length += 1
    return int(_varints(data[:length])[0]), data[length:]


def _field(messages: bytes, tag: int) -> Array:
    """Returns every value of one field, from protobuf messages that hold only varints."""
    numbers = _varints(messages)
    tags, values = numbers[: len(numbers) // 2 * 2].reshape(-1, 2).T
    return values[tags == tag]


def _varints(data: bytes) -> Array:
    """Decodes a run of varints at once: a footer has three for each row of a shard, too many for a Python loop."""
    raw = np.frombuffer(data, np.uint8)
    stops = np.flatnonzero(raw < 0x80) + 1
    if len(stops) == 0:
        return np.empty(0, np.uint64)
    lengths = np.diff(stops, prepend=0)
    shifts = (7 * places_in_runs(lengths)).astype(np.uint64)
    digits = (raw[: stops[-1]] & 0x7F).astype(np.uint64) << shifts
    return np.add.reduceat(digits, stops - lengths)

"""TFRecord and ArrayRecord files of tf.Example."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

import google_crc32c

from beam_jobs.bad_records import too_large
from beam_jobs.sources.formats.tf_example import parse_example
from beam_jobs.sources.io.joined_files import may_not_be_joined
from beam_jobs.sources.io.streams import open_bytes, range_reader
from beam_jobs.sources.reading import Range, Reading, Records, even_ranges
from shard_format import DataError
from shard_format.io import storage
from shard_format.io.array_records import RemoteArrayRecord, is_joined_locally, open_local
from shard_format.tables.inputs import Piece

_FRAME = struct.Struct("<QI")  # the length and its checksum. The data and its checksum follow.
_BATCH = 256


def read_tfrecord(piece: Piece, reading: Reading) -> Records:
    first, stop = piece.selection or (0, None)
    position = 0
    with open_bytes(piece) as stream:
        while position != stop:
            if stop is None and not stream.peek(1):
                return
            data = _read_frame(stream, position + 1, reading.max_record_bytes)
            if position >= first:
                yield position, parse_example(data)
            position += 1


def _read_frame(stream: IO[bytes], number: int, limit: int) -> bytes:
    """Reads one record's bytes, and checks both of its checksums."""
    header = stream.read(_FRAME.size)
    if len(header) < _FRAME.size:
        raise EOFError(f"it ends at record {number}")
    length, length_checksum = _FRAME.unpack(header)
    if length_checksum != _masked_crc(header[:8]):
        raise OSError(f"the checksum of record {number}'s length is wrong")
    if length > limit:
        bad = too_large(limit)
        raise DataError(f"record {number}: {bad.cause}. {bad.remedy}.")
    data = stream.read(length)
    checksum = stream.read(4)
    if len(checksum) < 4:
        raise EOFError(f"it ends inside record {number}")
    if int.from_bytes(checksum, "little") != _masked_crc(data):
        raise OSError(f"the checksum of record {number} is wrong")
    return data


def _masked_crc(data: bytes) -> int:
    """Returns CRC-32C, rotated and offset as TFRecord stores it."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def array_record_ranges(piece: Piece, reading: Reading, target: int) -> list[Range]:
    with _open_array_record(piece) as (total, _):
        first, stop = piece.selection or (0, total)
    data_bytes = 2 * piece.size * (stop - first) // max(1, total)
    return even_ranges(stop - first, data_bytes, target, first)


def read_array_record(piece: Piece, reading: Reading) -> Records:
    with _open_array_record(piece) as (total, open_range):
        first, stop = (piece.selection or (0, total)) if piece.stop is None else (piece.start, piece.stop)
        with open_range(first, stop) as reader:
            for start in range(first, stop, _BATCH):
                batch = reader.read(start, min(start + _BATCH, stop))
                yield from enumerate(map(parse_example, batch), start)


@contextmanager
def _open_array_record(piece: Piece) -> Iterator[tuple[int, Callable[[int, int], Any]]]:
    """Yields the count of records, and a function that opens a reader for a range of them."""
    try:
        file: tuple[int, Callable[[int, int], Any]]
        if storage.is_local(piece.url):
            local = open_local(piece.url)
            file, is_joined = (local.num_records(), lambda *_: nullcontext(local)), is_joined_locally(piece.url)
        else:
            remote = RemoteArrayRecord(piece.size, range_reader(piece))
            file, is_joined = (remote.record_count, remote.open), remote.is_joined
        if is_joined:  # the library would read only the first
            raise may_not_be_joined()
        yield file
    except RuntimeError as error:  # ArrayRecord's word for damage, which elsewhere could be a bug of ours
        raise OSError(str(error)) from None

"""TFRecord and ArrayRecord files of tf.Example."""

import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO, Any

import google_crc32c

from beam_jobs.bad_records import too_large
from beam_jobs.sources.formats.tf_example import parse_example
from beam_jobs.sources.io import misnamed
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
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def array_record_ranges(piece: Piece, reading: Reading, target: int) -> list[Range]:
    """Cuts a file's selected records into ranges."""
    with _as_parser_errors():
        total = _open_array_record(piece).record_count
    first, stop = piece.selection or (0, total)
    data_bytes = 2 * piece.size * (stop - first) // max(1, total)
    return even_ranges(stop - first, data_bytes, target, first)


def read_array_record(piece: Piece, reading: Reading) -> Records:
    with _as_parser_errors():
        file = _open_array_record(piece)
        if piece.stop is None:
            first, stop = piece.selection or (0, file.record_count)
        else:
            first, stop = piece.start, piece.stop
        with file.open(first, stop) as reader:
            for start in range(first, stop, _BATCH):
                batch = reader.read(start, min(start + _BATCH, stop))
                yield from enumerate(map(parse_example, batch), start)


class _LocalArrayRecord:
    """Has the interface of `RemoteArrayRecord`."""

    def __init__(self, path: str) -> None:
        self._reader = open_local(path)
        self.record_count: int = self._reader.num_records()
        self.is_joined = is_joined_locally(path)

    def open(self, first: int, stop: int) -> AbstractContextManager[Any]:
        return nullcontext(self._reader)


def _open_array_record(piece: Piece) -> _LocalArrayRecord | RemoteArrayRecord:
    file = (
        _LocalArrayRecord(piece.url)
        if storage.is_local(piece.url)
        else RemoteArrayRecord(piece.size, range_reader(piece))
    )
    if file.is_joined:  # the library would read only the first
        raise misnamed.joined()
    return file


@contextmanager
def _as_parser_errors() -> Iterator[None]:
    """ArrayRecord reports a damaged file as a `RuntimeError`, which could also be a bug of ours elsewhere."""
    try:
        yield
    except RuntimeError as error:
        raise OSError(str(error)) from None

"""TFRecord and ArrayRecord files of tf.Example."""

import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import google_crc32c

from beam_jobs.sources.lines import even_ranges
from beam_jobs.sources.reading import Reading, Records, too_large
from beam_jobs.sources.streams import open_bytes, open_stored
from beam_jobs.sources.tf_example import parse_example
from shard_format import DataError, DatasetError, storage
from shard_format.inputs import Piece
from shard_format.shards import open_array_record

_FRAME = struct.Struct("<QI")  # the length and its checksum. The data and its checksum follow.
_BATCH = 256


def read_tfrecord(piece: Piece, reading: Reading) -> Records:
    first, stop = piece.selection or (0, None)
    limit = reading.recipe.max_record_bytes
    with open_bytes(piece) as stream:
        for position in count() if stop is None else range(stop):
            frame = stream.read(_FRAME.size)
            if not frame and stop is None:
                return
            if len(frame) < _FRAME.size:
                raise EOFError(f"it ends at record {position + 1}")
            length, checksum = _FRAME.unpack(frame)
            if checksum != _masked_crc(frame[:8]):
                raise OSError(f"the checksum of record {position + 1}'s length is wrong")
            if length > limit:
                raise DataError(f"record {position + 1}: {too_large(limit).cause}. {too_large(limit).remedy}.")
            data, footer = stream.read(length), stream.read(4)
            if len(footer) < 4:
                raise EOFError(f"it ends inside record {position + 1}")
            if int.from_bytes(footer, "little") != _masked_crc(data):
                raise OSError(f"the checksum of record {position + 1} is wrong")
            if position >= first:
                yield position, parse_example(data)


def _masked_crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def array_record_ranges(piece: Piece, reading: Reading, target: int) -> list[tuple[int, int, int]]:
    if not _opens_in_place(piece):
        return []
    with _array_record(piece) as reader:
        total = reader.num_records()
    first, stop = piece.selection or (0, total)
    size = 2 * piece.size * (stop - first) // max(1, total)
    return [(first + a, first + b, part) for a, b, part in even_ranges(stop - first, size, target)]


def read_array_record(piece: Piece, reading: Reading) -> Records:
    with _array_record(piece) as reader:
        whole = piece.selection or (0, reader.num_records())
        first, stop = whole if piece.stop is None else (piece.start, piece.stop)
        for start in range(first, stop, _BATCH):
            yield from enumerate(map(parse_example, reader.read(start, min(start + _BATCH, stop))), start)


def _opens_in_place(piece: Piece) -> bool:
    return storage.is_local(piece.url) or piece.url.startswith("gs://")


@contextmanager
def _array_record(piece: Piece) -> Iterator[Any]:
    try:
        if _opens_in_place(piece):
            yield open_array_record(piece.url)
            return
        with tempfile.NamedTemporaryFile() as copy, open_stored(piece) as remote:
            shutil.copyfileobj(remote, copy)
            copy.flush()
            yield open_array_record(copy.name)
    except (DatasetError, RuntimeError) as error:
        raise OSError(str(error.__cause__ or error)) from None

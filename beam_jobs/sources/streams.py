"""Opens input files, local or remote, and decompresses them by their names."""

import bz2
import gzip
import io
import lzma
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from backports import zstd

from shard_format import storage
from shard_format.inputs import Piece

_BUFFER = 1 << 20
_LONG_WINDOW = {zstd.DecompressionParameter.window_log_max: 31}  # what `zstd --long=31` writes
# All of these read every member or frame, and raise EOFError on a file that is cut short.
CODECS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".zst": lambda file: zstd.open(file, options=_LONG_WINDOW),  # type: ignore[arg-type]
    ".zstd": lambda file: zstd.open(file, options=_LONG_WINDOW),  # type: ignore[arg-type]
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def codec(path: str) -> Callable[[Any], Any] | None:
    return CODECS.get(os.path.splitext(path)[1].lower())


def open_stored(piece: Piece) -> Any:
    """The file's bytes as they are stored."""
    if storage.is_local(piece.url):
        return open(piece.url, "rb", buffering=_BUFFER if piece.size > _BUFFER else -1)
    return storage.filesystem(piece.url).open(piece.url, "rb")


@contextmanager
def open_bytes(piece: Piece) -> Iterator[io.BufferedReader]:
    with open_stored(piece) as stored:
        decompress = codec(piece.path)
        if decompress and not piece.size:
            raise EOFError("it has no bytes at all")
        stream = decompress(stored) if decompress else stored
        yield stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(stream, _BUFFER)


@contextmanager
def open_text(piece: Piece, encoding: str) -> Iterator[io.TextIOWrapper]:
    """Only a newline ends a line. A bad byte becomes a lone surrogate, which later marks its one record as bad."""
    with open_bytes(piece) as stream:
        yield io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, "surrogateescape", "\n")


def version_in(info: dict[str, Any]) -> str:
    """From a remote file's listing. A checksum comes first: the same bytes uploaded again are no change."""
    keys = ("crc32c", "md5Hash", "blob_id", "ETag", "etag", "generation", "mtime", "LastModified", "created")
    return f"{info['size']}:" + next((str(info[key]) for key in keys if info.get(key)), "")


def local_version(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}"


def file_version(path: str) -> str:
    if storage.is_local(path):
        return local_version(os.stat(path))
    fs = storage.filesystem(path)
    fs.invalidate_cache()
    return version_in(fs.info(path))

"""Compressed files. Each is a run of whole streams, with nothing else but padding between them or after the last.

The libraries' own file objects stop without a word at bytes that they cannot parse, so the streams are joined here.
"""

import bz2
import io
import lzma
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import IO, Any, NamedTuple

from backports import zstd
from isal import igzip_lib

from beam_jobs.sources.io.joined_files import PADDING, more_after_its_end

ERRORS: Any = (igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError, OSError, EOFError)
EXPANSION = 3  # roughly, bytes of data for each compressed byte
_STORED_AT_ONCE = 1 << 16  # what is left of these is copied at each stream's end, and a stream may be one record
_BYTES_AT_ONCE = 1 << 20


class Codec(NamedTuple):
    name: str
    magic: bytes
    decompressor: Callable[[], Any]  # for one stream


_LONG_WINDOW: Any = {zstd.DecompressionParameter.window_log_max: 31}  # what `zstd --long=31` writes
GZIP = Codec("gzip", b"\x1f\x8b\x08", partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_GZIP))
_ZSTD = Codec("zstd", b"\x28\xb5\x2f\xfd", partial(zstd.ZstdDecompressor, options=_LONG_WINDOW))
CODECS = {
    **dict.fromkeys((".gz", ".gzip"), GZIP),
    **dict.fromkeys((".zst", ".zstd"), _ZSTD),
    ".bz2": Codec("bzip2", b"BZh", bz2.BZ2Decompressor),
    ".xz": Codec("xz", b"\xfd7zXZ\x00", lzma.LZMADecompressor),
}
_SHORT_FORMS = {".tgz": ".tar.gz", ".tbz": ".tar.bz2", ".tbz2": ".tar.bz2", ".txz": ".tar.xz", ".tzst": ".tar.zst"}


def full_name(path: str) -> str:
    """Returns `a.tar.gz` for `data/A.tgz`."""
    stem, suffix = os.path.splitext(path.rpartition("/")[2].lower())
    return stem + _SHORT_FORMS.get(suffix, suffix)


def codec(path: str) -> Codec | None:
    return CODECS.get(os.path.splitext(full_name(path))[1])


class Decompressed(io.RawIOBase):
    """A compressed file's data. Going back in it means starting again."""

    def __init__(self, stored: IO[bytes], its_codec: Codec, start: int = 0, stop: int = sys.maxsize) -> None:
        """Its streams lie from `start` to `stop` in the stored file."""
        self._bounds = range(start, stop)
        self._stored = stored
        self._codec = its_codec
        self._rewind()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        while whence == os.SEEK_END and self._read(_BYTES_AT_ONCE):
            pass
        wanted = offset + (0 if whence == os.SEEK_SET else self._position)
        if wanted < self._position:
            self._rewind()
        while self._position < wanted and self._read(min(_BYTES_AT_ONCE, wanted - self._position)):
            pass
        return self._position

    def _rewind(self) -> None:
        self._stored.seek(self._bounds.start)
        self._decompressor = self._codec.decompressor()
        self._position = 0
        self.last_end = 0  # of a whole stream, in the stored file
        self._start = b""  # the first stored bytes after that, and after any padding
        self._is_finished = False

    def _read(self, most: int) -> bytes:
        data = b""
        while not data and not self._is_finished:
            try:
                data = self._decompress_some(most)
            except ERRORS:
                if self.last_end and not self._codec.magic.startswith(self._start[: len(self._codec.magic)]):
                    raise more_after_its_end(f"{self._codec.name} data", self.last_end) from None
                raise
        self._position += len(data)
        return data

    def _decompress_some(self, most: int) -> bytes:
        stored = b""
        if self._decompressor.eof:
            stored = self._after_padding()
            self._is_finished = not stored
            self._decompressor = self._codec.decompressor()
        elif self._decompressor.needs_input and not (stored := self._more()):
            raise OSError("it ends inside its compressed data")  # warcio would take EOFError for the end
        return bytes(self._decompressor.decompress(stored, most)) if not self._is_finished else b""

    def _more(self) -> bytes:
        return self._stored.read(min(_STORED_AT_ONCE, self._bounds.stop - self._stored.tell()))

    def _after_padding(self) -> bytes:
        """Returns the first bytes of the next stream, or none at the end of the file."""
        rest = self._decompressor.unused_data
        self.last_end = self._stored.tell() - len(rest)
        rest = rest.lstrip(PADDING)
        while not rest and (more := self._more()):
            rest = more.lstrip(PADDING)
        if len(rest) < _STORED_AT_ONCE:  # ISA-L misreads a gzip header that it is given in parts
            rest += self._more()
        self._start = bytes(rest)
        return self._start

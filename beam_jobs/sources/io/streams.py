"""Opens input files, local or remote, decompresses them by their names, and hashes their bytes as they pass."""

import io
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

import xxhash

from beam_jobs.sources.io import hub, misnamed
from beam_jobs.sources.io.archive_entries import Allowance
from beam_jobs.sources.io.compression import Decompressed, codec
from beam_jobs.sources.io.versions import changed_meanwhile, local_stat
from shard_format.io import storage
from shard_format.io.array_records import Extent, ReadRange
from shard_format.tables.inputs import Piece
from shard_format.tally import Tally

BAD_BYTES = "surrogateescape"  # each becomes a lone surrogate, which later marks its one record as bad
_BUFFER = 1 << 20
_FIRST_REQUEST = 1 << 20
_LARGEST_REQUEST = 32 << 20
_GROWTH = 8


class ShareHash:
    """Takes bytes as they pass, in any order and any number of times, and keeps those that it needs next."""

    def __init__(self, start: int, stop: int) -> None:
        self.unseen = range(start, stop)
        self._hash = xxhash.xxh3_128()

    def see(self, offset: int, data: bytes | memoryview) -> None:
        if self.unseen and offset <= self.unseen.start < offset + len(data):
            part = memoryview(data)[self.unseen.start - offset : self.unseen.stop - offset]
            self._hash.update(part)
            self.unseen = self.unseen[len(part) :]

    def digest(self) -> str | None:
        """Returns the hash, or None if some of the share has not been seen."""
        return None if self.unseen else self._hash.hexdigest()


@dataclass(frozen=True, slots=True)
class HashedPiece(Piece):
    """A piece whose bytes are shown to its hash, whichever format opens it."""

    hash: ShareHash = field(kw_only=True, compare=False)
    remarks: Tally = field(kw_only=True, compare=False)  # its format notes here what it passes over


@dataclass(frozen=True, slots=True)
class ArchiveMember(HashedPiece):
    """A file in an archive, which is read as a remote one is."""

    read_range: ReadRange = field(kw_only=True, compare=False)
    allowance: Allowance = field(kw_only=True, compare=False)  # its archive's
    depth: int = field(kw_only=True, compare=False)  # how many archives it is inside


def hashed(piece: Piece, remarks: Tally | None = None) -> HashedPiece:
    values = {each.name: getattr(piece, each.name) for each in fields(Piece)}
    return HashedPiece(**values, hash=ShareHash(*piece.hashed_bytes), remarks=Tally() if remarks is None else remarks)


def remarks_of(piece: Piece) -> Tally:
    return piece.remarks if isinstance(piece, HashedPiece) else Tally()


class _LocalFile(io.FileIO):
    """Checks that what it has opened is the version that was listed, as a name can lead elsewhere for a moment."""

    def __init__(self, piece: Piece) -> None:
        super().__init__(piece.url)
        self._piece = piece
        if local_stat(os.fstat(self.fileno())).version != piece.version:
            self.close()
            raise changed_meanwhile(piece)

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        _show(self._piece, self.tell() - count, memoryview(buffer)[:count])
        return count


def _show(piece: Piece, offset: int, data: bytes | memoryview) -> None:
    if isinstance(piece, HashedPiece):
        piece.hash.see(offset, data)


def range_reader(piece: Piece) -> ReadRange:
    """Returns a function that fetches a range of a remote file."""
    if isinstance(piece, ArchiveMember):
        return piece.read_range
    whole = b""  # a plain web server may answer with the whole file, which is then kept

    def read_range(start: int, stop: int) -> bytes:
        nonlocal whole
        if hub.is_at_a_commit(piece.url):
            data = hub.read_range(piece.url, start, stop)
        elif len(answer := whole or storage.request_range(piece.url, start, stop)) == piece.size:
            whole, data = answer, answer[start:stop]
        else:
            data = storage.checked_range(piece.url, answer, start, stop)
        _show(piece, start, data)
        return data

    return read_range


def open_stored(piece: Piece, likely_stop: int | None = None) -> Any:
    """Opens the file's bytes as they are stored. Not much past `likely_stop` is fetched ahead."""
    buffer_size = min(piece.size + 1, _BUFFER)
    if storage.is_local(piece.url):
        return io.BufferedReader(_LocalFile(piece), buffer_size)
    return io.BufferedReader(RemoteFile(piece.size, range_reader(piece), likely_stop), buffer_size)


def finish_hash(piece: HashedPiece) -> str | None:
    """Reads what the piece's hash has not seen, and returns the hash."""
    if unseen := piece.hash.unseen:
        with open_stored(piece, likely_stop=unseen.stop) as file:
            file.seek(unseen.start)
            while piece.hash.unseen and file.read1(_BUFFER):
                pass
    return piece.hash.digest()


@contextmanager
def open_bytes(piece: Piece) -> Iterator[io.BufferedReader]:
    """Opens the file's bytes, decompressed if its name says so."""
    with open_stored(piece, likely_stop=piece.stop) as stored:
        its_codec = codec(piece.path)
        if its_codec and not piece.size:
            raise EOFError("it has no bytes at all")
        yield io.BufferedReader(Decompressed(stored, its_codec), _BUFFER) if its_codec else stored


@contextmanager
def open_encoded(piece: Piece, encoding: str) -> Iterator[io.BufferedReader]:
    """Opens the bytes of a file of text, and refuses one that is something else."""
    with open_bytes(piece) as stream:
        if piece.start == 0:
            misnamed.check_is_text(piece.path, stream.peek(1)[: misnamed.HEAD_BYTES], encoding)
        yield stream


@contextmanager
def open_text(piece: Piece, encoding: str, newline: str = "\n") -> Iterator[io.TextIOWrapper]:
    """Opens the file as text, in which by default only a newline ends a line."""
    skipping_bom = "utf-8-sig" if encoding == "utf-8" else encoding
    with open_encoded(piece, encoding) as stream:
        yield io.TextIOWrapper(stream, skipping_bom, errors=BAD_BYTES, newline=newline)


class RemoteFile(io.RawIOBase):
    """Requests start small, for a look at a header or a footer, and grow for as long as reading goes forward."""

    def __init__(self, size: int, read_range: ReadRange, likely_stop: int | None = None) -> None:
        """`likely_stop` is where reading will end, give or take a line."""
        self._size = size
        self._read_range = read_range
        self._likely_stop = size if likely_stop is None else likely_stop
        self._position = 0
        self._request_bytes = _FIRST_REQUEST
        self._fetched: deque[Extent] = deque(maxlen=2)  # Parquet goes back and forth between columns

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        start, data = self._extent_at(self._position)
        part = memoryview(data)[self._position - start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _extent_at(self, position: int) -> Extent:
        for start, data in self._fetched:
            if start <= position < start + len(data):
                return start, data
        gaps = [position - (start + len(data)) for start, data in self._fetched]
        if any(0 <= gap < self._request_bytes for gap in gaps):
            self._request_bytes = min(self._request_bytes * _GROWTH, _LARGEST_REQUEST)
        else:
            self._request_bytes = _FIRST_REQUEST
        enough = max(position, self._likely_stop) + _FIRST_REQUEST
        stop = min(position + self._request_bytes, enough, self._size)
        self._fetched.append((position, self._read_range(position, stop)))
        return self._fetched[-1]

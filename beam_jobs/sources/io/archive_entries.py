"""Lists the members of a tar or zip file, within limits on what it may unpack."""

import os
import posixpath
import stat
import struct
import sys
import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import IO, Any

from beam_jobs.sources.io.joined_files import PADDING, more_after_its_end, skip_padding
from shard_format import DataError

_MOST_EXPANSION = 1000  # times the archive's stored size
_ALWAYS_ALLOWED = 256 << 20
_MOST_MEMBERS = 2_000_000
_LONGEST_NAME = 4096
_MOST_BYTES_OF_NAMES = 256 << 20
_BYTES_OF_A_HEADER = 512
_LARGEST_HEADER = 1 << 18  # with its long names and attributes
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of the name and the extra field, which follow
_LONGEST_DESCRIPTOR = 24  # a member's sizes may follow its data
_END_RECORD, _END_RECORD_BYTES = b"PK\x05\x06", 22
_LONGEST_END = _END_RECORD_BYTES + (1 << 16)
_FIRST_MEMBERS, _FIRST_BYTES = 1000, 8 << 20
_IS_ENCRYPTED = 1
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_UNPACK_IT = "Unpack it with `unzip` or `7z x`, and give its folder."


@dataclass(slots=True)
class ArchiveEntry:
    name: str
    size: int
    place: int  # of its bytes in the archive. A link has its target's.
    open: Callable[[], IO[bytes]] | None  # None for a device, or a link that leads to no file
    is_link: bool = False
    is_superseded: bool = False  # a later entry has its name, and would be unpacked over it
    points_to: str | None = None  # a symbolic link's target, as it is written


def past_a_limit(what: str) -> DataError:
    return DataError(f"{what}, which is past the limit for an archive. If you trust it, unpack it and give its folder.")


class Allowance:
    """What one stored archive may unpack, together with the archives inside it."""

    def __init__(self, stored_bytes: int) -> None:
        self._most_bytes = max(_ALWAYS_ALLOWED, stored_bytes * _MOST_EXPANSION)
        self._bytes = self._members = self._bytes_of_names = 0

    def take(self, name: str, size: int) -> None:
        """Counts a member by its header, before any of it is unpacked."""
        self._members += 1
        self._bytes_of_names += len(name)
        if len(name) > _LONGEST_NAME or self._bytes_of_names > _MOST_BYTES_OF_NAMES:
            raise past_a_limit(f"a member's name has over {_LONGEST_NAME:,} characters, or all have over 256 MiB")
        if self._members > _MOST_MEMBERS:
            raise past_a_limit(f"it has over {_MOST_MEMBERS:,} members")
        self.take_bytes(size + _BYTES_OF_A_HEADER)

    def take_bytes(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._most_bytes:
            raise past_a_limit(f"it unpacks to over {self._most_bytes:,} bytes, or {_MOST_EXPANSION:,} times its size")


def first_names(stream: IO[bytes], *, is_zip: bool) -> list[str]:
    """Returns those of an archive's first members, with little of it read."""
    if is_zip:
        return [entry.name for entry in zip_entries(stream, Allowance(sys.maxsize))[:_FIRST_MEMBERS]]
    names = []
    watched: Any = _Watched(stream)
    for info in islice(tarfile.TarFile(fileobj=watched), _FIRST_MEMBERS):
        names.append(info.name)
        watched.room = _LARGEST_HEADER
        if info.offset_data + info.size > _FIRST_BYTES:
            break
    return names


def _linked(link: ArchiveEntry, target: ArchiveEntry | None) -> ArchiveEntry:
    return replace(target, name=link.name, is_link=True) if target else link


def _as_unpacked(entries: list[ArchiveEntry]) -> list[ArchiveEntry]:
    """Follows one archive's symbolic links to its files, and marks the entries that later ones replace."""
    last = {entry.name: entry for entry in entries}
    found = []
    for entry in entries:
        is_superseded = last[entry.name] is not entry
        if entry.points_to:
            entry = _linked(entry, last.get(posixpath.normpath(posixpath.join(entry.name, "..", entry.points_to))))
        entry.is_superseded = is_superseded
        found.append(entry)
    return found


class _Watched:
    """tarfile reads a header whole, however long that says it is. While `room` is set, no more than that is read."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.seek, self.tell, self.seekable, self._read = stream.seek, stream.tell, stream.seekable, stream.read
        self.room: int | None = _LARGEST_HEADER

    def read(self, size: int) -> bytes:
        if self.room is not None:
            self.room -= size
            if self.room < 0 or size < 0:
                raise past_a_limit(f"a member's name or header has over {_LARGEST_HEADER:,} bytes")
        return self._read(size)


def tar_entries(stream: IO[bytes], allowance: Allowance) -> list[ArchiveEntry]:
    """Lists a tar file, or several that were joined. All else in it must be padding."""
    entries = _of_one_tar(stream, allowance)
    while skip_padding(stream, allowance.take_bytes):
        start = stream.tell()
        try:
            entries += _of_one_tar(stream, allowance)
        except tarfile.ReadError as error:
            raise DataError(
                f"after the tar's end mark, from byte {start:,} of its data, comes something that is no whole tar: "
                f"{error}. Fetch it again, or unpack it with `tar` and give its folder."
            ) from None
    return entries


def _of_one_tar(stream: IO[bytes], allowance: Allowance) -> list[ArchiveEntry]:
    """Reads from a first header through the end mark."""
    watched: Any = _Watched(stream)
    archive = tarfile.TarFile(fileobj=watched)
    entries: list[ArchiveEntry] = []
    by_name: dict[str, ArchiveEntry] = {}
    for info in archive:
        allowance.take(info.name, max(0, info.size + _LARGEST_HEADER - watched.room - tarfile.BLOCKSIZE))
        watched.room = _LARGEST_HEADER
        info.pax_headers = {}  # which nothing needs any more, and each member would hold
        if info.isdir():
            continue
        name = posixpath.normpath(info.name)
        opener: Any = partial(archive.extractfile, info)
        entry = ArchiveEntry(name, info.size, info.offset_data, opener if info.isfile() else None)
        if info.islnk():
            entry = _linked(entry, by_name.get(posixpath.normpath(info.linkname)))
        elif info.issym():
            entry.points_to = info.linkname
        by_name[name] = entry
        entries.append(entry)
    watched.room = None
    stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes any bad header for the end
        raise EOFError(f"at byte {archive.offset:,} of its data there is neither a header nor the end mark")
    return _as_unpacked(entries)


def zip_entries(stream: IO[bytes], allowance: Allowance) -> list[ArchiveEntry]:
    """Lists a zip file. Its members and its directory must account for all of it."""
    try:
        archive = zipfile.ZipFile(stream)
    except (NotImplementedError, ValueError) as error:  # a version that does not exist, or a name that is garbled
        raise zipfile.BadZipFile(error) from None
    infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
    entries = []
    for info in infos:
        allowance.take(info.filename, info.file_size)
        name = info.filename.replace("\\", "/")  # as PowerShell writes it
        if stat.S_ISLNK(info.external_attr >> 16):
            with _open_in_zip(archive, info) as link:
                target = os.fsdecode(link.read(_LONGEST_END))
            entries.append(ArchiveEntry(name, 0, info.header_offset, None, points_to=target))
        elif not name.endswith("/"):
            entries.append(ArchiveEntry(name, info.file_size, info.header_offset, partial(_open_in_zip, archive, info)))
    _check_nothing_follows(stream, archive)
    _check_nothing_lies_between(stream, infos, archive.start_dir)
    return _as_unpacked(entries)


def _open_in_zip(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    if info.flag_bits & _IS_ENCRYPTED:
        raise DataError(f"its member {info.filename} needs a password. {_UNPACK_IT}")
    if info.compress_type not in _METHODS:
        method = zipfile.compressor_names.get(info.compress_type, f"method {info.compress_type}")  # type: ignore[attr-defined]
        raise DataError(f"its member {info.filename} is compressed with {method}, which is not supported. {_UNPACK_IT}")
    try:
        return archive.open(info)
    except NotImplementedError as error:
        raise DataError(f"its member {info.filename} has {error}, which is not supported. {_UNPACK_IT}") from None


def _check_nothing_follows(stream: IO[bytes], archive: zipfile.ZipFile) -> None:
    start = stream.seek(max(0, stream.seek(0, os.SEEK_END) - _LONGEST_END))
    tail = stream.read()
    end = tail.rfind(_END_RECORD) + _END_RECORD_BYTES + len(archive.comment)
    if tail[end:].strip(PADDING):
        raise more_after_its_end("zip", start + end)


def _check_nothing_lies_between(stream: IO[bytes], infos: list[zipfile.ZipInfo], directory: int) -> None:
    """zipfile lists only the last of several archives that were joined."""
    end = 0
    for info in [*infos, None]:
        start = info.header_offset if info else directory
        if start < end:
            raise zipfile.BadZipFile(f"two members overlap at byte {start:,}")
        if start - end > _LONGEST_DESCRIPTOR:
            raise DataError(
                f"its directory does not list bytes {end:,} to {start:,}. If several archives were joined, give each "
                f"by itself. If that is a program that unpacks it: {_UNPACK_IT}"
            )
        if info:
            stream.seek(start)
            lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size, b"\0"))
            end = start + _LOCAL_HEADER.size + sum(lengths) + info.compress_size

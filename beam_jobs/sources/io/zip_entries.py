"""Lists a zip file. Its members and its directory must account for all of it."""

import os
import stat
import struct
import zipfile
from functools import partial
from typing import IO

from beam_jobs.sources.io.archive_entries import Allowance, ArchiveEntry, as_unpacked
from beam_jobs.sources.io.joined_files import PADDING, more_after_its_end
from shard_format import DataError

_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of the name and the extra field, which follow
_LONGEST_DESCRIPTOR = 24  # a member's sizes may follow its data
_END_RECORD, _END_RECORD_BYTES = b"PK\x05\x06", 22
_LONGEST_END = _END_RECORD_BYTES + (1 << 16)
_IS_ENCRYPTED = 1
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_UNPACK_IT = "Unpack it with `unzip` or `7z x`, and give its folder."


def list_entries(stream: IO[bytes], allowance: Allowance) -> list[ArchiveEntry]:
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
            with _open(archive, info) as link:
                target = os.fsdecode(link.read(_LONGEST_END))
            entries.append(ArchiveEntry(name, 0, info.header_offset, None, points_to=target))
        elif not name.endswith("/"):
            entries.append(ArchiveEntry(name, info.file_size, info.header_offset, partial(_open, archive, info)))
    _check_nothing_follows(stream, archive)
    _check_nothing_lies_between(stream, infos, archive.start_dir)
    return as_unpacked(entries)


def _open(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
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

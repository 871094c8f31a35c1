"""Lists a tar file, or several that were joined. All else in it must be padding."""

import posixpath
import tarfile
from functools import partial
from typing import IO, Any

from beam_jobs.sources.io.archive_entries import Allowance, ArchiveEntry, as_unpacked, linked, past_a_limit
from beam_jobs.sources.io.joined_files import skip_padding
from shard_format import DataError

_LARGEST_HEADER = 1 << 18  # with its long names and attributes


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


def list_entries(stream: IO[bytes], allowance: Allowance) -> list[ArchiveEntry]:
    entries = _of_one_archive(stream, allowance)
    while skip_padding(stream, allowance.take_bytes):
        start = stream.tell()
        try:
            entries += _of_one_archive(stream, allowance)
        except tarfile.ReadError as error:
            raise DataError(
                f"after the tar's end mark, from byte {start:,} of its data, comes something that is no whole tar: "
                f"{error}. Fetch it again, or unpack it with `tar` and give its folder."
            ) from None
    return entries


def _of_one_archive(stream: IO[bytes], allowance: Allowance) -> list[ArchiveEntry]:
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
            entry = linked(entry, by_name.get(posixpath.normpath(info.linkname)))
        elif info.issym():
            entry.points_to = info.linkname
        by_name[name] = entry
        entries.append(entry)
    watched.room = None
    stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes any bad header for the end
        raise EOFError(f"at byte {archive.offset:,} of its data there is neither a header nor the end mark")
    return as_unpacked(entries)

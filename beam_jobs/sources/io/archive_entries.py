"""What an archive lists, and the limits on what it may unpack."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import IO, Self

from shard_format import DataError

_MOST_EXPANSION = 1000  # times the archive's stored size
_ALWAYS_ALLOWED = 256 << 20
_MOST_MEMBERS = 2_000_000
_LONGEST_NAME = 4096
_MOST_BYTES_OF_NAMES = 256 << 20
_DEEPEST = 3
_BYTES_OF_A_HEADER = 512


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


@dataclass
class _Taken:
    bytes: int = 0
    members: int = 0
    bytes_of_names: int = 0


@dataclass(frozen=True)
class Allowance:
    """What one stored archive may unpack, together with the archives inside it."""

    most_bytes: int
    taken: _Taken
    depth: int = 1

    @classmethod
    def of(cls, stored_bytes: int) -> Self:
        return cls(max(_ALWAYS_ALLOWED, stored_bytes * _MOST_EXPANSION), _Taken())

    def inside(self) -> Self:
        if self.depth == _DEEPEST:
            raise past_a_limit(f"it is inside {_DEEPEST} other archives")
        return replace(self, depth=self.depth + 1)

    def take(self, name: str, size: int) -> None:
        """Counts a member by its header, before any of it is unpacked."""
        taken = self.taken
        taken.members += 1
        taken.bytes_of_names += len(name)
        if len(name) > _LONGEST_NAME or taken.bytes_of_names > _MOST_BYTES_OF_NAMES:
            raise past_a_limit(f"a member's name has over {_LONGEST_NAME:,} characters, or all have over 256 MiB")
        if taken.members > _MOST_MEMBERS:
            raise past_a_limit(f"it has over {_MOST_MEMBERS:,} members")
        self.take_bytes(size + _BYTES_OF_A_HEADER)

    def take_bytes(self, size: int) -> None:
        self.taken.bytes += size
        if self.taken.bytes > self.most_bytes:
            raise past_a_limit(f"it unpacks to over {self.most_bytes:,} bytes, or {_MOST_EXPANSION:,} times its size")


def linked(link: ArchiveEntry, target: ArchiveEntry | None) -> ArchiveEntry:
    return replace(target, name=link.name, is_link=True) if target else link


def as_unpacked(entries: list[ArchiveEntry]) -> list[ArchiveEntry]:
    """Follows one archive's symbolic links to its files, and marks the entries that later ones replace."""
    last = {entry.name: entry for entry in entries}
    found = []
    for entry in entries:
        is_superseded = last[entry.name] is not entry
        if entry.points_to:
            entry = linked(entry, last.get(posixpath.normpath(posixpath.join(entry.name, "..", entry.points_to))))
        entry.is_superseded = is_superseded
        found.append(entry)
    return found

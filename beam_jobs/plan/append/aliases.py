"""What runs have found out by reading input files: which of a dataset's files each one is, or that it is none."""

import gzip
import zlib
from typing import Self

import msgspec

from shard_format.io import storage
from shard_format.tables.inputs import Piece, as_table, from_table

_ALIASES = "runs/aliases.json.gz"


class Alias(msgspec.Struct, frozen=True):
    path: str
    version: str
    changed_at: int | None
    same_as: tuple[str, str] | None  # the path and version, in the inputs table, of the file with the same bytes
    snapshot: int  # the one that it was compared with
    content: str | None = None  # its hash, if the user vouched that it is a file that was added with none
    index_stamp: str | None = None

    @classmethod
    def of(cls, file: Piece, same_as: tuple[str, str] | None, snapshot: int, content: str | None) -> Self:
        return cls(file.path, file.version, file.changed_at, same_as, snapshot, content, _index_stamp(file))

    def describes(self, file: Piece) -> bool:
        return (self.version, self.changed_at, self.index_stamp) == (file.version, file.changed_at, _index_stamp(file))

    def is_later_than(self, file: Piece) -> bool | None:
        """Takes a file that was added at this path. Only a local disk can tell."""
        return self.changed_at > file.changed_at if self.changed_at and file.changed_at else None


def _index_stamp(file: Piece) -> str | None:
    return file.index_version and f"{file.index_version}:{file.index_changed_at or ''}"


def load_aliases(root: str) -> dict[str, Alias]:
    """Returns the aliases by their paths. Losing them costs only the time to read those files again."""
    try:
        return {alias.path: alias for alias in from_table(storage.read(f"{root}/{_ALIASES}"), Alias)}
    except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error, UnicodeError, ValueError):
        return {}


def save_aliases(root: str, findings: list[Alias]) -> None:
    """Adds these, and drops the findings that held only for an earlier snapshot."""
    if findings:
        aliases = load_aliases(root) | {alias.path: alias for alias in findings}
        valid = (each for each in aliases.values() if each.same_as or each.snapshot == findings[0].snapshot)
        storage.write(f"{root}/{_ALIASES}", as_table(valid))

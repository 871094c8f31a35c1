"""What was found out by reading a file that had moved or been touched, so that it is read only once."""

import gzip
import zlib
from collections.abc import Iterable

import msgspec

from shard_format.io import storage
from shard_format.tables.inputs import Piece, as_table, from_table


class Alias(msgspec.Struct, frozen=True):
    path: str
    version: str
    changed_at: int | None
    same_as: tuple[str, str] | None  # the path and version, in the inputs table, of the file with the same bytes
    snapshot: int  # the one that it was compared with
    content: str | None = None  # its hash, if the user vouched that it is a file that was added with none

    def describes(self, file: Piece) -> bool:
        return (self.version, self.changed_at) == (file.version, file.changed_at)


def load_aliases(root: str) -> dict[str, Alias]:
    """Returns the aliases by their paths. Losing them costs only the time to read those files again."""
    try:
        return {alias.path: alias for alias in from_table(storage.read(_path(root)), Alias)}
    except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error, UnicodeError, ValueError):
        return {}


def save_aliases(root: str, new: Iterable[Alias], snapshot: int) -> None:
    """Adds to the stored aliases, and drops the findings that held only for an earlier snapshot."""
    aliases = load_aliases(root) | {alias.path: alias for alias in new}
    storage.write(_path(root), as_table(each for each in aliases.values() if each.same_as or each.snapshot == snapshot))


def _path(root: str) -> str:
    return f"{root}/runs/aliases.json.gz"

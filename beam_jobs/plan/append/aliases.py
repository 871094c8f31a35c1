"""What was found out by reading a file that had moved or been touched, so that it is read only once."""

import gzip
import io
import zlib
from collections.abc import Iterable

import msgspec

from shard_format.io import storage, stored_json
from shard_format.tables.inputs import Piece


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
        file = gzip.GzipFile(fileobj=io.BytesIO(storage.read(_path(root))))
        return {alias.path: alias for alias in stored_json.decode_items(file, Alias)}
    except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error, UnicodeError, ValueError):
        return {}


def save_aliases(root: str, new: Iterable[Alias], snapshot: int) -> None:
    """Adds to the stored aliases, and drops the findings that held only for an earlier snapshot."""
    aliases = load_aliases(root) | {alias.path: alias for alias in new}
    buffer = io.BytesIO()
    with gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=1, mtime=0) as file:
        array = stored_json.ArrayWriter(file)
        for alias in aliases.values():
            if alias.same_as or alias.snapshot == snapshot:
                array.add(alias)
        array.finish()
    storage.write(_path(root), buffer.getvalue())


def _path(root: str) -> str:
    return f"{root}/runs/aliases.json.gz"

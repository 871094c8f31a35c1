"""Reads a shard, local or remote: one row at a time, or whole."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from shard_format.errors import REPAIR_REMEDY, DatasetError, MissingFile
from shard_format.io import storage
from shard_format.io.array_records import Extent, RemoteArrayRecord, fetch_extents, local_mark, open_extents, open_local
from shard_format.io.native_calls import native_call
from shard_format.io.riegeli import FormatError
from shard_format.tables.shards import Shard


class RowReader(Protocol):
    def read(self, row: int) -> bytes:
        """Returns one row's record. Its checksum is checked, and any number of threads may call at once."""


class LocalShard:
    """Holds the file open until its last reference goes."""

    def __init__(self, path: str, shard: Shard) -> None:
        self._path = path
        with _errors_naming_shard(path):
            self._reader = open_local(path)
            mark = local_mark(path)
        check_shard(path, shard, self._reader.num_records(), mark)

    def read(self, row: int) -> bytes:
        try:
            return self._reader.read([row])[0]  # a longer list goes to a thread pool, at twice the CPU time
        except RuntimeError as error:
            raise DatasetError(f"Shard {self._path} is damaged or unreadable: {error}") from error


class RemoteShard:
    """Costs a request to open and one for each row, and holds no descriptor."""

    def __init__(self, path: str, shard: Shard, timeout: float | None = None) -> None:
        self._path = path
        with _errors_naming_shard(path):
            self._file = RemoteArrayRecord(shard.bytes, partial(storage.read_range, path, timeout=timeout), shard.rows)
        check_shard(path, shard, self._file.record_count, self._file.mark)
        self.memory_bytes = self._file.memory_bytes

    def read(self, row: int) -> bytes:
        with _errors_naming_shard(self._path), self._file.open(row, row + 1) as reader, native_call():
            return reader.read([row])[0]


@contextmanager
def whole_shard(path: str, size: int, sha256: str, timeout: float | None = None) -> Iterator[Any]:
    """Fetches a shard in a few requests, checks its SHA-256, and yields an ArrayRecord reader of it."""

    def checked_extents() -> Iterator[Extent]:
        checksum = hashlib.sha256()
        for offset, data in fetch_extents(partial(storage.read_range, path, timeout=timeout), 0, size):
            checksum.update(data)
            yield offset, data
        if checksum.hexdigest() != sha256:
            raise DatasetError(f"Shard {path} has the wrong checksum. {REPAIR_REMEDY}")

    with _errors_naming_shard(path), open_extents(size, checked_extents()) as reader:
        yield reader


def check_shard(path: str, shard: Shard, rows: int, mark: int | None = None) -> None:
    """Compares a file with the index. One whose checksum is right needs no `mark`.

    A shard that 0.2 or 0.1 wrote has no mark, so only `tokenmill verify` notices another file in its place.
    """
    if rows != shard.rows:
        raise DatasetError(f"Shard {path} holds {rows} rows where {shard.rows} were written.")
    if mark is not None and shard.mark not in (0, mark):
        raise DatasetError(f"Shard {path} is damaged, or another file has taken its place. {REPAIR_REMEDY}")


@contextmanager
def _errors_naming_shard(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MissingFile.at(path) from None
    except (RuntimeError, FormatError) as error:
        if storage.is_local(path) and not storage.exists(path):
            raise MissingFile.at(path) from None
        raise DatasetError(f"Shard {path} is damaged or unreadable: {error}") from error

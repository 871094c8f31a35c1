"""Brings whole shards into the cache, ahead of need or on demand, and holds those that are in use.

The cache keeps a shard as an *entry*, of which any row can be read with no index in memory and no descriptor kept open:

    each row's record | for each row: uint64 offset, uint32 length, uint32 CRC-32, seeded with the row's number

An open ArrayRecord file costs a descriptor and a parsed footer, which is too much when a mixture has thousands of
shards in use at once. A download takes a request for each 32 MiB. It is tried again if it is cut off, has a wrong
checksum or meets a server error, and an entry that is damaged or deleted is downloaded again.
"""

import os
import struct
import threading
import zlib
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from cachetools import LRUCache, cached

from reader.io.concurrency import KeyedLocks, Threads, with_retries
from reader.io.remote.cache import ShardCache
from reader.io.remote.row_size import record_bytes
from reader.settings import ReadLimits
from reader.sources import Source
from shard_format import DatasetError
from shard_format.arithmetic import ceil_div
from shard_format.io.array_records import BYTES_A_REQUEST
from shard_format.io.native_calls import native_call
from shard_format.io.shard_readers import check_shard, whole_shard
from shard_format.snapshot import Snapshot

_LINE = struct.Struct("<QII")
_ROWS_AT_ONCE = 256
_MOST_DOWNLOADS = 16
_BYTES_IN_FLIGHT = 512 << 20  # a shard is in memory until its checksum is known


class _Entry(NamedTuple):
    source: Source
    shard: int
    name: str
    rows: int


class Downloads:
    def __init__(self, cache: ShardCache, limits: ReadLimits, shard_bytes: int) -> None:
        """`shard_bytes` is the size of a usual shard."""
        self.cache = cache
        self._limits = limits
        at_once = min(limits.threads or _MOST_DOWNLOADS, _MOST_DOWNLOADS, max(2, _BYTES_IN_FLIGHT // shard_bytes))
        self._at_once = threading.Semaphore(at_once)
        self._ahead = Threads(at_once)
        self._fetching = KeyedLocks()
        self._lock = threading.Lock()  # for the two below
        self._wanted: dict[tuple[Source, int], _Entry] = {}
        self._held: set[str] = set()

    def want(self, shards: Iterable[tuple[Source, int]]) -> None:
        """Starts to fetch these shards, in this order, and releases every other."""
        with self._lock:
            before = self._wanted
            self._wanted = {key: before.get(key) or _entry_of(*key) for key in shards}
            for name in self._held - {entry.name for entry in self._wanted.values()}:
                self._held.remove(name)
                self.cache.release(name)
            for key in self._wanted:
                if key not in before:
                    self._ahead.submit(self._fetch_ahead, key)

    def fetch(self, source: Source, shard: int) -> None:
        """Waits until the cache holds a shard. The store's failure is a `DatasetError`, and the disk's an `OSError`."""
        self._hold(self._entry(source, shard), self._limits.attempts)

    def read(self, source: Source, shard: int, row: int) -> bytes | None:
        """Returns a row, or None if its shard is not held, or has been lost or damaged on the local disk."""
        entry = self._entry(source, shard)
        try:
            return _read_row(self.cache.held_path(entry.name), row, entry.rows)
        except FileNotFoundError:
            return None
        except OSError:
            self.cache.discard(entry.name)
            return None

    def close(self) -> None:
        self._ahead.close()
        self.cache.close()

    def _entry(self, source: Source, shard: int) -> _Entry:
        return self._wanted.get((source, shard)) or _entry_of(source, shard)

    def _fetch_ahead(self, key: tuple[Source, int]) -> None:
        """Tries once to fetch a shard that is still wanted. The retries, and the error, wait until a row needs it."""
        if entry := self._wanted.get(key):
            with suppress(DatasetError, OSError):
                self._hold(entry, attempts=1)

    def _hold(self, entry: _Entry, attempts: int) -> None:
        with self._fetching[entry.name]:
            if not self.cache.hold(entry.name):
                with self._at_once:
                    with_retries(attempts, lambda: self._download(entry))
            with self._lock:
                self._held.add(entry.name)

    def _download(self, entry: _Entry) -> None:
        snapshot = entry.source.snapshot_on_disk()
        requests = ceil_div(snapshot.shard(entry.shard).bytes, BYTES_A_REQUEST)
        with self.cache.sole_download(entry.name, self._limits.timeout, requests, snapshot.shard_path(entry.shard)):
            if not self.cache.hold(entry.name):  # or another process has just fetched it
                expected_bytes = entry.rows * bytes_a_row(entry.source, self._limits)
                with closing(_entry_bytes(snapshot, entry.shard, self._limits.timeout)) as content:
                    self.cache.add(entry.name, expected_bytes, content)


def _entry_of(source: Source, shard: int) -> _Entry:
    """Another layout must take another ending than `v1`, as releases may share a cache."""
    stored = source.snapshot_on_disk().shard(shard)
    return _Entry(source, shard, f"{stored.sha256}.v1", stored.rows)


@cached(LRUCache(4096), key=lambda source, *_: (source.id, source.digest), condition=threading.Condition())
def bytes_a_row(source: Source, limits: ReadLimits = ReadLimits()) -> int:  # noqa: B008  It is frozen.
    """Estimates what a dataset's average row takes in an entry."""
    return ceil_div(record_bytes(source.snapshot_on_disk(), limits), source.manifest.rows) + _LINE.size


def _entry_bytes(snapshot: Snapshot, number: int, timeout: float) -> Generator[bytes]:
    """Fetches a shard, and yields the bytes of its entry."""
    shard, path = snapshot.shard(number), snapshot.shard_path(number)
    table, offset = bytearray(), 0
    with whole_shard(path, shard.bytes, shard.sha256, timeout) as reader:
        check_shard(path, shard, reader.num_records())
        for first in range(0, shard.rows, _ROWS_AT_ONCE):
            with native_call():
                records = reader.read(first, min(first + _ROWS_AT_ONCE, shard.rows))
            for row, record in enumerate(records, first):
                table += _LINE.pack(offset, len(record), zlib.crc32(record, row))
                offset += len(record)
            yield b"".join(records)
    yield bytes(table)


def _read_row(path: str, row: int, rows: int) -> bytes:
    """Reads one of an entry's `rows` records. Raises `OSError` if the disk, or someone's hand, has changed it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        line_offset = os.lseek(descriptor, 0, os.SEEK_END) - (rows - row) * _LINE.size
        line = os.pread(descriptor, _LINE.size, line_offset) if line_offset >= 0 else b""
        if len(line) == _LINE.size:
            offset, length, checksum = _LINE.unpack(line)
            record = os.pread(descriptor, length, offset) if offset + length <= line_offset else b""
            if record and zlib.crc32(record, row) == checksum:
                return record
    finally:
        os.close(descriptor)
    raise OSError(f"{path} is damaged")

"""Brings whole shards into the cache, ahead of need or on demand, and holds those that are in use."""

import threading
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from reader.io.concurrency import KeyedLocks, Threads, with_retries
from reader.io.remote.cache import ShardCache
from reader.io.remote.entries import bytes_a_row, download, entry_name, read_row
from reader.settings import ReadLimits
from reader.sources import Source
from shard_format import DatasetError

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
            return read_row(self.cache.held_path(entry.name), row, entry.rows)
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
        with self.cache.sole_download(entry.name):
            if not self.cache.hold(entry.name):  # or another process has just fetched it
                with closing(download(snapshot, entry.shard, self._limits.timeout)) as content:
                    self.cache.add(entry.name, entry.rows * bytes_a_row(snapshot.manifest), content)


def _entry_of(source: Source, shard: int) -> _Entry:
    stored = source.snapshot_on_disk().shard(shard)
    return _Entry(source, shard, entry_name(stored.sha256), stored.rows)

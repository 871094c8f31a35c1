"""Brings whole shards into the cache, ahead of need or on demand, and holds those that are in use."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from reader.io.remote.by_row import KeyedLocks, with_retries
from reader.io.remote.cache import ShardCache
from reader.io.remote.entries import DamagedEntry, bytes_a_row, entry_name, read_row, write_entry
from reader.io.threads import Threads
from reader.settings import ReadLimits
from reader.sources import Source
from shard_format import DatasetError
from shard_format.io.shard_readers import check_row_count, whole_shard

_MOST_DOWNLOADS = 16
_BYTES_IN_FLIGHT = 512 << 20  # a shard is in memory until its checksum is known


class _Wanted(NamedTuple):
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
        self._slots = threading.Semaphore(at_once)
        self._ahead = Threads(at_once)
        self._fetching = KeyedLocks()
        self._lock = threading.Lock()  # for the two below
        self._wanted: dict[tuple[Source, int], _Wanted] = {}
        self._held: set[str] = set()

    def want(self, shards: Iterable[tuple[Source, int]]) -> None:
        """Starts to fetch these shards, in this order, and releases every other."""
        with self._lock:
            before = self._wanted
            self._wanted = {key: before.get(key) or _describe(*key) for key in shards}
            for name in self._held - {wanted.name for wanted in self._wanted.values()}:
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
        wanted = self._entry(source, shard)
        try:
            return read_row(self.cache.held_path(wanted.name), row, wanted.rows)
        except FileNotFoundError:
            return None
        except (DamagedEntry, OSError):
            self.cache.discard(wanted.name)
            return None

    def close(self) -> None:
        self._ahead.close()
        self.cache.close()

    def _entry(self, source: Source, shard: int) -> _Wanted:
        return self._wanted.get((source, shard)) or _describe(source, shard)

    def _fetch_ahead(self, key: tuple[Source, int]) -> None:
        """Tries once to fetch a shard that is still wanted. The retries, and the error, wait until a row needs it."""
        if wanted := self._wanted.get(key):
            with suppress(DatasetError, OSError):
                self._hold(wanted, attempts=1)

    def _hold(self, wanted: _Wanted, attempts: int) -> None:
        with self._fetching[wanted.name]:
            if not self.cache.hold(wanted.name):
                with self._slots:
                    with_retries(attempts, lambda: self._download(wanted))
            with self._lock:
                self._held.add(wanted.name)

    def _download(self, wanted: _Wanted) -> None:
        snapshot = wanted.source.snapshot_on_disk()
        shard = snapshot.shard(wanted.shard)
        path = snapshot.shard_path(wanted.shard)
        with (
            self.cache.new_entry(wanted.name, shard.rows * bytes_a_row(snapshot.manifest)) as draft,
            whole_shard(path, shard.bytes, shard.sha256, self._limits.timeout) as reader,
        ):
            check_row_count(path, shard, reader.num_records())
            write_entry(reader, draft.write)


def _describe(source: Source, shard: int) -> _Wanted:
    stored = source.snapshot_on_disk().shard(shard)
    return _Wanted(source, shard, entry_name(stored.sha256), stored.rows)

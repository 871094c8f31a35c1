"""Rows straight from the store, a request each."""

import threading
from collections import OrderedDict
from concurrent.futures import CancelledError

from reader.io.concurrency import KeyedLocks, with_retries
from reader.settings import ReadLimits
from reader.sources import Source
from shard_format import DatasetError
from shard_format.io.shard_readers import RemoteShard

_FOOTER_BYTES = 128 << 20  # about 5 million rows' worth
_SMALLEST_CHARGE = 4096


class RowRequests:
    """Keeps the footers of the shards that were used last, so that most rows need no second request."""

    def __init__(self, limits: ReadLimits) -> None:
        self._limits = limits
        self._opening = KeyedLocks()
        self._lock = threading.Lock()
        self._shards: OrderedDict[tuple[Source, int], RemoteShard] = OrderedDict()
        self._bytes = 0
        self._is_closed = False

    def read(self, source: Source, shard: int, row: int) -> bytes:
        return with_retries(self._limits.attempts, lambda: self._read_once((source, shard), row))

    def close(self) -> None:
        """Lets the requests under way end, and repeats none of them."""
        self._is_closed = True

    def _read_once(self, key: tuple[Source, int], row: int) -> bytes:
        if self._is_closed:
            raise CancelledError
        try:
            return self._opened(key).read(row)
        except DatasetError:  # the fault may lie in the footer that was fetched
            with self._lock:
                self._forget(key)
            raise

    def _opened(self, key: tuple[Source, int]) -> RemoteShard:
        with self._opening[key]:
            with self._lock:
                if key in self._shards:
                    self._shards.move_to_end(key)
                    return self._shards[key]
            source, shard = key
            snapshot = source.snapshot_on_disk()
            opened = RemoteShard(snapshot.shard_path(shard), snapshot.shard(shard), self._limits.timeout)
            with self._lock:
                self._shards[key] = opened
                self._bytes += _charge(opened)
                while self._bytes > _FOOTER_BYTES:
                    self._forget(next(iter(self._shards)))
            return opened

    def _forget(self, key: tuple[Source, int]) -> None:
        if key in self._shards:
            self._bytes -= _charge(self._shards.pop(key))


def _charge(shard: RemoteShard) -> int:
    return max(shard.memory_bytes, _SMALLEST_CHARGE)

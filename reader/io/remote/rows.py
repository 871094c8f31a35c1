"""The rows of a reader's remote sources: from the cache where it has room, and otherwise by a request each.

The order is arithmetic, so the shards of the coming steps are known, and are downloaded before a batch waits for them.
If the cache's disk is full, missing or read-only, the same batches come by a request for each row.
"""

import os
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import CancelledError
from functools import partial
from itertools import zip_longest

from cachetools import LRUCache, cached

from reader.io.concurrency import Threads, with_retries
from reader.io.remote.cache import ShardCache
from reader.io.remote.downloads import Downloads, bytes_a_row
from reader.io.remote.working_sets import SlowReadWarning, as_many_as_fit, sources_to_cache
from reader.ordering.order import Window
from reader.ordering.schedule import Schedule
from reader.settings import ReadLimits, Settings
from reader.sources import RowAddress, Source
from shard_format import DatasetError, UsageError
from shard_format.io.machine_cache import cache_folder
from shard_format.io.shard_readers import RemoteShard

_THREADS = 64
_STEPS_AHEAD = 16
_STEPS_BETWEEN_LOOKS = 4
_FOOTER_BYTES = 128 << 20  # about 5 million rows' worth
_SMALLEST_FOOTER = 4096
_SECONDS_WITHOUT_THE_CACHE = 30  # after it has failed


class RemoteRows:
    def __init__(self, sources: list[Source], settings: Settings) -> None:
        limits = settings.limits
        self._own_strands = settings.own_strands
        self._threads = Threads(limits.threads or _THREADS)
        self._attempts = limits.attempts
        self._is_closed = False
        # The footers of the shards that were used last, so that most rows need no second request.
        footers = LRUCache(_FOOTER_BYTES, getsizeof=lambda shard: max(shard.memory_bytes, _SMALLEST_FOOTER))
        self._opened = cached(footers, condition=threading.Condition())(partial(_open_shard, timeout=limits.timeout))
        self._downloads: Downloads | None = None
        self._cached: set[str] = set()
        self._cache_failed_at: float | None = None
        self._looking = threading.Lock()
        self._last_look: tuple[Schedule | None, int] = (None, 0)
        self._windows: list[Window] = []
        try:
            cache = _open_cache(limits)
        except OSError as error:
            _warn_of_failed_cache(error)
            return
        self._threads.map(bytes_a_row, [(source, limits) for source in sources])  # side by side, and then remembered
        self._cached = sources_to_cache(sources, settings, cache.budget)
        self._downloads = Downloads(cache, limits, max(each.manifest.bytes // each.manifest.shards for each in sources))

    def look_ahead(self, schedule: Schedule, sources: dict[str, Source], step: int) -> None:
        """Starts to fetch the shards that the steps from this one on will need, and releases those before it."""
        with self._looking:
            last_schedule, last_step = self._last_look
            has_just_looked = schedule is last_schedule and abs(step - last_step) < _STEPS_BETWEEN_LOOKS
            if self._downloads is None or has_just_looked:
                return
            self._last_look = (schedule, step)
            cached = {key: source for key, source in sources.items() if key in self._cached}
            by_source = schedule.coming(range(step, step + _STEPS_AHEAD), cached, self._own_strands)
            # Every source's present window comes before any source's next one.
            windows = [window for rank in zip_longest(*by_source) for window in rank if window]
            if windows != self._windows:
                self._windows = windows
                self._downloads.want(as_many_as_fit(windows, self._downloads.cache.budget))

    def read(self, addresses: Sequence[RowAddress]) -> list[bytes]:
        """Returns the rows' records, in the order of the addresses."""
        found = self._from_cache(addresses)
        absent = dict.fromkeys(address[:2] for address, record in zip(addresses, found, strict=True) if record is None)
        if absent and self._fetch([(source, shard) for source, shard in absent if source.id in self._cached]):
            found = [record or self._from_cache([address])[0] for address, record in zip(addresses, found, strict=True)]
        others = [address for address, record in zip(addresses, found, strict=True) if record is None]
        calls = [(self._attempts, partial(self._request, *address)) for address in others]
        requested = iter(self._threads.map(with_retries, calls))
        return [record or next(requested) for record in found]

    def close(self) -> None:
        self._threads.close()
        self._is_closed = True  # the requests under way end, and none is repeated
        if self._downloads:
            self._downloads.close()

    def _request(self, source: Source, shard: int, row: int) -> bytes:
        if self._is_closed:
            raise CancelledError
        try:
            return self._opened(source, shard).read(row)
        except DatasetError:  # the fault may lie in the footer that was fetched
            with self._opened.cache_lock:
                self._opened.cache.pop(self._opened.cache_key(source, shard), None)
            raise

    def _from_cache(self, addresses: Sequence[RowAddress]) -> list[bytes | None]:
        if self._downloads is None:
            return [None] * len(addresses)
        read = self._downloads.read
        return [read(source, shard, row) if source.id in self._cached else None for source, shard, row in addresses]

    def _fetch(self, shards: list[tuple[Source, int]]) -> bool:
        """Waits for these shards. Returns False if it did not try, as the cache has just failed."""
        failed_at = self._cache_failed_at
        if self._downloads is None or (failed_at and time.monotonic() - failed_at < _SECONDS_WITHOUT_THE_CACHE):
            return False
        try:
            self._threads.map(self._downloads.fetch, shards)
        except OSError as error:
            if failed_at is None and not self._downloads.cache.is_closed:
                _warn_of_failed_cache(error)
            self._cache_failed_at = time.monotonic()
        return True


def _open_cache(limits: ReadLimits) -> ShardCache:
    """Opens the folder that the settings name, or else the environment, or else the default one."""
    budget = limits.cache_bytes
    if budget is None and (text := os.environ.get("TOKENMILL_CACHE_BYTES")):
        if not text.isdecimal():
            raise UsageError(f"TOKENMILL_CACHE_BYTES must be a whole number of bytes, not {text!r}.")
        budget = int(text)
    return ShardCache(cache_folder(limits.cache_dir), budget)


def _warn_of_failed_cache(error: OSError) -> None:
    warnings.warn(
        f"The shard cache cannot be used: {error}. Reading will be slow: each row that is not cached costs a request. "
        "Set TOKENMILL_CACHE_DIR to a local disk with room, and TOKENMILL_CACHE_BYTES to what all its readers may use.",
        SlowReadWarning,
        stacklevel=2,
    )


def _open_shard(source: Source, shard: int, timeout: float) -> RemoteShard:
    snapshot = source.snapshot_on_disk()
    return RemoteShard(snapshot.shard_path(shard), snapshot.shard(shard), timeout)

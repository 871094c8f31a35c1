"""How the reader's I/O is run: on threads, once for each key, and again after a failure."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

from shard_format.errors import DatasetError, StorageError

T = TypeVar("T")


class Threads:
    """Runs calls in order, on daemon threads: `concurrent.futures` would hold up an exit while a request is stuck."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._started = 0
        self._lock = threading.Lock()
        self._calls: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None] = SimpleQueue()
        self._is_closed = False

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._started < self._most and not self._is_closed:
                self._started += 1
                threading.Thread(target=self._work, name="tokenmill-reader", daemon=True).start()
        self._calls.put((future, function, arguments))
        if self._is_closed:  # looked at last, as the threads may have ended just now
            future.cancel()
        return future

    def map(self, function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> list[T]:
        """Returns each call's result, in order. After a failure, the calls that have not started never do."""
        futures = [self.submit(function, *arguments) for arguments in calls]
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def map_ahead(self, function: Callable[[Any], T], items: Iterable[Any], ahead: int) -> Iterator[T]:
        """Yields each item's result, in order, with that many more calls submitted."""
        futures = (self.submit(function, item) for item in items)
        pending = deque(islice(futures, ahead))
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft().result()

    def close(self) -> None:
        """Cancels what has not started, and does not wait for what has.

        It takes no lock: the garbage collector calls it for a dropped reader, on any thread, even inside `submit`.
        """
        self._is_closed = True
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            future, function, arguments = call
            if self._is_closed:
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except BaseException as error:
                    future.set_exception(error)
            del call, future, function, arguments  # an idle thread must not keep a reader alive
        self._calls.put(None)  # for the next thread


def with_retries(attempts: int, request: Callable[[], T]) -> T:
    """Makes a request until it succeeds, that many times at most. The last failure is raised as a `DatasetError`."""
    for attempt in range(1, attempts):
        try:
            return request()
        except (DatasetError, StorageError) as error:
            logging.getLogger(__name__).warning("Attempt %d of %d failed: %s", attempt, attempts, error)
            time.sleep(0.1 * 2**attempt)
    try:
        return request()
    except StorageError as error:
        raise DatasetError(str(error)) from error


class KeyedLocks:
    """A lock for each key, from a fixed set: two keys seldom share one, and then only wait."""

    def __init__(self) -> None:
        self._locks = [threading.Lock() for _ in range(4096)]

    def __getitem__(self, key: object) -> threading.Lock:
        return self._locks[hash(key) % len(self._locks)]

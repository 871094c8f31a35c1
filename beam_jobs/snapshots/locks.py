"""Keeps whatever rewrites or deletes apart from every other writer, in a folder or a bucket.

Each command leaves a lock file under `locks/`, and then looks for the others'. So of two, at least one sees the other.
Commits do not exclude each other, as only one can create a snapshot's file. A purge or a `clean` excludes all.
A job holds a lock only while it commits, and its workers hold none: see `RemovalWatch`.

On its own machine, the kernel says whether a lock's process lives. Elsewhere a lock is a lease: its holder keeps
writing a second file, and is taken for dead after `_LEASE_SECONDS` of silence, by the store's own clock. No library
locks both folders and buckets. A command that was frozen for that long stops before its next change, but a request that
it had already sent can still arrive.
"""

import logging
import platform
import random
import threading
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from shard_format import DataError
from shard_format.errors import RUN_AGAIN
from shard_format.io import storage
from shard_format.manifest import Operation

_LEASE_SECONDS = 30.0
_LONGEST_WAIT = 600.0
_SECONDS_BETWEEN_LOOKS = 0.5
_ALIVE = ".alive"
_EXCLUSIVE = (Operation.PURGE, Operation.CLEAN)
_HOST = f"{zlib.crc32(platform.node().encode()):08x}"


class Busy(DataError):
    """Another command is changing the dataset."""


class Lock:
    """One command's lock file: `locks/TIME-RANDOM-HOST.OPERATION`."""

    def __init__(self, root: str, operation: Operation) -> None:
        self.root = root
        self.operation = operation
        self._name = f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}-{_HOST}.{operation}"
        self._renewed_at = time.time()

    def confirm(self) -> None:
        """Raises if another command may have taken this one for dead. Call it before each change."""
        if abs(time.time() - self._renewed_at) > _LEASE_SECONDS / 3:
            self._renew()

    def delete(self, paths: Iterable[str]) -> None:
        def delete_one(path: str) -> None:
            self.confirm()
            storage.remove(path)

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(delete_one, paths))

    @contextmanager
    def held(self) -> Iterator[None]:
        path, done = self._path(self._name), threading.Event()
        renewer = threading.Thread(target=self._keep_renewing, args=(done,), daemon=True)
        with storage.draft(path) as local:
            renewer.start()
            try:
                storage.publish(local, path)
                yield
            finally:
                done.set()
                renewer.join()
                with suppress(OSError):  # then it is a dead command's
                    storage.remove(path)
                    storage.remove(path + _ALIVE)

    def rivals(self) -> list[str]:
        """Returns the locks of the living commands that this one may not run beside, and deletes the dead ones'.

        It looks again after deleting a lock: a holder that has renewed it meanwhile goes on, and shows by that file.
        """
        while True:
            files = storage.listing(f"{self.root}/locks")
            if self._name not in files:
                raise self._lost()
            seen: dict[str, float] = {}
            for file, found in files.items():
                name = file.removesuffix(_ALIVE)
                seen[name] = max(seen.get(name, 0), storage.modified(found))
            now = seen.pop(self._name)
            rivals = [name for name in sorted(seen) if self._excludes(operation_of(name))]
            dead = [name for name in rivals if not self._is_alive(name, now - seen[name])]
            if not dead:
                return rivals
            for name in dead:
                storage.remove(self._path(name if name in files else name + _ALIVE))

    def keeps_its_place(self, rivals: list[str]) -> bool:
        """Of those that wait for each other, all but the earliest purge or `clean` take their locks back."""
        earlier = (operation_of(name) for name in rivals if name < self._name)
        return self.operation in _EXCLUSIVE and not any(operation in _EXCLUSIVE for operation in earlier)

    def _excludes(self, other: str) -> bool:
        return other in tuple(Operation) and (other in _EXCLUSIVE or self.operation in _EXCLUSIVE)

    def _is_alive(self, name: str, silent_seconds: float) -> bool:
        is_held = storage.is_held(self._path(name)) if f"-{_HOST}." in name else None
        return silent_seconds <= _LEASE_SECONDS if is_held is None else is_held

    def _keep_renewing(self, done: threading.Event) -> None:
        while not done.wait(_LEASE_SECONDS / 6):
            with suppress(OSError, DataError):  # `confirm` will try again, and say why
                self._renew()

    def _renew(self) -> None:
        started = time.time()
        storage.write(self._path(self._name + _ALIVE), b"")
        if not storage.exists(self._path(self._name)):
            raise self._lost()
        self._renewed_at = started

    def _lost(self) -> DataError:
        return DataError(f"This command was held up for so long that another took over {self.root}. {RUN_AGAIN}")

    def _path(self, name: str) -> str:
        return f"{self.root}/locks/{name}"


def operation_of(name: str) -> str:
    return name.rpartition(".")[2]


@contextmanager
def locked(root: str, operation: Operation, *, waits: bool = True) -> Iterator[Lock]:
    """Waits until no command that excludes this one is under way, or raises `Busy`."""
    deadline = time.monotonic() + (_LONGEST_WAIT if waits else 0)
    has_said_so = False
    while True:
        lock = Lock(root, operation)
        with lock.held():
            while rivals := lock.rivals():
                what = f"Another command is changing {root} ({operation_of(rivals[0])})."
                if time.monotonic() >= deadline:
                    raise Busy(f"{what} Nothing was changed by this one: run it again when that has ended.")
                if not has_said_so:
                    logging.getLogger("tokenmill").warning("%s Waiting for it.", what)
                    has_said_so = True
                if not lock.keeps_its_place(rivals):
                    break
                _pause()
            else:
                yield lock
                return
        _pause()


def _pause() -> None:
    time.sleep(_SECONDS_BETWEEN_LOOKS * (0.5 + random.SystemRandom().random()))

"""A folder of shards with a budget, which any number of readers and processes can share.

It is a subfolder of the one that the user names, whose other files are never touched. A reader holds an entry by a
hard link, and one reader downloads it under a file lock, so processes share a cache with no server. If that reader is
killed, another takes over at once, and if it is suspended, after 30 seconds.

shards/SHA256        finished entries; the least recently used go first
readers/ID/SHA256    a hard link to each entry that this reader holds. An entry with such a link is never evicted.
readers/ID/alive     locked while the reader lives, so that a dead reader's links can be removed
downloads/SHA256     locked, and touched now and then, while a reader downloads that entry, so that the others wait.
                     If the store fails, it holds that reader's timeout and the error, for them to read.
usage                at least the bytes in the folder. Its lock is taken to add to it, and to evict.
"""

import errno
import fcntl
import math
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from reader.io.remote import lock_files
from shard_format.errors import StorageError

_LARGEST_DEFAULT_BUDGET = 64 << 30
SMALLEST_CHARGE = 64 << 10  # for any file, so that a budget also bounds the number of files
_KEPT_BY_AN_EVICTION = 0.8  # of the budget
_LOCK_SECONDS = 10  # a process that is suspended with the lock must not stop the others
_DOWNLOAD_SECONDS = 30  # with no sign of life, after which another reader takes a download over
_TOUCHES = 120  # in that time
_ALIVE = "alive"
SUBFOLDER = "tokenmill-shard-cache"


class ShardCache:
    """One reader's use of the folder. Its methods raise `OSError` if the disk fails or the budget has no room."""

    def __init__(self, folder: Path, budget: int | None) -> None:
        self.folder = folder / SUBFOLDER
        self._shards = self.folder / "shards"
        self._own = self.folder / "readers" / uuid.uuid4().hex
        self._own_prefix = f"{self._own}/"
        self._alive: IO[bytes] | None = None
        self._thread_lock = threading.Lock()
        self._process = os.getpid()
        self.is_closed = False
        with self._locked() as usage:
            used, _ = self._survey()
            _write_count(usage, used)
        half_the_room = (shutil.disk_usage(folder).free + used) // 2
        self.budget = min(_LARGEST_DEFAULT_BUDGET, half_the_room) if budget is None else budget

    def held_path(self, name: str) -> str:
        """Returns where to read an entry that this reader holds."""
        return self._own_prefix + name

    def hold(self, name: str) -> bool:
        """Keeps an entry until it is released. Returns False if the cache does not have it."""
        try:
            os.link(self._shards / name, self._own / name)
        except FileExistsError:
            pass
        except FileNotFoundError:
            return False
        return True

    def release(self, name: str) -> None:
        """Lets an entry be evicted, though after those that were released earlier."""
        with suppress(OSError):
            os.utime(self._own / name)
            os.unlink(self._own / name)

    def discard(self, name: str) -> None:
        """Removes a damaged entry."""
        for folder in (self._own, self._shards):
            with suppress(OSError):
                os.unlink(folder / name)

    @contextmanager
    def sole_download(self, name: str, timeout: float = math.inf, requests: int = 1, url: str = "") -> Iterator[None]:
        """Waits while another reader downloads this entry, and takes over from one that seems suspended.

        The wait counts as an attempt of this reader's own. So it raises `StorageError` if the store fails the other
        reader, or takes longer than `timeout` for each of the download's `requests`.
        """
        path = self.folder / "downloads" / name
        deadline = time.monotonic() + timeout * requests

        def check(has_been_touched: bool) -> None:
            self._check_open()
            if has_been_touched and time.monotonic() > deadline:  # so the store is slow, and not the other reader
                raise StorageError(f"{url or name} gave no answer in {timeout:g} seconds to a reader of this cache.")

        while True:
            self._check_open()
            path.parent.mkdir(parents=True, exist_ok=True)
            with lock_files.file_lock(path, _DOWNLOAD_SECONDS, check) as (descriptor, is_locked):
                if not is_locked:
                    with self._locked():  # so that, of those who wait, none removes another's new lock
                        lock_files.remove(descriptor, path)
                elif not lock_files.is_at(descriptor, path):  # the one before has ended
                    lock_files.raise_noted_failure(descriptor, timeout)
                else:
                    try:
                        with (
                            lock_files.touching(descriptor, _DOWNLOAD_SECONDS / _TOUCHES),
                            lock_files.noting_failure(descriptor, timeout),
                        ):
                            yield
                    finally:
                        lock_files.remove(descriptor, path)
                    return
            deadline = time.monotonic() + timeout * requests

    def add(self, name: str, expected_bytes: int, content: Iterable[bytes]) -> None:
        """Writes an entry, which this reader then holds. It claims more of the budget if it outgrows its estimate."""
        path = self._own / f"{uuid.uuid4().hex}.draft"
        try:
            self._reserve(path, expected_bytes)
            with path.open("r+b") as file:
                for data in content:
                    if file.tell() + len(data) > expected_bytes:
                        self._reserve(path, file.tell() + len(data))
                    file.write(data)
                file.truncate()
            with suppress(FileExistsError):  # another reader was quicker, with the same bytes
                os.link(path, self._shards / name)
            if not self.hold(name):
                path.replace(self._own / name)
        finally:
            path.unlink(missing_ok=True)

    def _reserve(self, path: Path, size: int) -> None:
        """Grows a file to that size, and first evicts what it must. The file's size is then its claim on the budget."""
        with self._locked() as usage:
            added = _charge(size) - (_charge(path.stat().st_size) if path.exists() else 0)
            used = int.from_bytes(os.pread(usage, 8, 0), "little")
            if used + added > self.budget:
                used = self._evict(down_to=int(self.budget * _KEPT_BY_AN_EVICTION) - added)
                _write_count(usage, used)
            if used + added > self.budget:
                raise OSError(errno.ENOSPC, f"Its budget of {size_text(self.budget)} is all in use")
            _write_count(usage, used + added)
            with path.open("ab") as file:
                file.truncate(size)

    def close(self) -> None:
        """Releases every entry. They stay in the cache for the next reader."""
        if self.is_closed or os.getpid() != self._process:  # a forked child must leave its parent's links alone
            return
        self.is_closed = True
        shutil.rmtree(self._own, ignore_errors=True)
        if self._alive:
            self._alive.close()

    def _check_open(self) -> None:
        if self.is_closed:
            raise OSError(errno.EBADF, "The reader is closed")

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Yields the locked usage file. It makes the folders first, as anyone may have deleted them."""
        with self._thread_lock:
            self._check_open()
            self._shards.mkdir(parents=True, exist_ok=True)
            with lock_files.file_lock(self.folder / "usage", _LOCK_SECONDS) as (usage, is_locked):
                if not is_locked:
                    raise OSError(errno.EBUSY, "Another process keeps it locked")
                self._register()
                yield usage

    def _register(self) -> None:
        """Makes this reader's folder, if it is not there, and marks it as alive."""
        if (self._own / _ALIVE).exists():
            return
        if self._alive:
            self._alive.close()
        self._own.mkdir(parents=True, exist_ok=True)
        self._alive = (self._own / _ALIVE).open("wb")
        fcntl.flock(self._alive, fcntl.LOCK_EX)

    def _evict(self, down_to: int) -> int:
        """Removes the oldest entries that no reader holds, and returns the bytes that remain."""
        used, unheld = self._survey()
        for _, size, path in sorted(unheld):
            if used <= down_to:
                break
            with suppress(FileNotFoundError):
                os.unlink(path)
            used -= size
        return used

    def _survey(self) -> tuple[int, list[tuple[float, int, str]]]:
        """Removes dead readers' folders. Returns the bytes in use, and each unheld entry's time, charge and path."""
        folders = []
        for reader in self._own.parent.iterdir():
            if reader == self._own or _is_alive(reader):
                folders.append(reader)
            else:
                shutil.rmtree(reader, ignore_errors=True)
        charges = {}  # by inode, as a held entry has several names
        unheld = []
        for folder in (*folders, self._shards):
            for path, status in _files_in(folder):
                charges[status.st_ino] = _charge(status.st_size)
                if folder == self._shards and status.st_nlink == 1:
                    unheld.append((status.st_mtime, _charge(status.st_size), path))
        return sum(charges.values()), unheld


def size_text(size: float) -> str:
    """Returns a number of bytes for a message: `1.5 GiB`, or below 1 GiB, `0.3 MiB`."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def _charge(size: int) -> int:
    return max(size, SMALLEST_CHARGE)


def _files_in(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yields a folder's entries and drafts. Their readers may be removing them meanwhile."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.name != _ALIVE:
                    yield entry.path, entry.stat()


def _is_alive(reader: Path) -> bool:
    try:
        with (reader / _ALIVE).open("rb") as file:
            return not lock_files.try_lock(file.fileno())
    except FileNotFoundError:
        return False


def _write_count(usage: int, count: int) -> None:
    os.pwrite(usage, count.to_bytes(8, "little"), 0)

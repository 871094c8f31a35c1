"""A stage's large file, such as a model. All the processes of a machine map one copy of it, and none reads it in.

A local file is mapped where it is. Any other is fetched into the machine's cache, under the hash of its bytes. An entry
that has not been used for a week is deleted when another is fetched. For workers elsewhere the launch puts a copy among
the dataset's `runs/`, which later appends find, and `clean` deletes.
"""

import fcntl
import hashlib
import mmap
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import IO, Annotated, NamedTuple, Self, cast

import numpy as np
import xxhash
from pydantic import AfterValidator

from beam_jobs.settings.fields import Folders, Location
from shard_format import DataError, UsageError
from shard_format.arithmetic import Array
from shard_format.io import storage, stored_json
from shard_format.io.machine_cache import cache_folder
from shard_format.io.stored_json import digest

File = Annotated[Location, AfterValidator(storage.locate)]  # a setting that a repair can follow from any folder
Files = Annotated[Folders, AfterValidator(lambda paths: tuple(map(storage.locate, paths)))]

_SUBFOLDER = "tokenmill-large-files"
_SECONDS_KEPT = 7 * 24 * 3600  # in a machine's cache, after its last use
_MARK = b"a large file\n"
_Stamp = tuple[int, int]


class Mapped(NamedTuple):
    bytes: Array
    check_unchanged: Callable[[], None]  # call it before trusting a result: a user's file may be written over


@dataclass(frozen=True)
class LargeFile:
    """Make one in a stage's `assets`, and return `Assets(file.encode(), {key: file.digest})`. Decode it in `load`."""

    name: str  # its path as the user gave it, or what it is
    digest: str
    copy: str  # where workers on other machines find it
    stamp: _Stamp | None = None  # of a local file, when it was hashed

    @classmethod
    def at(cls, path: str, output: str, option: str) -> Self:
        """Hashes a user's file, which it first fetches if it is remote. `option` is the flag that names it."""
        path = storage.locate(path)
        with opened(path, option) as file:
            stamp = _stamp_of(file) if storage.is_local(path) else None
            its_digest = _hash_of(file) if stamp else Path(file.name).name
        return cls(path, its_digest, _copy_in(output, its_digest), stamp)

    @classmethod
    def holding(cls, content: memoryview, output: str, name: str) -> Self:
        """Saves what the launch has built."""
        its_digest = xxhash.xxh3_128_hexdigest(content)
        _cached(its_digest, lambda part: part.write_bytes(content))
        return cls(name, its_digest, _copy_in(output, its_digest))

    def encode(self) -> bytes:
        return _MARK + stored_json.encode(self)

    @classmethod
    def decode(cls, assets: bytes) -> Self:
        return stored_json.decode(assets.removeprefix(_MARK), cls)

    @staticmethod
    def is_named_by(assets: bytes) -> bool:
        return assets.startswith(_MARK)

    def mapped(self) -> Mapped:
        with self._open() as file:
            stamp, is_own = _stamp_of(file), file.name == self.name
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if stamp[0] else b""
            inode = os.fstat(file.fileno()).st_ino

        def check_unchanged() -> None:
            with suppress(FileNotFoundError):  # one that has been moved, or replaced by another, is still whole
                if is_own and (now := os.stat(self.name)).st_ino == inode and (now.st_size, now.st_mtime_ns) != stamp:
                    raise self._changed()

        return Mapped(np.frombuffer(content, np.uint8), check_unchanged)

    def ship(self) -> None:
        """Puts its copy in the dataset's folder, unless an earlier run has."""
        if storage.is_file(self.copy):
            return
        with self._open() as file:
            storage.upload(file.name, self.copy)
            if file.name == self.name and _stamp_of(file) != self.stamp:
                storage.remove(self.copy)
                raise self._changed()

    def _open(self) -> IO[bytes]:
        with suppress(OSError):
            if self.stamp:
                file = open(self.name, "rb")  # noqa: SIM115
                if _stamp_of(file) == self.stamp:
                    return file
                file.close()
        return _cached(self.digest, self._fetch).open("rb")

    def _fetch(self, part: Path) -> None:
        try:
            storage.download(self.copy, part)
        except FileNotFoundError:
            raise self._changed() from None
        with part.open("rb") as file:
            if _hash_of(file) != self.digest:
                raise DataError(f"{self.copy}, a copy of {self.name}, is damaged. Delete it, and run again.")

    def _changed(self) -> DataError:
        return DataError(f"{self.name} was changed or deleted during this run. Run the same command again.")


@contextmanager
def opened(path: str, option: str) -> Iterator[IO[bytes]]:
    """Opens a user's file at launch. A remote one is fetched once for each of its versions."""
    try:
        if not storage.is_file(path):
            what = "it is a folder" if storage.is_folder(path) else "there is no such file"
            raise UsageError(f"{option} {path}: {what}.")
        if storage.is_local(path) and not os.path.isfile(path):
            raise UsageError(f"{option} {path}: it is a pipe or a device. Save it as a file first.")
        file = open(path if storage.is_local(path) else _fetched(path), "rb")  # noqa: SIM115
    except PermissionError as error:
        raise UsageError(f"{option} {path}: {error.strerror or error}.") from None
    with file:
        yield file


def _fetched(url: str) -> Path:
    from beam_jobs.sources.io.versions import remote_stat

    found = remote_stat(url, storage.info(url))
    has_a_stamp = not found.version.endswith(":")

    def fetch(part: Path) -> None:
        storage.download(url, part)
        if part.stat().st_size != found.size:
            raise DataError(f"{url} changed during its download. Run the same command again.")
        with part.open("rb") as file:
            whole = _cached(_hash_of(file), part.replace)
        part.unlink(missing_ok=True)
        part.symlink_to(whole.name)

    return _cached(digest([url, found.version if has_a_stamp else time.time()]), fetch).resolve()


def _cached(name: str, make: Callable[[Path], object]) -> Path:
    """Returns an entry of the machine's cache. If it is missing, one process makes it, and the others wait."""
    with _explaining_the_cache():
        folder = cache_folder() / _SUBFOLDER
        folder.mkdir(parents=True, exist_ok=True)
        entry, part = folder / name, folder / f"{name}.part"
        with (folder / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not entry.exists():
                _delete_unused(folder)
                try:
                    part.unlink(missing_ok=True)
                    make(part)
                    storage.publish(part, str(entry))
                finally:
                    part.unlink(missing_ok=True)
            os.utime(entry)
    return entry


def _delete_unused(folder: Path) -> None:
    for entry in folder.iterdir():
        with suppress(OSError):
            if not entry.exists() or entry.stat().st_mtime < time.time() - _SECONDS_KEPT:
                entry.unlink()


@contextmanager
def _explaining_the_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # a store's, which has its own words
            raise
        remedy = "Set TOKENMILL_CACHE_DIR to a folder on a local disk with room."
        raise DataError(f"A model or a list could not be saved in this machine's cache: {error}. {remedy}") from None


def _copy_in(output: str, its_digest: str) -> str:
    return f"{storage.locate(output)}/runs/{its_digest}.large"


def _stamp_of(file: IO[bytes]) -> _Stamp:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _hash_of(file: IO[bytes]) -> str:
    return hashlib.file_digest(cast(BufferedReader, file), xxhash.xxh3_128).hexdigest()

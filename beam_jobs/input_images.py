"""An image as a record gives it: its bytes, or a path that may not leave its folder. No address is ever fetched.

Images are decoded once a block is gathered, so workers that share a file decode only their own. One in a file of its
own is not held: it is read again when the shard is written.
"""

import os
import posixpath
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self
from urllib.parse import quote

from beam_jobs.bad_records import BadRecord, too_large
from shard_format import DataError
from shard_format.io import storage
from shard_format.reasons import Rejection
from shard_format.rows.payloads.images import StoredImage, digest_of

_BYTES_FOR_A_PATH = 4096  # what an image in a file of its own counts in a block, as no worker holds it
_FETCHED_AT_ONCE = 16
_IN_THE_HUBS_CACHE = re.compile(r"(.*/datasets--[^/]+)/snapshots/.*", re.DOTALL)  # whose files link to `blobs`


@dataclass(frozen=True)
class ImageFolders:
    """Where one input's images may be."""

    image_root: tuple[str, ...]
    max_record_bytes: int

    def find(self, name: str) -> tuple[str, bytes]:
        """Returns the path and the content of the file in the first folder that has it, or raises `BadRecord`."""
        paths = [path for root in self.image_root if (path := self._inside(root, name.replace("\\", "/")))]
        if self.image_root and not paths:
            remedy = "Give --image-root, for the folder that the paths start from, and again for each that they link to"
            raise BadRecord(Rejection.IMAGE_OUTSIDE, name[:200], remedy)
        for path in paths:
            with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                return path, self.read(path)
        remedy = (
            "Give the folder that its path starts from as --image-root, after unpacking any archive. If its column "
            "only names a source, give --image-policy none"
        )
        raise BadRecord(Rejection.IMAGE_MISSING, next(iter(paths), name)[:300], remedy)

    def read(self, path: str) -> bytes:
        if not storage.is_local(path):
            content = storage.read_up_to(path, self.max_record_bytes + 1)
        elif os.path.isfile(path):  # and no pipe or device
            try:
                with open(path, "rb", buffering=0) as file:
                    content = file.read(min(os.fstat(file.fileno()).st_size, self.max_record_bytes + 1))
            except PermissionError:
                raise BadRecord(
                    Rejection.IMAGE_UNREADABLE, "permission is denied", "Give the job permission to read it"
                ) from None
        else:
            raise FileNotFoundError(path)
        if len(content) > self.max_record_bytes:
            raise too_large(self.max_record_bytes)
        return content

    def _inside(self, root: str, name: str) -> str | None:
        """Returns the whole path, if it is inside one of the folders once all links are followed."""
        if not storage.is_local(root):
            inner = posixpath.normpath(name)
            is_outside = inner.startswith("/") or inner.split("/")[0] == ".." or "::" in inner
            return None if is_outside else f"{root}/{quote(inner) if root.startswith('http') else inner}"
        try:
            real = os.path.realpath(os.path.join(root, name))
        except ValueError:  # a null byte, or a lone surrogate
            return None
        return real if real.startswith(self._allowed) else None

    @cached_property
    def _allowed(self) -> tuple[str, ...]:
        folders = [os.path.realpath(each) for each in self.image_root if storage.is_local(each)]
        folders += [f"{found[1]}/blobs" for found in map(_IN_THE_HUBS_CACHE.fullmatch, folders) if found]
        return tuple(os.path.join(each, "") for each in folders)


@dataclass(slots=True, repr=False)
class InputImage:
    source: str | bytes  # its path as the record has it, or its bytes
    folders: ImageFolders
    _path: str = field(default="", compare=False)  # where it was found
    _found: StoredImage | BadRecord | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return f"<image {self.source if isinstance(self.source, str) else f'of {len(self.source):,} bytes'}>"

    def __deepcopy__(self, _: Any) -> Self:
        return self

    @property
    def bytes_in_a_block(self) -> int:
        return _BYTES_FOR_A_PATH if isinstance(self.source, str) else len(self.source)

    def checked(self) -> StoredImage:
        """Reads and decodes it, once. Raises `BadRecord` for whatever would stop a reader."""
        found = self._found or self._look()
        if isinstance(found, BadRecord):
            raise found.with_traceback(None)
        return found

    def content(self) -> bytes:
        """Returns the bytes that were checked."""
        if isinstance(self.source, bytes):
            return self.source
        with suppress(BadRecord, FileNotFoundError):
            if self.checked().digest == digest_of(content := self.folders.read(self._path)):
                return content
        raise DataError(f"The image {self.source} changed while the job ran. Run the same command again.")

    def _look(self) -> StoredImage | BadRecord:
        if self._found is None:
            try:
                self._path, content = (
                    self.folders.find(self.source) if isinstance(self.source, str) else ("", self.source)
                )
                self._found = _described(content)
            except BadRecord as bad:
                self._found = bad.with_traceback(None)
        return self._found


def check_all(images: Iterable[InputImage]) -> None:
    """Has `checked` answer at once for each. An image that several records share is read once."""
    alike = defaultdict(list)
    for image in images:
        alike[image.source, image.folders].append(image)
    firsts = [own[0] for own in alike.values()]
    is_remote = any(not storage.is_local(root) for _, folders in alike for root in folders.image_root)
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(_FETCHED_AT_ONCE) as pool:  # Pillow's, on EXIF
        for own, found in zip(alike.values(), (pool.map if is_remote else map)(InputImage._look, firsts), strict=True):
            for image in own:
                image._found, image._path = found, own[0]._path


def _described(content: bytes) -> StoredImage:
    from shard_format.images.decoding import BadImage, TooManyPixels, checked_size

    try:
        return StoredImage(digest_of(content), 0, len(content), *checked_size(content))
    except TooManyPixels as error:
        raise BadRecord(Rejection.IMAGE_TOO_LARGE, str(error), "Scale it down, or remove the record") from None
    except BadImage as error:
        raise BadRecord(Rejection.IMAGE_UNREADABLE, str(error), "Replace it, or remove the record") from None

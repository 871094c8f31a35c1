"""A remote input as a seekable file, which is fetched in large ranges."""

import io
import os
from collections import deque
from typing import Any

from shard_format.io import storage
from shard_format.io.array_records import Extent, ReadRange

_FIRST_REQUEST = 1 << 20
_LARGEST_REQUEST = 32 << 20
_GROWTH = 8


class StoredRanges:
    """Fetches ranges of one file. A plain web server may answer with the whole file, which is then kept."""

    def __init__(self, url: str, size: int) -> None:
        self._url = url
        self._size = size
        self._whole = b""

    def __call__(self, start: int, stop: int) -> bytes:
        if not self._whole:
            data = storage.request_range(self._url, start, stop)
            if len(data) != self._size:
                return storage.checked_range(self._url, data, start, stop)
            self._whole = data
        return self._whole[start:stop]


class RemoteFile(io.RawIOBase):
    """Requests start small, for a look at a header or a footer, and grow for as long as reading goes forward."""

    def __init__(self, size: int, read_range: ReadRange, likely_stop: int | None = None) -> None:
        """`likely_stop` is where reading will end, give or take a line."""
        self._size = size
        self._read_range = read_range
        self._likely_stop = size if likely_stop is None else likely_stop
        self._position = 0
        self._request_bytes = _FIRST_REQUEST
        self._fetched: deque[Extent] = deque(maxlen=2)  # Parquet goes back and forth between columns

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        start, data = self._extent_at(self._position)
        part = memoryview(data)[self._position - start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _extent_at(self, position: int) -> Extent:
        for start, data in self._fetched:
            if start <= position < start + len(data):
                return start, data
        gaps = [position - (start + len(data)) for start, data in self._fetched]
        if any(0 <= gap < self._request_bytes for gap in gaps):
            self._request_bytes = min(self._request_bytes * _GROWTH, _LARGEST_REQUEST)
        else:
            self._request_bytes = _FIRST_REQUEST
        enough = max(position, self._likely_stop) + _FIRST_REQUEST
        stop = min(position + self._request_bytes, enough, self._size)
        self._fetched.append((position, self._read_range(position, stop)))
        return self._fetched[-1]

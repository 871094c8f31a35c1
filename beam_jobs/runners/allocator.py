"""Settings of glibc's allocator that suit a job. Where there is another allocator, as on macOS, they do nothing."""

import ctypes
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def use_one_heap() -> None:
    """Each of gRPC's many threads would get a heap, and each heap keeps the most that ever passed through it."""
    _set(_M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """One block's memory would go back to the system, only to be cleared and faulted in again for the next."""
    _set(_M_MMAP_THRESHOLD, 32 << 20)
    _set(_M_TRIM_THRESHOLD, 256 << 20)


def _set(option: int, value: int) -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(option, value)

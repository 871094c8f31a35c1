"""Keeps background threads out of native libraries while Python exits.

An exiting Python ends each daemon thread as it next takes the interpreter's lock. If that is on the way back from C++
or Rust, the process aborts. So the exit waits for such calls to return, and no new one starts.
"""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_WAIT = 10  # seconds. A read from a network mount may never return.
# Set where a library has left something open that can hang as Python frees it. A command then ends without that.
teardown_may_hang = threading.Event()


class _Calls:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.changed = threading.Condition()
        self.under_way = 0
        self.is_exiting = False

    def wait_for_all(self) -> None:
        with self.changed:
            self.is_exiting = True
            self.changed.wait_for(lambda: self.under_way == 0, _LONGEST_WAIT)


_calls = _Calls()
atexit.register(_calls.wait_for_all)
os.register_at_fork(after_in_child=_calls.reset)  # the child has none of the other threads


@contextmanager
def native_call() -> Iterator[None]:
    """Wraps a call that a daemon thread may make. Once Python is exiting, it ends that thread instead."""
    with _calls.changed:
        if _calls.is_exiting and threading.current_thread().daemon:
            raise SystemExit
        _calls.under_way += 1
    try:
        yield
    finally:
        with _calls.changed:
            _calls.under_way -= 1
            _calls.changed.notify_all()

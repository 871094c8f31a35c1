"""What reaches the terminal: users' text cannot act on it, and libraries' logs stay off it."""

import logging
import os
import re
import sys
import threading
from collections.abc import Iterable
from typing import Any, TextIO, cast

# Control characters, direction overrides, and what a file name's bad bytes decode to.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Returns one line, in which the characters that could act on a terminal are spelled out."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def printable_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))


def in_bytes(size: float) -> str:
    """Gives `950 B`, `1.2 MB` or `31.0 TB`."""
    power = min(4, (len(str(int(abs(size)))) - 1) // 3)
    return f"{size / 1000**power:,.1f} {' kMGT'[power]}B" if power else f"{size:.0f} B"


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}" + ("" if number == 1 else "s")


def set_up_logging(*, verbose: bool = False) -> None:
    """Hides the libraries' logs, unless `verbose`. Beam logs a traceback for each error that we report in a line."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if verbose:
        logging.basicConfig(level=logging.INFO)
    else:
        logging.basicConfig(handlers=[logging.NullHandler()])
        # Our own notices, such as of a wait.
        logging.getLogger("tokenmill").handlers = [cast(logging.Handler, logging.lastResort)]
        if not isinstance(sys.stderr, _WithoutThreadTracebacks):
            sys.stderr = _WithoutThreadTracebacks(sys.stderr)
    logging.captureWarnings(True)
    threading.excepthook = lambda failure: logging.error("A thread failed.", exc_info=failure.exc_value)


class _WithoutThreadTracebacks:
    """A stream that drops the tracebacks that other threads print, and passes on all else.

    With `--environment_type=LOOPBACK`, Beam's workers are threads of this process. They print each error, beside
    sending it to the runner, and may still do so after the job has ended.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._thread = threading.local()

    def write(self, text: str) -> int:
        is_main_thread = threading.current_thread() is threading.main_thread()
        is_traceback = not is_main_thread and "Traceback (most recent call last):\n" in text
        ends_traceback = text == "\n" and getattr(self._thread, "wrote_traceback", False)  # `print` writes it apart
        self._thread.wrote_traceback = is_traceback
        if is_traceback or ends_traceback:
            return len(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

"""Streams the items of a JSON array, or a run of values, from a text that may be too large to hold.

The values are parsed by the standard library. ijson's parsers refuse the NaN that Python writes, and hold no limit.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import IO, Any

_NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]")  # files that were joined have byte-order marks inside
_WINDOW = 1 << 20
_DECODER = json.JSONDecoder()


class JsonStream:
    """Reads through a window of text that grows to fit one item, up to `limit` characters."""

    def __init__(self, text: IO[str], limit: float = math.inf) -> None:
        self._text = text
        self._limit = limit
        self._window = ""
        self._offset = 0  # in the window

    def items(self) -> Iterator[tuple[Any, int]]:
        """Yields each item with its length. Raises `ValueError` where no later one can be found for certain."""
        if not self._take("["):
            while self._peek():
                yield self._value()
            return
        is_first = True
        while not self._take("]"):
            if not is_first and not self._take(","):
                raise ValueError("expected `,` or `]`" if self._peek() else "the file is cut short")
            is_first = False
            yield self._value()
        if self._peek():
            raise ValueError("there is more after the array; each line of JSON Lines must be an object")

    def _value(self) -> tuple[Any, int]:
        """Reads more text until the next value parses."""
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._offset)
            except RecursionError:
                raise ValueError("the record is nested too deeply") from None
            except ValueError as error:  # perhaps only because the window ends inside the value
                if len(self._window) - self._offset > self._limit:
                    limit = f"{self._limit:,} bytes (--max-record-bytes)"
                    raise ValueError(f"it is not valid JSON, or is over {limit}") from None
                if not self._read_more():
                    raise ValueError(f"it is not valid JSON, or is cut short: {getattr(error, 'msg', error)}") from None
                continue
            may_go_on = end + 2 >= len(self._window)  # as the number 1 does in 1e+5
            if may_go_on and self._read_more():
                continue
            size, self._offset = end - self._offset, end
            return value, size

    def _peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._window, self._offset)):
            self._offset = len(self._window)
            if not self._read_more():
                return ""
        self._offset = found.start()
        return found[0]

    def _take(self, mark: str) -> bool:
        """Moves past the next character if it is this one."""
        if self._peek() != mark:
            return False
        self._offset += 1
        return True

    def _read_more(self) -> bool:
        """Doubles what is held, up to the size limit. Returns False at the end of the file."""
        held = len(self._window) - self._offset
        more = self._text.read(max(_WINDOW, int(min(held, self._limit - held + 1))))
        if not more:
            return False
        self._window = self._window[self._offset :] + more
        self._offset = 0
        return True

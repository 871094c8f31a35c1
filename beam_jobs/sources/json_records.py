"""JSON Lines, and JSON arrays. The content tells which, whatever the extension."""

import json
import re
from typing import IO, Any

import orjson

from beam_jobs.sources import lines
from beam_jobs.sources.columns import check_nesting
from beam_jobs.sources.reading import BadRecord, Reading, Records, bad_encoding, too_large
from beam_jobs.sources.streams import open_text
from shard_format import DataError
from shard_format.inputs import Piece

_SPACE = re.compile(r"[ \t\r\n]*")
_SPANS_LINES = re.compile(r'\s*(\[|\{[ \t\r]*\n\s*")')  # an array, or objects that are printed over several lines
_DEEPEST = 900  # where Python's parser gives up depends on its version, and a record's fate must not
_WINDOW = 1 << 20
_TOO_DEEP = "the record is nested too deeply"


def has_lines(piece: Piece, reading: Reading) -> bool:
    with open_text(piece, reading.recipe.encoding) as text:
        return not _SPANS_LINES.match(text.read(4096))


def ranges(piece: Piece, reading: Reading, target: int) -> list[tuple[int, int, int]]:
    return lines.byte_ranges(piece, reading, target) if has_lines(piece, reading) else []


def read(piece: Piece, reading: Reading) -> Records:
    if piece.stop is None and not has_lines(piece, reading):
        with open_text(piece, reading.recipe.encoding) as text:
            yield from _Values(text, reading.recipe.max_record_bytes).records()
        return
    for position, line in enumerate(lines.read_lines(piece, reading)):
        try:
            record = orjson.loads(line)  # type: ignore[arg-type]
        except orjson.JSONDecodeError:
            yield position, line if isinstance(line, BadRecord) else _parse_leniently(line)
        else:
            yield position, record if record is not None else BadRecord("the record is not an object", "it is null")


def _parse_leniently(line: bytes) -> Any:
    """orjson refuses NaN, which Python writes, and a lone surrogate even in a field that nobody reads."""
    try:
        text = line.decode("utf-8-sig").strip()  # files joined with `cat` have byte-order marks inside
        record = json.loads(text) if text else None
        check_nesting(record, _DEEPEST)
        return record
    except UnicodeDecodeError as error:
        return bad_encoding(f"byte {error.start + 1} is not UTF-8")
    except (RecursionError, BadRecord):
        return BadRecord(_TOO_DEEP)
    except ValueError as error:
        return BadRecord("the line is not valid JSON", re.sub(r"line 1 (column \d+) \(.*", r"\1", str(error)))


class _Values:
    """The items of a JSON array, or a run of objects, through a window that grows to fit one item."""

    def __init__(self, text: IO[str], limit: int) -> None:
        self._text, self._limit = text, limit
        self._window, self._at, self._position = "", 0, 0

    def records(self) -> Records:
        in_array = self._take("[")
        while not (self._take("]") if in_array else self._peek() == ""):
            if in_array and self._position and not self._take(","):
                raise self._broken("expected `,` or `]`" if self._peek() else "the file is cut short")
            value = self._value()
            yield self._position, value if value is not None else BadRecord("the record is not an object", "it is null")
            self._position += 1
        if self._peek():
            raise self._broken("there is more after the array; each line of JSON Lines must be an object")

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._window, self._at)
            except RecursionError:
                raise self._broken(_TOO_DEEP) from None
            except ValueError as error:
                if len(self._window) - self._at > self._limit:
                    raise self._broken(
                        f"it is not valid JSON, or is over {self._limit:,} bytes (--max-record-bytes)"
                    ) from None
                if not self._read_more():
                    raise self._broken(
                        f"it is not valid JSON, or is cut short: {getattr(error, 'msg', error)}"
                    ) from None
            else:
                if end + 2 < len(self._window) or not self._read_more():  # a number such as 1e+5 may go on
                    size, self._at = end - self._at, end
                    return value if size <= self._limit else too_large(self._limit)

    def _peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._window, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._read_more():
                return self._window[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _read_more(self) -> bool:
        held = len(self._window) - self._at
        more = self._text.read(max(_WINDOW, min(held, self._limit - held + 1)))
        if more:
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _broken(self, cause: str) -> DataError:
        return DataError(f"record {self._position + 1}: {cause}. The records after it cannot be found: mend the file.")

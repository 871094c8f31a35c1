"""JSON Lines, and JSON arrays. The content tells which, whatever the extension.

Lines are parsed one by one. That is faster than Arrow's reader, and a bad line costs only itself.
"""

import json
import re
from types import GenericAlias
from typing import Annotated, Any

import msgspec
import orjson

from beam_jobs.bad_records import BadRecord, bad_encoding, too_large
from beam_jobs.columns import check_nesting, find, missing
from beam_jobs.sources.io import lines
from beam_jobs.sources.io.streams import open_text
from beam_jobs.sources.reading import Range, Reading, Records
from shard_format import DataError
from shard_format.io.json_stream import JsonStream
from shard_format.reasons import Rejection
from shard_format.tables.inputs import Piece

_SPANS_LINES = re.compile(r'\s*(\[|\{[ \t\r]*\n\s*")')  # an array, or objects that are printed over several lines
_LONGEST_FIRST_LIST = 1 << 19  # a first line that is a longer list is taken for the start of one array
_DEEPEST = 900  # where Python's parser gives up depends on its version, and a record's fate must not


def _values(depth: int) -> Any:
    scalar = str | bool | Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | float | None
    if depth == 0:
        return scalar
    inner = _values(depth - 1)
    return scalar | GenericAlias(dict, (str, inner)) | GenericAlias(list, inner)


# msgspec parses non-ASCII text twice as fast as orjson. It refuses deep nesting and huge numbers, where they differ.
_parse_plain_record = msgspec.json.Decoder(GenericAlias(dict, (str, _values(3)))).decode


def has_lines(piece: Piece, reading: Reading) -> bool:
    return not reading.records_key and _has_a_value_on_each_line(piece, reading)


def _has_a_value_on_each_line(piece: Piece, reading: Reading) -> bool:
    with open_text(piece, reading.encoding) as text:
        start = text.read(4096)
        if not _SPANS_LINES.match(start):
            return True
        first_line, _, rest = (start + text.read(_LONGEST_FIRST_LIST)).lstrip().partition("\n")
    return bool(rest.strip()) and isinstance(_parse_as_python(first_line), list)


def ranges(piece: Piece, reading: Reading, target: int) -> list[Range]:
    return lines.byte_ranges(piece, reading, target) if has_lines(piece, reading) else []


def read(piece: Piece, reading: Reading) -> Records:
    """In an array of strings, each is a document. Anywhere, a list of objects is a chat."""
    is_by_line = piece.stop is not None or _has_a_value_on_each_line(piece, reading)
    values = _line_values(piece, reading) if is_by_line else _streamed_values(piece, reading)
    if reading.records_key:
        values = enumerate(item for _, value in values for item in _items_under(reading.records_key, value))
    is_an_array = not is_by_line or reading.records_key is not None
    holds_strings = False
    for position, value in values:
        if type(value) is dict:
            yield position, _unless_by_column(value) if position == 0 else value
        elif isinstance(value, str) and is_an_array and (holds_strings or position == 0):
            holds_strings = True
            yield position, {reading.text_column: value}
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield position, {reading.columns[0] if reading.columns else "messages": value}
        else:
            yield position, value


def _items_under(key: str, value: Any) -> list[Any]:
    if value is None or isinstance(value, BadRecord):
        return [value] if value else []
    items = find(value, key)
    if not isinstance(items, list):
        return [missing(f"no list under `{key}`", value if isinstance(value, dict) else {})]
    return [_null_record() if item is None else item for item in items]


def _unless_by_column(record: dict[str, Any]) -> Any:
    """Refuses a whole table in pandas' default layout, where each column maps row numbers to values."""
    if record and all(isinstance(column, dict) and "0" in column for column in record.values()):
        remedy = 'Save it again: pandas.read_json(FILE).to_json(NEW_FILE, orient="records", lines=True)'
        return BadRecord(Rejection.NOT_AN_OBJECT, "it is a whole table, in pandas' layout by columns", remedy)
    if record.keys() - {"index"} == {"columns", "data"}:
        remedy = 'Save it again: pandas.read_json(FILE, orient="split").to_json(NEW_FILE, orient="records", lines=True)'
        return BadRecord(Rejection.NOT_AN_OBJECT, "it is a whole table, in pandas' split layout", remedy)
    return record


def _null_record() -> BadRecord:
    """Stands for JSON's `null`, as None would mean a blank line."""
    return BadRecord(Rejection.NOT_AN_OBJECT, "it is null")


def _streamed_values(piece: Piece, reading: Reading) -> Records:
    limit = reading.max_record_bytes
    position = 0
    with open_text(piece, reading.encoding) as text:
        try:
            for value, size in JsonStream(text, limit).items():
                value = _null_record() if value is None else value
                yield position, too_large(limit) if size > limit else value
                position += 1
        except UnicodeError:
            raise
        except ValueError as error:
            raise DataError(
                f"record {position + 1}: {error}. The records after it cannot be found: fix the file."
            ) from None


def _line_values(piece: Piece, reading: Reading) -> Records:
    needed = None if reading.records_key else reading.positions  # which then count the items, and not the lines
    for position, line in enumerate(lines.read_lines(piece, reading)):
        if needed is not None and position not in needed:
            yield position, None
        elif isinstance(line, BadRecord):
            yield position, line
        else:
            yield position, _parse(line)


def _parse(line: bytes | str) -> Any:
    try:
        return _parse_plain_record(line)
    except (msgspec.DecodeError, UnicodeError):
        pass
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError:
        return _parse_as_python(line)
    return _null_record() if record is None else record


def _parse_as_python(line: bytes | str) -> Any:
    """Parses a line that orjson refused, and returns its record, a `BadRecord`, or None if it is blank.

    orjson refuses NaN, which Python writes, and a lone surrogate even in a field that nobody reads.
    """
    try:
        text = (line.decode() if isinstance(line, bytes) else line).strip()
        record = json.loads(text) if text else None
        check_nesting(record, _DEEPEST)
        return record
    except UnicodeDecodeError as error:
        return bad_encoding(f"byte {error.start + 1} is not UTF-8")
    except (RecursionError, BadRecord):
        return BadRecord(Rejection.TOO_DEEP)
    except ValueError as error:
        without_line_number = re.sub(r"line 1 (column \d+) \(.*", r"\1", str(error))
        return BadRecord(Rejection.BAD_JSON_LINE, without_line_number)

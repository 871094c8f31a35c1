"""CSV and TSV. Every cell is text, so `007` and `NA` stay as they are.

The header may be below a title. The delimiter is a comma, semicolon, bar or tab, perhaps with a space after each.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.sources.io.lines import bounded_lines
from beam_jobs.sources.io.streams import open_text
from beam_jobs.sources.reading import Reading, Records
from shard_format import DataError
from shard_format.reasons import Rejection
from shard_format.tables.inputs import Piece

_HEADER_WITHIN = 20  # lines
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}  # the likeliest first
_FIRST_CELL_QUOTED = re.compile(r'\A(?:"[^"]*")+')
_QUOTE_OR_ESCAPE = re.compile(r'\\["\\]|"')


@dataclass(frozen=True)
class _HeaderRow:
    line: int  # from 1, so also how many lines come before the data; 0 if the file has no header row
    delimiter: str
    names: list[str]
    is_spaced: bool = False  # a space follows each delimiter, and is no part of a cell


def read(piece: Piece, reading: Reading) -> Records:
    """Yields each row below the header as a record, at the position of its first line."""
    csv.field_size_limit(reading.max_record_bytes)
    with open_text(piece, reading.encoding, newline="") as text:
        lines = _lines(bounded_lines(text, reading.max_record_bytes))
        if reading.csv_backslashes:
            lines = _with_doubled_quotes(lines)
        top = list(islice(lines, _HEADER_WITHIN))
        find_header = _given_header if reading.header else _header_in_file
        header = find_header(top, _DELIMITERS[piece.format], reading)
        rows = _rows(chain(top[header.line :], lines), header.delimiter, reading, is_spaced=header.is_spaced)
        position = header.line
        try:
            for cells in rows:
                if header.delimiter == "\t" and header.line + rows.line_num > position + 1:
                    _check_is_one_row(cells, position, reading)
                yield position, _record(header.names, cells)
                position = header.line + rows.line_num
        except csv.Error as error:
            raise DataError(
                f"line {position + 1}: {error}. If a backslash comes before each quote in a cell, as from Spark, give "
                "--csv-backslashes; if quotes are ordinary text in this file, give --no-csv-quotes; "
                "if a cell is very large, raise --max-record-bytes; otherwise the file is cut short or damaged."
            ) from None


def _lines(lines: Iterable[str | BadRecord]) -> Iterator[str]:
    """Yields the lines with CRLF as a newline. One that is too long stops the file, as it may have opened a quote."""
    for number, line in enumerate(lines, 1):
        if isinstance(line, BadRecord):
            raise DataError(f"line {number}: {line.cause}. {line.remedy}.")
        yield line[:-2] + "\n" if line.endswith("\r\n") else line


def _with_doubled_quotes(lines: Iterable[str]) -> Iterator[str]:
    """Rewrites Spark's escapes, which hold only in a quoted cell. `csv` would also take the backslash from `C:\\a`."""
    is_inside = False

    def rewrite(found: re.Match[str]) -> str:
        nonlocal is_inside
        if found[0] == '"':
            is_inside = not is_inside
        elif is_inside:
            return '""' if found[0] == '\\"' else "\\"
        return found[0]

    return (_QUOTE_OR_ESCAPE.sub(rewrite, line) for line in lines)


def _rows(lines: Iterable[str], delimiter: str, reading: Reading, *, is_spaced: bool = True) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if reading.csv_quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=is_spaced)


def _check_is_one_row(cells: list[str], position: int, reading: Reading) -> None:
    """Many TSV files know no quoting. A quote that opens one's cell and a later one's can join whole rows."""
    widths = {line.count("\t") + 1 for line in "\t".join(cells).split("\n") if line}
    has_doubled_quotes = any('"' in cell and "\n" in cell for cell in cells)  # which only a writer that quotes makes
    if widths == {len(cells)} and len(cells) > 1 and not has_doubled_quotes and not reading.trusts_quotes:
        raise DataError(
            f"line {position + 1}: a quote opens a cell of several lines, each of which would be a whole row. "
            "If quotes are ordinary text in this file, give --no-csv-quotes. If they enclose cells, give --csv-quotes."
        )


def _first_row(lines: list[str], delimiter: str, reading: Reading) -> list[str]:
    """Returns the cells of the first row that has any, or none if it does not parse."""
    try:
        cells: list[str] = next(filter(None, _rows(lines, delimiter, reading)), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _given_header(top: list[str], delimiters: str, reading: Reading) -> _HeaderRow:
    """Takes the names from --header, and the delimiter that cuts most of the first rows into that many cells."""
    names = list(reading.header)

    def rows_by(delimiter: str) -> list[list[str]]:
        rows: list[list[str]] = []
        with suppress(csv.Error):  # the last may go on
            rows.extend(filter(None, _rows(top, delimiter, reading)))
        return rows

    delimiter = max(delimiters, key=lambda each: sum(len(cells) == len(names) for cells in rows_by(each)))
    return _HeaderRow(0, delimiter, names, all(_is_spaced(line, delimiter) for line in top if line.strip()))


def _is_spaced(line: str, delimiter: str) -> bool:
    """Returns whether a space follows a line's first delimiter."""
    return delimiter != "\t" and _FIRST_CELL_QUOTED.sub("", line).partition(delimiter)[2].startswith(" ")


def _header_in_file(top: list[str], delimiters: str, reading: Reading) -> _HeaderRow:
    """Finds the first line that names a column that the task looks for, or else the first that is not blank."""
    candidates = [
        _HeaderRow(number, delimiter, names)
        for number, line in enumerate(top, 1)
        for delimiter in delimiters
        if any(names := _first_row([line], delimiter, reading))
    ]
    if not candidates:
        return _HeaderRow(0, delimiters[0], [])
    likely = [each for each in candidates if reading.wanted(each.names) and _is_below_titles(each, top, reading)]
    header = min(likely or candidates, key=lambda each: (each.line, -len(each.names)))
    wanted = [name.casefold() for name in reading.wanted(header.names)]
    if len(set(wanted)) < len(wanted):
        raise DataError(f"line {header.line}: the header names a column twice ({', '.join(header.names)}). Rename one.")
    first_lines = [line for line in top[header.line - 1 :] if line.strip()][:2]
    return replace(header, is_spaced=all(_is_spaced(line, header.delimiter) for line in first_lines))


def _is_below_titles(header: _HeaderRow, top: list[str], reading: Reading) -> bool:
    """Returns whether only titles stand above a line. Otherwise it is a row of data that holds a column's name."""
    rows_above = [_first_row([line], header.delimiter, reading) for line in top[: header.line - 1]]
    widths_above = [sum(map(bool, cells)) for cells in rows_above]
    if not widths_above or widths_above[-1] == 0:  # it is the first line, or follows a blank one
        return True
    is_single_column = max(widths_above) == len(header.names) == 1
    return is_single_column or max(widths_above) < sum(map(bool, header.names))


def _record(names: list[str], cells: list[str]) -> dict[str, str] | BadRecord | None:
    """Returns a row as a record, or None for a blank row. A lone `""` is a record with an empty cell."""
    if cells != [""] and not any(cell.strip() for cell in cells):
        return None
    if len(names) > 1 and cells[0].strip() == names[0] and [cell.strip() for cell in cells] == names:
        return None  # the header again, in files that were joined
    has_extra_cells = any(cells[len(names) :])
    lacks_named_cells = any(names[len(cells) :])
    if has_extra_cells or lacks_named_cells:
        detail = f"it has {len(cells)} cells where the header has {len(names)}"
        return BadRecord(Rejection.ROW_UNLIKE_HEADER, detail, "Quote the cells that hold the delimiter")
    return dict(zip(names, cells, strict=False))

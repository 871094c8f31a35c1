"""CSV and TSV. Every cell is text, so `007` and `NA` stay as they are."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from beam_jobs.sources.lines import bounded_lines
from beam_jobs.sources.reading import BadRecord, Reading, Records
from beam_jobs.sources.streams import open_text
from shard_format import DataError
from shard_format.inputs import Piece

_HEADER_WITHIN = 20  # lines


def read(piece: Piece, reading: Reading) -> Records:
    recipe = reading.recipe
    csv.field_size_limit(recipe.max_record_bytes)
    with open_text(piece, recipe.encoding) as text:
        lines = _lines(bounded_lines(text, recipe.max_record_bytes))
        top = list(islice(lines, _HEADER_WITHIN))
        delimiters = "\t,;|" if piece.format == "tsv" else ",;\t|"
        skipped, delimiter, names = _header(top, delimiters, reading)
        rows = _rows(chain(top[skipped:], lines), delimiter, reading)
        position = skipped
        try:
            for cells in rows:
                yield position, _record(names, cells)
                position = skipped + rows.line_num
        except csv.Error as error:
            raise DataError(
                f"line {position + 1}: {error}. If quotes are ordinary text in this file, give --no-csv-quotes; "
                "if a cell is very large, raise --max-record-bytes; otherwise the file is cut short or damaged."
            ) from None


def _lines(lines: Iterable[str | BadRecord]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if isinstance(line, BadRecord):
            raise DataError(f"line {number}: {line.cause}. {line.remedy}.")
        yield line[:-2] + "\n" if line.endswith("\r\n") else line


def _rows(lines: Iterable[str], delimiter: str, reading: Reading) -> Any:
    quoting = csv.QUOTE_MINIMAL if reading.recipe.csv_quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]


def _header(top: list[str], delimiters: str, reading: Reading) -> tuple[int, str, list[str]]:
    """How many lines come before the data, the delimiter, and the column names."""

    def cells(lines: list[str], delimiter: str) -> list[str]:
        with suppress(csv.Error):
            return [cell.strip() for cell in next(filter(None, _rows(lines, delimiter, reading)), [])]
        return []

    def is_below_titles(number: int, delimiter: str, names: list[str]) -> bool:
        """Otherwise it is a row of data that happens to hold a column's name."""
        above = [sum(map(bool, cells([line], delimiter))) for line in top[: number - 1]]
        return not above or not above[-1] or max(above) < sum(map(bool, names)) or max(above) == len(names) == 1

    if names := list(reading.recipe.header):
        return 0, next((d for d in delimiters if len(cells(top, d)) == len(names)), delimiters[0]), names
    # The header is the first line that names a column that the task looks for: a title may stand above it.
    candidates = [(number, d, cells([line], d)) for number, line in enumerate(top, 1) for d in delimiters]
    candidates = [candidate for candidate in candidates if any(candidate[2])]
    named = [found for found in candidates if reading.wanted(found[2]) and is_below_titles(*found)]
    header = min(named or candidates, key=lambda found: (found[0], -len(found[2])), default=(0, delimiters[0], []))
    wanted = [name.casefold() for name in reading.wanted(header[2])]
    if len(set(wanted)) < len(wanted):
        raise DataError(f"line {header[0]}: the header names a column twice ({', '.join(header[2])}). Rename one.")
    return header


def _record(names: list[str], cells: list[str]) -> Any:
    if cells != [""] and not any(cell.strip() for cell in cells):
        return None
    if any(cells[len(names) :]) or any(names[len(cells) :]):
        detail = f"it has {len(cells)} cells where the header has {len(names)}"
        return BadRecord("the row does not fit the header", detail, "Quote the cells that hold the delimiter")
    return dict(zip(names, cells, strict=False))

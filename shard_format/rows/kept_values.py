"""The values of a dataset's kept columns. Each segment has a line of JSON: an array, in the layout's order."""

from collections.abc import Iterable
from typing import Any

import msgspec

from shard_format.rows.layout import Layout

QUESTION, ANSWER = "question", "answer"  # what --keep-answers keeps of a prompt
VERDICTS = ("kto_tag", "label")  # in data for KTO, whether the last answer is a good one. The first decides.
MESSAGES = ""  # no column's name: it stands for `[messages, tools]`, which ends a line if the layout keeps those

_DECODER = msgspec.json.Decoder(list[Any])


def decode_lines(lines: Iterable[bytes]) -> list[list[Any]]:
    """Returns the values of each line. Raises `ValueError` if one is not a JSON array."""
    try:
        return _DECODER.decode_lines(b"".join(lines))
    except msgspec.DecodeError as error:
        raise ValueError(f"kept values are not JSON: {error}") from None


def by_name(layout: Layout, lines: Iterable[bytes]) -> list[dict[str, Any]]:
    """Returns the values of each line, under their columns' names."""
    names = [column.name for column in layout.kept_columns]
    own = slice(-1 if layout.keeps_messages else None)
    return [dict(zip(names, values[own], strict=True)) for values in decode_lines(lines)]


def verdict_column(layout: Layout) -> str | None:
    return next((name for each in VERDICTS for name in layout.kept_numbers if name.casefold() == each), None)

"""The values of a dataset's kept columns. Each segment has a line of JSON: an array, in the layout's order."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from shard_format.arithmetic import Array
from shard_format.rows.layout import Layout
from shard_format.rows.payloads.payload import Payload
from shard_format.rows.segments import Rows

KEPT = "kept values"
QUESTION, ANSWER = "question", "answer"  # what --keep-answers keeps of a prompt
VERDICTS = ("kto_tag", "label")  # in data for KTO, whether the last answer is a good one. The first decides.
MESSAGES = ""  # no column's name: it stands for `[messages, tools]`, which ends a line if the layout keeps those

_DECODER = msgspec.json.Decoder(list[Any])


class KeptValues(Payload):
    """The job makes its lines, as they come from several columns and from the task. They take the rest of the row."""

    name = KEPT

    @property
    def is_stored(self) -> bool:
        return self.layout.has_kept_values

    @property
    def batch_keys(self) -> tuple[str, ...]:
        return self.layout.kept_numbers

    def arrays(self, values: list[list[Any]], rows: Rows) -> dict[str, Array]:
        numbers = ((place, column.name) for place, column in enumerate(self.layout.kept_columns) if column.is_number)
        return {name: rows.by_token(np.array([line[place] for line in values], np.float32)) for place, name in numbers}

    def as_columns(self, value: list[Any]) -> dict[str, Any]:
        own = value[:-1] if self.layout.keeps_messages else value
        return {column.name: each for column, each in zip(self.layout.kept_columns, own, strict=True)}

    def values_of(self, parts: Sequence[bytes]) -> list[list[Any]]:
        try:
            return _DECODER.decode_lines(b"".join(parts))
        except msgspec.DecodeError as error:
            raise ValueError(f"its kept values are not JSON: {error}") from None

    def split(self, tails: list[bytes], segments: Array, counts: Array) -> tuple[list[bytes], list[bytes]]:
        if [tail.count(b"\n") for tail in tails] != counts.tolist():
            raise ValueError("its kept values do not fit its segments")
        return b"".join(tails).splitlines(keepends=True), []


def verdict_column(layout: Layout) -> str | None:
    return next((name for each in VERDICTS for name in layout.kept_numbers if name.casefold() == each), None)

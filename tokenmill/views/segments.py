"""Segments in the terminal. Trained text stands between ⟦ and ⟧, and is also green where there is colour."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from reader.tracing import Segment
from tokenmill.terminal import printable, printable_lines
from tokenmill.views.drops import record_name
from tokenmill.views.token_text import shown_runs

LEGEND = "Trained text is between ⟦ and ⟧. ↵ is a newline. Text between ⟪ and ⟫ only spells a special token."
_ESCAPED = str.maketrans({"⟦": "\\u27e6", "⟧": "\\u27e7", "↵": "\\u21b5", "\n": "↵\n│ "})
_JSON_FIELDS = (
    "dataset",
    "row",
    "role",
    "start",
    "length",
    "file",
    "record",
    "part",
    "id",
    "offset",
    "text",
    "columns",
)
_JSON_ARRAYS = ("tokens", "trained", "completion")


def print_text(title: str, runs: Sequence[tuple[str, bool]]) -> None:
    """Prints a title and its text. Every line of the text starts with a bar, so that none can pass for a title."""
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    as_trained = "\x1b[32m⟦{}⟧\x1b[0m" if has_colour else "⟦{}⟧"
    body = ""
    for text, is_trained in runs:
        escaped = printable_lines(text.split("\n")).translate(_ESCAPED)
        body += as_trained.format(escaped) if is_trained else escaped
    print("── " + printable(title))
    print(f"│ {body}")


def print_segments(
    segments: Sequence[Segment], *, as_json: bool, in_batch: bool = False, with_edges: bool = False
) -> None:
    """Prints traced segments, each with its place and its source."""
    if as_json:
        print(json.dumps([_as_json(segment, in_batch) for segment in segments]))
        return
    print(LEGEND)
    for segment in segments:
        place = f"row {segment.row}"
        if in_batch:
            place = f"batch row {segment.batch_row} is {place} of {segment.dataset}"
        size = f"{segment.length} tokens at {segment.start}, {segment.trained.sum()} trained"
        source = f"{record_name(segment.file, segment.record, segment.part, segment.id)}, from token {segment.offset}"
        print_text(
            f"{place}, {segment.role} of {size}: {source}",
            shown_runs(segment.model, segment.tokens, segment.trained, with_edges=with_edges),
        )
        if len(segment.completion):
            title = f"its reference completion, with a budget of {segment.completion_budget}"
            print_text(title, [(segment.completion_text, False)])
        if segment.columns and segment.role in ("segment", "rejected"):  # once for a pair
            print_columns(segment.columns)


def print_columns(columns: dict[str, Any]) -> None:
    print_text("its kept columns", [(json.dumps(columns, ensure_ascii=False), False)])


def _as_json(segment: Segment, in_batch: bool) -> dict[str, object]:
    fields = {name: getattr(segment, name) for name in _JSON_FIELDS}
    if in_batch:
        fields["batch_row"] = segment.batch_row
    return fields | {name: getattr(segment, name).tolist() for name in _JSON_ARRAYS}

"""Segments in the terminal. Trained text stands between ⟦ and ⟧, and is also green where there is colour."""

import json
import os
import sys
from collections.abc import Sequence

from reader.tracing import Segment
from tokenmill.terminal import printable

LEGEND = "Trained text is between ⟦ and ⟧. ↵ is a newline."
_ESCAPED = str.maketrans({"⟦": "\\u27e6", "⟧": "\\u27e7", "↵": "\\u21b5", "\n": "↵\n│ "})


def show(title: str, runs: Sequence[tuple[str, bool]]) -> None:
    """Every line of the text starts with a bar, so that none can pass for a title."""
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    trained = "\x1b[32m⟦{}⟧\x1b[0m" if has_colour else "⟦{}⟧"
    body = "".join((trained if on else "{}").format(printable(text).translate(_ESCAPED)) for text, on in runs)
    print("── " + printable(title).replace("\n", "\\n"), f"│ {body}", sep="\n")


def print_segments(segments: Sequence[Segment], *, as_json: bool, in_batch: bool = False) -> None:
    if as_json:
        names = ["dataset", "row", "role", "start", "length", "file", "record", "offset", "text"]
        names += ["batch_row"] * in_batch
        lists = ("tokens", "trained", "completion")
        rows = [{n: getattr(s, n) for n in names} | {n: getattr(s, n).tolist() for n in lists} for s in segments]
        return print(json.dumps(rows))
    print(LEGEND)
    for s in segments:
        place = f"batch row {s.batch_row} is row {s.row} of {s.dataset}" if in_batch else f"row {s.row}"
        size = f"{s.length} tokens at {s.start}, {s.trained.sum()} trained"
        show(f"{place}, {s.role} of {size}: {s.file}, record {s.record}, from token {s.offset}", s.runs)
        if len(s.completion):
            show(f"its reference completion, with a budget of {s.completion_budget}", [(s.completion_text, False)])

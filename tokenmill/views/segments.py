"""Segments as text for a person, which tells a real marker from text that spells one.

In the terminal, trained text stands between ⟦ and ⟧, and is also green if the rest of its segment is not trained.
"""

import json
import os
import re
import sys
from collections.abc import Hashable, Sequence
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, Any, cast

from reader.tracing import Segment
from shard_format.arithmetic import Array
from shard_format.rows.layout import Layout
from shard_format.rows.payloads.images import StoredImage
from shard_format.saved_tokenizer import TokenizerModel
from shard_format.tally import Group
from tokenmill.terminal import printable, printable_lines
from tokenmill.views.drops import hits, record_name, why

if TYPE_CHECKING:
    from beam_jobs.dry_run.preview import PreviewedRecord

_CHUNKS_SHOWN = 3  # of one previewed document
LEGEND = "Trained text is between ⟦ and ⟧. ↵ is a newline. ⟪ and ⟫ mark images, and special tokens that stay text."
BRACKETS = str.maketrans({"⟦": "\\u27e6", "⟧": "\\u27e7"})
_ESCAPED = BRACKETS | str.maketrans({"↵": "\\u21b5", "\n": "↵\n│ "})
_JSON_PLACE = ("dataset", "row", "role", "start", "length")
_JSON_RECORD = ("file", "record", "part", "id", "offset", "text", "columns")
_JSON_ARRAYS = ("tokens", "trained", "completion")
_EDGE = "¦"
_OUR_SIGNS = str.maketrans({sign: f"\\u{ord(sign):04x}" for sign in "⟪⟫"})
_MOST_TOKENS_IN_A_CHARACTER = 4


def _print_text(title: str, runs: Sequence[tuple[str, bool]]) -> None:
    """Prints a title and its text. Every line of the text starts with a bar, so that none can pass for a title."""
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    as_trained = "\x1b[32m⟦{}⟧\x1b[0m" if has_colour and len(runs) > 1 else "⟦{}⟧"
    body = ""
    for text, is_trained in runs:
        escaped = printable_lines(text.split("\n")).translate(_ESCAPED)
        body += as_trained.format(escaped) if is_trained else escaped
    print("── " + printable(title))
    print(f"│ {body}")


def print_segments(
    segments: Sequence[Segment], *, as_json: bool, in_batch: bool = False, with_edges: bool = False
) -> None:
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
        runs = shown_runs(segment.model, segment.tokens, segment.trained, segment.layout, with_edges=with_edges)
        _print_text(f"{place}, {segment.role} of {size}: {source}", runs)
        if len(segment.completion):
            title = f"its reference completion, with a budget of {segment.completion_budget}"
            _print_text(title, [(segment.completion_text, False)])
        _print_images(segment.stored_images)
        if segment.columns and segment.role in ("segment", "rejected"):  # once for a pair
            _print_columns(segment.columns)


def print_record(record: "PreviewedRecord", layout: Layout, model: TokenizerModel, *, with_edges: bool) -> None:
    """Prints a record's segments, and then why it was dropped or rejected and what was noted."""
    source = record_name(record.file, record.number, its_id=record.id)
    source += " (held out)" if record.is_held_out else ""
    shown = record.segments[:_CHUNKS_SHOWN] if layout.row_kind.holds_documents else record.segments
    for number, segment in enumerate(shown, 1):
        name = segment.role.name if segment.role else f"segment {number} of {len(record.segments)}"
        title = f"{source}, {name}: {len(segment.tokens)} tokens, {segment.trained.sum()} trained"
        _print_text(title, shown_runs(model, segment.tokens, segment.trained, layout, with_edges=with_edges))
        if len(segment.completion):
            _print_text("its reference completion", [(model.decode(segment.completion.tolist()), False)])
        _print_images(segment.images)
        if segment.columns and (segment.role is None or segment.role is layout.row_kind.roles[-1]):
            _print_columns(segment.columns)
    remarks = ["; ".join([f"{Group.DROPPED}: {why(drop)}", *hits(drop)]) for drop in record.drops]
    remarks += [f"{Group.NOTED}: {what}" for what in record.tally.group(Group.NOTED)]
    remarks += [f"{Group.REJECTED}: {reject.cause}. {reject.remedy}" for reject in record.rejects]
    for remark in remarks:
        print(printable(f"── {source}, {remark}."))


def _print_images(images: Sequence[StoredImage]) -> None:
    if images:
        lines = (
            f"{each.width}x{each.height} pixels, {each.bytes:,} bytes, SHA-256 {each.digest.hex()}…" for each in images
        )
        print("── its images", *(f"│ {line}" for line in lines), sep="\n")


def _print_columns(columns: dict[str, Any]) -> None:
    _print_text("its kept columns", [(json.dumps(columns, ensure_ascii=False), False)])


def _as_json(segment: Segment, in_batch: bool) -> dict[str, object]:
    fields = {name: getattr(segment, name) for name in _JSON_PLACE + _JSON_RECORD}
    if segment.layout.images:
        described = (image._asdict() | {"digest": image.digest.hex()} for image in segment.stored_images)
        fields["images"] = [{name: each[name] for name in ("width", "height", "bytes", "digest")} for each in described]
    if in_batch:
        fields["batch_row"] = segment.batch_row
    return fields | {name: getattr(segment, name).tolist() for name in _JSON_ARRAYS}


def shown_runs(
    model: TokenizerModel, tokens: Array, trained: Array, layout: Layout, *, with_edges: bool = False
) -> list[tuple[str, bool]]:
    """Returns the text in stretches, each with whether it is trained. A run of an image's features is its count."""
    feature = layout.images.token_id if layout.images else None
    markers, spelling = _markers_of(cast(Hashable, model))
    ids = tokens.tolist()
    runs = []
    for is_trained, places in groupby(range(len(ids)), key=lambda place: bool(trained[place])):
        parts: list[str] = []
        for (is_marker, is_feature), group in groupby(places, key=lambda at: (ids[at] in markers, ids[at] == feature)):
            run = list(group)
            if is_feature:
                parts.append(f"⟪{len(run):,} image tokens⟫")
            elif with_edges:  # which show a spelled marker for what it is
                parts += (text.replace(_EDGE, "\\xa6") + _EDGE for text in _token_texts(model, ids, run))
            else:
                text = _decode(model, ids, run[0], run[-1] + 1).translate(_OUR_SIGNS)
                parts.append(text if is_marker else spelling.sub(lambda found: f"⟪{found[0]}⟫", text))
        runs.append(("".join(parts), is_trained))
    return runs


@cache
def _markers_of(model: Any) -> tuple[dict[int, str], re.Pattern[str]]:
    markers = model.markers()
    longest_first = sorted(markers.values(), key=len, reverse=True)
    return markers, re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _token_texts(model: TokenizerModel, ids: list[int], places: list[int]) -> list[str]:
    """Returns each token's text. Those that make up one character share an entry, with an edge for each."""
    texts = []
    start = places[0]
    for stop in range(start + 1, places[-1] + 2):
        text = _decode(model, ids, start, stop)
        if not text.endswith("\ufffd") or stop - start == _MOST_TOKENS_IN_A_CHARACTER or stop > places[-1]:
            texts += [text] + [""] * (stop - start - 1)
            start = stop
    return texts


def _decode(model: TokenizerModel, ids: list[int], start: int, stop: int) -> str:
    """Alone, a run would lose its leading space to a SentencePiece decoder, so the token before goes with it."""
    context = ids[max(0, start - 1) : start]
    before = model.decode(context)
    if "\ufffd" in before and model.decode(context + ids[start:stop]).count("\ufffd") > before.count("\ufffd"):
        return model.decode(ids[start:stop])  # a stray byte would spoil the next character
    return model.decode(context + ids[start:stop]).removeprefix(before)

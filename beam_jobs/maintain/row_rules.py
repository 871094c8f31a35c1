"""The rules that every stored row keeps."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shard_format.arithmetic import Array
from shard_format.rows import kept_values
from shard_format.rows.layout import NO_TOKEN, TOKENS, TRAINED, Layout, Rows


def broken_rules(rows: Rows, layout: Layout, max_segments: int | None) -> Iterator[tuple[str, Any]]:
    """Yields each way in which a row can be wrong, with a flag for each row that is."""
    segments = rows.segments
    segment_rows = rows.segment_rows()
    kind = layout.row_kind

    def sum_by_row(values: Array) -> Array:
        return np.bincount(segment_rows, values, len(rows.lengths))

    yield "it is empty", rows.segment_counts == 0
    yield "a segment is empty", sum_by_row(segments["length"] == 0) > 0
    yield "its segments do not add up to its length", sum_by_row(segments["length"]) != rows.lengths
    completion_bytes = np.array([len(completion) for completion in rows.completions])
    expected_bytes = sum_by_row(segments["completion"]) * layout.columns[0].width
    yield "its size does not fit its header", completion_bytes != expected_bytes
    yield "a token is outside the vocabulary", (rows.values[TOKENS] >= layout.vocab_size).any(axis=1)
    is_bad_next = (segments["next"] >= layout.vocab_size) & (segments["next"] != NO_TOKEN)
    yield "a next token is outside the vocabulary", sum_by_row(is_bad_next) > 0
    if layout.has_kept_values:
        fitting = np.array([_count_kept(layout, lines) for lines in rows.kept])
        yield "its kept values do not fit its segments", fitting != rows.segment_counts
    if kind.roles:
        yield f"it is not {kind.description}", rows.segment_counts != len(kind.roles)
    elif max_segments:
        yield f"it has more than {max_segments} segments", rows.segment_counts > max_segments
    if layout.has_loss_mask:
        yield "a mask is neither 0 nor 1", (rows.values[TRAINED] > 1).any(axis=1)
    if kind.stores_loss_mask and kind.has_loss:
        yield "nothing in it is trained", ~rows.values[TRAINED].any(axis=1)


def _count_kept(layout: Layout, lines: bytes) -> int | None:
    """Counts a row's lines of kept values, if all are valid."""
    try:
        return len(kept_values.by_name(layout, [lines]))
    except ValueError:
        return None

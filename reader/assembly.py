"""Decoded rows to the arrays of a batch. Every mask comes from positions, never from token values.

The document `a b E`, then the chunk `p q r` of a document that goes on with `s`, shifted:

    inputs                a b E p q r · ·
    inputs_segmentation   1 1 1 2 2 2 0 0
    inputs_position       0 1 2 0 1 2 0 0
    targets               b E · q r s · ·
    targets_segmentation  1 1 0 2 2 2 0 0
    targets_position      0 1 2 0 1 2 0 0
"""

from dataclasses import replace

import numpy as np

from shard_format.rows import NO_TOKEN, TOKENS, TRAINED, Array, Layout, Rows

_TILE = 1 << 15  # positions that are filled at a time, so that the temporaries stay in the cache
Batch = dict[str, Array]
KEYS = tuple(side + kind for side in ("inputs", "targets") for kind in ("", "_segmentation", "_position"))


def batch_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    """The shape of one row of each array."""
    if layout.task == "dpo":
        prompt = layout.prompt_length or 0
        widths = {"prompt": prompt, "chosen": layout.length - prompt, "rejected": layout.length - prompt}
        return {f"{part}_{kind}": (width,) for part, width in widths.items() for kind in ("ids", "mask")}
    extras = {c.name: (layout.length, *c.shape) for c in layout.columns if c.name not in (TOKENS, TRAINED)}
    return dict.fromkeys(KEYS, (layout.length,)) | extras


def as_one_segment(rows: Rows) -> Rows:
    filled = rows.segment_counts > 0
    segments = rows.segments[np.cumsum(rows.segment_counts)[filled] - 1]
    segments["length"] = rows.lengths[filled]
    return replace(rows, segments=segments, segment_counts=filled.astype(np.int64))


def assemble(rows: Rows, layout: Layout, *, shift: bool) -> Batch:
    if layout.task == "dpo":
        return _preference_batch(rows, layout)
    tokens, trained = rows.values[TOKENS], rows.values.get(TRAINED)
    # One allocation, which the allocator keeps for the next batch. Six would go back to the system and fault in anew.
    arrays = np.empty((len(KEYS), *tokens.shape), np.int32)
    inputs, segmentation, positions, targets, weights, target_positions = arrays
    owners, starts = rows.segment_rows(), rows.segment_starts()
    lengths = rows.segments["length"].astype(np.int64)
    numbers = np.arange(1, len(lengths) + 1) - (np.cumsum(rows.segment_counts) - rows.segment_counts)[owners]

    # Each row is runs: its segments, then one of padding, whose start is put past the row's end.
    places, padding = np.arange(len(lengths)) + owners, np.cumsum(rows.segment_counts + 1) - 1
    runs = np.empty(len(lengths) + len(tokens), np.int64)
    run_numbers, run_starts = np.zeros(len(runs), np.int32), np.full(len(runs), layout.length, np.int32)
    runs[places], runs[padding] = lengths, layout.length - rows.lengths
    run_numbers[places], run_starts[places] = numbers, starts
    counting, zeros = np.arange(layout.length, dtype=np.int32), np.zeros(layout.length, np.int32)
    first_runs, step = [0, *(padding + 1).tolist()], max(1, _TILE // layout.length)
    for first in range(0, len(tokens), step):
        tile, own = slice(first, first + step), slice(first_runs[first], first_runs[min(first + step, len(tokens))])
        inputs[tile] = tokens[tile]
        segmentation[tile] = weights[tile] = run_numbers[own].repeat(runs[own]).reshape(-1, layout.length)
        offsets = run_starts[own].repeat(runs[own]).reshape(-1, layout.length)
        positions[tile] = target_positions[tile] = np.maximum(
            np.subtract(counting, offsets, offsets), zeros, out=offsets
        )
        targets[tile, : layout.length - shift] = tokens[tile, shift:]
        if trained is not None:
            weights[tile, : layout.length - shift] *= trained[tile, shift:]
    if shift:
        targets[:, -1] = layout.pad_id
        ends, goes_on = (owners, starts + lengths - 1), rows.segments["next"] != NO_TOKEN
        targets[ends] = np.where(goes_on, rows.segments["next"], layout.pad_id)
        weights[ends] = numbers * goes_on
    extras = {name: values.copy() for name, values in rows.values.items() if name not in (TOKENS, TRAINED)}
    return dict(zip(KEYS, arrays, strict=True)) | extras


def _preference_batch(rows: Rows, layout: Layout) -> Batch:
    """A row's three segments are the prompt, padded on the left, and the two answers, padded on the right."""
    count = len(rows.lengths)
    lengths = np.zeros((count, 3), np.int64)
    lengths[rows.segment_counts > 0] = rows.segments["length"].reshape(-1, 3)
    starts = np.cumsum(lengths, axis=1) - lengths
    batch, shapes = {}, batch_shapes(layout)
    for number, part in enumerate(("prompt", "chosen", "rejected")):
        (width,), length = shapes[f"{part}_ids"], lengths[:, number, None]
        offsets = np.arange(width) - (width - length if part == "prompt" else 0)
        mask = (offsets >= 0) & (offsets < length)
        ids = np.take_along_axis(rows.values[TOKENS], (starts[:, number, None] + offsets) * mask, axis=1)
        batch[f"{part}_ids"] = np.where(mask, ids, layout.pad_id).astype(np.int32)
        batch[f"{part}_mask"] = mask.astype(np.int32)
    return batch

"""Decoded rows to the arrays of a batch. Every mask comes from positions, never from token values.

The document `a b E`, then the chunk `p q r` of a document that goes on with `s`, shifted:

    inputs                a b E p q r · ·
    inputs_segmentation   1 1 1 2 2 2 0 0
    inputs_position       0 1 2 0 1 2 0 0
    targets               b E · q r s · ·
    targets_segmentation  1 1 0 2 2 2 0 0
    targets_position      0 1 2 0 1 2 0 0
"""

from dataclasses import dataclass, replace

import numpy as np

from reader.sources import Source
from shard_format import UsageError
from shard_format.arithmetic import Array, bounds_of, places_in_runs
from shard_format.rows.kinds import Role
from shard_format.rows.layout import Layout
from shard_format.rows.payloads.table import as_columns, decoded_payloads, payload_keys, payloads_of
from shard_format.rows.segments import NO_TOKEN, TOKENS, TRAINED, Rows
from shard_format.saved_tokenizer import TokenizerModel
from shard_format.tally import Count

_TILE = 1 << 15  # positions that are filled at a time, so that the temporaries stay in the cache
Batch = dict[str, Array]
KEYS = tuple(side + kind for side in ("inputs", "targets") for kind in ("", "_segmentation", "_position"))
PROMPTS, SOURCE_IDS = "prompts", "source_ids"


def batch_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    """Returns the shape of one row of each array."""
    if widths := layout.role_widths:
        shapes = {f"{role.name}_{kind}": (width,) for role, width in widths.items() for kind in ("ids", "mask")}
        with_loss = [role for role in widths if layout.has_loss_mask and not role.is_prompt]
        shapes |= {f"{role.name}_loss_mask": (widths[role],) for role in with_loss}
        return shapes | dict.fromkeys(payload_keys(layout), (1,))
    extras = {column.name: (layout.length, *column.shape) for column in layout.extra_columns}
    return dict.fromkeys((*KEYS, *payload_keys(layout)), (layout.length,)) | extras


def has_targets(layout: Layout) -> bool:
    """Returns whether batches have `inputs` and `targets`, and not an array for each role."""
    return not layout.row_kind.roles


def with_payloads(rows: Rows, layout: Layout) -> Rows:
    """Adds a column for each array that a payload gives a batch."""
    for payload in payloads_of(layout):
        if payload.batch_keys:
            arrays = payload.arrays(payload.values_of(rows.payloads[payload.name]), rows)
            rows = replace(rows, values=rows.values | arrays)
    return rows


def as_one_segment(rows: Rows) -> Rows:
    """Joins each row's segments into one, which keeps the last one's next token."""
    is_filled = rows.segment_counts > 0
    last_segments = np.cumsum(rows.segment_counts)[is_filled] - 1
    segments = rows.segments[last_segments]
    segments["length"] = rows.lengths[is_filled]
    return replace(rows, segments=segments, segment_counts=is_filled.astype(np.int64))


def assemble(rows: Rows, layout: Layout, *, shift: bool) -> Batch:
    """Returns the arrays of a batch of packed rows. With `shift`, each target is the token after its input."""
    numbers = places_in_runs(rows.segment_counts) + 1  # of each segment in its row
    starts = rows.segment_starts()
    batch = _fill_arrays(rows, _spans(rows, numbers, starts, layout.length), offset=1 if shift else 0)
    if shift:
        _end_segments(batch, rows, numbers, starts, layout.pad_id)
    batch |= {column.name: rows.values[column.name].copy() for column in layout.extra_columns}
    return batch | {name: rows.values[name] for name in payload_keys(layout)}


@dataclass(frozen=True)
class _Spans:
    """Each row as spans of positions: its segments, and then one span of padding, which may be empty.

    A row of 8 with segments of 3 and 2 has the lengths `[3, 2, 3]`, the numbers `[1, 2, 0]` and the starts
    `[0, 3, 8]`. Padding starts past the row's end, so that its positions come out below 0 and are raised to 0.
    """

    lengths: Array
    numbers: Array
    starts: Array
    first_of_row: list[int]  # and one more, past the last row


def _spans(rows: Rows, numbers: Array, starts: Array, length: int) -> _Spans:
    first_of_row = bounds_of(rows.segment_counts + 1)
    count = int(first_of_row[-1])
    padding_spans = first_of_row[1:] - 1
    segment_spans = np.arange(len(numbers)) + rows.segment_rows()  # each earlier row adds one span of padding
    past_the_row = np.full(count, length, np.int32)
    spans = _Spans(np.empty(count, np.int64), np.zeros(count, np.int32), past_the_row, first_of_row.tolist())
    spans.lengths[padding_spans] = length - rows.lengths
    spans.lengths[segment_spans] = rows.segments["length"]
    spans.numbers[segment_spans] = numbers
    spans.starts[segment_spans] = starts
    return spans


def _fill_arrays(rows: Rows, spans: _Spans, offset: int) -> Batch:
    """Fills the six arrays, with each target `offset` places after its input, even across a segment's end.

    With an offset of 1, the row `a b E p q r` gets the targets `b E p q r ?`.
    """
    tokens = rows.values[TOKENS]
    trained = rows.values.get(TRAINED)
    length = tokens.shape[1]
    # One allocation, which the allocator keeps for the next batch. Six would go back to the system and fault in anew.
    arrays = np.empty((len(KEYS), *tokens.shape), np.int32)
    inputs, segmentation, positions, targets, target_segmentation, target_positions = arrays
    places = np.arange(length, dtype=np.int32)
    zeros = np.zeros(length, np.int32)  # faster in `maximum` than a scalar
    rows_at_once = max(1, _TILE // length)
    for first in range(0, len(tokens), rows_at_once):
        stop = min(first + rows_at_once, len(tokens))
        tile, own = slice(first, stop), slice(spans.first_of_row[first], spans.first_of_row[stop])
        inputs[tile] = tokens[tile]
        targets[tile, : length - offset] = tokens[tile, offset:]

        numbers = spans.numbers[own].repeat(spans.lengths[own]).reshape(-1, length)
        segmentation[tile] = target_segmentation[tile] = numbers
        if trained is not None:
            target_segmentation[tile, : length - offset] *= trained[tile, offset:]

        scratch = spans.starts[own].repeat(spans.lengths[own]).reshape(-1, length)
        np.subtract(places, scratch, out=scratch)
        np.maximum(scratch, zeros, out=scratch)
        positions[tile] = target_positions[tile] = scratch
    return dict(zip(KEYS, arrays, strict=True))


def _end_segments(batch: Batch, rows: Rows, numbers: Array, starts: Array, pad_id: int) -> None:
    """Gives each segment's last token the target that follows it in its own document, or none.

    If `p q r` goes on with `s`, the targets `b E p q r ?` become `b E · q r s`.
    """
    batch["targets"][:, -1] = pad_id
    last_tokens = (rows.segment_rows(), starts + rows.segments["length"] - 1)
    goes_on = rows.segments["next"] != NO_TOKEN
    batch["targets"][last_tokens] = np.where(goes_on, rows.segments["next"], pad_id)
    batch["targets_segmentation"][last_tokens] = np.where(goes_on, numbers, 0)


def arrays_by_role(rows: Rows, layout: Layout, widths: dict[Role, int]) -> Batch:
    """Gives each role its ids and a mask. A prompt is padded on the left, and an answer on the right."""
    lengths = np.zeros((len(rows.lengths), len(widths)), np.int64)
    lengths[rows.segment_counts > 0] = rows.segments["length"].reshape(-1, len(widths))
    stops = np.cumsum(lengths, axis=1)
    tokens, trained = rows.values[TOKENS], rows.values.get(TRAINED)
    batch: Batch = {}
    for number, (role, width) in enumerate(widths.items()):
        ids = np.full((len(lengths), width), layout.pad_id, np.int32)
        has_loss_mask = layout.has_loss_mask and not role.is_prompt
        mask = np.zeros_like(ids)
        loss_mask = np.zeros_like(ids if has_loss_mask else ids[:0])
        for row, (stop, length) in enumerate(zip(stops[:, number].tolist(), lengths[:, number].tolist(), strict=True)):
            stored = row, slice(stop - length, stop)
            place = row, slice(width - length, width) if role.is_prompt else slice(length)
            ids[place] = tokens[stored]
            mask[place] = 1
            if has_loss_mask:
                loss_mask[place] = 1 if trained is None else trained[stored]
        batch |= {f"{role.name}_ids": ids, f"{role.name}_mask": mask}
        if has_loss_mask:
            batch[f"{role.name}_loss_mask"] = loss_mask
    return batch | {name: rows.values[name][:, :1].copy() for name in payload_keys(layout)}


def check_can_be_sampled(sources: list[Source], *, with_text: bool) -> None:
    """Raises `UsageError` unless all hold prompts, one to a row, and give the same arrays."""
    for source in sources:
        if source.layout.row_kind.has_loss:
            raise UsageError(f"for_sampling() is for --task prompts, and {source.name} is of {source.layout.task}.")
        manifest = source.manifest
        if manifest.counts[Count.SEGMENTS] + manifest.counts[Count.SEGMENTS_REMOVED] > source.stored_rows:
            raise UsageError(f"{source.name} has several prompts in a row. To sample, prepare it with --packing none.")
        if source.layout.prompt_length != sources[0].layout.prompt_length:
            raise UsageError(f"{sources[0].name} and {source.name} differ in their --max-prompt-length.")
        if with_text and set(source.layout.kept_columns) != set(sources[0].layout.kept_columns):
            raise UsageError(f"{sources[0].name} and {source.name} differ in their kept columns.")


def sampling_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(("prompt_ids", "prompt_mask"), (layout.prompt_length or 0,))


def left_padded(rows: Rows, layout: Layout) -> Batch:
    """Returns prompts to sample from, one to a row."""
    return arrays_by_role(rows, layout, {Role("prompt", is_prompt=True): layout.prompt_length or 0})


def as_text(rows: Rows, layout: Layout, model: TokenizerModel) -> Batch:
    """Returns each row's prompt, and its kept values that are not numbers. An empty row has "" and None."""
    prompts = (tokens[:length].tolist() for tokens, length in zip(rows.values[TOKENS], rows.lengths, strict=True))
    batch = {PROMPTS: np.fromiter(map(model.decode, prompts), object)}
    columns = as_columns(layout, decoded_payloads(layout, rows.payloads), len(rows.segments))
    by_row = dict(zip(rows.segment_rows().tolist(), columns, strict=True))
    for column in layout.kept_columns:
        if not column.is_number:
            batch[column.name] = np.fromiter(
                (by_row.get(row, {}).get(column.name) for row in range(len(rows.lengths))), object
            )
    return batch

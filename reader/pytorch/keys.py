"""A batch under the keys that transformers' models take. This is numpy alone.

The chats `u A B` and `u v C`, whose capitals are trained, in a shifted row of 8:

    input_ids      u A B u v C · ·
    position_ids   0 1 2 0 1 2 0 0
    labels         - A B - - C - -      - is -100
    shift_labels   A B - - C - - -
    seq_idx        0 0 0 1 1 1 2 2
    cu_seq_lens    0     3     6   8
"""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from reader.batches.assembly import KEYS, Batch
from reader.batches.images import SHOWN
from reader.batches.placement import HostSlice
from reader.pytorch.image_keys import IMAGE_KEYS, with_image_keys, with_stand_in
from reader.settings import Settings
from shard_format import UsageError
from shard_format.arithmetic import Array, bounds_of, places_in_runs
from shard_format.rows.layout import Layout
from shard_format.rows.segments import NO_LOSS

MODEL_KEYS = {
    *("input_ids", "labels", "shift_labels", "position_ids", "attention_mask", "completion_mask", "use_cache"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
}


@dataclass(frozen=True)
class ToTorch(HostSlice):
    """A rank's slice of each batch. `TorchDataset` gives it its keys."""

    has_fixed_shapes = False

    padding_free: bool
    rank: int | None = None  # these two as they were given: see `_in_world` in `dataset.py`
    world_size: int | None = None
    is_trimmed: bool = False  # for a trainer, which needs no fixed shapes: no empty rows, and a mask where one is safe


def check_names(layout: Layout) -> None:
    for name in [column.name for column in layout.extra_columns] + [column.name for column in layout.kept_columns]:
        if name in MODEL_KEYS or (layout.images and name in IMAGE_KEYS):
            raise UsageError(
                f"The column `{name}` would clash with a key of transformers. Prepare it under another name."
            )


def with_transformers_keys(batch: Batch, settings: Settings) -> dict[str, Any]:
    """Takes a batch of any task. Its other arrays keep their names."""
    layout, placement = settings.layout, cast(ToTorch, settings.placement)
    if placement.is_trimmed:
        is_kept = batch["inputs_segmentation" if "inputs" in batch else "prompt_mask"].max(axis=1) > 0
        is_kept[0] |= not is_kept.any()  # no model takes an empty batch
        batch = batch if is_kept.all() else {key: array[is_kept] for key, array in batch.items()}
    if (policy := layout.images) is None:
        return _keyed(batch, settings, placement)
    batch = dict(batch)
    by_row = batch.pop(SHOWN)
    images = [image for own in by_row for image in own] * (2 if layout.row_kind.roles else 1)
    if not images and not settings.for_sampling:
        images = [settings.pixel_maker(policy).stand_in]
        batch = with_stand_in(batch, images[0], policy, layout.pad_id)
    return with_image_keys(_keyed(batch, settings, placement), images, policy)


def _keyed(batch: Batch, settings: Settings, placement: ToTorch) -> dict[str, Any]:
    layout = settings.layout
    if "inputs" in batch:
        return _text_or_chats(batch, settings, placement)
    others = dict(batch)
    prompts = others.pop("prompt_ids"), others.pop("prompt_mask")
    if not layout.row_kind.roles:
        return {"input_ids": prompts[0].astype(np.int64), "attention_mask": prompts[1].astype(np.int64), **others}
    return _pairs(*prompts, others, layout, placement.padding_free)


def _text_or_chats(batch: Batch, settings: Settings, placement: ToTorch) -> dict[str, Any]:
    others = {key: array for key, array in batch.items() if key not in KEYS}
    numbers = batch["inputs_segmentation"]
    starts_a_sequence = np.ones(numbers.shape, bool)  # a row's padding is one too
    np.not_equal(numbers[:, 1:], numbers[:, :-1], out=starts_a_sequence[:, 1:])
    arrays = [batch[key] for key in ("inputs", "inputs_position", "targets", "targets_segmentation")]
    if placement.padding_free:
        is_token = numbers > 0
        is_token[0, 0] |= not is_token.any()  # no model takes an empty batch
        arrays = [array[is_token][None] for array in arrays]
        others = {key: array[is_token][None] for key, array in others.items()}
        starts_a_sequence = starts_a_sequence[is_token]
    inputs, positions, targets, is_target = arrays
    starts = np.flatnonzero(starts_a_sequence)

    # One allocation, as in `assembly.py`. Several would go back to the system after each batch, and fault in anew.
    input_ids, position_ids, labels, shift_labels = np.empty((4, *inputs.shape), np.int64)
    input_ids[:], position_ids[:], shift_labels[:] = inputs, positions, targets
    np.putmask(shift_labels, is_target == 0, NO_LOSS)
    offset = int(settings.shift)
    labels.reshape(-1)[offset:] = shift_labels.reshape(-1)[: inputs.size - offset]
    labels.reshape(-1)[starts] = NO_LOSS
    keyed = {"input_ids": input_ids, "labels": labels, "position_ids": position_ids}
    if settings.shift:
        keyed["shift_labels"] = shift_labels
    if settings.is_packed or placement.padding_free:  # else they are needless, and some models refuse them
        keyed |= _boundaries(np.append(starts, inputs.size), inputs.shape)
    elif placement.is_trimmed:
        keyed["attention_mask"] = (numbers > 0).astype(np.int64)
        keyed["attention_mask"][:, 0] = 1  # even in an empty row
    return keyed | {"use_cache": False} | others


def _pairs(prompt_ids: Array, prompt_mask: Array, others: Batch, layout: Layout, padding_free: bool) -> dict[str, Any]:
    """Gives each prompt with its chosen answer, and then each with its rejected one. It takes those from `others`."""
    width = prompt_ids.shape[1]
    prompts = [ids[width - size :] for ids, size in zip(prompt_ids, _sizes(prompt_mask), strict=True)] * 2
    answers = []
    for side in ("chosen", "rejected"):
        mask = others.pop(f"{side}_mask")
        arrays = zip(others.pop(f"{side}_ids"), others.pop(f"{side}_loss_mask", mask), _sizes(mask), strict=True)
        answers += [(ids[:size], trained[:size]) for ids, trained, size in arrays]
    # An empty row gets one pad token, so that it is still a sequence.
    lengths = np.array([max(1, len(prompt) + len(ids)) for prompt, (ids, _) in zip(prompts, answers, strict=True)])
    width = max(layout.length, int(lengths.max()))  # more only with an image's stand-in
    edges = bounds_of(lengths) if padding_free else np.arange(len(lengths) + 1) * width
    input_ids, completion_mask = np.full(edges[-1], layout.pad_id, np.int64), np.zeros(edges[-1], np.int64)
    for start, prompt, (ids, trained) in zip(edges.tolist(), prompts, answers, strict=False):
        middle = start + len(prompt)
        input_ids[start:middle] = prompt
        input_ids[middle : middle + len(ids)] = ids
        completion_mask[middle : middle + len(ids)] = trained
    shape = (1, len(input_ids)) if padding_free else (len(lengths), width)
    labels = np.where(completion_mask > 0, input_ids, NO_LOSS)
    flat = {"input_ids": input_ids, "labels": labels, "completion_mask": completion_mask}
    keyed = {key: values.reshape(shape) for key, values in flat.items()}
    if padding_free:
        return keyed | {"position_ids": places_in_runs(lengths)[None]} | _boundaries(edges, shape) | others
    return keyed | {"attention_mask": (np.arange(width) < lengths[:, None]).astype(np.int64)} | others


def _sizes(mask: Array) -> list[int]:
    return mask.sum(axis=1, dtype=np.int32).tolist()


def _boundaries(edges: Array, shape: tuple[int, ...]) -> dict[str, Any]:
    """Returns what keeps each sequence to itself.

    FlashAttention goes by the lengths, and the kernels for convolutions by `seq_idx`. Other attention goes by
    `position_ids`, but only with no `attention_mask` and no cache, and most models make a cache unless told not to.
    """
    lengths = edges[1:] - edges[:-1]
    longest = int(lengths.max())
    keys = {key: edges.astype(np.int32) for key in ("cu_seq_lens_q", "cu_seq_lens_k")}
    numbers = np.arange(len(lengths), dtype=np.int32).repeat(lengths).reshape(shape)
    return {**keys, "max_length_q": longest, "max_length_k": longest, "seq_idx": numbers, "use_cache": False}

"""What a vision-language model's forward needs beside the ids. This is numpy alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reader.batches.assembly import SOURCE_IDS, Batch
from reader.batches.images import Shown, mrope_positions
from shard_format.arithmetic import Array
from shard_format.images.families.family import FULL, SLIDING, Family
from shard_format.images.families.table import family_of
from shard_format.images.policy import ImagePolicy

IMAGE_KEYS = {
    *("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids"),
    *("token_type_ids", "mm_token_type_ids"),
}
_LENGTHS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_HIDDEN = np.finfo(np.float32).min


def with_stand_in(batch: Batch, stand_in: Shown, policy: ImagePolicy, pad_id: int) -> Batch:
    """Gives a batch that has no image one with no loss, after all else in a row. If no row has room, all grow.

    Its rank would otherwise skip the vision tower, and the others would wait for its gradients for ever.
    """
    batch, count = {key: array.copy() for key, array in batch.items()}, stand_in.features
    if "inputs" in batch:
        ids, filled = "inputs", "inputs_segmentation"
        by_token = [key for key, array in batch.items() if array.ndim > 1]
    else:
        ids, filled, *_ = by_token = ["rejected_ids", "rejected_mask", "rejected_loss_mask"]
        batch.setdefault("rejected_loss_mask", batch[filled].copy())
    lengths = np.count_nonzero(batch[filled], axis=1)
    row = int(lengths.argmin())
    start = int(lengths[row])
    if (lacking := start + count - batch[ids].shape[1]) > 0:
        for key in by_token:
            fill = {ids: pad_id, SOURCE_IDS: -1}.get(key, 0)
            batch[key] = np.pad(batch[key], [(0, 0), (0, lacking)], constant_values=fill)
    place = row, slice(start, start + count)
    batch[ids][place] = policy.token_id
    if "inputs" in batch:
        batch[filled][place] = batch[filled][row].max() + 1
        batch["inputs_position"][place] = np.arange(count)
    else:
        batch[filled][place] = 1
    return batch


def with_image_keys(keyed: dict[str, Any], images: Sequence[Shown], policy: ImagePolicy) -> dict[str, Any]:
    """Takes the images in the order of their tokens."""
    family, is_feature = family_of(policy), keyed["input_ids"] == policy.token_id
    keyed = dict(keyed)
    for key in images[0].pixels if images else ():
        joined = np.concatenate([image.pixels[key] for image in images])
        keyed[key] = joined[None] if family.has_batch_axis else joined
    if family.type_key:
        keyed[family.type_key] = is_feature.astype(np.int64)
    if (positions := keyed.get("position_ids")) is None:  # each row is one example, which the model can see to
        return keyed
    is_packed, is_one_row = _LENGTHS[0] in keyed, len(positions) == 1
    if family.grid(family.stand_in):
        keyed["position_ids"] = np.concatenate([positions[None], mrope_positions(positions, is_feature, images)])
    if family.two_way_layers:
        keyed["attention_mask"] = _masks_by_layer(positions, is_feature, family)
    elif is_packed and family.misreads_lengths and not is_one_row:
        keyed["attention_mask"] = _additive(_causal(positions))
    if family.misreads_lengths or (family.passes_lengths_on and is_one_row):  # its positions do for one row
        keyed = {key: value for key, value in keyed.items() if key not in _LENGTHS}
    return keyed


def _masks_by_layer(positions: Array, is_feature: Array, family: Family) -> dict[str, Array]:
    """transformers would look for each example's images at the first one's places, and so let text see ahead."""
    causal = _causal(positions)
    two_way = causal.copy()
    for row, flags in enumerate(is_feature):
        for start, stop in np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist():
            two_way[row, start:stop, start:stop] = True
    full = _additive(two_way if FULL in family.two_way_layers else causal)
    if FULL in family.two_way_layers and positions.max() < family.window:
        return {FULL: full, SLIDING: full}
    return {FULL: full, SLIDING: _additive(two_way & ~np.tri(positions.shape[1], k=-family.window, dtype=bool))}


def _causal(positions: Array) -> Array:
    """Returns whether each token may see each other one, as `[rows, queries, keys]`."""
    examples = np.cumsum(positions == 0, axis=1, dtype=np.int32)
    return np.asarray((examples[:, :, None] == examples[:, None, :]) & np.tri(positions.shape[1], dtype=bool))


def _additive(may_see: Array) -> Array:
    """Eager attention would add a mask of booleans to the scores, with no error."""
    return np.where(may_see, np.float32(0), _HIDDEN)[:, None]

"""Compares the adapter's image batches with MaxText's own, and a packed row's logits with those of its examples.

The arguments are the examples as Parquet, the dataset with one in each row, and then MaxText's own.
"""

import json
import sys

import datasets
import jax
import numpy as np
from flax import linen, nnx
from maxtext.configs import pyconfig
from maxtext.input_pipeline.hf_data_processing import vision_sft_preprocessing_pipeline
from maxtext.utils import maxtext_utils, model_creation_utils

from reader import GrainPipelineBuilder, maxtext_adapter

examples, unpacked, *arguments = sys.argv[1:]
config = pyconfig.initialize(["train_sft_native.py", *arguments])
mesh = jax.sharding.Mesh(maxtext_utils.create_device_mesh(config), config.mesh_axes)
table = datasets.load_dataset("parquet", data_files=examples, split="train", streaming=True)
theirs = next(vision_sft_preprocessing_pipeline(table, config, 0, 1, mesh, ["query", "label"], "image", 2))
ours = next(iter(GrainPipelineBuilder(unpacked).batch(2).shift().build()))
for key in ("inputs_segmentation", "targets_position"):  # whose padding is the pad token's id there, and 0 here
    theirs[key] = np.where(ours["inputs_segmentation"] > 0, theirs[key], 0)
found = {"keys": sorted(ours.keys() ^ theirs.keys())}
found["differ"] = [
    key for key in theirs if ours[key].dtype != theirs[key].dtype or not np.array_equal(ours[key], theirs[key])
]

with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
    model = model_creation_utils.from_pretrained(config, mesh=mesh)
    packed = next(maxtext_adapter.create_data_iterator(config, mesh)[0])

    @nnx.jit
    def first_logits(model, batch):
        others = {"decoder_segment_ids": batch["inputs_segmentation"], "encoder_images": batch["images"]}
        return model(batch["inputs"], batch["inputs_position"], enable_dropout=False, **others)[..., :2000]

    def logits_of(batch, row=0):
        return np.asarray(first_logits(model, {key: np.asarray(each)[row : row + 1] for key, each in batch.items()}))

    together, apart = logits_of(packed), np.concatenate([logits_of(theirs, row) for row in (0, 1)])
    segments = GrainPipelineBuilder(config.grain_train_files).batch(1).trace(0)
    own = [
        (together[0, each.start : each.start + each.length], apart[each.record - 1, : each.length]) for each in segments
    ]
    found["packed"], found["error"] = len(own), max(float(np.abs(first - second).max()) for first, second in own)
    last = segments[-1].start + segments[-1].length - 3
    moved = np.abs(logits_of(packed | {"inputs": packed["inputs"].at[0, last].add(1)}) - together)[0].max(axis=-1)
    found["first_moved"] = int(np.argmax(moved > 1e-5)) - last
    moved = np.abs(logits_of(packed | {"images": packed["images"].at[0, 1].multiply(-1)}) - together)[0].max(axis=-1)
    found["moved_by_the_second_image"] = [bool(moved[each.start :][: each.length].max() > 1e-3) for each in segments]
print("found:", json.dumps(found))

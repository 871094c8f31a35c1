"""Prints the reader's tokens a second at one batch size: the median of five epochs. It runs on any release."""

import json
import statistics
import sys
import time

import jax
import numpy as np

from reader import GrainPipelineBuilder

dataset, destination, size = sys.argv[1:]
builder = GrainPipelineBuilder(dataset).shuffle(0).shift()
tokens = sum(np.count_nonzero(each["inputs_segmentation"]) for each in builder.batch(64, drop_remainder=False).build())
if destination == "mesh":
    jax.config.update("jax_num_cpu_devices", 8)
    builder = builder.to_mesh(jax.make_mesh((8,), ("data",)))


def epoch() -> float:
    start = time.perf_counter()
    for batch in builder.batch(int(size), drop_remainder=False).build():
        if destination == "mesh":
            jax.block_until_ready(batch)
    return time.perf_counter() - start


print(json.dumps(int(tokens) / statistics.median(epoch() for _ in range(5))))

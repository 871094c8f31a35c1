"""Prints the reader's tokens a second at each batch size: the median of five epochs. It runs on any release."""

import json
import statistics
import sys
import time

import jax
import numpy as np

from reader import GrainPipelineBuilder

dataset, destination, *sizes = sys.argv[1:]
builder = GrainPipelineBuilder(dataset).shuffle(0).shift()
tokens = sum(np.count_nonzero(each["inputs_segmentation"]) for each in builder.batch(64, drop_remainder=False).build())
if destination == "mesh":
    jax.config.update("jax_num_cpu_devices", 8)
    builder = builder.to_mesh(jax.make_mesh((8,), ("data",)))


def epoch(size: int) -> float:
    start = time.perf_counter()
    for batch in builder.batch(size, drop_remainder=False).build():
        if destination == "mesh":
            jax.block_until_ready(batch)
    return time.perf_counter() - start


print(json.dumps([int(tokens) / statistics.median(epoch(int(size)) for _ in range(5)) for size in sizes]))

"""Prints tokenmill's rates in tokens a second, and that of bare reads of the same rows: medians of five epochs."""

import json
import statistics
import sys
import time

import jax
import numpy as np

from reader import GrainPipelineBuilder
from reader.ordering.cursor import Cursor
from reader.ordering.order import Order, next_rows
from reader.sources import Source
from shard_format.io.array_records import open_local

jax.config.update("jax_num_cpu_devices", 8)
source = Source.open(sys.argv[1])
builder = GrainPipelineBuilder(sys.argv[1]).shuffle(0).batch(256, drop_remainder=False).shift()
shards, offsets = source.locate(next_rows(source, Cursor.at_start(source), source.rows, Order.of(0)))
places = list(zip(shards.tolist(), offsets.tolist(), strict=True))


def bare() -> None:
    readers = [open_local(source.stored.shard_path(shard)) for shard in range(len(source.stored.index))]
    for shard, offset in places:
        readers[shard].read([offset])


def to_numpy() -> None:
    for _ in builder.build():
        pass


def to_mesh() -> None:
    for batch in builder.to_mesh(jax.make_mesh((8,), ("data",))).build():
        jax.block_until_ready(batch)


assert sum(np.count_nonzero(batch["inputs_segmentation"]) for batch in builder.build()) == source.tokens
times = {"bare": [], "numpy": [], "mesh": []}
for _ in range(5):
    for name, epoch in zip(times, (bare, to_numpy, to_mesh), strict=True):
        start = time.perf_counter()
        epoch()
        times[name].append(time.perf_counter() - start)
print(json.dumps({name: source.tokens / statistics.median(seconds) for name, seconds in times.items()}))

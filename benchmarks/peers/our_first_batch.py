"""Prints the seconds to the first batch of one dataset or a mixture, or, for gs://, the rows a second after it."""

import sys
import time

import reader.iterator  # noqa: F401  Grain and JAX are imported before the clock starts
from reader import GrainPipelineBuilder

threads, *paths = sys.argv[1:]
start = time.perf_counter()
builder = GrainPipelineBuilder.mix(dict.fromkeys(paths, 1)) if len(paths) > 1 else GrainPipelineBuilder(paths[0])
if not paths[0].startswith("gs://"):
    next(iter(builder.shuffle(0).batch(256).shift().reading(prefetch=0).build()))
    print(time.perf_counter() - start)
else:
    size = 32 if threads == "1" else 256
    batches = iter(builder.shuffle(0).batch(size).shift().reading(threads=int(threads) or None, prefetch=0).build())
    next(batches)
    start = time.perf_counter()
    print(sum(len(next(batches)["inputs"]) for _ in range(4)) / (time.perf_counter() - start))

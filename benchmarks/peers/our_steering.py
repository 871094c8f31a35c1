"""Prints the reader's seconds for an epoch, with each option: the medians of nine, taken in turns."""

import json
import statistics
import sys
import time

from reader import GrainPipelineBuilder

shuffled = GrainPipelineBuilder(sys.argv[1]).shuffle(0).shift()
builders = {
    "plain": shuffled.batch(256),
    "with_source_ids": shuffled.batch(256).with_source_ids(),
    "split_rows(512)": shuffled.split_rows(512).batch(1024),
}
times: dict[str, list[float]] = {name: [] for name in builders}
for _ in range(9):
    for name, builder in builders.items():
        start = time.perf_counter()
        for _batch in builder.build():
            pass
        times[name].append(time.perf_counter() - start)
print(json.dumps({name: statistics.median(seconds) for name, seconds in times.items()}))

"""Delivery to this machine's GPUs or TPUs: `python -m benchmarks.accelerator DATASET`.

It needs only the reader and Orbax. It is no part of `make bench`, which runs on CPUs.
"""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import islice

import jax
import numpy as np

from benchmarks.measuring import ROOT, Result, median_of
from reader import GrainPipelineBuilder

_ROUNDS = 5
_BATCH = 256
_STEPS = 200


def _rate(builder: GrainPipelineBuilder) -> float:
    """Returns the tokens a second, counting padding, once the first batch has come."""
    batches = iter(builder.build())
    next(batches)
    start = time.perf_counter()
    tokens = sum(jax.block_until_ready(batch)["inputs"].size for batch in islice(batches, _STEPS))
    seconds = time.perf_counter() - start
    batches.close()
    return tokens / seconds


def delivery(dataset: str) -> Iterator[Result]:
    builder = GrainPipelineBuilder(dataset).shuffle(0).repeat(None).batch(_BATCH).shift()
    on_devices = builder.to_mesh(jax.make_mesh((jax.device_count(),), ("data",)))
    for plain, delivered in islice(zip(builder.build(), on_devices.build(), strict=True), 3):
        assert all(np.array_equal(plain[key], delivered[key]) for key in plain)
    for _ in range(_ROUNDS):
        to_numpy, to_devices = _rate(builder), _rate(on_devices)
        detail = f"{to_devices / 1e6:.0f}M against {to_numpy / 1e6:.0f}M tokens/s"
        work = f"reader, to {jax.device_count()} {jax.devices()[0].device_kind}"
        yield Result(work, "the reader to numpy", to_devices / to_numpy, "×", detail)


def waiting(dataset: str) -> Iterator[Result]:
    command = [sys.executable, "-m", "examples.train", dataset, f"--steps={_STEPS}"]
    for _ in range(_ROUNDS):
        output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
        share = float(re.search(r"([\d.]+)% of the time", output)[1])
        losses = re.findall(r"loss (\S+)", output)
        detail = f"the loss fell from {float(losses[0]):.1f} to {float(losses[-1]):.1f}"
        yield Result("examples/train.py, waiting for data", "its whole step", share, "%", detail)


if __name__ == "__main__":
    for benchmark in (waiting, delivery):  # in this order, as JAX in this process would take the devices' memory
        print(median_of(list(benchmark(sys.argv[1]))).line())

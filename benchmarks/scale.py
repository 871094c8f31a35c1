"""The reader on very many shards."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import corpora
from benchmarks.measuring import GPT2, Result, fresh, peer, prepare
from shard_format.arithmetic import as_npy
from shard_format.io import storage
from shard_format.snapshot import Snapshot, table_for
from shard_format.tables.shards import INDEX, index_entry, write_shard

ROWS = 73_243  # in a shard: 100,000 such shards hold 15T tokens


def _generated(model: Snapshot, shard_folder: Path, entry: np.ndarray, name: str, shards: int) -> Path:
    """A dataset whose index lists one real shard many times. The reader opens each entry as a file of its own."""
    root, index = fresh(name), as_npy(np.repeat(entry, shards))
    storage.write(f"{root}/index.npy", index)
    (root / "shards").symlink_to(shard_folder / "shards")
    tally = {"rows": ROWS * shards, "tokens": ROWS * shards * 2048}
    manifest = replace(model.manifest, id=name, shards=shards, tally=tally, index=table_for("index.npy", index))
    storage.write(f"{root}/manifest.json", manifest.encode())
    return root


def many_shards() -> Iterator[Result]:
    model, folder = Snapshot.open(prepare(corpora.prose(), GPT2)[1]), fresh("shard")
    entry = np.array([index_entry(write_shard(str(folder), "one", [model.open_shard(0).read(0)] * ROWS), 0, 0)], INDEX)
    few, many = (peer(None, "our_first_batch", _generated(model, folder, entry, "all", n)) for n in (100, 100_000))
    mixed = peer(None, "our_first_batch", *(_generated(model, folder, entry, f"s{n}", 2000) for n in range(50)))
    detail = f"{many.json:.2f} s against {few.json:.2f} s"
    yield Result("first batch of 100,000 shards, time", "100 shards", many.json / few.json, "×", detail)
    yield Result("the same, peak memory", "", many.peak_mb, " MB", "with JAX and Grain loaded")
    ratio, detail = mixed.peak_mb / many.peak_mb, f"{mixed.peak_mb:.0f} MB"
    yield Result("the same as 50 sources, peak memory", "one source", ratio, "×", detail)

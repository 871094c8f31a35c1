"""The reader on a stand-in for a bucket, which takes 30 ms to answer."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import corpora
from benchmarks.measuring import GPT2, Result, fresh, peer, prepare
from shard_format.arithmetic import as_npy
from shard_format.snapshot import Snapshot, table_for
from shard_format.tables.shards import INDEX, write_shard
from tests.servers import Bucket, as_cloud_storage, ranged

ROWS = 1024  # in a shard. Real ones are larger, and so need fewer requests a row.
BUDGET = 1 << 30
STEP_SECONDS = 0.05  # a trainer that takes 10M tokens a second
LOOPBACK = {
    **dict.fromkeys(("GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"), "127.0.0.1:9"),
    **dict.fromkeys(("FSSPEC_GS", "FSSPEC_GCS"), '{"token":"anon"}'),
    "NO_GCE_CHECK": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}


class GeneratedBucket(Bucket):
    """Its shards are one real shard with a number in its last padding, so each has its own checksum."""

    def __init__(self, model: Snapshot) -> None:
        super().__init__(latency=0.03)
        folder, first_shard = fresh("shard"), model.open_shard(0)
        shard = write_shard(str(folder), "one", [first_shard.read(row) for row in range(ROWS)])
        self._model = model.manifest
        self._body = (folder / shard.path).read_bytes()[:-8]
        self._body_hash = hashlib.sha256(self._body)
        self._count = 0
        self.shard_bytes = shard.bytes

    def add(self, shards: int) -> str:
        """Adds a dataset of new shards, and returns its address."""
        name = f"from-{self._count}"
        index = as_npy(np.array([self._entry(self._count + n) for n in range(shards)], INDEX))
        self._count += shards
        share = ROWS * shards / self._model.rows
        tally = {key: round(count * share) for key, count in self._model.tally.items()}
        size = shards * self.shard_bytes
        manifest = replace(
            self._model, id=name, shards=shards, bytes=size, tally=tally, index=table_for("index.npy", index)
        )
        self.objects |= {f"{name}/index.npy": index, f"{name}/manifest.json": manifest.encode()}
        return f"gs://bucket/{name}"

    def read(self, *arguments: object, **environment: str) -> dict[str, Any]:
        """Runs a reader with an empty cache, and adds what the bucket saw to its figures."""
        self.log.clear()
        with mock.patch.dict(os.environ, LOOPBACK, TOKENMILL_CACHE_DIR=str(fresh("cache")), **environment):
            found = peer(None, "our_bucket_reader", *arguments).json
        fresh("cache")
        return found | {"requests": len(self.log), "bytes": sum(size for _, _, size in self.log)}

    def _entry(self, number: int) -> tuple[object, ...]:
        checksum = self._body_hash.copy()
        checksum.update(number.to_bytes(8))
        return f"shards/{number}", ROWS, self.shard_bytes, checksum.digest(), 0, 0

    def _content(self, name: str, headers: Any) -> Any:
        if number := name.partition("/shards/")[2]:
            return ranged(self._body + int(number).to_bytes(8), headers)
        return super()._content(name, headers)


def buckets() -> Iterator[Result]:
    bucket = GeneratedBucket(Snapshot.open(prepare(corpora.prose(), GPT2)[1]))
    with as_cloud_storage(bucket):
        yield from _an_epoch(bucket)
        yield from _at_full_scale(bucket)


def _an_epoch(bucket: GeneratedBucket) -> Iterator[Result]:
    dataset, steps = bucket.add(200), 200 * ROWS // 256
    for name, order in (("unshuffled", "stored"), ("window 64", 64)):
        run = bucket.read(dataset, "--steps", steps, "--order", order, "--step-seconds", STEP_SECONDS)
        detail = f"{run['requests']} requests, {run['descriptors']} descriptors"
        yield Result(f"200 shards, {name}, requests", "rows", run["requests"] / run["rows"] * 100, "%", detail)
        wait = run["longest_wait"]
        yield Result("the same, longest wait", "a step", wait / STEP_SECONDS, "×", f"{wait * 1000:.0f} ms")
    run = bucket.read(dataset, "--steps", steps, "--order", 64, "--hosts", 8)
    share, detail = run["bytes"] / (200 * bucket.shard_bytes), f"{run['requests']} requests"
    yield Result("one host of 8, window 64, bytes in an epoch", "the dataset", share, "×", detail)


def _at_full_scale(bucket: GeneratedBucket) -> Iterator[Result]:
    one, fifty = [bucket.add(240_000)], [bucket.add(4800) for _ in range(50)]
    for name, paths, window in (("240,000 shards, window 64", one, 64), ("as 50 sources, window 2", fifty, 2)):
        run = bucket.read(*paths, "--steps", 2400, "--order", window, TOKENMILL_CACHE_BYTES=str(BUDGET))
        detail = f"{run['requests'] / run['rows']:.4f} requests a row, {run['descriptors']} descriptors"
        yield Result(name, "", run["rows_a_second"] * 2048 / 1e6, "M tokens/s", detail)
        yield Result("the same, first batch", "", run["first_batch_seconds"], " s", "with an empty cache")
        growth = run["late_mb"] / run["early_mb"]
        shards = run["bytes"] // bucket.shard_bytes
        detail = f"{run['late_mb']:.0f} MB against {run['early_mb']:.0f} MB, over {shards:,} shards"
        yield Result("the same, memory in the second half", "the first", growth, "×", detail)
        detail = f"{run['bytes'] / 2**30:.1f} GiB downloaded"
        yield Result("the same, the cache at most", "its 1 GiB", run["cache_bytes"] / BUDGET, "×", detail)
    run = bucket.read(*one, "--steps", 20, "--order", "full")
    detail = (
        f"{run['requests'] / run['rows']:.1f} requests and {run['bytes'] / run['rows'] / 1000:.0f} KB a row, "
        f"{run['descriptors']} descriptors"
    )
    yield Result("240,000 shards, full shuffle", "", run["rows_a_second"] * 2048 / 1e6, "M tokens/s", detail)

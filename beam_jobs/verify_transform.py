"""The Beam transform of `tokenmill verify`. It reports through counters, so it writes nothing to the dataset."""

from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from beam_jobs.transforms import METRICS_NAMESPACE
from beam_jobs.verifying import Findings, ShardChecker
from shard_format.manifest import Manifest
from shard_format.snapshot import Snapshot

_NAMED_BY_A_WORKER = 100  # a runner keeps only so many counters


class _Check(beam.DoFn):
    def __init__(self, root: str, manifest: Manifest, deep: range, repair: bool) -> None:
        self._root, self._manifest, self._deep, self._repair = root, manifest, deep, repair

    def setup(self) -> None:
        """The tables are loaded here, on the worker, so that they are no part of the graph."""
        self._checker = ShardChecker(Snapshot(self._root, self._manifest), self._deep, repair=self._repair)
        self._named = 0

    def process(self, shard: int) -> None:
        findings = Findings()
        self._checker.check(shard, findings)
        for name, count in {**findings.counts, "checked": 1, "bad": len(findings.problems)}.items():
            Metrics.counter(METRICS_NAMESPACE, name).inc(count)
        if findings.problems and self._named < _NAMED_BY_A_WORKER:
            self._named += 1
            Metrics.counter(METRICS_NAMESPACE, f"bad/{shard}").inc()


class CheckShards(beam.PTransform):
    def __init__(self, snapshot: Snapshot, deep: range, repair: bool) -> None:
        super().__init__()
        self._count, self._check = snapshot.manifest.shards, _Check(snapshot.root, snapshot.manifest, deep, repair)

    def expand(self, begin: Any) -> Any:
        shards = begin | beam.Create([self._count]) | beam.FlatMap(lambda count: range(count)) | beam.Reshuffle()
        return shards | beam.ParDo(self._check)

"""The Beam transform of `tokenmill verify`. It reports through counters, so it writes nothing to the dataset."""

from collections.abc import Collection
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from beam_jobs.dofns.preparing import METRICS_NAMESPACE
from beam_jobs.maintain.checks import ShardChecker
from beam_jobs.maintain.findings import Findings
from beam_jobs.output.failures import reporting_failure
from shard_format.manifest import Manifest
from shard_format.snapshot import Snapshot
from shard_format.tally import Tally

_BAD_SHARDS_NAMESPACE = f"{METRICS_NAMESPACE}.bad_shards"  # a counter for each, named by its number
_NAMED_BY_A_WORKER = 100  # a runner keeps only so many counters


class _Check(beam.DoFn):
    def __init__(self, root: str, manifest: Manifest, deep: range, repair: bool, trusted: Collection[str]) -> None:
        self._trusted = trusted
        self._root = root
        self._manifest = manifest
        self._deep = deep
        self._repair = repair

    def setup(self) -> None:
        """Opens the snapshot on the worker, so that its tables are no part of the graph."""
        self._checker = ShardChecker(
            Snapshot(self._root, self._manifest), self._deep, repair=self._repair, trusted=self._trusted
        )
        self._named = 0

    def process(self, shard: int) -> None:
        findings = Findings()
        with reporting_failure():
            self._checker.check(shard, findings)
        for name, count in findings.counts.stored().items():
            Metrics.counter(METRICS_NAMESPACE, name).inc(count)
        if findings.problems and self._named < _NAMED_BY_A_WORKER:
            self._named += 1
            Metrics.counter(_BAD_SHARDS_NAMESPACE, str(shard)).inc()


class CheckShards(beam.PTransform):
    """Checks each shard of a snapshot, on any worker."""

    def __init__(self, snapshot: Snapshot, deep: range, repair: bool, trusted: Collection[str]) -> None:
        super().__init__()
        self._count = snapshot.manifest.shards
        self._check = _Check(snapshot.root, snapshot.manifest, deep, repair, trusted)

    def expand(self, begin: Any) -> Any:
        shards = begin | beam.Create([self._count]) | beam.FlatMap(lambda count: range(count)) | beam.Reshuffle()
        return shards | beam.ParDo(self._check)


def read_counters(result: Any) -> tuple[Tally, list[int]]:
    """Returns the counts of a finished pipeline, and the bad shards that it named."""
    counts = Tally()
    bad_shards = set()
    for counter in result.metrics().query()["counters"]:
        metric = counter.key.metric
        if metric.namespace == METRICS_NAMESPACE:
            counts[metric.name] += counter.result
        elif metric.namespace == _BAD_SHARDS_NAMESPACE:
            bad_shards.add(int(metric.name))
    return counts, sorted(bad_shards)

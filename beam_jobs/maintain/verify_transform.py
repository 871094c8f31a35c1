"""The Beam transform of `tokenmill verify`. It reports through counters, so it writes nothing to the dataset."""

from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from beam_jobs.dofns.preparing import METRICS_NAMESPACE
from beam_jobs.maintain.checks import ShardChecker
from beam_jobs.output.failures import reporting_failure
from shard_format.tally import Tally

_BAD_SHARDS_NAMESPACE = f"{METRICS_NAMESPACE}.bad_shards"  # a counter for each, named by its number
_NAMED_BY_A_WORKER = 100  # a runner keeps only so many counters


class _Check(beam.DoFn):
    def __init__(self, checker: ShardChecker) -> None:
        self._checker = checker
        self._named = 0

    def process(self, shard: int) -> None:
        counts = Tally()
        with reporting_failure():
            problem = self._checker.check(shard, counts)
        for name, count in counts.stored().items():
            Metrics.counter(METRICS_NAMESPACE, name).inc(count)
        if problem and self._named < _NAMED_BY_A_WORKER:
            self._named += 1
            Metrics.counter(_BAD_SHARDS_NAMESPACE, str(shard)).inc()


def check_shards(pipeline: Any, checker: ShardChecker) -> None:
    """Checks each shard on any worker. A snapshot pickles no table, so they are no part of the graph."""
    shards = pipeline | beam.Create([checker.snapshot.manifest.shards]) | beam.FlatMap(lambda count: range(count))
    shards | beam.Reshuffle() | beam.ParDo(_Check(checker))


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

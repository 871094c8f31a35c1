"""Checks all the shards of a snapshot: in this process if there is little to do, and on Beam if there is much."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from beam_jobs.verifying import Findings, ShardChecker, accounting_problems
from shard_format import DataError
from shard_format.manifest import tally_group
from shard_format.snapshot import Snapshot

_WORTH_BEAM = 1 << 30  # bytes of shards. Tokenizing one again costs as much as checking a hundred.


def verify(
    snapshot: Snapshot,
    beam_args: Sequence[str] = (),
    *,
    deep: int = 0,
    repair: bool = False,
    workers: int | None = None,
) -> Findings:
    """`deep` is how many shards, evenly spread, are also made again from their sources."""
    count = len(snapshot.index)
    step = max(1, count // deep) if deep else 1
    sample = range(0, min(count, step * deep), step)
    work = snapshot.manifest.bytes * (1 + 100 * len(sample) / max(1, count))
    if beam_args or (workers or 1) > 1 or (workers is None and work > _WORTH_BEAM):
        findings = _on_beam(snapshot, sample, repair, beam_args, workers)
    else:
        findings, checker = Findings(), ShardChecker(snapshot, sample, repair=repair)
        for shard in range(count):
            checker.check(shard, findings)
    findings.problems += accounting_problems(snapshot, None if findings.problems else findings.counts)
    return findings


def _on_beam(snapshot: Snapshot, sample: range, repair: bool, beam_args: Sequence[str], asked: int | None) -> Findings:
    from beam_jobs.running import local_workers, make_pipeline
    from beam_jobs.verify_transform import CheckShards
    from beam_jobs.worker_processes import worker_parent

    workers = local_workers(beam_args, asked, len(snapshot.index))
    with ExitStack() as stack:
        parent = stack.enter_context(worker_parent()) if workers and workers > 1 else None
        pipeline = make_pipeline(None, beam_args, workers, parent)
        pipeline | CheckShards(snapshot, sample, repair)
        result = pipeline.run()
        result.wait_until_finish()
    metrics: Any = result.metrics().query()
    counts: Counter[str] = Counter()
    for counter in metrics["counters"]:
        counts[counter.key.metric.name] += counter.result
    if counts["checked"] != len(snapshot.index):
        raise DataError(f"The runner reported on {counts['checked']} of {len(snapshot.index)} shards. Run it again.")
    # Counters are all that every runner brings back, so the shards that they name are looked at again here.
    named, checker, again = tally_group(counts, "bad"), ShardChecker(snapshot, sample, repair=False), Findings()
    for shard in sorted(map(int, named)):
        checker.check(shard, again)
    if more := counts["bad"] - len(again.problems):
        again.problems.append(f"{more:,} more shards have problems.")
    return Findings(again.problems, counts)

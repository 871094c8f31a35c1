"""Checks all the shards of a snapshot: in this process if there is little to do, and on Beam if there is much."""

from collections.abc import Collection, Iterable, Sequence

from beam_jobs.maintain.accounting import accounting_problems
from beam_jobs.maintain.checks import ShardChecker
from beam_jobs.maintain.findings import Findings, Shards
from beam_jobs.runners.choice import open_runner
from shard_format import DataError
from shard_format.snapshot import Snapshot

_WORTH_BEAM = 1 << 30  # bytes of shards
_DEEP_CHECK_COST = 100  # tokenizing a shard again costs as much as checking this many


def verify(
    snapshot: Snapshot,
    beam_args: Sequence[str] = (),
    *,
    deep: int = 0,
    repair: bool = False,
    workers: int | None = None,
    trusted: Collection[str] = (),
) -> Findings:
    """Checks every shard and the accounting. `deep` shards, evenly spread, are also made again from their sources.

    That runs the dataset's formatter and stages, so each must be among the `trusted`.
    """
    count = len(snapshot.index)
    sample = _evenly_spread(deep, count)
    if workers is None:
        work = snapshot.manifest.bytes * (1 + _DEEP_CHECK_COST * len(sample) / max(1, count))
        wants_workers = work > _WORTH_BEAM
    else:
        wants_workers = workers > 1
    if beam_args or wants_workers:
        findings = _check_on_beam(snapshot, sample, repair, trusted, beam_args, workers)
    else:
        findings = _check_here(ShardChecker(snapshot, sample, repair=repair, trusted=trusted), range(count))
    findings.problems += accounting_problems(snapshot, None if findings.problems else findings.counts)
    return findings


def _evenly_spread(wanted: int, count: int) -> range:
    """Returns at most `wanted` of the numbers below `count`."""
    if wanted == 0:
        return range(0)
    return range(0, count, max(1, count // wanted))[:wanted]


def _check_here(checker: ShardChecker, shards: Iterable[int]) -> Findings:
    findings = Findings()
    for shard in shards:
        checker.check(shard, findings)
    return findings


def _check_on_beam(
    snapshot: Snapshot,
    sample: range,
    repair: bool,
    trusted: Collection[str],
    beam_args: Sequence[str],
    workers: int | None,
) -> Findings:
    count = len(snapshot.index)
    with open_runner(beam_args, workers, useful_workers=count) as runner:
        from beam_jobs.maintain.verify_transform import CheckShards, read_counters
        from beam_jobs.runners.waiting import run_to_its_end

        pipeline = runner.new_pipeline()
        pipeline | CheckShards(snapshot, sample, repair, trusted)
        result = run_to_its_end(pipeline)
    counts, bad_shards = read_counters(result)
    if counts[Shards.CHECKED] != count:
        raise DataError(f"The runner reported on {counts[Shards.CHECKED]} of {count} shards. Run it again.")
    # Counters are all that every runner brings back, so the shards that they name are looked at again here.
    problems = _check_here(ShardChecker(snapshot, sample, repair=False, trusted=trusted), bad_shards).problems
    if unnamed := counts[Shards.BAD] - len(problems):
        problems.append(f"{unnamed:,} more shards have problems.")
    return Findings(problems, counts)

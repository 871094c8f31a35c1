"""Checks a snapshot's shards, here if there is little to do and on Beam if there is much, and then its accounting."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from beam_jobs.corpus.data_folder import strays
from beam_jobs.maintain.checks import ShardChecker
from beam_jobs.maintain.findings import Findings, Shards
from beam_jobs.runners.choice import open_runner
from beam_jobs.snapshots.commit import is_in_data_folder, is_published
from beam_jobs.snapshots.removal.purge import has_unfinished_purge
from shard_format import DataError, DatasetError, TokenmillError
from shard_format.errors import StorageError
from shard_format.io import storage
from shard_format.manifest import committed_snapshots, load_manifest
from shard_format.saved_tokenizer import read_tokenizer
from shard_format.snapshot import Snapshot
from shard_format.tables import attachments
from shard_format.tally import Count, Group, Tally

_WORTH_BEAM = 1 << 30  # bytes of shards
_DEEP_CHECK_COST = 100  # tokenizing a shard again costs as much as checking this many
_FILES_AT_ONCE = 4
_IF_KILLED = "If that command is no longer running, run it again."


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
    sample = range(0, count, max(1, count // deep))[:deep] if deep else range(0)
    work = snapshot.manifest.bytes * (1 + _DEEP_CHECK_COST * len(sample) / max(1, count))
    wants_workers = work > _WORTH_BEAM if workers is None else workers > 1
    checker = ShardChecker(snapshot, sample, repair, trusted)
    if beam_args or wants_workers:
        findings = _check_on_beam(checker, beam_args, workers)
    else:
        findings = _check_here(checker, range(count))
    findings.problems += _accounting_problems(snapshot, None if findings.problems else findings.counts)
    return findings


def _check_here(checker: ShardChecker, shards: Iterable[int]) -> Findings:
    counts = Tally()
    return Findings([problem for shard in shards if (problem := checker.check(shard, counts))], counts)


def _check_on_beam(checker: ShardChecker, beam_args: Sequence[str], workers: int | None) -> Findings:
    count = len(checker.snapshot.index)
    with open_runner(beam_args, workers, useful_workers=count) as runner:
        from beam_jobs.maintain.verify_transform import check_shards, read_counters
        from beam_jobs.runners.waiting import run_to_its_end

        pipeline = runner.new_pipeline()
        check_shards(pipeline, checker)
        result = run_to_its_end(pipeline)
    counts, bad_shards = read_counters(result)
    if counts[Shards.CHECKED] != count:
        raise DataError(f"The runner reported on {counts[Shards.CHECKED]} of {count} shards. Run it again.")
    # Counters are all that every runner brings back, so the shards that they name are looked at again here.
    problems = _check_here(replace(checker, repair=False), bad_shards).problems
    if unnamed := counts[Shards.BAD] - len(problems):
        problems.append(f"{unnamed:,} more shards have problems.")
    return Findings(problems, counts)


def _accounting_problems(snapshot: Snapshot, in_shards: Tally | None) -> Iterator[str]:
    """Yields a sentence for each problem. `in_shards` is what the shards hold, or None if some could not be read."""
    manifest = snapshot.manifest
    tally = manifest.counts
    rejected = tally.sum_of(Group.REJECTED)
    rejects_listed = rejected  # if the files cannot be read, that is the problem to report
    try:
        read_tokenizer(snapshot.root, manifest.tokenizer)
        for number in committed_snapshots(snapshot.root):
            stored = load_manifest(snapshot.root, number)  # raises for any that is damaged
            if number == manifest.snapshot and stored != manifest:
                yield f"The manifest of {snapshot.root} is not that of its snapshot {number}."
        rejects_listed = sum(storage.read(f"{snapshot.root}/{name}").count(b"\n") for name in manifest.rejects)
    except StorageError:
        raise
    except (TokenmillError, FileNotFoundError) as error:
        yield str(error)

    if has_unfinished_purge(snapshot.root):
        yield f"A purge of {snapshot.root} has not finished, so its records may still be there. {_IF_KILLED}"
    elif manifest.layout.is_a_corpus and not is_published(snapshot.root):
        yield f"A change to {snapshot.root} has not finished, so data/ may have only part of it. {_IF_KILLED}"
    elif is_in_data_folder(snapshot):
        yield from (f"{path} is not one of the corpus's files. Move it away." for path in strays(snapshot))
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        attached = [each for line in snapshot.read_inputs() for each in line.attachments]
        yield from filter(None, pool.map(partial(_attachment_problem, snapshot.root), attached))

    # What is counted, the manifest's count, where else it can be counted, and the count there.
    sums = [
        ("records read", tally[Count.RECORDS_READ], "kept, dropped and rejected", tally.records_accounted_for),
        ("rejected records", rejected, "the rejects files", rejects_listed),
        ("shards", manifest.shards, "the index", len(snapshot.index)),
        ("tokens", manifest.tokens, "the inputs table", sum(row.tokens for row in snapshot.read_inputs())),
    ]
    if in_shards is not None:
        for count in (Count.SEGMENTS, Count.TOKENS, Count.RECORDS_KEPT, Count.IMAGES):
            sums.append((count.replace("_", " "), tally[count], "the shards", in_shards[count]))
    for what, claimed, where, found in sums:
        if claimed != found:
            yield f"The manifest of {snapshot.root} counts {claimed:,} {what}, but {where} give {found:,}."


def _attachment_problem(root: str, attachment: attachments.Attachment) -> str | None:
    try:
        attachments.load(root, attachment)
    except DatasetError as error:
        return str(error)
    return None

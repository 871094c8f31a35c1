"""Appends and replacements: a run's receipts become a snapshot."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from beam_jobs.block import Unit
from beam_jobs.job import MAIN, Job
from beam_jobs.output.receipts import FinishedBlocks
from beam_jobs.output.rejects import BadRecordBudget
from beam_jobs.snapshots.access import changing
from beam_jobs.snapshots.addition import Addition
from beam_jobs.snapshots.commit import commit
from beam_jobs.snapshots.corrections.old_versions import load_moved_lots, moved_lots
from beam_jobs.snapshots.corrections.orphans import Orphans, without_revived
from beam_jobs.snapshots.editing import Editor, replaced_pieces
from beam_jobs.snapshots.removal.keeping_out import refuse_changed_removals
from beam_jobs.snapshots.removal.removals import JobRemovals, Removals, with_removals
from beam_jobs.snapshots.tables import NextTables
from shard_format import DataError
from shard_format.errors import MissingFile
from shard_format.io import storage
from shard_format.io.stored_json import digest
from shard_format.manifest import HOLDOUT, Manifest, Operation
from shard_format.reasons import Drop
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Kind, attachments_of_kind
from shard_format.tables.shards import index_digest
from shard_format.tally import Count, HoldoutShare, Tally

NotYetIn = Callable[[Job, Snapshot, list[Unit]], list[Unit]]


def append(
    job: Job, units: Iterable[Unit], planned_on: int | None, budget: BadRecordBudget, not_yet_in: NotYetIn
) -> None:
    """Commits every one of the units, from the receipts in the output folder, or raises. It is safe to run twice.

    `planned_on` is a snapshot that is known to lack them all. If other files have come since, `not_yet_in` says which.
    """

    def change(base: Snapshot | None) -> Manifest | None:
        left = units
        if base and not has_the_same_inputs(base, planned_on):
            left = not_yet_in(job, base, list(units))
            if not left:
                lock.delete(_saved_documents(job, units))
                return None
            if job.recipe.dedup or job.is_correction or not moved_lots(base) <= load_moved_lots(job):
                raise DataError(
                    f"{job.root} got a new snapshot while this run compared its records with the earlier ones. Nothing "
                    "was harmed: run the same command again, to compare them with those too."
                )
        corrected = _corrected(base, job, left) if base and job.is_correction else base
        manifest = replace(_next_snapshot(job, corrected, left, budget), orphans=Orphans.of(corrected, ()).units)
        removals = JobRemovals.load(job)
        refuse_changed_removals(job, removals, base, manifest)
        lock.delete(_saved_documents(job, units))  # first, so that no kill leaves a dataset with a duplicate's text
        return with_removals(manifest, job.root, Removals.of(base) | removals.added) if removals.added else manifest

    with changing(job.root, Operation.REPLACE if job.is_correction else Operation.APPEND) as lock:
        commit(lock, change)


def has_the_same_inputs(base: Snapshot, planned_on: int | None) -> bool:
    """Returns whether only removals have come since the plan, if anything."""
    if base.manifest.snapshot == planned_on:
        return True
    units = [line.unit for line in Snapshot.open(base.root, planned_on).read_inputs()] if planned_on else []
    return units == [line.unit for line in base.read_inputs()]


def _saved_documents(job: Job, units: Iterable[Unit]) -> list[str]:
    """Returns the paths of what the first pass of deduplication has kept for the second."""
    if not (job.recipe.dedup and job.edits_records):
        return []
    saved = (each for unit in units for each in attachments_of_kind(unit.first_pass or (), Kind.DOCUMENTS))
    return [f"{job.root}/{each.path}" for each in saved]


def _corrected(base: Snapshot, job: Job, units: Iterable[Unit]) -> Snapshot:
    """Returns the base without the replaced files' records, and without the orphans that the units have read again."""
    edited = Snapshot(base.root, Editor(replaced_pieces(base, job.replaced), Drop.REPLACED).edited(base))
    return Snapshot(base.root, replace(without_revived(edited, units), orphans=None))


def _next_snapshot(job: Job, base: Snapshot | None, units: Iterable[Unit], budget: BadRecordBudget) -> Manifest:
    """Adds up the units' receipts, checks them, writes the tables and returns the manifest."""
    bases = {MAIN: base, HOLDOUT: base.held_out() if base else None}
    added = {split: Addition(NextTables(job.root, split, bases[split]), budget) for split in job.splits}
    for unit, finished in FinishedBlocks(job.folders).of(units):
        lines = []
        for split, addition in added.items():
            receipts = finished.whole(split)
            if receipts is None:
                raise DataError(f"A shard of {unit.pieces[0].path} is missing. Run the same command again to redo it.")
            lines.append(addition.add_unit(unit, receipts))
        if not unit.revival:
            for in_each_split in zip(*lines, strict=True):
                added[MAIN].note_if_mostly_low_quality(in_each_split, job.funnel)

    rejects = [reject for addition in added.values() for reject in addition.rejects]
    if len(rejects) > budget.limit:
        raise budget.exceeded(rejects[0])
    _check_holdout_share(job, base, added)
    for split, addition in added.items():
        addition.check(must_have_rows=split == MAIN and base is None)
        _check_tokenizer_is_there(job, split)

    manifests = {split: _next_manifest(job, split, bases[split], addition) for split, addition in added.items()}
    return replace(manifests[MAIN], holdout=manifests.get(HOLDOUT))


def _check_holdout_share(job: Job, base: Snapshot | None, added: dict[str, Addition]) -> None:
    """Refuses records that put the share far off. A key is the user's own choice, and an earlier rule cannot change."""
    recipe = job.recipe
    if not recipe.holdout_fraction or recipe.holdout_key or not job.rules.holds_out_by_essence:
        return
    new = [added[MAIN].tally, added[HOLDOUT].tally]
    whole = [Tally(own + split.manifest.counts) for own, split in zip(new, base.splits(), strict=True)] if base else new
    share = HoldoutShare.of(recipe.holdout_fraction, *whole)
    if whole[0][Count.RECORDS_FROM_A_HOLDOUT] or not share.is_far_off:
        return
    if HoldoutShare.of(recipe.holdout_fraction, *new).is_far_off:
        if job.layout.row_kind.holds_documents:
            why = "many documents are copies of a few, and copies stay on one side. Give --dedup near, or"
        else:
            why = (
                "many records open with the same few questions, and a question stays on one side. If it may be on both,"
            )
        raise DataError(
            f"{share}: {why} name the column that tells the records apart with --holdout-key. Nothing was committed.",
            *(["Those settings need a new --output. To go on with this one, leave the new files out."] if base else []),
        )


def _check_tokenizer_is_there(job: Job, split: str) -> None:
    folder = f"{job.folder(split)}/{job.tokenizer.folder}"
    if not job.tokenizer.checksums.keys() <= storage.listing(folder).keys():
        raise MissingFile.at(folder)


def _next_manifest(job: Job, split: str, base: Snapshot | None, added: Addition) -> Manifest:
    """Writes the tables of a split's next snapshot, and returns its manifest."""
    tables = added.tables
    index = tables.whole_index()
    tally = added.tally.copy()
    seconds = time.time() - job.started
    dependencies = job.formatter_dependencies
    if base:
        tally.update(base.manifest.tally)
        seconds += base.manifest.seconds
        dependencies = base.manifest.formatter_dependencies | dependencies  # not every run opens every data file
    content_digest = index_digest(index)
    return Manifest(
        id=base.manifest.id if base else digest([job.fingerprint, split, content_digest], 32),
        snapshot=base.manifest.snapshot + 1 if base else 1,
        digest=content_digest,
        split=split,
        fingerprint=job.fingerprint,
        identity=dict(job.identity),
        formatter_dependencies=dependencies,
        funnel=job.funnel,
        recipe=job.recipe.model_dump(mode="json", exclude_defaults=True),
        layout=job.layout,
        tokenizer=job.tokenizer,
        shards=len(index),
        bytes=int(index["bytes"].sum()),
        tally=tally.bounded().stored(),
        remarks=job.remarks if split == MAIN else {},
        seconds=round(seconds, 2),
        earlier_index=tables.kept_index,
        index=tables.save_index(),
        earlier_inputs=tables.kept_inputs,
        inputs=tables.save_inputs(),
        rejects=tables.save_rejects("".join(reject.json_line() for reject in added.rejects).encode()),
        removals=base.manifest.removals if base else None,
        other_datasets={root: its_id for root, (its_id, _) in job.other_datasets.items()},
    )

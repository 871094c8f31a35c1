"""The commit: receipts become a snapshot, all at once or not at all."""

import time
from collections.abc import Iterable
from dataclasses import replace

from beam_jobs.block import Unit
from beam_jobs.job import MAIN, Job, digest
from beam_jobs.output.addition import Addition
from beam_jobs.output.editing import Editor, replaced_pieces
from beam_jobs.output.existing import check_same_recipe, newest_snapshot
from beam_jobs.output.pending import pending_files
from beam_jobs.output.publish import publish
from beam_jobs.output.receipts import FinishedBlocks
from beam_jobs.output.rejects import BadRecordBudget
from beam_jobs.output.removals import Removals, removals_of
from beam_jobs.output.tables import NextTables
from beam_jobs.output.turns import committing
from shard_format import DataError, storage
from shard_format.errors import cleaned_away
from shard_format.manifest import HOLDOUT, Manifest, snapshot_path
from shard_format.reasons import Drop
from shard_format.row_codec import decode_chunks
from shard_format.shards import index_digest
from shard_format.snapshot import Snapshot
from shard_format.tally import Count


def commit(job: Job, units: Iterable[Unit], planned_on: int | None, budget: BadRecordBudget) -> None:
    """Commits every one of the units, from the receipts in the output folder, or raises.

    `planned_on` is a snapshot that is known to lack them all. It is safe to run twice, and beside another run's commit:
    the first to create a snapshot's file has made it.
    """
    while True:
        base = newest_snapshot(job.root)
        number = base.manifest.snapshot if base else 0
        if base and number != planned_on:
            units = _not_yet_in(job, base, list(units))
            if not units:
                break
            if job.recipe.dedup and not _has_the_same_inputs(base, planned_on):
                raise DataError(
                    f"{job.root} got a new snapshot while this run looked for duplicates. Nothing was harmed: run the "
                    "same command again, to compare the records with those too."
                )
        with committing(job.root, number + 1) as mark:
            manifest = _next_snapshot(job, _without_replaced(base, job), units, budget)
            _refuse_removed_records(job, base, manifest)
            path = snapshot_path(job.root, manifest.snapshot)
            try:
                if not storage.exists(path):
                    mark.confirm()
                storage.create(path, manifest.encode())
                break
            except FileExistsError:  # another run won the race, so build on its snapshot
                continue
    publish(job.root)


def _not_yet_in(job: Job, base: Snapshot, units: list[Unit]) -> list[Unit]:
    """Returns the units whose files the snapshot lacks. A unit cannot be added in part."""
    if not units:
        return units
    check_same_recipe(job, base)
    files = {piece.path: piece for unit in units for piece in unit.pieces}
    new_paths = {file.path for file in pending_files(job, base, list(files.values())).new}
    remaining = [unit for unit in units if any(piece.path in new_paths for piece in unit.pieces)]
    if any(piece.path not in new_paths for unit in remaining for piece in unit.pieces):
        raise DataError(
            f"Another run added some of the same files to {job.root} first. Nothing was harmed: "
            "run the same command again to add the rest."
        )
    return remaining


def _has_the_same_inputs(base: Snapshot, planned_on: int | None) -> bool:
    """Returns whether only removals have come since the plan. Those give a run no new duplicates."""
    units = [line.unit for line in Snapshot.open(base.root, planned_on).read_inputs()] if planned_on else []
    return units == [line.unit for line in base.read_inputs()]


def _without_replaced(base: Snapshot | None, job: Job) -> Snapshot | None:
    if base is None or not job.replaced:
        return base
    return Snapshot(base.root, Editor(replaced_pieces(base, job.replaced), Drop.REPLACED).edited(base))


def _refuse_removed_records(job: Job, base: Snapshot | None, manifest: Manifest) -> None:
    """Looks through the new shards for whatever has been removed since the job's launch, which it did not know of."""
    unknown = Removals.of(base) - removals_of(job)
    if base is None or not unknown:
        return
    for old, new in zip(base.splits(), Snapshot(job.root, manifest).splits(), strict=True):
        for shard in range(old.manifest.shards, new.manifest.shards):
            chunks = decode_chunks(job.layout, new.read_shard(shard))
            if unknown.ids.intersection(map(str, new.ids(shard).values())) or unknown.places_in(chunks, job.layout):
                raise DataError(
                    f"A record of this run was removed from {job.root} while it ran. Nothing was harmed: run the same "
                    "command again, to add the others."
                )


def _next_snapshot(job: Job, base: Snapshot | None, units: Iterable[Unit], budget: BadRecordBudget) -> Manifest:
    """Adds up the units' receipts, checks them, writes the tables and returns the manifest."""
    bases = {MAIN: base, HOLDOUT: base.held_out() if base else None}
    added = {split: Addition(NextTables(job.root, split, bases[split]), budget) for split in job.splits}
    for unit, finished in FinishedBlocks(job.folders).of(units):
        for split, addition in added.items():
            receipts = finished.whole(split)
            if receipts is None:
                raise DataError(f"A shard of {unit.pieces[0].path} is missing. Run the same command again to redo it.")
            addition.add_unit(unit, receipts)

    rejects = [reject for addition in added.values() for reject in addition.rejects]
    if len(rejects) > budget.limit:
        raise budget.exceeded(rejects[0])
    for split, addition in added.items():
        addition.check(must_have_rows=split == MAIN and base is None)
        _check_tokenizer_is_there(job, split)

    manifests = {split: _next_manifest(job, split, bases[split], addition) for split, addition in added.items()}
    version = max(manifest.format_version for manifest in manifests.values())
    return replace(manifests[MAIN], holdout=manifests.get(HOLDOUT), format_version=version)


def _check_tokenizer_is_there(job: Job, split: str) -> None:
    folder = f"{job.folder(split)}/{job.tokenizer.folder}"
    if not job.tokenizer.checksums.keys() <= storage.listing(folder).keys():
        raise cleaned_away(folder)


def _next_manifest(job: Job, split: str, base: Snapshot | None, added: Addition) -> Manifest:
    """Writes the tables of a split's next snapshot, and returns its manifest."""
    tables = added.tables
    index = tables.whole_index()
    tally = added.tally.copy()
    seconds = time.time() - job.started
    dependencies = job.formatter_dependencies
    has_parts = tables.kept_index or tables.kept_inputs
    has_new_provenance = added.names_first_sources or tally[Count.RECORDS_ADDED] > 0
    has_new_rows = "loss_mask" in job.identity or job.layout.kept_columns
    format_version = 2 if has_parts or has_new_provenance or has_new_rows else 1
    if base:
        tally.update(base.manifest.tally)
        seconds += base.manifest.seconds
        dependencies = base.manifest.formatter_dependencies | dependencies  # not every run opens every data file
        format_version = max(format_version, base.manifest.format_version)
    content_digest = index_digest(index)
    return Manifest(
        id=base.manifest.id if base else digest([job.fingerprint, split, content_digest], 32),
        snapshot=base.manifest.snapshot + 1 if base else 1,
        digest=content_digest,
        split=split,
        fingerprint=job.fingerprint,
        identity=dict(job.identity),
        formatter_dependencies=dependencies,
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
        format_version=format_version,
    )

"""Appends and replacements: a run's receipts become a snapshot."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from beam_jobs.block import Revival, Unit
from beam_jobs.corpus.partitions import check_count
from beam_jobs.curation.dedup import key_index
from beam_jobs.hashes import Hashes
from beam_jobs.job import MAIN, Job
from beam_jobs.output.receipts import FinishedBlocks, Receipt
from beam_jobs.output.rejects import BadRecordBudget, PlacedReject
from beam_jobs.snapshots.access import changing
from beam_jobs.snapshots.commit import commit
from beam_jobs.snapshots.corrections.old_versions import load_moved_lots, moved_lots
from beam_jobs.snapshots.corrections.orphans import Orphans, without_revived
from beam_jobs.snapshots.editing import Editor, replaced_pieces
from beam_jobs.snapshots.removal.keeping_out import refuse_changed_removals
from beam_jobs.snapshots.removal.removals import JobRemovals, Removals, with_removals
from beam_jobs.snapshots.tables import NextTables
from beam_jobs.sources.formats import prepared
from beam_jobs.sources.formats.table import starts_mid_file
from shard_format import DataError
from shard_format.errors import MissingFile
from shard_format.io import storage
from shard_format.io.stored_json import digest
from shard_format.manifest import HOLDOUT, Manifest, Operation, load_manifest, newest_number
from shard_format.reasons import Drop, StageName, from_stage_on
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Attachment, Kind, attachments_of_kind
from shard_format.tables.inputs import InputEntry, Piece
from shard_format.tally import Count, Group, HoldoutShare, Tally, is_usage

_MOST_COUNTS = 10_000
_MOST_HASHES_COMPARED = 20_000_000
_FEWEST_TO_WARN_OF = 5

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
        corrected = base
        if base and job.is_correction:  # without the replaced files' records, and the orphans that were read again
            edited = Snapshot(base.root, Editor(replaced_pieces(base, job.replaced), Drop.REPLACED).edited(base))
            corrected = Snapshot(base.root, replace(without_revived(edited, left), orphans=None))
        manifest = replace(_next_snapshot(job, corrected, left, budget), orphans=Orphans.of(corrected, ()).units)
        removals = JobRemovals.load(job)
        refuse_changed_removals(job, removals, base, manifest)
        lock.delete(_saved_documents(job, units))  # first, so that no kill leaves a dataset with a duplicate's text
        return with_removals(manifest, job.root, Removals.of(base) | removals.added) if removals.added else manifest

    with changing(job.root, Operation.REPLACE if job.is_correction else Operation.APPEND) as lock:
        commit(lock, change)
        if job.recipe.dedup:
            since = range((planned_on or 0) + 1, newest_number(job.root) + 1)
            was_purged = any(load_manifest(job.root, number).operation == Operation.PURGE for number in since)
            lock.delete(key_index.obsolete_files(job.root, planned_on or 0, has_been_purged=was_purged))


def has_the_same_inputs(base: Snapshot, planned_on: int | None) -> bool:
    """Returns whether only removals have come since the plan, if anything."""
    if base.manifest.snapshot == planned_on:
        return True
    units = [line.unit for line in Snapshot.open(base.root, planned_on).read_inputs()] if planned_on else []
    return units == [line.unit for line in base.read_inputs()]


def _saved_documents(job: Job, units: Iterable[Unit]) -> list[str]:
    """Returns the paths of what the first pass of deduplication has kept for the second."""
    if not job.recipe.dedup:
        return []
    saved = (each for unit in units for each in attachments_of_kind(unit.first_pass or (), Kind.DOCUMENTS))
    return [f"{job.root}/{each.path}" for each in saved]


class _Addition:
    """What a run's receipts add to one split."""

    def __init__(self, job: Job, split: str, base: Snapshot | None, budget: BadRecordBudget) -> None:
        self._job, self._split, self._base = job, split, base
        self._tables = NextTables(job.folder(split), base)
        self.tally = Tally()
        self.rejects: list[PlacedReject] = []
        self.hashes: list[Attachment] = []
        self._budget = budget
        self._lines_so_far = 0  # of the file that was added last
        self._hashes_so_far: list[str | None] = []  # of that file's pieces
        self._contents: set[int] = set()
        self._judged = self._low_quality = 0  # of that file's records

    def add_unit(self, unit: Unit, receipts: list[Receipt]) -> list[InputEntry]:
        """Adds a unit's pieces, shards, counts and rejects, and returns its lines. Units come in the plan's order."""
        lines = self._lines(unit, receipts)
        if unit.revival and self._base:
            lines = list(_as_second_reading(lines, unit.revival, self._base))
        else:
            for line in lines:
                self._count_if_repeated(line.piece, line.content)
        self._tables.add(lines, [(each.block, shard) for each in receipts for shard in each.shards])
        for receipt in receipts:
            self.tally.update(_without_the_files_counts(receipt.tally) if unit.revival else receipt.tally)
            self.hashes += attachments_of_kind(receipt.attachments, Kind.HASHES)
            if len(self.tally) > _MOST_COUNTS:
                self.tally = self.tally.bounded()
            for reject in receipt.rejects:
                line = lines[reject.piece]
                self.rejects.append(self._budget.place(reject, line.piece, line.first_record))
        return lines

    def check(self) -> None:
        """Raises if any record is not accounted for, if a new dataset would be empty, or if the tokenizer is gone."""
        read = self.tally[Count.RECORDS_READ]
        if read != self.tally.records_accounted_for:
            raise AssertionError(f"The records read are not those kept, dropped and rejected: {self.tally.stored()}")
        if self._split == MAIN and self._base is None and not self.tally[Count.ROWS]:
            lost = self.tally.group(Group.DROPPED) | self.tally.group(Group.REJECTED)
            reasons = [f"  {count:,}: {reason}" for reason, count in lost.items()]
            reasons += [f"  no record in {name}" for name in self.tally.bounded().group(Group.NO_RECORD)]
            raise DataError(f"None of the {read:,} records read was kept, so there is no dataset.", *reasons)
        folder = f"{self._job.folder(self._split)}/{self._job.tokenizer.folder}"
        if not self._job.tokenizer.checksums.keys() <= storage.listing(folder).keys():
            raise MissingFile.at(folder)

    def manifest(self) -> Manifest:
        """Writes the tables of the split's next snapshot, and returns its manifest."""
        job, base = self._job, self._base.manifest if self._base else None
        tables = self._tables.save("".join(reject.json_line() for reject in self.rejects).encode())
        tally, seconds, dependencies = self.tally.copy(), time.time() - job.started, job.formatter_dependencies
        if base:
            tally.update(base.tally)
            seconds += base.seconds
            dependencies = base.formatter_dependencies | dependencies  # not every run opens every data file
        check_count(len(tally.group(Group.PARTITION_FILES)))
        return Manifest(
            id=base.id if base else digest([job.fingerprint, self._split, tables["digest"]], 32),
            snapshot=base.snapshot + 1 if base else 1,
            split=self._split,
            fingerprint=job.fingerprint,
            identity=dict(job.identity),
            formatter_dependencies=dependencies,
            funnel=job.funnel,
            recipe=job.recipe.model_dump(mode="json", exclude_defaults=True),
            layout=job.layout,
            tokenizer=job.tokenizer,
            tally=tally.bounded().stored(),
            remarks=job.remarks if self._split == MAIN else {},
            seconds=round(seconds, 2),
            removals=base.removals if base else None,
            other_datasets={root: its_id for root, (its_id, _) in job.other_datasets.items()},
            **tables,
        )

    def _lines(self, unit: Unit, receipts: list[Receipt]) -> list[InputEntry]:
        """Returns a line of the inputs table for each piece. Only now is the first line of a byte range known."""
        totals = np.zeros((len(unit.pieces), 3), np.int64)
        dropped: dict[int, Counter[str]] = defaultdict(Counter)
        for receipt in receipts:
            for counts in receipt.pieces:
                totals[counts.piece] += (counts.positions, counts.records_kept, counts.tokens)
            for number, stage, count in receipt.dropped:
                dropped[number][stage] += count
        contents = {piece: content for receipt in receipts for piece, content in receipt.contents}
        algorithms = min(receipt.algorithms for receipt in receipts)
        rejected = Counter(reject.piece for receipt in receipts for reject in receipt.rejects)
        attachments = tuple(each for receipt in receipts for each in receipt.attachments)
        lines = []
        for number, (positions, records_kept, tokens) in enumerate(totals.tolist()):
            piece = unit.pieces[number]
            first_record = self._lines_so_far if starts_mid_file(piece) else 0
            self._lines_so_far = first_record + positions
            names_first_sources = piece.format == prepared.FORMAT and algorithms > 1
            lines.append(
                InputEntry(
                    piece=piece,
                    unit=unit.key,
                    limits=unit.limits,
                    first_record=first_record,
                    records_kept=records_kept,
                    tokens=tokens,
                    content=contents.get(number),
                    algorithms=algorithms,
                    origins=prepared.first_sources(piece) if names_first_sources else (),
                    dropped=tuple(sorted(dropped.pop(number, {}).items())),
                    rejected=rejected[number],
                    attachments=attachments if number == 0 else (),
                )
            )
        return lines

    def note_if_mostly_low_quality(self, in_each_split: Sequence[InputEntry]) -> None:
        """At a file's last piece, notes the file if the quality rules dropped most of the records that they saw."""
        later_stages = list(from_stage_on(StageName.QUALITY, self._job.funnel))
        for line in in_each_split:
            dropped = dict(line.dropped)
            self._low_quality += dropped.get(StageName.QUALITY, 0)
            self._judged += line.records_kept + sum(dropped.get(stage, 0) for stage in later_stages)
        if line.piece.hashed_bytes[1] < line.piece.size:
            return
        if self._low_quality >= _FEWEST_TO_WARN_OF and self._low_quality > self._judged / 2:
            self.tally.mark(Group.MOSTLY_LOW_QUALITY, line.piece.path)
        self._judged = self._low_quality = 0

    def _count_if_repeated(self, piece: Piece, content: str | None) -> None:
        """At a file's last piece, counts the file if an earlier one of this run had the same bytes."""
        self._hashes_so_far.append(content)
        if piece.hashed_bytes[1] < piece.size:
            return
        hashes, self._hashes_so_far = tuple(self._hashes_so_far), []
        if all(hashes) and piece.size > 0:
            if hash(hashes) in self._contents:
                self.tally[Count.FILES_REPEATED] += 1
            self._contents.add(hash(hashes))


def _as_second_reading(lines: list[InputEntry], revival: Revival, base: Snapshot) -> Iterator[InputEntry]:
    """Each line names its piece as the first reading did, wherever the file is now, so that the two go together."""
    for number, (line, piece) in enumerate(zip(lines, revival.pieces, strict=True)):
        first = base.inputs[revival.first_line + piece]
        places = (revival.places,) if number == 0 and not base.manifest.split else ()
        yield msgspec.structs.replace(
            line,
            piece=first.piece,
            first_record=first.first_record,
            content=first.content,
            is_second_reading=True,
            attachments=(*line.attachments, *places),
        )


def _without_the_files_counts(tally: dict[str, int]) -> dict[str, int]:
    """Leaves out what the first reading has counted, and what stays counted."""
    counted = (Count.RECORDS_ADDED, Count.CONTENT_BYTES, Count.TEXT_EDITED_IN, Count.TEXT_EDITED_OUT)
    return {key: count for key, count in tally.items() if key not in counted and not is_usage(key)}


def _next_snapshot(job: Job, base: Snapshot | None, units: Iterable[Unit], budget: BadRecordBudget) -> Manifest:
    """Adds up the units' receipts, checks them, writes the tables and returns the manifest."""
    bases = {MAIN: base, HOLDOUT: base.held_out() if base else None}
    added = {split: _Addition(job, split, bases[split], budget) for split in job.splits}
    for unit, finished in FinishedBlocks(job.folders).of_whole(units):
        lines = []
        for split, addition in added.items():
            receipts = finished.whole(split)
            if receipts is None:
                raise DataError(f"A shard of {unit.pieces[0].path} is missing. Run the same command again to redo it.")
            lines.append(addition.add_unit(unit, receipts))
        if not unit.revival:
            for in_each_split in zip(*lines, strict=True):
                added[MAIN].note_if_mostly_low_quality(in_each_split)

    rejects = [reject for addition in added.values() for reject in addition.rejects]
    if len(rejects) > budget.limit:
        raise budget.exceeded(rejects[0])
    _check_holdout_share(job, base, added)
    for addition in added.values():
        addition.check()
    manifests = {split: addition.manifest() for split, addition in added.items()}
    return replace(manifests[MAIN], holdout=manifests.get(HOLDOUT))


def _is_by_chance(job: Job, added: dict[str, _Addition]) -> bool:
    """Returns whether the share is far off even among the distinct records, as one small dataset in 3,000 has it."""
    if sum(each.entries for addition in added.values() for each in addition.hashes) > _MOST_HASHES_COMPARED:
        return False
    counts = []
    for split in (MAIN, HOLDOUT):
        essences = [Hashes.load(job.folder(split), each).essences for each in added[split].hashes]
        counts.append(int(np.count_nonzero(np.unique(np.concatenate([np.empty(0, np.uint64), *essences])))))
    return sum(counts) > 0 and HoldoutShare(job.recipe.holdout_fraction, *counts).is_far_off


def _check_holdout_share(job: Job, base: Snapshot | None, added: dict[str, _Addition]) -> None:
    """Refuses records that put the share far off. A key is the user's own choice, and an earlier rule cannot change.

    It waits for the commit, as sorted input would mislead a look at the first records.
    """
    recipe = job.recipe
    if not recipe.holdout_fraction or recipe.holdout_key or not job.rules.holds_out_by_essence:
        return
    new = [added[MAIN].tally, added[HOLDOUT].tally]
    whole = [Tally(own + split.manifest.counts) for own, split in zip(new, base.splits(), strict=True)] if base else new
    share = HoldoutShare.of(recipe.holdout_fraction, *whole)
    if whole[0][Count.RECORDS_FROM_A_HOLDOUT] or not share.is_far_off:
        return
    if HoldoutShare.of(recipe.holdout_fraction, *new).is_far_off and not _is_by_chance(job, added):
        why = "many records open with the same few questions, and a question stays on one side. If it may be on both,"
        if job.layout.row_kind.holds_documents:
            why = "many documents are copies of a few, and copies stay on one side. Give --dedup near, or"
        raise DataError(
            f"{share}: {why} name the column that tells the records apart with --holdout-key. Nothing was committed.",
            *(["Those settings need a new --output. To go on with this one, leave the new files out."] if base else []),
        )

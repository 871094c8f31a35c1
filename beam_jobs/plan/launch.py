"""Launch: refuses what cannot work before any work starts, and then gets the output folder ready."""

from collections import Counter
from dataclasses import dataclass, replace

from beam_jobs.curation.curator import save_assets
from beam_jobs.job import Job
from beam_jobs.plan.addresses import check_addresses
from beam_jobs.plan.append.aliases import save_aliases
from beam_jobs.plan.append.carried_ids import OurFiles
from beam_jobs.plan.append.copies import copies_among
from beam_jobs.plan.append.exclusion import excluded_removals
from beam_jobs.plan.append.existing import continuing, pending_files, save_new_files
from beam_jobs.plan.append.known_files import InputDiff
from beam_jobs.plan.append.raw_files import with_raw_files
from beam_jobs.plan.append.revival import Revivals
from beam_jobs.plan.append.stored_sources import StoredSources
from beam_jobs.plan.resolve import resolve
from beam_jobs.recipe import Recipe
from beam_jobs.snapshots.access import finish_killed_commands
from beam_jobs.snapshots.corrections.old_versions import moved_lots, save_moved_lots
from beam_jobs.snapshots.corrections.orphans import Orphans
from beam_jobs.snapshots.removal.removals import JobRemovals, Removals
from beam_jobs.snapshots.removal.remove import remove_matching
from beam_jobs.sources.discovery.listing import input_files
from beam_jobs.tokenizer.huggingface import Fetcher
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import UsageError
from shard_format.io import storage
from shard_format.io.stored_json import digest
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece
from shard_format.tally import Group, Tally


def launch(recipe: Recipe, *, hf_token: str | None = None) -> Job:
    """Checks a recipe, saves its tokenizer in the output folder, and returns the job that the transforms take.

    The inputs are listed here, so a file that comes later needs another launch.

    Args:
        recipe: Leave its `input` empty to feed records from your own pipeline.
        hf_token: For a gated tokenizer. It is used here, and goes no further.

    Example:
        job = launch(Recipe.load("recipe.yaml"))
    """
    remarks = Tally()
    files = input_files(recipe, remarks) if recipe.input else []
    checked = check(recipe, files, remarks, Fetcher(hf_token))
    checked.set_up_output(will_run=True)
    return checked.job


@dataclass(frozen=True)
class CheckedJob:
    """A job that passed every check, and has written nothing yet."""

    job: Job
    tokenizer: SavedTokenizer
    assets: dict[str, bytes]
    files: InputDiff
    removals: JobRemovals
    excluded: Removals  # from other datasets, and new to this one
    stranded: Counter[str]  # by their files, the duplicates that cannot come back while those are gone
    moved: set[int]  # the lots that earlier corrections have moved

    @property
    def has_work(self) -> bool:
        return bool(self.files.new) or self.job.is_correction

    def set_up_output(self, *, will_run: bool, on_this_machine: bool = False) -> int:
        """Finishes what killed commands have left. For a run, also saves what the workers load.

        Returns how many of the dataset's records --exclude-removed has taken out.
        """
        job = self.job
        finish_killed_commands(job.root)
        save_aliases(job.root, self.files.findings)
        removal = remove_matching(job.root, self.excluded) if self.excluded and job.launched_on else None
        if will_run:
            for folder in job.folders.values():
                self.tokenizer.save(folder)
            save_assets(job, self.assets, for_other_machines=not on_this_machine)
            save_new_files(job, self.files.new)
            self.removals.save(job)
            if job.has_moved_lots:
                save_moved_lots(job, self.moved)
        return len(removal.takedown.named) if removal else 0


def check(recipe: Recipe, files: list[Piece], remarks: Tally, fetcher: Fetcher = Fetcher()) -> CheckedJob:
    """Checks a recipe against its files, its tokenizer and what the output holds. Writes nothing."""
    root = storage.locate(recipe.output)
    if storage.is_local(root) and storage.is_file(root):
        raise UsageError(f"--output {root} is a file. Give a folder.")
    existing = Snapshot.newest(root)
    job, tokenizer, assets = resolve(recipe, files, remarks, fetcher, existing)
    job = continuing(job, existing)
    pending = pending_files(job, existing, files)
    corrected = set(pending.replaced.values())  # of two copies, these stay
    if copies := copies_among(job, tokenizer, sorted(pending.new, key=lambda file: file.path not in corrected)):
        pending = replace(pending, new=[file for file in pending.new if file.path not in copies])
        remarks.update(map(Group.COPY.key, copies))
        job = replace(job, remarks=remarks.bounded().stored())
    check_addresses(job, tokenizer, pending.new)
    own = Removals.of(existing)
    if existing:
        job = replace(job, launched_on=existing.manifest.snapshot, replaced=pending.replaced)
    pending = replace(pending, new=with_raw_files(job, existing, pending.new))
    excluded = excluded_removals(job, tokenizer, assets, files, OurFiles(existing, pending.new), own)
    added, stranded = excluded, Counter[str]()
    if existing and recipe.append:
        orphans = Orphans.of(existing, job.replaced)
        revivals = Revivals.of(orphans, StoredSources(existing, pending.findings))
        added |= orphans.kept_out
        stranded = revivals.stranded
        if job.replaced or revivals.by_unit:  # a file may go back to an earlier version, whose unit must get a new key
            salt = digest([job.unit_salt, len(existing.inputs), sorted(job.replaced)])
            job = replace(job, is_correction=True, unit_salt=salt)
    removals = JobRemovals(own | added, added - own)
    moved = moved_lots(existing) if job.may_move_lots else set()
    if removals.known or moved or job.replaced:  # no block that was written without knowing of these may be reused
        job = replace(
            job,
            has_removals=bool(removals.known),
            knows_old_versions=bool(job.replaced and removals.known),
            has_moved_lots=bool(moved or (job.replaced and job.may_move_lots)),
            unit_salt=digest([job.unit_salt, removals.known.encode().decode(), sorted(moved)]),
        )
    return CheckedJob(job, tokenizer, assets, pending, removals, excluded, stranded, moved)

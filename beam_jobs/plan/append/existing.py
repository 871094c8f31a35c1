"""Compares a job with the dataset in its output folder: is it of the same recipe, and which of its files are new?

The launch lists and compares the inputs. Only if another run commits files meanwhile are the new ones compared again.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

from beam_jobs.block import Unit
from beam_jobs.corpus.data_folder import DATA
from beam_jobs.job import Job, began_with_0_2
from beam_jobs.plan.append.copies import documents_test
from beam_jobs.plan.append.held_files import with_index_hashes
from beam_jobs.plan.append.known_files import InputDiff, InputMatcher, with_corpus_ids, with_its_index
from beam_jobs.plan.append.same_images import names_the_same_images
from beam_jobs.recipe import Recipe
from beam_jobs.settings.fields import flag
from beam_jobs.snapshots.append import has_the_same_inputs
from beam_jobs.sources.marked_records import is_for_training
from shard_format import DataError, UsageError
from shard_format.errors import RUN_AGAIN
from shard_format.io import storage
from shard_format.io.stored_json import digest
from shard_format.reasons import StageName
from shard_format.rules import KEPT_RULES
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece, as_table, from_table

_KEY_NAMES = {
    "tokenizer": "the tokenizer or chat template",
    "benchmarks": "the hash of --decontaminate's items",
    "formatter_code": "the formatter's code",
    "kept_columns": "--keep-columns",
    "images": "the image policy",
}


def continuing(job: Job, existing: Snapshot | None) -> Job:
    """Returns the job as one that adds to this dataset, with its fingerprint. Refuses a job of another recipe."""
    if existing is None:
        if job.layout.is_a_corpus and storage.listing(f"{job.root}/{DATA}"):
            raise UsageError(f"{job.root}/{DATA} has files, and a corpus needs that folder. Choose another --output.")
        return job
    if existing.manifest.layout.is_a_corpus != job.layout.is_a_corpus:
        what, command = ("a dataset", "prepare") if job.layout.is_a_corpus else ("a corpus", "curate")
        raise UsageError(f"{job.root} is {what}, to which only `tokenmill {command}` adds. Choose another --output.")
    theirs = existing.manifest.identity
    identity = dict(job.identity)
    for key in KEPT_RULES:  # unless the recipe names another
        if getattr(job.recipe, key, None) is None:
            identity.pop(key, None)
            if key in theirs:
                identity[key] = theirs[key]
    identity["formatter_code"] = theirs["formatter_code"]  # compared more closely below
    layout = existing.manifest.layout
    continued = replace(job, identity=identity, layout=layout, began_with_0_2=began_with_0_2(existing))
    _check_same_recipe(continued, existing)
    _check_same_formatter(job, existing)
    _check_same_drops(job, existing)
    if job.identity["formatter_code"] == theirs["formatter_code"]:
        return continued
    return replace(continued, unit_salt=digest([job.unit_salt, job.formatter_dependencies]))


def _check_same_recipe(job: Job, existing: Snapshot) -> None:
    old, new = ({**each, **each["settings"]} for each in (existing.manifest.identity, job.identity))
    differences = []
    for key in sorted((old.keys() | new.keys()) - {"settings"}):
        if old.get(key) != new.get(key):
            name = _KEY_NAMES.get(key) or (f"{key} ({flag(key)})" if key in Recipe.model_fields else key)
            differences.append(f"{name} was {old.get(key, 'the default')} and is now {new.get(key, 'the default')}")
    if differences:
        raise UsageError(
            f"{existing.root} already holds a dataset from another recipe: {'; '.join(differences)}. "
            "Give the settings that made it, or choose another --output."
        )


def _check_same_drops(job: Job, existing: Snapshot) -> None:
    """These settings are no part of the identity, as an append may add to them. They cannot act on what is there."""
    recipe, root, before = job.recipe, existing.root, existing.manifest.other_datasets
    now = {folder: its_id for folder, (its_id, _) in job.other_datasets.items()}
    # One may have moved, or been made anew in its folder. A dataset's copies have its id.
    moved = Counter(its_id for folder, its_id in now.items() if folder not in before)
    for folder in (folder for folder in before if folder not in now):
        moved[before[folder]] -= 1
        if moved[before[folder]] < 0:
            raise UsageError(f"{root} was made with --dedup-against {folder}. Name that again, at its present place.")
    if recipe.append:
        return
    if Counter(now.values()) - Counter(before.values()):
        raise UsageError(f"{root} already holds records that --dedup-against has not seen. Choose another --output.")
    if not is_for_training(recipe.split) and existing.manifest.counts.dropped_by_stage()[StageName.SPLIT]:
        raise UsageError(f"{root} was made without the records of other splits. For those, choose another --output.")


def _check_same_formatter(job: Job, existing: Snapshot) -> None:
    """Refuses a formatter or a stage that has changed, unless the user has accepted this very change."""
    before = existing.manifest.formatter_dependencies
    now = job.formatter_dependencies
    changed = [name for name in now if before.get(name, now[name]) != now[name]]
    has_only_its_text = not any(name.startswith("module ") for name in before)  # as in a dataset of the first release
    if has_only_its_text and job.identity["formatter_code"] != existing.manifest.identity["formatter_code"]:
        changed.append("the formatter's code")
    code = "f" + digest([now[name] if name in now else job.identity["formatter_code"] for name in changed], 8)
    if changed and job.recipe.accept_formatter != code:
        what = "The formatter" if job.users_code == [job.recipe.formatter] else "Your formatter or stage"
        raise UsageError(
            f"{what} has changed since it made {existing.root}: {', '.join(changed)}. The rows that are there "
            f"will not be made again. If they may stay, add --accept-formatter {code}. If not, choose another --output."
        )


def pending_files(job: Job, existing: Snapshot | None, files: list[Piece], *, are_new: bool = False) -> InputDiff:
    """Sorts the files into new and known. Refuses to change a dataset in any way that the recipe does not ask for."""
    files = with_corpus_ids(files)
    if not job.rules.keeps_source_holdouts:
        files = [file for file in files if not file.split]
    if existing is None:
        return InputDiff(new=files)
    tests = (
        partial(names_the_same_images, job, existing),
        (lambda _: False) if job.began_with_0_2 else documents_test(job),
    )
    found = InputMatcher(existing, files, job.recipe.likely_duplicates, *tests, are_new=are_new).diff()
    if found.changed and not job.recipe.replace_changed:
        if undone := found.changed - {file.path for file in files}:
            raise UsageError(
                f"{min(undone)} went into {existing.root}, and an undo has since taken it out of its corpus. "
                "--append --replace-changed removes its records."
            )
        first = next(file for file in files if file.path in found.changed)
        raise UsageError(
            f"{with_its_index(first)} has changed since it went into {existing.root}. Put it back as it was, or "
            "leave it out of --input. If it is a correction, --append --replace-changed removes the old version's "
            "records."
        )
    is_same_input = found.is_whole_input and not found.new
    if not files or not (job.recipe.append or is_same_input):
        raise UsageError(
            f"{existing.root} already holds a dataset from other inputs. To add files, use --append. "
            "Or choose another --output."
        )
    return found


def save_new_files(job: Job, files: list[Piece]) -> None:
    storage.write(job.run_file("inputs"), as_table(with_index_hashes(files)))


def new_files(job: Job, base: Snapshot | None) -> list[Piece]:
    """Returns those that the launch found, as far as this snapshot still lacks them."""
    files = list(from_table(storage.read_dataset_file(job.run_file("inputs")), Piece))
    return files if base is None or has_the_same_inputs(base, job.launched_on) else _still_new(job, base, files)


def _still_new(job: Job, base: Snapshot, files: list[Piece]) -> list[Piece]:
    _check_same_recipe(job, base)
    if not files:
        return files
    found = pending_files(job, base, files, are_new=True)
    if found.new and found.replaced != job.replaced:  # which a job must know from its launch
        raise DataError(f"{job.root} or one of its files has changed since this run began. {RUN_AGAIN}")
    return found.new


def not_yet_in(job: Job, base: Snapshot, units: list[Unit]) -> list[Unit]:
    """Returns the units whose work a snapshot lacks, which another run has committed. None can be added in part."""
    if not units:
        return units
    committed = {line.unit for line in base.read_inputs()} if job.is_correction else set()
    revivals = [unit for unit in units if unit.revival and unit.key not in committed]
    units = [unit for unit in units if not unit.revival]
    files = list({piece.path: piece for unit in units for piece in unit.pieces}.values())
    new_paths = {file.path for file in _still_new(job, base, files)}
    remaining = [unit for unit in units if any(piece.path in new_paths for piece in unit.pieces)]
    if any(piece.path not in new_paths for unit in remaining for piece in unit.pieces):
        raise DataError(f"Another run added some of the same files to {job.root} first. {RUN_AGAIN}")
    return remaining + revivals

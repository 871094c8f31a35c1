"""Which of a job's files its output does not hold yet.

The launch lists and compares the inputs. Only if another run commits files meanwhile are the new ones compared again.
"""

from beam_jobs.block import Unit
from beam_jobs.job import Job
from beam_jobs.plan.append.existing import check_same_recipe
from beam_jobs.plan.append.known_files import InputDiff, sort_files
from beam_jobs.snapshots.append import has_the_same_inputs
from shard_format import DataError, UsageError
from shard_format.io import storage
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece, as_table, from_table


def pending_files(job: Job, existing: Snapshot | None, files: list[Piece]) -> InputDiff:
    """Sorts the files into new and known. Refuses to change a dataset in any way that the recipe does not ask for."""
    if not job.rules.keeps_source_holdouts:
        files = [file for file in files if not file.split]
    if existing is None:
        return InputDiff(new=files)
    found = sort_files(existing, files, job.recipe.likely_duplicates)
    if found.changed and not job.recipe.replace_changed:
        raise UsageError(
            f"{min(found.changed)} has changed since it went into {existing.root}. Put it back as it was, or leave it "
            "out of --input. If it is a correction, --append --replace-changed removes the old version's records."
        )
    is_same_input = found.is_whole_input and not found.new
    if not files or not (job.recipe.append or is_same_input):
        raise UsageError(
            f"{existing.root} already holds a dataset from other inputs. To add files, use --append. "
            "Or choose another --output."
        )
    return found


def save_new_files(job: Job, files: list[Piece]) -> None:
    storage.write(job.run_file("inputs"), as_table(files))


def new_files(job: Job, base: Snapshot | None) -> list[Piece]:
    """Returns those that the launch found, as far as this snapshot still lacks them."""
    files = list(from_table(storage.read_dataset_file(job.run_file("inputs")), Piece))
    return files if base is None or has_the_same_inputs(base, job.launched_on) else _still_new(job, base, files)


def _still_new(job: Job, base: Snapshot, files: list[Piece]) -> list[Piece]:
    check_same_recipe(job, base)
    if not files:
        return files
    found = pending_files(job, base, files)
    if found.new and found.replaced != job.replaced:  # which a job must know from its launch
        raise DataError(
            f"{job.root} or one of its files has changed since this run began. Nothing was harmed: run the same "
            "command again."
        )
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
        raise DataError(
            f"Another run added some of the same files to {job.root} first. Nothing was harmed: "
            "run the same command again to add the rest."
        )
    return remaining + revivals

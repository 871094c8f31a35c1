"""Which of a job's files its output does not hold yet."""

from beam_jobs.block import Unit
from beam_jobs.job import Job
from beam_jobs.plan.append.existing import check_same_recipe
from beam_jobs.plan.append.known_files import InputDiff, sort_files
from shard_format import DataError, UsageError
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece


def pending_files(job: Job, existing: Snapshot | None, files: list[Piece]) -> InputDiff:
    """Sorts the files into new and known. Refuses to change a dataset in any way that the recipe does not ask for."""
    if "holdout_rule" not in job.identity:  # under the first rule, a source dataset's holdout is not read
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


def check_same_replacements(job: Job, found: InputDiff) -> None:
    """A job must know from its launch which files it replaces."""
    if found.new and found.replaced != job.replaced:
        raise DataError(
            f"{job.root} or one of its files has changed since this run began. Nothing was harmed: run the same "
            "command again."
        )


def not_yet_in(job: Job, base: Snapshot, units: list[Unit]) -> list[Unit]:
    """Returns the units whose work a snapshot lacks, which another run has committed. None can be added in part."""
    if not units:
        return units
    check_same_recipe(job, base)
    committed = {line.unit for line in base.read_inputs()} if job.is_correction else set()
    revivals = [unit for unit in units if unit.revival and unit.key not in committed]
    units = [unit for unit in units if not unit.revival]
    if not units:
        return revivals
    found = pending_files(job, base, list({piece.path: piece for unit in units for piece in unit.pieces}.values()))
    check_same_replacements(job, found)
    new_paths = {file.path for file in found.new}
    remaining = [unit for unit in units if any(piece.path in new_paths for piece in unit.pieces)]
    if any(piece.path not in new_paths for unit in remaining for piece in unit.pieces):
        raise DataError(
            f"Another run added some of the same files to {job.root} first. Nothing was harmed: "
            "run the same command again to add the rest."
        )
    return remaining + revivals

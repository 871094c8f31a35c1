"""Runs a recipe from start to finish, on the runner that the options choose."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

from beam_jobs.job import Job
from beam_jobs.output.failures import cause_of, mark_interrupted
from beam_jobs.plan.image_inputs import starts_with_image_paths
from beam_jobs.plan.launch import check
from beam_jobs.plan.units import WORK_OF_A_PATH, Sizing, total_data_bytes
from beam_jobs.recipe import Recipe
from beam_jobs.runners.choice import ForkedWorkers, InProcess, open_runner
from beam_jobs.sources.discovery.listing import input_files
from beam_jobs.sources.formats.table import unpacked_bytes
from beam_jobs.tokenizer.huggingface import Fetcher
from shard_format import DataError
from shard_format.arithmetic import ceil_div
from shard_format.errors import StorageError
from shard_format.io.machine_limits import usable_memory
from shard_format.tables.inputs import Piece
from shard_format.tally import Tally

_TEXT_WORTH_A_PROCESS = 8 << 20
_CHATS_WORTH_A_PROCESS = 2 << 20
_SURELY_MUCH_WORK = 256 << 20
_WORKER_BASE_BYTES = 1 << 30
_WORKER_BYTES_FOR_EACH_BLOCK_BYTE = 12


class Status(Enum):
    COMMITTED = auto()
    NOTHING_NEW = auto()
    SUBMITTED = auto()  # as a template, or as a dry run of Beam's own: there is nothing to wait for


@dataclass(frozen=True)
class Outcome:
    status: Status
    job: Job
    result: Any = None  # Beam's PipelineResult, with the counters
    known_elsewhere: Sequence[tuple[str, str]] = ()  # inputs that the dataset holds, each with the path that it knows
    excluded: int = 0  # records that the dataset had, and that `exclude_removed` has taken out
    stranded: Mapping[str, int] = field(default_factory=dict)  # duplicates of replaced records, by files that are gone


def prepare(
    recipe: Recipe, beam_args: Sequence[str] = (), *, hf_token: str | None = None, submit_only: bool = False
) -> Outcome:
    """Does what `tokenmill prepare` does. Raises `TokenmillError` with the cause and the remedy.

    Args:
        recipe: The job's settings.
        beam_args: Beam's own options, such as `--runner=DataflowRunner`.
        hf_token: For a gated tokenizer.
        submit_only: Always hand a job to the runner, even if nothing is new, and do not wait for it.

    Returns:
        The outcome, whose `job.root` is the dataset's folder.

    Example:
        prepare(Recipe.load("recipe.yaml"))
    """
    remarks = Tally()
    files = input_files(recipe, remarks)
    with open_runner(beam_args, recipe.workers, _useful_workers(recipe, files)) as runner:
        fetcher = Fetcher(hf_token, meanwhile=partial(importlib.import_module, "beam_jobs.transforms"))
        checked = check(recipe, files, remarks, fetcher)
        job = checked.job
        if isinstance(runner, ForkedWorkers):  # so that they share a file that cannot be cut
            job = job.with_settings(workers=runner.workers)
        pipeline = runner.new_pipeline(job)  # before anything is written, as it checks Beam's options
        will_run = submit_only or checked.has_work
        try:
            is_local = isinstance(runner, InProcess | ForkedWorkers)
            excluded = checked.set_up_output(will_run=will_run, on_this_machine=is_local)
        except StorageError:
            raise
        except OSError as error:
            raise DataError(f"Cannot write to {job.root}: {error}") from None
        elsewhere, stranded = checked.files.elsewhere, checked.stranded
        del files, checked  # the plan loads them again, and may do so in this process
        outcome = _run(job, pipeline, submit_only) if will_run else Outcome(Status.NOTHING_NEW, job)
        return replace(outcome, known_elsewhere=elsewhere, excluded=excluded, stranded=stranded)


def _run(job: Job, pipeline: Any, submit_only: bool) -> Outcome:
    from beam_jobs.runners.progress import showing_progress
    from beam_jobs.runners.waiting import job_server_failure, wait_or_cancel
    from beam_jobs.transforms import Prepare

    pipeline | Prepare(job)
    try:
        with showing_progress(job):
            result = pipeline.run()
            is_only_a_template = not getattr(result, "has_job", True)
            state = None if submit_only or is_only_a_template else wait_or_cancel(result)
        if state is None:  # as also after a dry run
            return Outcome(Status.SUBMITTED, job, result)
        if state != "DONE":
            raise RuntimeError(f"The runner's last state was {state}.")
    except KeyboardInterrupt:
        mark_interrupted(job)
        raise
    except Exception as error:
        raise job_server_failure(pipeline.options, error) or cause_of(error, job) from error
    return Outcome(Status.COMMITTED, job, result)


def _useful_workers(recipe: Recipe, files: list[Piece]) -> int:
    """Returns no more workers than there are units, than the work repays, or than memory holds."""
    total = total_data_bytes(files)
    block_bytes = recipe.select(Sizing).limits(total).block_bytes
    weight = WORK_OF_A_PATH if total < _SURELY_MUCH_WORK and starts_with_image_paths(recipe, files) else 1
    units = ceil_div(total * weight, block_bytes)
    work_bytes = sum(map(unpacked_bytes, files)) * weight  # a page takes its time by its HTML, and not by its text
    repaid = work_bytes // (_TEXT_WORTH_A_PROCESS if recipe.task.row_kind.holds_documents else _CHATS_WORTH_A_PROCESS)
    fitting = usable_memory() // (_WORKER_BASE_BYTES + _WORKER_BYTES_FOR_EACH_BLOCK_BYTE * block_bytes)
    return max(1, min(units, repaid, fitting))

"""Runs a recipe from start to finish, on the runner that the options choose."""

import argparse
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from beam_jobs import runs
from beam_jobs.commit import publish
from beam_jobs.job import Job
from beam_jobs.launching import resolve, save_tokenizer
from beam_jobs.planning import block_bytes, data_bytes, pending_files
from beam_jobs.progress import progress_bar
from beam_jobs.recipe import Recipe, Task
from beam_jobs.sources.listing import list_inputs
from beam_jobs.worker_processes import worker_parent
from shard_format import DataError, UsageError
from shard_format.inputs import Piece

_WORTH_A_PROCESS = 8 << 20  # bytes of text; chats cost about four times as much


class Status(Enum):
    COMMITTED = auto()
    NOTHING_NEW = auto()
    SUBMITTED = auto()  # as a template, or as a dry run of Beam's own: there is nothing to wait for


@dataclass(frozen=True)
class Outcome:
    status: Status
    job: Job
    result: Any = None  # Beam's PipelineResult, with the counters


def prepare(
    recipe: Recipe, beam_args: Sequence[str] = (), *, hf_token: str | None = None, submit_only: bool = False
) -> Outcome:
    """What `tokenmill prepare` does. Raises `TokenmillError` with the cause and the remedy.

    With `submit_only`, a job is always handed to the runner, even if nothing is new, and is not waited for.
    """
    files = list_inputs(recipe)
    workers = local_workers(beam_args, recipe.workers, _useful_workers(recipe, files))
    with ExitStack() as stack:
        parent = stack.enter_context(worker_parent()) if workers and workers > 1 else None
        job, tokenizer = resolve(recipe, files, hf_token)
        pending = pending_files(job, files)
        pipeline = make_pipeline(job, beam_args, workers, parent)
        try:
            if not pending and not submit_only:
                publish(job.root)
                return Outcome(Status.NOTHING_NEW, job)
            save_tokenizer(job, tokenizer)
        except OSError as error:
            raise DataError(f"Cannot write to {job.root}: {error}") from None
        return _run(job, pipeline, submit_only)


def local_workers(beam_args: Sequence[str], asked: int | None, useful: int) -> int | None:
    """How many processes to use: 0 if the options choose one of Beam's own modes, None for another runner.

    `DirectRunner` always means Beam's FnApiRunner here. Left to Beam, it would mean Prism wherever that downloads.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--runner", default="direct")
    parser.add_argument("--direct_num_workers", type=int)
    parser.add_argument("--direct_running_mode")
    given = parser.parse_known_args(beam_args)[0]
    if given.runner.lower().removesuffix("runner") not in ("direct", "fnapi"):
        return None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 0 if given.direct_running_mode else asked or given.direct_num_workers or min(cores, useful)


def make_pipeline(job: Job | None, beam_args: Sequence[str], workers: int | None, parent: Any) -> Any:
    """Beam is imported only now, when the workers' parent is already importing it on another core."""
    import apache_beam as beam
    from apache_beam.options.pipeline_options import DirectOptions, StandardOptions

    from beam_jobs import dataflow
    from beam_jobs.beam_options import parse_options
    from beam_jobs.local_runner import local_runner

    options = parse_options(beam_args)
    if workers:
        options.view_as(DirectOptions).direct_num_workers = workers
    if "dataflow" in (options.view_as(StandardOptions).runner or "").lower():
        dataflow.configure(options, job)
    try:
        return beam.Pipeline(None if workers is None else local_runner(parent), options)
    except ValueError as error:
        raise UsageError(f"Beam refuses its options: {error}") from None


def _run(job: Job, pipeline: Any, submit_only: bool) -> Outcome:
    from beam_jobs.transforms import Prepare

    pipeline | Prepare(job)
    try:
        with progress_bar(job):
            result = pipeline.run()
            if submit_only or not getattr(result, "has_job", True):
                return Outcome(Status.SUBMITTED, job, result)
            state = result.wait_until_finish()
        if state is None:  # a dry run
            return Outcome(Status.SUBMITTED, job, result)
        if state != "DONE":
            raise RuntimeError(f"The runner's last state was {state}.")
    except Exception as error:
        raise runs.failure_in(job, error) from error
    return Outcome(Status.COMMITTED, job, result)


def _useful_workers(recipe: Recipe, files: list[Piece]) -> int:
    """No more than there are units, than the work repays, or than memory holds."""
    total = sum(map(data_bytes, files))
    size = block_bytes(recipe, total)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    worth = total * (1 if recipe.task is Task.PRETRAIN else 4) // _WORTH_A_PROCESS
    return max(1, min(worth, -(-total // size), memory // ((1 << 30) + 12 * size)))

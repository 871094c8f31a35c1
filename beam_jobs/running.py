"""Runs a recipe from start to finish, on the runner that the options choose."""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DirectOptions,
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
    _BeamArgumentParser,
)
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from beam_jobs import runs
from beam_jobs.commit import publish
from beam_jobs.job import Job
from beam_jobs.launching import resolve, save_tokenizer
from beam_jobs.planning import block_bytes, data_bytes, pending_files
from beam_jobs.progress import progress_bar
from beam_jobs.recipe import Recipe, Task, flag
from beam_jobs.sources.listing import list_inputs
from beam_jobs.transforms import Prepare
from shard_format import DataError, UsageError
from shard_format.inputs import Piece

_WORTH_A_PROCESS = 8 << 20  # bytes of text; a worker takes seconds to start


class Status(Enum):
    COMMITTED = auto()
    NOTHING_NEW = auto()
    SUBMITTED = auto()  # as a template, or as a dry run of Beam's own: nothing to wait for


@dataclass(frozen=True)
class Outcome:
    status: Status
    job: Job
    result: Any = None  # Beam's PipelineResult, with the counters


def prepare(recipe: Recipe, beam_args: Sequence[str] = (), *, hf_token: str | None = None) -> Outcome:
    """What `tokenmill prepare` does. Raises `TokenmillError` with the cause and the remedy."""
    options = parse_options(beam_args)
    files = list_inputs(recipe)
    job, tokenizer = resolve(recipe, files, hf_token)
    try:
        pending = pending_files(job, files)
        if not pending and not options.view_as(GoogleCloudOptions).template_location:
            publish(job.root)
            return Outcome(Status.NOTHING_NEW, job)
        runner = _configure(job, pending, options)
        save_tokenizer(job, tokenizer)
    except OSError as error:
        raise DataError(f"Cannot write to {job.root}: {error}") from None
    try:
        pipeline = beam.Pipeline(runner, options)
    except ValueError as error:
        raise UsageError(f"Beam refuses its options: {error}") from None
    pipeline | Prepare(job)
    try:
        with progress_bar(job):
            result = pipeline.run()
            if not getattr(result, "has_job", True):
                return Outcome(Status.SUBMITTED, job, result)
            state = result.wait_until_finish()
        if state != "DONE":
            raise RuntimeError(f"The runner's last state was {state}.")
    except Exception as error:
        raise runs.failure_in(job, error) from error
    return Outcome(Status.COMMITTED, job, result)


def parse_options(beam_args: Sequence[str]) -> PipelineOptions:
    """Beam only warns of an option that it does not know, and then a mistyped flag would pass unseen."""
    options = PipelineOptions(list(beam_args))
    if re.search("flink|spark|portable", options.view_as(StandardOptions).runner or "", re.IGNORECASE):
        return options  # their job servers declare options of their own
    parser = _BeamArgumentParser(conflict_handler="resolve", allow_abbrev=False)
    for group in PipelineOptions.__subclasses__():
        group._add_argparse_args(parser)
    if unknown := parser.parse_known_args(beam_args)[1]:
        name = unknown[0].partition("=")[0]
        if not name.startswith("-"):
            raise UsageError(f"{name} belongs to no flag. Quote a glob, or give --input once for each path.")
        near = difflib.get_close_matches(name, map(flag, Recipe.model_fields), 1)
        raise UsageError(f"{name} is neither a tokenmill flag nor a Beam option." + "".join(f" Try {n}." for n in near))
    return options


def _configure(job: Job, pending: list[Piece], options: PipelineOptions) -> Any:
    """Returns the runner, or None to let Beam make the one that the options name."""
    name = (options.view_as(StandardOptions).runner or "direct").lower().removesuffix("runner")
    if name.endswith("dataflow"):
        from beam_jobs import dataflow

        dataflow.configure(job, options)
    if name not in ("direct", "fnapi"):
        return None
    # `DirectRunner` would download Prism where it can and use this engine where it cannot. Prism has its own name.
    direct = options.view_as(DirectOptions)
    if direct.direct_running_mode == "in_memory":
        given = direct.direct_num_workers if direct.direct_num_workers > 1 else None
        direct.direct_num_workers = job.recipe.workers or given or _default_workers(job, pending)
        direct.direct_running_mode = "multi_processing" if direct.direct_num_workers > 1 else "in_memory"
    return FnApiRunner()


def _default_workers(job: Job, pending: list[Piece]) -> int:
    total = sum(map(data_bytes, pending))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    size = block_bytes(job.recipe, total)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    worth = total // (_WORTH_A_PROCESS if job.recipe.task is Task.PRETRAIN else _WORTH_A_PROCESS // 4)
    return max(1, min(cores, worth, -(-total // size), memory // ((1 << 30) + 12 * size)))

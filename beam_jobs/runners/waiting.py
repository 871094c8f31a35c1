"""Waits for a pipeline that a runner has taken, shows its progress, and says why if it fails."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import grpc
from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions
from tqdm import tqdm

from beam_jobs.output.failures import cause_of
from beam_jobs.output.plan_files import load_plan, plans_of_run
from beam_jobs.output.receipts import unit_of
from shard_format import DataError
from shard_format.io import storage


def run_to_its_end(pipeline: Any) -> Any:
    """Runs a pipeline that is no job's, and returns its result. A failure is raised with its cause."""
    try:
        result = pipeline.run()
        wait_or_cancel(result)
    except Exception as error:
        raise job_server_failure(pipeline.options, error) or cause_of(error) from error
    return result


def wait_or_cancel(result: Any) -> str | None:
    """Returns the pipeline's last state. Ctrl-C asks the runner to cancel it, as it would outlive this process."""
    try:
        return result.wait_until_finish()
    except KeyboardInterrupt:
        try:
            result.cancel()
        except Exception:
            logging.exception("The job could not be cancelled.")
        raise


def job_server_failure(options: PipelineOptions, runner_error: Exception) -> DataError | None:
    """Returns what to say if the job server never answered or has gone. Beam's own errors do not say that."""
    endpoint = options.view_as(PortableOptions).job_endpoint
    if not endpoint:
        return None
    if isinstance(runner_error, grpc.FutureTimeoutError):
        return DataError(f"No job server answers at {endpoint}. Check --job_endpoint.")
    if isinstance(runner_error, grpc.Call) and runner_error.code() is grpc.StatusCode.UNAVAILABLE:
        return DataError(
            f"The job server at {endpoint} has gone. The job may still be running on its cluster. "
            "If not, run the same command again: finished work is kept."
        )
    return None


@contextmanager
def progress_bar(root: str, run_id: str) -> Iterator[None]:
    """Shows a run's progress while the context lasts, if there is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(root, run_id, done), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _watch(root: str, run_id: str, done: threading.Event) -> None:
    seconds_between_looks = 0.5 if storage.is_local(root) else 15
    plans: set[str] = set()
    planned: set[str] = set()
    with tqdm(desc="Preparing", unit="unit", leave=False, smoothing=0) as bar:
        while not done.wait(seconds_between_looks):
            with suppress(OSError, DataError):
                for plan in set(plans_of_run(root, run_id)) - plans:  # deduplication makes a second
                    planned |= {unit.key for unit in load_plan(plan)}
                    plans.add(plan)
                receipts = [name for name in storage.sizes(f"{root}/receipts") if unit_of(name) in planned]
                bar.total = len(planned) or None
                bar.n = len(set(map(unit_of, receipts)))
                bar.set_postfix(blocks=len(receipts))

"""Waits for a pipeline that a runner has taken, and says why if it fails."""

import logging
from typing import Any

import grpc
from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions

from beam_jobs.output.failures import cause_of
from shard_format import DataError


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

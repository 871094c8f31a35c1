"""Brings a worker's error back to the launcher, and tells the other workers to stop.

A runner passes on only an error's text, so the error travels in that text, and in a marker file under `runs/`.
The marker is in the dataset's folder, so it quotes no record.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from beam_jobs.job import Job
from shard_format import DataError, TokenmillError, UsageError
from shard_format.errors import UnreadableError
from shard_format.io import storage

_MARK = "tokenmill failure: "


class WorkerFailure(RuntimeError):
    """Its text is the mark, and then the exit status and the message as JSON."""


@contextmanager
def reporting_failure(job: Job | None = None) -> Iterator[None]:
    """Wraps each step on a worker. After a fault that a retry cannot fix, it leaves the job's marker."""
    try:
        yield
    except TokenmillError as error:
        text = _encode(error)
        if job and not isinstance(error, UnreadableError):
            with suppress(OSError):
                storage.write(_marker_path(job), _encode(getattr(error, "without_text", error)).encode())
        raise WorkerFailure(text) from None
    except OSError as error:
        message = str(error)
        if job:
            message = f"Cannot write to {job.root}: {error}. Fix that and run the same command: finished work is kept."
        raise WorkerFailure(_encode(DataError(message))) from error


def mark_interrupted(job: Job) -> None:
    """Stops the run's workers at their next block. Flink's job server does not pass a cancellation on to them."""
    with suppress(OSError):
        storage.write(_marker_path(job), _encode(DataError("The launcher was interrupted.")).encode())


def has_failed(job: Job) -> bool:
    return storage.exists(_marker_path(job))


def stop_if_failed(job: Job) -> None:
    """Raises the failure that another worker of this run has left, if there is one."""
    if text := _marker(job):
        raise WorkerFailure(text)


def cause_of(runner_error: BaseException, job: Job | None = None) -> TokenmillError:
    """Returns the error that a worker meant to raise, or else one that quotes the runner."""
    text = str(runner_error)
    if job and _failure_in(text) is None:
        with suppress(OSError):  # the store may be what failed
            text = _marker(job) or text
    advice = "The job failed. Running the same command again keeps the finished work."
    return _failure_in(text) or DataError(advice, *text.split("\n"))


def _failure_in(text: str) -> TokenmillError | None:
    if _MARK in text:
        with suppress(ValueError):  # the runner may have cut the text short
            (status, message), _ = json.JSONDecoder().raw_decode(text.rpartition(_MARK)[2])
            kind = UsageError if status == UsageError.exit_status else DataError
            return kind(*message.split("\n"))
    return None


def _encode(error: TokenmillError) -> str:
    return _MARK + json.dumps([error.exit_status, str(error)])


def _marker(job: Job) -> str | None:
    path = _marker_path(job)
    return storage.read(path).decode() if storage.exists(path) else None


def _marker_path(job: Job) -> str:
    return job.run_file("failure")

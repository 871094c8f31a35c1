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

_PREFIX = "tokenmill failure: "
_MARKER = "failure"


class WorkerFailure(RuntimeError):
    """Its text is the prefix, and then the exit status and the message as JSON."""


@contextmanager
def reporting_failure(job: Job | None = None) -> Iterator[None]:
    """Wraps each step on a worker. After a fault that a retry cannot fix, it leaves the job's marker."""
    try:
        yield
    except TokenmillError as error:
        text = _encode(error)
        if job and not isinstance(error, UnreadableError):
            with suppress(OSError):
                storage.write(job.run_file(_MARKER), _encode(getattr(error, "without_text", error)).encode())
        raise WorkerFailure(text) from None
    except OSError as error:
        message = str(error)
        if job:
            message = f"Cannot write to {job.root}: {error}. Fix that and run the same command: finished work is kept."
        raise WorkerFailure(_encode(DataError(message))) from error


def mark_interrupted(job: Job) -> None:
    """Stops the run's workers at their next block. Flink's job server does not pass a cancellation on to them."""
    with suppress(OSError):
        storage.write(job.run_file(_MARKER), _encode(DataError("The launcher was interrupted.")).encode())


def has_failed(job: Job) -> bool:
    return storage.exists(job.run_file(_MARKER))


def stop_if_failed(job: Job) -> None:
    """Raises the failure that another worker of this run has left, if there is one."""
    if has_failed(job):
        raise WorkerFailure(storage.read(job.run_file(_MARKER)).decode())


def cause_of(runner_error: BaseException, job: Job | None = None) -> TokenmillError:
    """Returns the error that a worker meant to raise, or else one that quotes the runner."""
    text = str(runner_error)
    if job and _failure_in(text) is None:
        with suppress(OSError):  # there may be no marker, or the store may be what failed
            text = storage.read(job.run_file(_MARKER)).decode()
    advice = "The job failed. Running the same command again keeps the finished work."
    return _failure_in(text) or DataError(advice, *text.split("\n"))


def _failure_in(text: str) -> TokenmillError | None:
    if _PREFIX in text:
        with suppress(ValueError):  # the runner may have cut the text short
            (status, message), _ = json.JSONDecoder().raw_decode(text.rpartition(_PREFIX)[2])
            kind = UsageError if status == UsageError.exit_status else DataError
            return kind(*message.split("\n"))
    return None


def _encode(error: TokenmillError) -> str:
    return _PREFIX + json.dumps([error.exit_status, str(error)])

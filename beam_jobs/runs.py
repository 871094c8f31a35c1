"""What one run keeps under `runs/` while it lasts: its plan, and the failure that tells other workers to stop."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from beam_jobs.job import Job, digest
from beam_jobs.planning import Unit
from shard_format import DataError, TokenmillError, UsageError, storage
from shard_format.errors import UnreadableError
from shard_format.inputs import as_json, piece_from_json

_MARK = "tokenmill failure: "


def save_plan(job: Job, units: list[Unit]) -> str:
    """Named by its content: if the runner plans twice and files arrived between, the two cannot be confused."""
    plan = [{"key": u.key, "pieces": list(map(as_json, u.pieces)), "cutting": u.cutting} for u in units]
    path = f"{job.root}/runs/{job.run_id}-{digest([unit.key for unit in units])}.plan"
    storage.write(path, json.dumps(plan).encode())
    return path


def load_plan(path: str) -> list[Unit]:
    plan = json.loads(storage.read(path))
    return [Unit(unit["key"], tuple(map(piece_from_json, unit["pieces"])), unit["cutting"]) for unit in plan]


def plans(root: str, run_id: str = "") -> list[str]:
    names = storage.listing(f"{root}/runs")
    return [f"{root}/runs/{name}" for name in names if name.startswith(run_id) and name.endswith(".plan")]


class WorkerFailure(RuntimeError):
    """Carries an error through a runner, which passes on only its text."""


@contextmanager
def reporting(job: Job) -> Iterator[None]:
    """Wraps each step on a worker. After a fault that a retry cannot mend, the other workers stop too."""
    path = f"{job.root}/runs/{job.run_id}.failure"
    try:
        yield
    except TokenmillError as error:
        text = _MARK + json.dumps([error.exit_status, str(error)])
        if not isinstance(error, UnreadableError):
            with suppress(OSError):
                storage.write(path, text.encode())
        raise WorkerFailure(text) from None
    except OSError as error:
        message = f"Cannot write to {job.root}: {error}. Mend that and run the same command: finished work is kept."
        raise WorkerFailure(_MARK + json.dumps([1, message])) from error


def stop_if_failed(job: Job) -> None:
    if storage.exists(path := f"{job.root}/runs/{job.run_id}.failure"):
        raise WorkerFailure(storage.read(path).decode())


def failure_in(job: Job, runner_error: BaseException) -> TokenmillError:
    """The error that a worker meant to raise."""
    text = str(runner_error)
    try:
        stop_if_failed(job)
    except WorkerFailure as failure:
        text = str(failure)
    with suppress(ValueError):
        (status, message), _ = json.JSONDecoder().raw_decode(text.rpartition(_MARK)[2] if _MARK in text else "")
        return (UsageError if status == UsageError.exit_status else DataError)(message)
    return DataError(f"The job failed. Running the same command again keeps the finished work.\n{text}")

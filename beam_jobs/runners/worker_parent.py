"""Starts the process from which local workers are forked. It imports Beam while the launcher is still busy.

Beam's own `multi_processing` mode starts each worker from nothing, after the launcher is ready, leaves the
workers behind if the launcher is killed, and listens to the whole network.
"""

import gc
import json
import logging
import os
import select
import shutil
import signal
import subprocess
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import IO, NoReturn, cast
from urllib.parse import quote

from beam_jobs.runners.allocator import keep_freed_memory, use_one_heap
from beam_jobs.tokenizer.aside import python_command
from shard_format import DataError

_LONGEST_TEMPORARY_FOLDER = 70  # bytes: a socket's whole path may have about 100
_DIED = (
    "A worker died, perhaps for lack of memory. Run the same command with fewer --workers, or with --verbose to see "
    "why: finished work is kept."
)
_SECONDS_BETWEEN_LOOKS = 0.05
_INPUT = 0


class WorkerParent(subprocess.Popen[str]):
    """Runs `_serve`. It forks a worker for each line of its input, and all end when that input does."""

    def __init__(self, private_folder: str, *, is_verbose: bool) -> None:
        self.address = f"unix:{quote(os.fsencode(private_folder))}/socket"  # where the workers find the runner
        self._has_workers = self._is_killed = False
        self.environment = _environment()
        call = f"_serve({private_folder!r}, is_verbose={is_verbose})"
        super().__init__(
            python_command(f"from {__name__} import _serve; {call}"),
            stdin=subprocess.PIPE,
            stderr=None if is_verbose else subprocess.DEVNULL,  # Beam prints the traceback of each error it passes on
            text=True,
            env=self.environment,
        )

    def start_worker(self, control_address: str, worker_id: str) -> None:
        with suppress(BrokenPipeError):  # it has died, which whoever waits for it will see
            print(json.dumps([control_address, worker_id]), file=self.stdin, flush=True)
        self._has_workers = True

    def end(self) -> bool:
        """Ends the parent and its workers. Returns whether one of them had died before."""
        if not self._has_workers and self.poll() is None:  # it may still be importing, and has nothing to end
            self._is_killed = True
            self.kill()
        with suppress(BrokenPipeError):
            cast(IO[str], self.stdin).close()
        return self.wait() != 0 and not self._is_killed


def _environment() -> dict[str, str]:
    return {"OPENBLAS_NUM_THREADS": "1", "GRPC_VERBOSITY": "NONE", **os.environ}


_spare: list[WorkerParent] = []


@contextmanager
def spare_parent(*, is_verbose: bool) -> Iterator[None]:
    """Starts a parent for `worker_parent` to take, before the launcher has even imported what tells if it needs one."""
    with _new_parent(is_verbose=is_verbose) as parent:
        _spare.append(parent)
        try:
            yield
        finally:
            _spare.clear()


def end_spare_parent() -> None:
    while _spare:
        _spare.pop().end()


@contextmanager
def worker_parent() -> Iterator[WorkerParent]:
    """Yields a parent, and ends it afterwards. An error that follows a worker's death is reported as that."""
    is_verbose = logging.getLogger().isEnabledFor(logging.INFO)
    use_one_heap()
    if any(spare.environment != _environment() for spare in _spare):  # as after --hf-token
        end_spare_parent()
    with nullcontext(_spare.pop()) if _spare else _new_parent(is_verbose=is_verbose) as parent:
        try:
            yield parent
        except Exception:
            if parent.end():
                raise DataError(_DIED) from None
            raise
        finally:
            parent.end()


@contextmanager
def _new_parent(*, is_verbose: bool) -> Iterator[WorkerParent]:
    has_room = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
    with (
        tempfile.TemporaryDirectory(prefix="tokenmill-", dir=None if has_room else "/tmp") as private_folder,
        WorkerParent(private_folder, is_verbose=is_verbose) as parent,
    ):
        try:
            yield parent
        finally:
            parent.end()


def _serve(private_folder: str, *, is_verbose: bool) -> NoReturn:
    """Is the parent. It exits with 0 when its input ends, and with 1 when a worker dies, and kills the workers first.

    No signal is handled. Each process watches the end of a pipe from the one above it, so none outlives the launcher,
    and a suspension means nothing to any of them.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher answers Ctrl-C
    logging.basicConfig(level=logging.INFO if is_verbose else logging.CRITICAL, format="%(message)s")
    logging.getLogger("tokenmill").setLevel(logging.WARNING)  # our own notices, such as of a wait
    workers: set[int] = set()
    status = 1
    try:
        status = _fork_and_watch(workers)
    except BaseException:
        traceback.print_exc()
    finally:
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
            os.waitpid(worker, 0)
        shutil.rmtree(private_folder, ignore_errors=True)  # which a launcher that was killed cannot do
        os._exit(status)


def _fork_and_watch(workers: set[int]) -> int:
    run_worker = _import_job()
    lifeline, our_end = os.pipe()
    unread = b""
    while True:
        for worker in workers:
            if os.waitpid(worker, os.WNOHANG)[0]:
                workers.remove(worker)
                return 1
        if not select.select([_INPUT], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
            continue
        data = os.read(_INPUT, 4096)
        if not data:
            return 0
        *lines, unread = (unread + data).split(b"\n")
        for line in lines:
            process_id = os.fork()
            if process_id == 0:
                os.close(our_end)
                _work(run_worker, lifeline, *json.loads(line))
            workers.add(process_id)


def _import_job() -> Callable[[str, str], None]:
    """Imports all that a worker needs, and keeps the collector off those objects, whose memory the workers share."""
    use_one_heap()
    keep_freed_memory()
    gc.disable()
    import beam_jobs.transforms  # noqa: F401
    from beam_jobs.runners.forked_runner import run_worker

    gc.freeze()
    gc.set_threshold(1_000_000)  # a block is a great many small objects, with no cycles
    gc.enable()
    return run_worker


def _work(run_worker: Callable[[str, str], None], lifeline: int, control_address: str, worker_id: str) -> NoReturn:
    """Works in a thread, and exits when the parent has gone or any thread fails: the runner would wait for ever."""

    def die(failure: threading.ExceptHookArgs) -> None:
        traceback.print_exception(failure.exc_value)
        os._exit(1)

    try:
        threading.excepthook = die
        threading.Thread(target=run_worker, args=(control_address, worker_id)).start()
        os.read(lifeline, 1)
    finally:
        os._exit(1)

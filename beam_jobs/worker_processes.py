"""Local Beam workers, forked from one process that imports Beam while the launcher is still busy.

Beam's own `multi_processing` mode starts each worker from nothing, after the launcher is ready, and leaves the
workers behind if the launcher is killed.
"""

import gc
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shard_format import DataError

_DIED = (
    "A worker died, perhaps for lack of memory. Run the same command with fewer --workers, or with --verbose to see "
    "why: finished work is kept."
)


@contextmanager
def worker_parent() -> Iterator["subprocess.Popen[str]"]:
    """The parent forks a worker for each line that it is sent. It and they end when its input does."""
    is_verbose = logging.getLogger().isEnabledFor(logging.INFO)
    start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve({is_verbose})"
    environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ}
    errors = None if is_verbose else subprocess.DEVNULL  # Beam prints the traceback of each error that it passes on
    command = [sys.executable, "-c", start]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=errors, text=True, env=environment) as parent:
        try:
            yield parent
        except Exception:
            parent.terminate()
            if parent.wait() > 0:
                raise DataError(_DIED) from None
            raise
        finally:
            parent.terminate()


def start_worker(parent: "subprocess.Popen[str]", control_address: str, worker_id: str) -> None:
    print(json.dumps([control_address, worker_id]), file=parent.stdin, flush=True)


def serve(is_verbose: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher answers Ctrl-C
    logging.basicConfig(level=logging.INFO if is_verbose else logging.CRITICAL)
    gc.disable()
    from apache_beam.runners.worker.sdk_worker import SdkHarness

    import beam_jobs.transforms  # noqa: F401

    gc.freeze()
    gc.set_threshold(200_000)  # a block is a great many small objects, with no cycles
    gc.enable()
    workers: list[int] = []

    def stop(cause: int = 0, _: object = None) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for worker in workers:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(worker, signal.SIGKILL)
                os.waitpid(worker, 0)
        os._exit(cause == signal.SIGCHLD)

    for line in sys.stdin:
        if (worker := os.fork()) == 0:
            for number in (signal.SIGTERM, signal.SIGCHLD):
                signal.signal(number, signal.SIG_DFL)
            address, worker_id = json.loads(line)
            try:
                SdkHarness(address, worker_id=worker_id).run()
                signal.pause()  # until `stop`: an early exit would be taken for a death
            finally:
                os._exit(1)
        workers.append(worker)
        for number in (signal.SIGTERM, signal.SIGCHLD):  # one worker's death ends them all, and so the job
            signal.signal(number, stop)
    stop()

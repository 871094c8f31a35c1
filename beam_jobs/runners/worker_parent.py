"""Starts the process from which local workers are forked. It imports Beam while the launcher is still busy.

Beam's own `multi_processing` mode starts each worker from nothing, after the launcher is ready, leaves the
workers behind if the launcher is killed, and listens to the whole network.
"""

import json
import logging
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast
from urllib.parse import quote

from beam_jobs.tokenizer.aside import python_command
from shard_format import DataError

_LONGEST_TEMPORARY_FOLDER = 70  # bytes: a socket's whole path may have about 100
_DIED = (
    "A worker died, perhaps for lack of memory. Run the same command with fewer --workers, or with --verbose to see "
    "why: finished work is kept."
)


class WorkerParent(subprocess.Popen[str]):
    """Runs `worker_main.serve`. It forks a worker for each line of its input, and all end when that input does."""

    def __init__(self, private_folder: str) -> None:
        self.address = f"unix:{quote(os.fsencode(private_folder))}/socket"  # where the workers find the runner
        self._has_workers = False
        self._has_died: bool | None = None
        is_verbose = logging.getLogger().isEnabledFor(logging.INFO)
        call = f"serve({private_folder!r}, is_verbose={is_verbose})"
        super().__init__(
            python_command(f"from beam_jobs.runners.worker_main import serve; {call}"),
            stdin=subprocess.PIPE,
            stderr=None if is_verbose else subprocess.DEVNULL,  # Beam prints the traceback of each error it passes on
            text=True,
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
        )

    def start_worker(self, control_address: str, worker_id: str) -> None:
        with suppress(BrokenPipeError):  # it has died, which whoever waits for it will see
            print(json.dumps([control_address, worker_id]), file=self.stdin, flush=True)
        self._has_workers = True

    def end(self) -> bool:
        """Ends the parent and its workers. Returns whether one of them had died before."""
        if self._has_died is None:
            if not self._has_workers and self.poll() is None:  # it may still be importing, and has nothing to end
                self.kill()
                self.wait()
                self._has_died = False
            else:
                with suppress(BrokenPipeError):
                    cast(IO[str], self.stdin).close()
                self._has_died = self.wait() != 0
        return self._has_died


@contextmanager
def worker_parent() -> Iterator[WorkerParent]:
    """Yields a new parent, and ends it afterwards. An error that follows a worker's death is reported as that."""
    has_room = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
    with (
        tempfile.TemporaryDirectory(prefix="tokenmill-", dir=None if has_room else "/tmp") as private_folder,
        WorkerParent(private_folder) as parent,
    ):
        try:
            yield parent
        except Exception:
            if parent.end():
                raise DataError(_DIED) from None
            raise
        finally:
            parent.end()

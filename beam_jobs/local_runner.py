"""Beam's portable local runner, with the workers of `worker_processes.py`."""

import logging
import subprocess
import threading
from typing import Any

from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.fn_api_runner.worker_handlers import GrpcWorkerHandler, WorkerHandler
from apache_beam.transforms.environments import Environment

from beam_jobs.worker_processes import start_worker

_URN = "tokenmill:env:forked:v1"
_parents: dict[bytes, "subprocess.Popen[str]"] = {}
# The runner knows only its own modes, and would warn that several workers need one of them.
logging.getLogger(FnApiRunner.__module__).addFilter(lambda record: "direct_num_workers" not in str(record.msg))


def local_runner(parent: "subprocess.Popen[str] | None") -> Any:
    """With no parent of workers, all runs in this process."""
    if parent is None:
        return FnApiRunner()
    key = str(parent.pid).encode()
    _parents[key] = parent
    return FnApiRunner(default_environment=_Forked(key))


@Environment.register_urn(_URN, bytes)
class _Forked(Environment):
    def __init__(self, key: bytes) -> None:
        super().__init__()
        self._key = key

    def to_runner_api_parameter(self, context: Any) -> tuple[str, bytes]:
        return _URN, self._key

    @staticmethod
    def from_runner_api_parameter(payload: bytes, *_: Any) -> "_Forked":
        return _Forked(payload)


@WorkerHandler.register_environment(_URN, bytes)
class _ForkedHandler(GrpcWorkerHandler):
    def __init__(self, key: bytes, *rest: Any) -> None:
        super().__init__(*rest)
        self._parent, self._stopped = _parents[key], False

    def start_worker(self) -> None:
        start_worker(self._parent, self.control_address, self.worker_id)
        threading.Thread(target=self._watch, daemon=True).start()

    def stop_worker(self) -> None:
        self._stopped = True
        self._parent.terminate()  # the runner stops workers only when all the work is done or has failed

    def _watch(self) -> None:
        self._parent.wait()
        if not self._stopped:
            self.control_conn.abort(RuntimeError("The workers have ended."))

"""Chooses where a pipeline runs. It imports Beam late, so that local workers can start to import it first."""

import argparse
import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from beam_jobs.job import Job
from beam_jobs.runners.allocator import keep_freed_memory
from beam_jobs.runners.worker_parent import WorkerParent, end_spare_parent, worker_parent
from shard_format import UsageError
from shard_format.io.machine_limits import usable_cores
from shard_format.io.native_calls import teardown_may_hang

# Address space, not memory: each of gRPC's threads reserves a stack and a heap. Two workers were seen to need 2.8 GiB.
_LAUNCHER_ADDRESS_BYTES = 3 << 30
_ADDRESS_BYTES_FOR_EACH_WORKER = 1 << 29


@dataclass(frozen=True)
class Runner:
    """The runner that Beam's options name, such as Dataflow or Flink."""

    beam_args: Sequence[str]

    def new_pipeline(self, job: Job | None = None) -> Any:
        """Checks Beam's options, and returns an empty pipeline."""
        import apache_beam as beam

        from beam_jobs.runners.options import parse_options

        options = parse_options(self.beam_args)
        runner = self._beam_runner(options, job)
        try:
            return beam.Pipeline(runner, options)
        except ValueError as error:
            raise UsageError(f"Beam refuses its options: {error}") from None

    def _beam_runner(self, options: Any, job: Job | None) -> Any:
        """Completes the options, and returns what `beam.Pipeline` takes as its runner."""
        from beam_jobs.runners.options import runner_name

        if "dataflow" in runner_name(options):
            from beam_jobs.runners import dataflow

            dataflow.configure(options, job)
        return None


class InProcess(Runner):
    """Beam's FnApiRunner, in this process.

    `DirectRunner` always means this. Left to Beam, it would mean Prism wherever that can be downloaded.
    """

    def _beam_runner(self, options: Any, job: Job | None) -> Any:
        from beam_jobs.runners.local_shuffle import RunnerInRounds

        return RunnerInRounds(job)


@dataclass(frozen=True)
class ForkedWorkers(Runner):
    """Beam's FnApiRunner, with workers of our own."""

    workers: int
    parent: WorkerParent

    def _beam_runner(self, options: Any, job: Job | None) -> Any:
        from beam_jobs.runners.forked_runner import forked_runner

        return forked_runner(options, self.workers, self.parent, job)


@contextmanager
def open_runner(beam_args: Sequence[str], asked_workers: int | None, useful_workers: int) -> Iterator[Runner]:
    """Yields the runner that the options choose. Any local workers start at once, and end with the context."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--runner", default="direct")
    parser.add_argument("--direct_num_workers", type=int)
    parser.add_argument("--direct_running_mode")  # Beam's own workers would listen on TCP ports, so ours stand in
    given, other_args = parser.parse_known_args(beam_args)
    addressable = _addressable_workers()
    workers = asked_workers or given.direct_num_workers or min(usable_cores(), useful_workers, addressable)
    if given.runner.lower().removesuffix("runner") not in ("direct", "fnapi"):
        end_spare_parent()
        teardown_may_hang.set()  # Beam never closes its gRPC channel to a job server
        yield Runner(beam_args)
    elif workers <= 1 or given.direct_running_mode == "in_memory":
        end_spare_parent()
        keep_freed_memory()
        yield InProcess([*other_args, "--direct_num_workers=1"])
    elif workers > addressable:
        needed = _LAUNCHER_ADDRESS_BYTES + workers * _ADDRESS_BYTES_FOR_EACH_WORKER
        raise UsageError(
            f"{workers} workers need more address space than `ulimit -v` allows. Raise it to {needed >> 10}, "
            f"or give --workers {addressable}."
        )
    else:
        with worker_parent() as parent:
            yield ForkedWorkers(other_args, workers, parent)


def _addressable_workers() -> int:
    """Returns how many workers `ulimit -v` has room for. gRPC, which several need, hangs without threads."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    return max(1, (limit - _LAUNCHER_ADDRESS_BYTES) // _ADDRESS_BYTES_FOR_EACH_WORKER)

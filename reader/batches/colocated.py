"""Reading under a single controller, as with Pathways: JAX's colocated Python runs a `Prefetcher` on every host.

The controller owns the place in the run. It sends the settings and the schedule when they change, and otherwise only
the step. Only arrays can cross, and a colocated method must always return the same shapes, even when it has failed. So
a host first answers with one number, and then with its batch or its error. That number is four bytes for each device,
and a batch goes straight from each host to its devices.
"""

import pickle
import traceback
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.colocated_python import colocated_cpu_devices, colocated_python_class
from jax.extend.backend import register_backend_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reader.batches.mesh import OnMesh
from reader.batches.placement import Placement
from reader.batches.prefetching import Prefetcher
from reader.ordering.schedule import Schedule
from reader.settings import Settings
from shard_format import TokenmillError, UsageError, errors
from shard_format.arithmetic import Array

_FAILED, _DONE = 0, 1
_STEP_BYTES = 8
_ERROR_BYTES = 8192


class ColocatedPrefetchers:
    """The controller's handle on all the hosts, with the methods of a `Prefetcher`. It opens no shard itself."""

    def __init__(self, placement: OnMesh) -> None:
        self._placement = placement
        self._cpu_mesh = colocated_cpu_devices(placement.mesh)
        self.abandon()
        register_backend_cache(self, "tokenmill's colocated readers")

    def start(self, settings: Settings, schedule: Schedule, step: int) -> None:
        self._tell(settings, schedule)
        self._ask(self._hosts.start, step.to_bytes(_STEP_BYTES))

    def batch(self, settings: Settings, schedule: Schedule, step: int) -> dict[str, Any]:
        end = schedule.end(settings.ending)
        if end is not None and step >= end:
            raise StopIteration
        self._tell(settings, schedule)
        answers, shapes = self._ask(self._hosts.load, step.to_bytes(_STEP_BYTES))
        if shapes not in self._takers:  # JAX learns a method's shapes at its first call, and a batch ramp changes them
            self._takers[shapes] = self._hosts.take.specialize()
        on_cpus = self._takers[shapes](answers)
        shardings = {key: NamedSharding(self._placement.mesh, array.sharding.spec) for key, array in on_cpus.items()}
        return dict(jax.device_put(on_cpus, shardings))

    def close(self) -> None:
        """Waits until the hosts have let go of their threads and their cached shards."""
        try:
            if self._hosts is not None:
                self._ask(self._hosts.close, b"\0")
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Leaves it to JAX to delete the hosts' objects. It calls no host, so the garbage collector may call it."""
        self._hosts: Any = None
        self._told: tuple[Settings, Schedule] | None = None
        self._takers: dict[int, Callable[[jax.Array], dict[str, Any]]] = {}

    def cache_clear(self) -> None:
        """`jax.clear_caches()` calls this, as it deletes the hosts' objects. The next batch makes new ones."""
        self.abandon()

    def _tell(self, settings: Settings, schedule: Schedule) -> None:
        if self._hosts is None:
            on_each_host: Any = colocated_python_class(_Host)
            self._hosts = on_each_host(self._cpu_mesh, self._placement.spec, _installation())
        if self._told != (settings, schedule):
            # Copies, without what they have worked out for each shard.
            sources = {key: replace(source) for key, source in settings.sources.items()}
            message = pickle.dumps((replace(settings, sources=sources, placement=Placement()), schedule))
            # JAX compiles a call for each size, and pickle stops at its own end.
            self._ask(self._hosts.follow, message.ljust(1 << len(message).bit_length()))
        self._told = settings, schedule

    def _ask(self, method: Callable[[jax.Array], jax.Array], message: bytes) -> tuple[jax.Array, int]:
        """Waits for every host. Returns their answers, and the one number that those all are, or raises an error."""
        told, self._told = self._told, None  # after a failure, not every host may have it
        content = np.frombuffer(message, np.uint8)
        to_all = NamedSharding(self._cpu_mesh, PartitionSpec())
        answers = method(jax.make_array_from_callback(content.shape, to_all, lambda _: content))
        numbers = [int(number) for (number,) in _rows_of(answers)]
        if _FAILED in numbers:
            place = numbers.index(_FAILED)
            report = _rows_of(self._hosts.report(answers))[place].tobytes().rstrip(b"\0")
            raise _error_of(report.decode(errors="replace"))
        if len(set(numbers)) > 1:
            raise UsageError("The hosts' batches differ in shape or type. Give all hosts the same container image.")
        self._told = told
        return answers, numbers[0]


class _Host:
    """What runs on each host, whose own devices are the mesh's addressable ones there."""

    def __init__(self, cpu_mesh: Mesh, spec: PartitionSpec, controllers: dict[str, object]) -> None:
        self._placement = OnMesh(cpu_mesh, spec)
        self._controllers = controllers
        self._prefetcher: Prefetcher | None = None
        self._batch: dict[str, jax.Array] = {}
        self._report = ""

    def follow(self, message: jax.Array) -> jax.Array:
        def follow() -> None:
            for name, value in _installation().items():
                if value != self._controllers[name]:
                    raise UsageError(f"{name} is not the same as on the controller. Make the two containers agree.")
            settings, schedule = pickle.loads(_bytes_of(message))
            self._run = replace(settings, placement=self._placement), schedule
            self._prefetcher = self._prefetcher or Prefetcher(self._run[0])

        return self._answer(follow)

    def start(self, step: jax.Array) -> jax.Array:
        return self._answer(lambda: self._opened.start(*self._run, int.from_bytes(_bytes_of(step))))

    def load(self, step: jax.Array) -> jax.Array:
        """Answers with a checksum of the batch's shapes."""

        def load() -> int:
            self._batch = self._opened.batch(*self._run, int.from_bytes(_bytes_of(step)))
            shapes = sorted((key, array.shape, array.dtype.name) for key, array in self._batch.items())
            return zlib.crc32(repr(shapes).encode())

        return self._answer(load)

    def take(self, _: jax.Array) -> dict[str, jax.Array]:
        batch, self._batch = self._batch, {}
        return batch

    def report(self, _: jax.Array) -> jax.Array:
        text = self._report.encode(errors="replace")[:_ERROR_BYTES].ljust(_ERROR_BYTES, b"\0")
        return self._for_each_device(np.frombuffer(text, np.uint8))

    def close(self, _: jax.Array) -> jax.Array:
        return self._answer(lambda: self._prefetcher.close() if self._prefetcher else None)

    @property
    def _opened(self) -> Prefetcher:
        assert self._prefetcher is not None, "`follow` comes first"
        return self._prefetcher

    def _answer(self, work: Callable[[], int | None]) -> jax.Array:
        try:
            number = work() or _DONE
        except Exception as error:
            number, self._report = _FAILED, _report_of(error)
        return self._for_each_device(np.array([number], np.uint32))

    def _for_each_device(self, row: Array) -> jax.Array:
        mesh = self._placement.mesh
        one_row_each = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        return jax.make_array_from_callback((mesh.size, len(row)), one_row_each, lambda _: row[None])


def _bytes_of(replicated: jax.Array) -> bytes:
    return np.asarray(replicated.addressable_data(0)).tobytes()


def _rows_of(array: jax.Array) -> Array:
    """Returns the row of each device that this process can reach, which for a single controller is all."""
    return np.concatenate(jax.device_get([shard.data for shard in array.addressable_shards]))


def _report_of(error: Exception) -> str:
    """Returns the error's type, and then its text. One that we did not raise on purpose comes with its traceback."""
    where = f"On host {jax.process_index()}"
    if isinstance(error, TokenmillError):
        return f"{type(error).__name__}\n{where}: {error}"
    return f"\n{where}: {error!r}\n{''.join(traceback.format_exception(error))}"


def _error_of(report: str) -> Exception:
    kind, *lines = report.splitlines()
    return getattr(errors, kind, TokenmillError)(*lines) if kind else RuntimeError("\n".join(lines))


def _installation() -> dict[str, object]:
    """Returns what would give other batches, with no error, if a host did not have it as the controller does."""
    return {"tokenmill's code": _checksum_of_the_code(), "jax_enable_x64": jax.config.read("jax_enable_x64")}


@cache
def _checksum_of_the_code() -> int:
    root = Path(__file__).parents[2]
    files = sorted(file for package in ("reader", "shard_format") for file in (root / package).rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))

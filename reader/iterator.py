"""The Grain dataset and iterator that a builder gives."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import grain
import jax

from reader.batches.colocated import ColocatedPrefetchers
from reader.batches.mesh import OnMesh
from reader.batches.prefetching import Prefetcher
from reader.progress import Progress
from reader.settings import Settings
from shard_format import UsageError

STATE_FILE = "process_0.json"  # one for all hosts, under the name that MaxText uses for such a state


class BatchDataset(grain.IterDataset):
    """What `GrainPipelineBuilder.build` returns."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        if settings.with_text and _colocated(settings):
            raise UsageError(
                "Strings cannot cross from the hosts to a single controller. Leave out with_text=True, or else "
                "colocated=True, so that the controller reads the prompts itself."
            )
        self._settings = settings

    def __iter__(self) -> "BatchIterator":
        return BatchIterator(self._settings)

    def set_slice(self, *_: Any, **__: Any) -> None:
        """Grain calls this to share a dataset among `mp_prefetch`'s workers."""
        raise UsageError(
            "A tokenmill dataset cannot be shared among mp_prefetch's workers, and needs none: it reads ahead on "
            "threads. Leave mp_prefetch out, or put slow steps of your own in `map` behind a single worker."
        )

    def __str__(self) -> str:
        return f"BatchDataset({', '.join(source.name for source in self._settings.sources.values())})"


class BatchIterator(Progress, grain.DatasetIterator):
    """Gives the batches. Its state counts those that were handed over, not those that were prefetched.

    It reads ahead on threads, so it needs no `mp_prefetch`, and once started it does not survive a fork.

    Example:
        dataset = GrainPipelineBuilder("out/web").shuffle(seed=0).batch(8).build()
        batches, resumed = iter(dataset), iter(dataset)
        next(batches)
        resumed.set_state(batches.get_state())
        resumed.skip(2)
        print(resumed.step, [segment.file for segment in resumed.trace()])
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        placement = _colocated(settings)
        self._prefetcher = ColocatedPrefetchers(placement) if placement else Prefetcher(settings)
        self._hosts_agree = False

    def __next__(self) -> dict[str, Any]:
        self._assert_not_closed()
        if not self._hosts_agree:
            self._settings.placement.agree(self._lead_shape(), self._shared_by_all_hosts())
            self._hosts_agree = True
        batch = self._prefetcher.batch(self._settings, self._schedule, self._step)
        self._step += 1
        return batch

    def start_prefetch(self) -> None:
        """Starts reading ahead now, and not at the first `next`."""
        self._prefetcher.start(self._settings, self._schedule, self._step)

    def close(self) -> None:
        super().close()
        self._prefetcher.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Late in an exit, modules have lost their globals, even `sys`. By then the pool's finalizer has run."""
        if not is_finalizing() and hasattr(self, "_prefetcher"):  # which it lacks if `__init__` raised
            self._prefetcher.abandon()

    async def save(self, directory: Any) -> Awaitable[None]:
        """Saves the state for Orbax, as one file. Grain's own saves one for each process, and needs as many again."""
        text = json.dumps(self.get_state())

        async def write() -> None:
            path = await directory.await_creation()
            if jax.process_index() == 0:
                await asyncio.to_thread((path / STATE_FILE).write_text, text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Restores the state for Orbax."""

        async def read() -> None:
            self.set_state(json.loads(await asyncio.to_thread((directory / STATE_FILE).read_text)))

        return read()

    def _moved(self) -> None:
        self._hosts_agree = False


def _colocated(settings: Settings) -> OnMesh | None:
    """Returns the placement, if the devices' hosts are to read on behalf of this process."""
    placement = settings.placement
    if isinstance(placement, OnMesh) and placement.is_colocated and placement.mesh.local_devices:
        return placement
    return None

"""The Grain dataset and iterator that a builder gives."""

import asyncio
import json
import os
import sys
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

import grain
import jax

from reader.batches.loading import Batches
from reader.io.pool import ShardPool
from reader.progress import Progress
from reader.settings import Settings
from shard_format import UsageError

STATE_FILE = "process_0.json"  # one for all hosts, under the name that MaxText uses for such a state


class BatchDataset(grain.IterDataset):
    """What `GrainPipelineBuilder.build` returns."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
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
        self._pool = ShardPool(settings)
        self._prefetched: Any = None
        self._hosts_agree = False
        self._started_in: int | None = None  # the process that has its threads
        weakref.finalize(self, self._pool.close)

    def __next__(self) -> dict[str, Any]:
        self._assert_not_closed()
        if not self._hosts_agree:
            self._settings.placement.agree(self._lead_shape(), self._shared_by_all_hosts())
            self._hosts_agree = True
        try:
            batch: dict[str, Any] = next(self._batches())
        except BaseException:
            self._discard_prefetched()  # the next call tries this step again, and does not pass over it
            raise
        self._step += 1
        return batch

    def start_prefetch(self) -> None:
        """Starts reading ahead now, and not at the first `next`."""
        self._batches().start_prefetch()

    def close(self) -> None:
        super().close()
        self._discard_prefetched()
        self._pool.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Late in an exit, modules have lost their globals, even `sys`. By then the pool's finalizer has run."""
        if not is_finalizing():
            self.close()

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

    def _batches(self) -> Any:
        """Returns Grain's prefetching iterator from the present step on, and makes one if there is none."""
        if self._is_in_a_forked_child():
            raise UsageError(
                "This iterator was started before the process forked, and its threads are not in the child. "
                "Make a new one there with iter(), and give it this one's get_state()."
            )
        self._started_in = os.getpid()
        if self._prefetched is None:
            depth = self._settings.limits.prefetch
            threads = min(self._settings.loading_threads, depth)
            options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=depth)
            source = Batches(self._settings, self._schedule, self._pool, self._step)
            self._prefetched = iter(grain.MapDataset.source(source).to_iter_dataset(options))
        return self._prefetched

    def _is_in_a_forked_child(self) -> bool:
        return self._started_in not in (None, os.getpid())

    def _discard_prefetched(self) -> None:
        if self._prefetched is not None and not self._is_in_a_forked_child():
            self._prefetched.close()
        self._prefetched = None

    def _moved(self) -> None:
        self._discard_prefetched()
        self._hosts_agree = False

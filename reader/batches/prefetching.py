"""Reads one host's batches ahead of the trainer, on Grain's threads."""

import os
import weakref
from collections import deque
from typing import Any

import grain

from reader.batches.loading import Batches
from reader.io.pool import ShardPool
from reader.ordering.schedule import Schedule
from reader.settings import Settings
from shard_format import DatasetError, UsageError
from shard_format.arithmetic import ceil_div


class _Loads:
    """A Grain source whose element is a list of batches: row by row, Grain is far slower. The first has only one."""

    def __init__(self, batches: Batches, at_once: int) -> None:
        self._batches, self._at_once, self._count = batches, at_once, len(batches)

    def __len__(self) -> int:
        return min(self._count, 1 + ceil_div(self._count - 1, self._at_once))

    def __getitem__(self, index: int) -> list[dict[str, Any]]:
        stop = 1 + index * self._at_once
        return self._batches.several(range(max(0, stop - self._at_once), min(stop, self._count)))


class Prefetcher:
    """Gives any step's batch, and expects the step after it to be asked for next. Its pool outlasts any jump."""

    def __init__(self, settings: Settings) -> None:
        self.pool = ShardPool(settings)
        self._ahead: Any = None  # Grain's prefetching iterator
        self._loaded: deque[dict[str, Any]] = deque()  # the rest of its last element
        self._first_step = 0  # that it has given
        self._expected: tuple[Settings, Schedule, int] | None = None  # what that gives next
        self._started_in: int | None = None  # the process that has its threads
        weakref.finalize(self, self.pool.close)

    def start(self, settings: Settings, schedule: Schedule, step: int) -> None:
        self._from(settings, schedule, step).start_prefetch()

    def batch(self, settings: Settings, schedule: Schedule, step: int) -> dict[str, Any]:
        """Raises `StopIteration` past the last step."""
        try:
            ahead = self._from(settings, schedule, step)
            if not self._loaded:
                self._loaded.extend(next(ahead))
        except BaseException as error:
            self._discard()  # the next call tries this step again, and does not pass over it
            if isinstance(error, DatasetError) and settings.steps_at_once > 1 and step != self._first_step:
                return self.batch(settings, schedule, step)  # by itself, as the fault may lie in a later step
            raise
        self._expected = settings, schedule, step + 1
        return self._loaded.popleft()

    def close(self) -> None:
        self._discard()
        self.pool.close()

    def abandon(self) -> None:
        """What the garbage collector calls, for an iterator that was dropped."""
        self.close()

    def _from(self, settings: Settings, schedule: Schedule, step: int) -> Any:
        if self._is_in_a_forked_child():
            raise UsageError(
                "This iterator was started before the process forked, and its threads are not in the child. "
                "Make a new one there with iter(), and give it this one's get_state()."
            )
        self._started_in = os.getpid()
        if self._expected != (settings, schedule, step):
            self._discard()
            depth = settings.limits.prefetch
            options = grain.ReadOptions(num_threads=min(settings.loading_threads, depth), prefetch_buffer_size=depth)
            source = _Loads(Batches(settings, schedule, self.pool, step), settings.steps_at_once)
            self._ahead = iter(grain.MapDataset.source(source).to_iter_dataset(options))
            self._expected, self._first_step = (settings, schedule, step), step
        return self._ahead

    def _is_in_a_forked_child(self) -> bool:
        return self._started_in not in (None, os.getpid())

    def _discard(self) -> None:
        if self._ahead is not None and not self._is_in_a_forked_child():
            self._ahead.close()
        self._ahead = self._expected = None
        self._loaded.clear()

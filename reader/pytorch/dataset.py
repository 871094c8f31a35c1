"""The PyTorch dataset that a builder gives, and a DataLoader that keeps its place."""

import copy
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from reader.arguments import whole
from reader.batches.assembly import Batch
from reader.batches.loading import Batches
from reader.io.concurrency import Threads
from reader.io.pool import ShardPool
from reader.ordering.schedule import Schedule
from reader.progress import Progress
from reader.pytorch.keys import ToTorch, with_transformers_keys
from reader.settings import Settings
from shard_format import UsageError
from shard_format.io.native_calls import native_call

_WORKER = "worker"  # in the state of one worker, as torchdata's StatefulDataLoader saves it
_USE_LOADER = "Use dataset.loader(num_workers=N), which tracks the step"


World = tuple[int, int]  # this process's rank, and the number of processes


def process_group() -> World | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _launched_as() -> World:
    """Returns what torchrun has told the process, which may not have joined its group yet."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _in_world(settings: Settings, world: World) -> Settings:
    """Returns the settings with this process's slice. A rank and a world size that were given come first."""
    placement = cast(ToTorch, settings.placement)
    count = placement.world_size or world[1]
    index = placement.rank
    if index is None:
        if count not in (1, world[1]) and world[1] > 1:
            raise UsageError(
                f"There are {world[1]} processes for a world_size of {count}. Give to_torch() the rank too."
            )
        index = world[0] % count
    if index >= count:
        raise UsageError(f"rank must be below the world_size {count}, not {index}.")
    settings = replace(settings, placement=replace(placement, index=index, count=count))
    settings.check_placement(with_lengths=False)
    return settings


class TorchDataset(Progress, IterableDataset):
    """Its elements are whole batches, so a DataLoader needs `batch_size=None`. Workers take the steps in turn.

    A pass starts where the last `load_state_dict`, `skip` or `move_to_snapshot` left it. Once a pass has reached the
    end, the next starts at the beginning, in the same order.

    Under a plain DataLoader, workers read copies of the dataset. Then `state_dict` needs the `step`, and a second pass
    after a resumed one is refused. torchdata's `StatefulDataLoader` saves its own state, which resumes on any world
    size, but only with the same workers and batch size. `loader()` has none of these limits.

    Example:
        dataset = GrainPipelineBuilder("out/web").batch(8).shift().to_torch().build()
        batch = next(iter(dataset.loader(num_workers=2)))
        dataset.load_state_dict(dataset.state_dict())
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._first_step = self._step
        self._is_one_workers_place = False
        self._moves = 0
        self._is_moved = False  # since it was last at the beginning
        self._has_begun_a_pass = False  # these two count from the last move
        self._has_ended = False
        # These three are shared with workers, which otherwise have only a copy of the dataset.
        self._has_ended_uncounted = torch.zeros((), dtype=torch.bool).share_memory_()
        self._latest_move = torch.zeros((), dtype=torch.int64).share_memory_()
        self._is_read_uncounted = torch.zeros((), dtype=torch.bool).share_memory_()
        self._has_a_counting_loader = False
        self._parents_world: World | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader's spawned workers are in no process group, and take their parent's place in it."""
        return vars(self) | {"_parents_world": process_group() or self._parents_world}

    def __len__(self) -> int:
        """The batches in a pass."""
        schedule, first_step = self._start_of_a_pass()
        end = schedule.end(self._settings.ending)
        if end is None:
            raise TypeError("The dataset repeats for ever, so it has no length.")
        return max(0, end - first_step)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        if worker is None:
            self._rewind_after_the_end()
            self._step = self._first_step
            self._is_read_uncounted.fill_(False)
            return self._counted(partial(self._batches, stride=1, ahead=self._settings.limits.prefetch))
        self._is_read_uncounted.fill_(not self._has_a_counting_loader)
        if self._is_one_workers_place and self._has_begun_a_pass:  # torchdata's state is for one pass
            self._has_ended = True
            self._rewind_after_the_end()
        elif self._is_moved and worker.id == 0 and self._has_ended_uncounted and not self._has_a_counting_loader:
            raise UsageError(
                f"A second pass would leave out the batches before step {self._first_step}. {_USE_LOADER}."
            )
        self._has_begun_a_pass = True
        offset = 0 if self._is_one_workers_place else worker.id
        self._step = self._first_step + offset
        return self._counted(partial(self._batches, stride=worker.num_workers, ahead=0), worker.num_workers, offset)

    @property
    def step(self) -> int:
        """The number of the next batch, from 0."""
        if self._is_read_uncounted and get_worker_info() is None:
            raise UsageError(
                f"A DataLoader's workers read copies of this dataset, so it does not know its step. {_USE_LOADER}, or "
                "give the step to state_dict() or trace()."
            )
        return self._step

    def loader(self, **options: Any) -> "Loader":
        """Returns a DataLoader under which `state_dict` is right with any number of workers.

        Args:
            **options: Those of `DataLoader`, except `batch_size` and `in_order`.
        """
        return Loader(self, **options)

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """Returns the reader's usual state.

        Args:
            step: The step to resume at. By default, the one after the batches that were handed over.
        """
        at_step = copy.copy(self)
        at_step._step = self.step if step is None else whole("step", step, 0)
        state = Progress.get_state(at_step)
        worker = get_worker_info()
        return state | {_WORKER: f"{worker.id} of {worker.num_workers}"} if worker else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes to a state's place.

        Args:
            state: From `state_dict`. The world size, the workers and the batch size may have changed since.
        """
        super().set_state(state)
        self._is_one_workers_place = _WORKER in state
        if self._is_one_workers_place and self.state_dict() != dict(state):  # each would change at another step
            raise UsageError(
                f"A worker's own state resumes only in that worker, with the same settings. {_USE_LOADER}."
            )

    get_state, set_state = state_dict, load_state_dict

    def check_ranks(self, group: Any = None) -> None:
        """Raises on every rank if their snapshots, settings or steps differ. Every rank must call it.

        Args:
            group: The ranks to compare. By default all, and then each slice of the batch must also be some rank's.
        """
        placement = cast(ToTorch, self._in_its_world().placement)
        ours = self._shared_by_all_hosts() | {"world size": placement.count}
        everyones: list[Any] = [None] * torch.distributed.get_world_size(group)
        torch.distributed.all_gather_object(everyones, (ours, placement.index), group)
        if differing := [name for name in ours if any(theirs[name] != ours[name] for theirs, _ in everyones)]:
            raise UsageError(
                f"The ranks' readers differ in {', '.join(differing)}. Give all the same settings and state."
            )
        if group is None and (unread := set(range(placement.count)) - {index for _, index in everyones}):
            raise UsageError(f"No process reads the slice of rank {min(unread)}. Give to_torch() each one's own rank.")

    def _in_its_world(self) -> Settings:
        """The group is looked up late, as a dataset is often built before its process joins one."""
        return _in_world(self._settings, process_group() or self._parents_world or _launched_as())

    def _moved(self) -> None:
        self._first_step = self._step
        self._is_moved = True
        self._has_begun_a_pass = self._has_ended = False
        if get_worker_info() is None:
            self._has_ended_uncounted.fill_(False)
            self._moves += 1
            self._latest_move.fill_(self._moves)
            self._is_read_uncounted.fill_(False)

    def _start_of_a_pass(self) -> tuple[Schedule, int]:
        if self._is_moved and self._has_ended:
            return Schedule.begin(self._settings), self._settings.first_step
        return self._schedule, self._first_step

    def _rewind_after_the_end(self) -> None:
        if self._is_moved and self._has_ended:
            self._schedule, self._step = self._start_of_a_pass()
            self._moved()
            self._is_moved = self._is_one_workers_place = False

    def _batches(self, stride: int, ahead: int) -> Iterator[Any]:
        """Yields each `stride`-th batch from the present step on."""
        settings = self._in_its_world()
        with closing(ShardPool(settings)) as pool, closing(Threads(settings.loading_threads)) as threads:
            source = Batches(settings, self._schedule, pool, self._step)
            weakref.finalize(source, pool.close)  # at exit, before modules lose their globals
            indices, load = range(0, len(source), stride), partial(self._load, source)
            yield from threads.map_ahead(load, indices, ahead) if ahead else map(load, indices)

    def _counted(self, start: Callable[[], Iterator[Any]], stride: int = 1, offset: int = 0) -> Iterator[Any]:
        """Yields the batches of a pass and keeps its step. After a move, `start` gives those from the new place."""
        moves = None
        while moves != self._moves:
            moves = self._moves
            step = self._step = self._first_step + offset
            for batch in start():
                step = self._step = step + stride
                yield batch
                if moves != self._moves:
                    break
        self._has_ended = True
        if (worker := get_worker_info()) and worker.id == 0 and not self._is_one_workers_place:
            self._has_ended_uncounted.fill_(True)

    @native_call()
    def _load(self, source: Batches, index: int) -> Any:
        """Returns a dict, or with microbatches a list of them, as their lengths may differ."""
        if get_worker_info() and self._latest_move != self._moves:
            raise UsageError(f"The dataset has moved since its DataLoader's workers started. {_USE_LOADER}.")
        batch, settings = source[index], self._settings
        if not settings.microbatches:
            return model_inputs(batch, settings)
        microbatches = ({key: array[number] for key, array in batch.items()} for number in range(settings.microbatches))
        return [model_inputs(each, settings) for each in microbatches]


class Loader(DataLoader):
    """Tells its dataset of each batch that the workers hand over."""

    def __init__(self, dataset: TorchDataset, **options: Any) -> None:
        if options.pop("batch_size", None) is not None or not options.get("in_order", True):
            raise UsageError("The dataset gives whole batches, in order: leave out batch_size and in_order.")
        super().__init__(dataset, batch_size=None, **options)
        self._workers_moves = dataset._moves

    def __iter__(self) -> Iterator[Any]:
        self.dataset._rewind_after_the_end()
        return self.dataset._counted(self._from_workers) if self.num_workers else super().__iter__()

    def state_dict(self) -> dict[str, Any]:
        return cast(TorchDataset, self.dataset).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dataset.load_state_dict(state)

    def _from_workers(self) -> Iterator[Any]:
        dataset = self.dataset
        if self._workers_moves != dataset._moves:
            self._workers_moves = dataset._moves
            self._iterator = None  # ends persistent workers, whose copies are out of date
        dataset._has_a_counting_loader = True  # in the copies that the workers take now
        try:
            batches: Iterator[Any] = super().__iter__()
        finally:
            dataset._has_a_counting_loader = False
        return batches


def model_inputs(batch: Batch, settings: Settings) -> dict[str, Any]:
    return {key: _as_tensor(value) for key, value in with_transformers_keys(batch, settings).items()}


def _as_tensor(value: Any) -> Any:
    if isinstance(value, dict):  # masks, by the kind of layer. Two may be one array.
        tensors = {id(each): torch.from_numpy(each) for each in value.values()}
        return {key: tensors[id(each)] for key, each in value.items()}
    if not isinstance(value, np.ndarray):
        return value
    return value.tolist() if value.dtype == object else torch.from_numpy(value)

"""The iterators that MaxText's trainers are given, and the parts of them that its checkpoints save."""

import json
import warnings
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grain

from reader.iterator import BatchDataset
from reader.maxtext.datasets import Shuffle
from reader.ordering.state import RemovalWarning, parse_state
from shard_format import UsageError


class MaxTextIterator:
    """Stands in for MaxText's `MultiHostDataLoadIterator`. `batches` is the reader's own iterator.

    `iter()` does not rewind it, as Tunix calls that after a state has been restored.
    """

    def __init__(self, dataset: BatchDataset, *, saved_for_each_host: bool = False) -> None:
        """`saved_for_each_host` suits a trainer that looks for a state file for each host when it resumes."""
        self._open(dataset)
        self.local_iterator = _Saved(self) if saved_for_each_host else _SavedOnce(self)

    def _open(self, dataset: BatchDataset) -> None:
        self.dataloader = dataset
        self.batches = iter(dataset)
        self._start = self.batches.get_state()

    def reset(self) -> None:
        """Goes back to the first batch."""
        self.batches.set_state(self._start)

    def restore(self, state: Mapping[str, Any]) -> None:
        self.batches.set_state(state)

    def close(self) -> None:
        self.batches.close()

    def __iter__(self) -> "MaxTextIterator":
        return self

    def __next__(self) -> dict[str, Any]:
        self.local_iterator.check_restored()
        return next(self.batches)


class TrainingIterator(MaxTextIterator):
    """It takes a restored state's window and lanes over its own, so that a run keeps the order that it began with."""

    def __init__(
        self,
        shuffled: Callable[[Shuffle], BatchDataset],
        shuffle: Shuffle,
        *,
        is_a_default: bool,
        saved_for_each_host: bool,
        takes_newest: bool = False,
    ) -> None:
        super().__init__(shuffled(shuffle), saved_for_each_host=saved_for_each_host)
        self._shuffled = shuffled
        self._shuffle = shuffle
        self._takes_newest = takes_newest
        self.has_chosen_its_order = is_a_default and shuffle != Shuffle()
        self.is_restored = False
        self.has_begun = False

    def __next__(self) -> dict[str, Any]:
        self.has_begun = True
        return super().__next__()

    def restore(self, state: Mapping[str, Any]) -> None:
        order = parse_state(state)[0].order
        if order.is_shuffled and Shuffle(order.window, order.lanes) != self._shuffle:
            self.batches.close()
            self._shuffle = Shuffle(order.window, order.lanes)
            self._open(self._shuffled(self._shuffle))
        with warnings.catch_warnings():
            if self._takes_newest:  # which is what that warning asks for
                warnings.filterwarnings("ignore", ".*move_to_snapshot", RemovalWarning)
            super().restore(state)
        self.is_restored = True
        if self._takes_newest:
            self.batches.move_to_snapshot()


class EvaluationIterator(MaxTextIterator):
    """Gives each evaluation the same batches, whether its trainer first calls `reset()`, `iter()` or neither."""

    def __init__(self, dataset: BatchDataset, most_steps: int | None) -> None:
        super().__init__(dataset)
        self._most_steps = most_steps

    def __iter__(self) -> "EvaluationIterator":
        self.reset()
        return self

    def __next__(self) -> dict[str, Any]:
        try:
            if self.batches.step == self._most_steps:
                raise StopIteration
            return super().__next__()
        except StopIteration:
            self.reset()
            raise


class _Saved(grain.DatasetIterator):
    """What MaxText's checkpoints get and set the state of."""

    def __init__(self, owner: MaxTextIterator) -> None:
        grain.DatasetIterator.__init__(self)
        self._owner = owner
        self._failure: Exception | None = None

    def __next__(self) -> dict[str, Any]:
        return next(self._owner)

    def get_state(self) -> dict[str, Any]:
        return self._owner.batches.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._owner.restore(state)

    def close(self) -> None:
        self._owner.close()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Restores the first host's file, which is the same as every other's, so that any number of hosts can go on."""

        async def read() -> None:
            try:
                (file,) = directory.glob("process_0*.json")
                self.set_state(json.loads(file.read_text()))
            except Exception as error:
                self._failure = error
                raise

        return read()

    def check_restored(self) -> None:
        """Raises if a restore failed. The distillation trainer only logs that, and would go on from the first row."""
        if self._failure:
            raise UsageError(f"The reader's state in the checkpoint cannot be restored: {self._failure}")


class _SavedOnce(_Saved, grain.experimental.ElasticIterator):
    """MaxText saves one state for any number of hosts only for this class of iterator. Nothing else of it is used."""

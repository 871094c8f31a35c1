"""Puts the reader at the step that MaxText has restored, where the checkpoint has no reader's state.

That is so with Tunix's trainers, emergency and multi-tier checkpoints, and `load_full_state_path`. A batch depends
only on the step and on the run's history, so one small file beside the checkpoints is enough. It is written whenever a
run starts or resumes.
"""

import json
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from reader.maxtext.iterators import TrainingIterator
from reader.ordering.state import parse_state
from shard_format import UsageError
from shard_format.io import storage

HISTORY_FILE = "tokenmill_reader.json"
_CHECKPOINT = re.compile(r"(.*)/(\d+)(/items)?")


class Start(NamedTuple):
    """Where a run started or resumed. With Tunix's accumulation, a trainer's step takes several batches."""

    trainer_step: int
    reader_step: int
    batches_a_step: int


@dataclass(frozen=True)
class RunHistory:
    state: dict[str, Any]  # the reader's, at the last start
    starts: tuple[Start, ...] = ()

    @classmethod
    def read(cls, folder: str) -> "RunHistory | None":
        path = f"{folder}/{HISTORY_FILE}"
        if not storage.exists(path):
            return None
        try:
            state = dict(json.loads(storage.read(path)))
            return cls(state, tuple(Start(*each) for each in state.get("starts", ())))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{path} is damaged: {error}. Put it back, or delete it.") from None

    def write(self, folder: str) -> None:
        if jax.process_index() == 0:
            storage.write(f"{folder}/{HISTORY_FILE}", json.dumps(self.state | {"starts": self.starts}).encode())

    def state_at(self, step: int, batches_a_step: int) -> dict[str, Any]:
        """Before its first recorded start, a run is taken to have had the present accumulation."""
        earlier = [start for start in self.starts if start.trainer_step <= step]
        start = earlier[-1] if earlier else Start(0, 0, batches_a_step)
        return self.state | {"step": start.reader_step + (step - start.trainer_step) * start.batches_a_step}


def go_to_step(
    iterator: TrainingIterator, step: int, folder: str | None, batches_a_step: int = 1, loaded_from: str = ""
) -> None:
    """Moves to a step of the run whose checkpoints are in this folder, and records how the run goes on from there.

    `loaded_from` is MaxText's `load_full_state_path`.
    """
    folder = storage.locate(folder) if folder else None
    history = RunHistory.read(folder) if folder and step else None
    if step and not iterator.is_restored:
        theirs = _state_in_another_run(loaded_from, step)
        if theirs is not None:
            _go_on_from(iterator, theirs, loaded_from)
        elif history:
            iterator.restore(history.state_at(step, batches_a_step))
        else:
            _go_on_with_no_history(iterator, step, batches_a_step, f"{folder}/{HISTORY_FILE}")
    if folder:
        earlier = [start for start in history.starts if start.trainer_step < step] if history else []
        starts = (*earlier, Start(step, iterator.batches.step, batches_a_step))
        RunHistory(iterator.batches.get_state(), starts).write(folder)


def _go_on_with_no_history(iterator: TrainingIterator, step: int, batches_a_step: int, path: str) -> None:
    """Takes the run to have always had its present settings."""
    if iterator.has_chosen_its_order:
        raise UsageError(
            f"{path} is missing, so the run's order is not known. Put it back, or give the flags that the run "
            "printed when it began: `--window N` and any `--lanes N`. If it printed none, give `--window none`."
        )
    iterator.restore(RunHistory(iterator.batches.get_state()).state_at(step, batches_a_step))
    remedy = "If the model has not seen this data, load it with load_parameters_path, which starts at step 0."
    if iterator.batches._is_at_the_end():
        raise UsageError(
            f"The restored step {step:,} is past the end of the data. {remedy} If it has, raise num_epoch."
        )
    warnings.warn(
        f"There is no {path}, so reading resumes as if from step {step:,} of this data. {remedy}", stacklevel=2
    )


def _state_in_another_run(checkpoint: str, step: int) -> dict[str, Any] | None:
    """Returns the data's state at a checkpoint, if it is the one that was restored. Another pipeline's is empty."""
    found = _CHECKPOINT.fullmatch(storage.locate(checkpoint)) if checkpoint else None
    if not found or int(found[2]) + 1 != step:  # a checkpoint is named after the last step that it has had
        return None
    folder = f"{found[1]}/{found[2]}/iter"
    if names := storage.listing(folder):
        for name in names:
            with suppress(ValueError, TypeError, UsageError):
                state = dict(json.loads(storage.read(f"{folder}/{name}")))
                parse_state(state)
                return state
        return {}
    history = RunHistory.read(found[1])
    return history.state_at(step, 1) if history else None


def _go_on_from(iterator: TrainingIterator, state: dict[str, Any], checkpoint: str) -> None:
    """A new run may take another run's model to other data, or to another order. Then it has read none of that."""
    if state:
        theirs, ours = parse_state(state)[0], parse_state(iterator.batches.get_state())[0]
        if theirs.order.seed == ours.order.seed and theirs.phases[-1].cursors.keys() & ours.phases[-1].cursors.keys():
            iterator.restore(state)
            return
    message = f"{checkpoint} was trained on other data, or in another order. Reading starts at row 0."
    warnings.warn(message, stacklevel=2)

"""What a trainer iterates over: one run's microbatches, and the passes of an evaluation."""

import json
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from reader.batches.assembly import has_targets
from reader.builder import GrainPipelineBuilder
from reader.ordering.order import Order
from reader.ordering.schedule import Schedule
from reader.pytorch.dataset import TorchDataset, World
from reader.pytorch.keys import ToTorch, check_names
from reader.settings import Ending, Settings, Timeline
from shard_format import UsageError
from shard_format.arithmetic import ceil_div

STATE_FILE = "reader.json"  # in each checkpoint
SOURCE = "source_label"  # the key under which an evaluation's batch names its source
_DEFAULT_EPOCHS = 3  # of TrainingArguments

Inputs = dict[str, Any]


def settings_of(data: Any, world: World) -> Settings:
    """Returns the settings of a dataset or a builder, with what every trainer needs of them."""
    if not isinstance(data, TorchDataset | GrainPipelineBuilder):
        raise UsageError(
            f"This trainer takes a GrainPipelineBuilder, or what it builds after to_torch(), not {type(data).__name__}."
        )
    settings: Settings = data._settings
    layout, given = settings.layout, settings.placement
    check_names(layout)
    if not layout.row_kind.has_loss:
        raise UsageError(
            f"{settings.first_source.name} holds prompts, with nothing to train. Export it for GRPOTrainer."
        )
    if isinstance(given, ToTorch) and (given.rank not in (None, world[0]) or given.world_size not in (None, world[1])):
        raise UsageError(
            f"This process has rank {world[0]} of {world[1]} in the trainer. Give to_torch() no rank or world_size."
        )
    padding_free = has_targets(layout) and getattr(given, "padding_free", False)
    placement = ToTorch(*world, padding_free, *world, is_trimmed=True)
    settings = replace(settings, placement=placement, shift=has_targets(layout), filled_size=None, images=layout.images)
    settings.check_images()
    return settings


class TrainingFeed:
    """Gives each optimizer step one global batch, as microbatches. Each of a trainer's epochs goes on from the last."""

    def __init__(self, data: Any, args: Any, world: World, checkpoint: str | None) -> None:
        self.dataset = TorchDataset(_for_training(settings_of(data, world), args, world))
        self._args = args
        self._first_step = _trainer_step(checkpoint)
        saved = self._go_to_start(data, checkpoint)
        self._steps_ahead = self.dataset.step - self._first_step  # of the trainer's count
        # A skip or a move changes where the data ends, but not the schedule of learning rates, even after a resume.
        is_as_planned = saved.get("length_asked") == self._length_asked()
        lengths: tuple[int, int] = saved["length"] if is_as_planned else self._lengths()
        self.steps, self.steps_an_epoch = lengths
        steps = islice(self.dataset.loader(**_loader_options(args)), max(0, self.steps - self._first_step))
        self._microbatches = chain.from_iterable(steps)

    def __iter__(self) -> Iterator[Inputs]:
        return self._microbatches

    def __len__(self) -> int:
        return int(self.steps_an_epoch * self._args.gradient_accumulation_steps)

    def save(self, checkpoint: str, trainer_step: int) -> None:
        state = self.dataset.state_dict(trainer_step + self._steps_ahead)
        state |= {"length": [self.steps, self.steps_an_epoch], "length_asked": self._length_asked()}
        os.makedirs(checkpoint, exist_ok=True)
        Path(checkpoint, STATE_FILE).write_text(json.dumps(state))

    def warn_of_another_end(self) -> None:
        if self._end is None:
            return
        if self._end < self.steps or (self._args.max_steps <= 0 and self._lengths()[0] > self.steps):
            warnings.warn(
                f"The run was planned for {self.steps:,} steps, and after a skip or a move its data has {self._end:,}. "
                "To steer a run, give it max_steps and enough epochs.",
                stacklevel=3,
            )

    @property
    def _end(self) -> int | None:
        """The trainer's step at which the data ends."""
        end = self.dataset._schedule.end(self.dataset._settings.ending)
        return None if end is None else end - self._steps_ahead

    def _length_asked(self) -> list[Any]:
        sizes = self.dataset._settings.batch_sizes.values
        return [self._args.max_steps, self._args.num_train_epochs, self._end, *sizes]

    def _go_to_start(self, data: Any, checkpoint: str | None) -> dict[str, Any]:
        """Returns what the checkpoint says of the run."""
        if checkpoint and Path(checkpoint, STATE_FILE).exists():
            try:
                state = dict(json.loads(Path(checkpoint, STATE_FILE).read_text()))
            except (ValueError, TypeError) as error:
                raise UsageError(
                    f"{Path(checkpoint, STATE_FILE)} is damaged: {error}. Use an earlier checkpoint."
                ) from None
            self.dataset.load_state_dict(state)
            return state
        if isinstance(data, TorchDataset) and data._is_moved:
            self.dataset.load_state_dict(data.state_dict(data._first_step))
        elif checkpoint:  # another trainer's
            self.dataset.load_state_dict(self.dataset.state_dict(self.dataset.step + self._first_step))
        return {}

    def _lengths(self) -> tuple[int, int]:
        """Returns the steps of the whole run, and of one epoch."""
        settings, args = self.dataset._settings, self._args
        end, one_epoch = self._end, Schedule.begin(replace(settings, epochs=1))
        if end is None:
            if args.max_steps <= 0:
                raise UsageError(
                    "The dataset repeats for ever. Set max_steps, or a number of epochs in repeat() or the run file."
                )
            in_an_epoch = None if settings.is_mixture else one_epoch.end(Ending.FILL_LAST)
            return args.max_steps, in_an_epoch or args.max_steps
        steps, epochs = end, settings.epochs or 1
        if not _has_own_epochs(settings):  # a part of an epoch counts in rows, as steps may differ in size
            unread = round((epochs - args.num_train_epochs) * (one_epoch.phases[0].rows or 0), 6)
            last = self.dataset._schedule.step_leaving(unread, since=self._first_step + self._steps_ahead)
            steps = min(end, last - self._steps_ahead)
        if steps < max(1, args.max_steps):
            raise UsageError(
                f"The dataset ends after {max(0, steps):,} steps, too few for this run. Give it more epochs, a "
                "smaller batch, or a lower max_steps."
            )
        return args.max_steps if args.max_steps > 0 else steps, ceil_div(end, epochs)


class EvaluationFeed:
    """Gives every row once, one source after another, so that all ranks make the same calls."""

    def __init__(self, data: Any, args: Any, world: World) -> None:
        settings = settings_of(data, world)
        size = settings.batch_sizes.first or args.per_device_eval_batch_size * world[1]
        self.settings = replace(
            settings,
            caps={},
            order=Order(),
            epochs=1,
            first_step=0,
            microbatches=None,
            batch_sizes=Timeline(ceil_div(size, world[1]) * world[1]),
            ending=Ending.FILL_LAST,
        )
        self._args = args
        self._passes = {
            key: TorchDataset(replace(self.settings, sources={key: source}, weights=Timeline({key: 1.0})))
            for key, source in settings.sources.items()
        }
        self.rows = sum(source.rows for source in settings.sources.values())

    def __iter__(self) -> Iterator[Inputs]:
        for key, dataset in self._passes.items():
            for batch in dataset.loader(**_loader_options(self._args)):
                yield batch | {SOURCE: self.settings.sources[key].label}

    def __len__(self) -> int:
        return sum(map(len, self._passes.values()))


def _for_training(settings: Settings, args: Any, world: World) -> Settings:
    if not settings.batch_sizes.first:
        raise UsageError("Call batch(size), or give the run file a `batch`: the rows of one step, over all processes.")
    count = args.gradient_accumulation_steps
    if settings.microbatches not in (None, count):
        raise UsageError(f"gradient_accumulation_steps is {count}, so leave microbatches={settings.microbatches} out.")
    for size in settings.batch_sizes.values:
        if size % (count * world[1]):
            raise UsageError(
                f"batch({size}) gives the rows of one optimizer step, which do not divide among {world[1]} processes "
                f"with gradient_accumulation_steps={count}. Change one of them."
            )
    if not _has_own_epochs(settings):
        settings = replace(settings, epochs=None if args.max_steps > 0 else math.ceil(args.num_train_epochs))
    elif args.max_steps <= 0 and args.num_train_epochs not in (1, _DEFAULT_EPOCHS, settings.epochs):
        raise UsageError(
            "A mixture, or a dataset after repeat(), has its own epochs. Give them to repeat() or the run file, or "
            f"give max_steps, and leave num_train_epochs={args.num_train_epochs} out."
        )
    return replace(settings, microbatches=count)


def _has_own_epochs(settings: Settings) -> bool:
    return settings.is_repeated or settings.is_mixture


def newest_whole_checkpoint(folder: str) -> str | None:
    """Returns None if a kill has cut short the only ones."""
    checkpoints = [each for each in Path(folder).glob("checkpoint-*") if each.name.rpartition("-")[2].isdigit()]
    if not checkpoints:
        raise UsageError(f"There is no checkpoint in {folder} to resume from.")
    for checkpoint in sorted(checkpoints, key=lambda each: -int(each.name.rpartition("-")[2])):
        with suppress(FileNotFoundError, ValueError):
            _trainer_step(str(checkpoint))
            return str(checkpoint)
        warnings.warn(f"{checkpoint} is incomplete, so it is skipped.", stacklevel=3)
    return None


def _trainer_step(checkpoint: str | None) -> int:
    """Reads the file that a trainer writes last."""
    return int(json.loads(Path(checkpoint, "trainer_state.json").read_text())["global_step"]) if checkpoint else 0


def _loader_options(args: Any) -> dict[str, Any]:
    """With a generator of its own, a loader leaves the random numbers of dropout alone."""
    return {
        "num_workers": args.dataloader_num_workers,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "multiprocessing_context": args.dataloader_multiprocessing_context,
        "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu",
        "generator": torch.Generator(),
    }

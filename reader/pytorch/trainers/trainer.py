"""transformers' `Trainer`, on the reader's batches.

The global batch comes from the reader, and not from the devices, so that a step means the same rows in a run file, in
`trace` and on any number of processes. Each microbatch gives the mean loss of its own targets, which is then weighted
by its share of the step's. That is exact for any `compute_loss`, where transformers' own counting is not. So nothing
depends on how a step is divided among processes and microbatches, and a microbatch may be empty.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, ClassVar
from unittest.mock import patch

import torch
import transformers
from accelerate.utils import gather_object
from transformers.trainer_utils import unwrap_peft_model

from reader.pytorch.dataset import TorchDataset, World
from reader.pytorch.image_keys import IMAGE_KEYS
from reader.pytorch.keys import MODEL_KEYS
from reader.pytorch.trainers import feeds, refusals
from reader.pytorch.trainers.feeds import EvaluationFeed, Inputs, TrainingFeed
from reader.settings import Settings
from shard_format import UsageError
from shard_format.arithmetic import ceil_div
from shard_format.rows.segments import NO_LOSS

Measured = dict[str, tuple[float, int]]  # for each name, a mean and the number of things that it is over


class Means:
    """Means over all ranks and batches, in which each target or pair counts once."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[float, int]] = {}  # each name's sum and count

    def add(self, measured: Measured, prefix: str = "") -> None:
        for name, (mean, count) in measured.items():
            if count:
                total, so_far = self._totals.get(prefix + name, (0.0, 0))
                self._totals[prefix + name] = total + mean * count, so_far + count

    def over_all_ranks(self) -> dict[str, float]:
        """Every rank must call it."""
        everyones = Means()
        for theirs in gather_object([self._totals]):
            everyones.add({name: (total / count, count) for name, (total, count) in theirs.items()})
        return {name: total / count for name, (total, count) in everyones._totals.items()}


class Trainer(transformers.Trainer):
    """Takes a reader's builder, or its `to_torch()` dataset, as `train_dataset` and as `eval_dataset`.

    The builder's `batch` is the rows of one optimizer step, which the processes and the accumulation divide. All the
    arguments are those of transformers' class. Those that would rebuild or cut the batches are refused, such as
    `data_collator`. `data_seed` and `train_sampling_strategy` are not used, nor are TRL's `packing` and `padding_free`.

    An evaluation is one pass over every row, at the builder's batch size or else `per_device_eval_batch_size`. Its
    metrics are means over all targets or pairs. `compute_metrics` and `predict` get packed rows, in which padding, and
    any row that evens out the processes, have labels of -100.

    For a loss of your own, override `compute_loss`, and return the mean over the microbatch. With
    `remove_unused_columns=False` it also gets the kept numbers. `compute_loss_func`, label smoothing and prompt tuning
    use `labels`, and so miss the target after each chunk of text.

    A loss that compares the rows of a microbatch still depends on which rows share one. DPO's `aot` and `sft` do, and
    so does the balancing loss of a mixture of experts, which also sees a packed row's padding unless it is
    `padding_free`. Dropout draws other numbers on another number of processes.

    Example:
        data = GrainPipelineBuilder("out/chats").shuffle(seed=0).batch(16)
        Trainer(model, TrainingArguments("out/model"), train_dataset=data, eval_dataset=data.held_out()).train()
    """

    loss_is_scaled_for_ga = True
    _takes_pairs: ClassVar[bool] = False

    def __init__(self, *arguments: Any, **named: Any) -> None:
        given = inspect.signature(super().__init__).bind(*arguments, **named).arguments
        refusals.refuse_unusable(given)
        data = given.pop("train_dataset", None)
        super().__init__(**given, train_dataset=self._stand_in_dataset())
        refusals.refuse_another_parallelism(self)
        self._feed: TrainingFeed | None = None
        self.train_dataset = data
        self._means = Means()  # of training, since it was last logged
        self._to_log: dict[str, float] = {}
        self._untried: list[Settings] = []  # the data on which the model has yet to be tried
        if data is not None:
            self._check(feeds.settings_of(data, self._world))
            if self.args.gradient_accumulation_steps <= 1:
                self.args.gradient_accumulation_steps = data._settings.microbatches or 1

    @property
    def reader(self) -> TorchDataset:
        """The dataset that training reads, for `trace`, `skip` and `move_to_snapshot` in a callback.

        The run keeps the number of steps that it began with, so set `max_steps` if you steer it.
        """
        return self.get_train_dataloader().dataset

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **named: Any) -> Any:
        """Trains, as transformers' method does.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or `True` for the newest complete one.
        """
        if resume_from_checkpoint is True:
            resume_from_checkpoint = feeds.newest_whole_checkpoint(self.args.output_dir)
        checkpoint = os.fspath(resume_from_checkpoint) if resume_from_checkpoint else None
        self._feed = TrainingFeed(self.train_dataset, self.args, self._world, checkpoint)
        if self.args.world_size > 1:
            self.reader.check_ranks()
        self._untried.append(self.reader._settings)
        microbatches = self._world[1] * self.args.gradient_accumulation_steps
        refusals.warn_of_unused(self.args, self._rows_in_a_step // microbatches)
        with patch.object(self.args, "ignore_data_skip", False):  # nothing is skipped, but the epochs count by this
            output = super().train(checkpoint, *arguments, **named)
        self._feed.warn_of_another_end()
        return output

    def get_train_dataloader(self) -> TrainingFeed:
        if self._feed is None:
            self._feed = TrainingFeed(self.train_dataset, self.args, self._world, None)
        return self._feed

    def get_resumed_dataloader(self, dataloader: TrainingFeed, num_batches: int) -> TrainingFeed:
        return dataloader

    def set_initial_training_values(self, args: Any, dataloader: TrainingFeed) -> tuple[int, ...]:
        steps, in_an_epoch, rows = dataloader.steps, dataloader.steps_an_epoch, self._rows_in_a_step
        return ceil_div(steps, in_an_epoch), in_an_epoch, in_an_epoch * rows, steps * rows, rows, len(dataloader), steps

    def get_batch_samples(self, epoch_iterator: Iterator[Inputs], num_batches: int, device: Any) -> tuple[Any, int]:
        self._try_the_model()
        batches = [self._for_the_model(batch) for batch in islice(epoch_iterator, num_batches)]
        own = torch.tensor(sum(map(self._count, batches)), device=device)
        return batches, int(self.accelerator.reduce(own, "sum")) // self.get_tp_size()

    def training_step(self, model: Any, inputs: Inputs, num_items_in_batch: Any = None) -> Any:
        share = self._count(inputs) * self._world[1] / max(1, num_items_in_batch)  # the ranks' gradients are averaged
        compute_loss = self.compute_loss  # which a subclass may have replaced

        def weighted(model: Any, inputs: Inputs, **_: Any) -> torch.Tensor:
            loss, measured = self._measure(compute_loss, model, inputs)
            self._means.add(measured)
            return loss * share

        with patch.object(self, "compute_loss", weighted):
            return super().training_step(model, inputs, num_items_in_batch)

    def log(self, logs: dict[str, float], *arguments: Any, **named: Any) -> None:
        logs.update(self._to_log)
        self._to_log = {}
        super().log(logs, *arguments, **named)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> EvaluationFeed:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset or self.eval_dataset
        evaluation = EvaluationFeed(data, self.args, self._world)
        self._check(evaluation.settings)
        self._untried.append(evaluation.settings)
        return evaluation

    def get_test_dataloader(self, test_dataset: Any) -> EvaluationFeed:
        return self.get_eval_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: EvaluationFeed, *arguments: Any, **named: Any) -> Any:
        self._evaluated = Means()
        output = super().evaluation_loop(dataloader, *arguments, **named)
        prefix = named.get("metric_key_prefix", "eval")
        output.metrics.update({f"{prefix}_{name}": mean for name, mean in self._evaluated.over_all_ranks().items()})
        return output._replace(num_samples=dataloader.rows)

    def prediction_step(self, model: Any, inputs: Inputs, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        self._try_the_model()
        source = inputs.pop(feeds.SOURCE)
        batch = self._prepare_inputs(self._for_the_model(inputs))
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, measured = self._measure(self.compute_loss, model, batch)
        measured["loss"] = float(loss), self._count(batch)
        self._evaluated.add(measured)
        if source:
            self._evaluated.add(measured, f"{source}_")
        if prediction_loss_only:
            return None, None, None  # `evaluation_loop` has the loss already
        logits = self._logits(inputs)
        outputs = logits, inputs["labels"].to(logits.device)
        return None, *self.accelerator.pad_across_processes(outputs, dim=0, pad_index=NO_LOSS)

    def _maybe_log_save_evaluate(self, *arguments: Any, **named: Any) -> None:
        if self.control.should_log and self.state.global_step > self._globalstep_last_logged:
            self._to_log, self._means = self._training_means(), Means()
        super()._maybe_log_save_evaluate(*arguments, **named)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """The reader's state comes first, so that every whole checkpoint has one."""
        if self.args.should_save:
            step = self.state.global_step
            self.get_train_dataloader().save(os.path.join(self._get_output_dir(trial), f"checkpoint-{step}"), step)
        super()._save_checkpoint(model, trial)

    def _stand_in_dataset(self) -> Any:
        """Returns what the base class's constructor gets in place of the reader's dataset."""
        return None

    def _count(self, inputs: Inputs) -> int:
        """Counts what a microbatch's loss is the mean of."""
        targets = inputs["shift_labels"] if "shift_labels" in inputs else inputs["labels"][:, 1:]
        return int((targets != NO_LOSS).sum())

    def _for_the_model(self, batch: Inputs) -> Inputs:
        """Leaves out the user's columns, unless `remove_unused_columns` is off, and what the model cannot take."""
        refusals.refuse_unknown_ids(batch, self.model)
        usable = self._keys_of_the_model() | {"labels", "completion_mask"}
        adapter = getattr(self.model, "active_peft_config", None)
        if self.compute_loss_func or self.label_smoother or getattr(adapter, "is_prompt_learning", False):
            usable.discard("shift_labels")  # these go by `labels`, so those are the targets to count
        is_wanted = not self.args.remove_unused_columns
        return {key: value for key, value in batch.items() if key in usable or (is_wanted and key not in MODEL_KEYS)}

    def _prepare_inputs(self, inputs: Inputs) -> Inputs:
        """On a GPU, attention wants an additive mask in the type of its own numbers."""
        inputs = super()._prepare_inputs(inputs)
        mask = inputs.get("attention_mask")
        if isinstance(mask, dict):
            inputs["attention_mask"] = {kind: each.to(self.model.dtype) for kind, each in mask.items()}
        elif mask is not None and mask.is_floating_point():
            inputs["attention_mask"] = mask.to(self.model.dtype)
        return inputs

    def _keys_of_the_model(self) -> set[str]:
        model = unwrap_peft_model(self.accelerator.unwrap_model(self.model, keep_torch_compile=False))
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return {*parameters, *(MODEL_KEYS | IMAGE_KEYS if takes_any else ())}

    def _measure(self, compute_loss: Callable[..., Any], model: Any, inputs: Inputs) -> tuple[torch.Tensor, Measured]:
        """Returns this microbatch's own mean loss, and its other metrics."""
        count = self._count(inputs)
        with patch.object(self.args, "average_tokens_across_devices", False):
            loss = compute_loss(
                model, dict(inputs), num_items_in_batch=max(1, count) if self.compute_loss_func else None
            )
        return loss if count else loss.nan_to_num(), {}

    def _training_means(self) -> dict[str, float]:
        return self._means.over_all_ranks()

    def _logits(self, inputs: Inputs) -> torch.Tensor:
        usable = self._keys_of_the_model() - {"labels", "shift_labels", "completion_mask"}
        inputs = {key: value for key, value in inputs.items() if key in usable}
        with torch.no_grad():
            outputs = self.model(**self._prepare_inputs(inputs))
        return outputs["logits"] if isinstance(outputs, dict) else outputs[0]

    def _try_the_model(self) -> None:
        """This waits for the first batch, as a sharded model cannot run before then."""
        while self._untried:
            was_training = self.model.training
            self.model.eval()
            try:
                refusals.refuse_if_it_leaks(self._logits, self._untried.pop())
            finally:
                self.model.train(was_training)

    def _check(self, settings: Settings) -> None:
        name, layout = settings.first_source.name, settings.layout
        if bool(layout.row_kind.roles) != self._takes_pairs:
            remedy = "Use Trainer or SFTTrainer" if self._takes_pairs else "Use DPOTrainer"
            raise UsageError(f"{name} was prepared with --task {layout.task}. {remedy}.")
        refusals.refuse_another_tokenizer(settings.first_source, self.model, self.processing_class)
        refusals.refuse_what_images_cannot_use(settings, self.model, self.args)

    @property
    def _rows_in_a_step(self) -> int:
        return max(self.reader._settings.batch_sizes.values)

    @property
    def _world(self) -> World:
        """The processes that share a model's layers take the same slice."""
        return self.args.process_index // self.get_tp_size(), self.args.world_size // self.get_tp_size()

"""transformers' `Trainer`, on the reader's batches.

Each microbatch gives the mean loss of its own targets, which is then weighted by its share of the step's. So nothing
depends on how a step is divided among processes and microbatches, and a microbatch may be empty.
"""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import torch
import transformers
from transformers.trainer_utils import unwrap_peft_model

from reader.pytorch.dataset import TorchDataset
from reader.pytorch.keys import MODEL_KEYS
from reader.pytorch.ranks import World
from reader.pytorch.trainers.feeds import SOURCE, Evaluation, Inputs, Run, settings_of
from reader.pytorch.trainers.leaks import refuse_if_it_leaks
from reader.pytorch.trainers.means import Means, Measured
from reader.settings import Settings
from shard_format import UsageError
from shard_format.arithmetic import ceil_div
from shard_format.rows import NO_LOSS

_DEFAULT_ROWS_ON_A_DEVICE = 8  # of TrainingArguments


class Trainer(transformers.Trainer):
    """Takes a reader's builder, or its `to_torch()` dataset, as `train_dataset` and as `eval_dataset`.

    The builder's `batch` is the rows of one optimizer step, which the processes and the accumulation divide. All the
    arguments are those of transformers' class.

    For example:

        data = GrainPipelineBuilder("out/chats").shuffle(seed=0).batch(16)
        Trainer(model, TrainingArguments("out/model"), train_dataset=data, eval_dataset=data.held_out()).train()
    """

    loss_is_scaled_for_ga = True
    _takes_pairs: ClassVar[bool] = False
    _UNUSABLE: ClassVar[tuple[str, ...]] = (
        *("data_collator", "formatting_func"),
        *("auto_find_batch_size", "batch_eval_metrics", "precompute_ref_log_probs"),
    )

    def __init__(self, *arguments: Any, **named: Any) -> None:
        given = inspect.signature(super().__init__).bind(*arguments, **named).arguments
        for name in self._UNUSABLE:
            if given.get(name) or getattr(given.get("args"), name, None):
                raise UsageError(f"The reader gives whole batches, ready to train, so leave {name} out.")
        data = given.pop("train_dataset", None)
        super().__init__(**given, train_dataset=self._stand_in_dataset())
        if self.args.n_gpu > 1 or self.get_cp_size() * self.get_sp_size() > 1:
            raise UsageError(
                "A batch cannot be cut up again. Use one process for each GPU, and no sequence parallelism."
            )
        self.train_dataset = data
        self._means = Means()  # of training, since it was last logged
        self._to_log: dict[str, float] = {}
        self._untried: list[Settings] = []  # the data on which the model has yet to be tried
        if data is not None:
            self._check(settings_of(data, self._world))
            self.args.gradient_accumulation_steps = _accumulation(self.args, data._settings)

    @property
    def reader(self) -> TorchDataset:
        """The dataset that training reads, for `trace`, `skip` and `move_to_snapshot` in a callback."""
        return self._run.dataset

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **named: Any) -> Any:
        """Trains. `resume_from_checkpoint=True` takes the newest checkpoint that was written to its end."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _newest_whole_checkpoint(self.args.output_dir)
        checkpoint = os.fspath(resume_from_checkpoint) if resume_from_checkpoint else None
        self._run = Run(self.train_dataset, self.args, self._world, checkpoint)
        if self.args.world_size > 1:
            self.reader.check_ranks()
        self._untried.append(self.reader._settings)
        self._warn_of_another_batch_size()
        with patch.object(self.args, "ignore_data_skip", False):  # nothing is skipped, but the epochs count by this
            return super().train(checkpoint, *arguments, **named)

    def get_train_dataloader(self) -> Run:
        return self._run

    def get_resumed_dataloader(self, dataloader: Run, num_batches: int) -> Run:
        return dataloader

    def set_initial_training_values(self, args: Any, dataloader: Run) -> tuple[int, ...]:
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

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Evaluation:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset or self.eval_dataset
        evaluation = Evaluation(data, self.args, self._world)
        self._check(evaluation.settings)
        self._untried.append(evaluation.settings)
        return evaluation

    def get_test_dataloader(self, test_dataset: Any) -> Evaluation:
        return self.get_eval_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Evaluation, *arguments: Any, **named: Any) -> Any:
        self._evaluated = Means()
        output = super().evaluation_loop(dataloader, *arguments, **named)
        prefix = named.get("metric_key_prefix", "eval")
        output.metrics.update({f"{prefix}_{name}": mean for name, mean in self._evaluated.over_all_ranks().items()})
        return output._replace(num_samples=dataloader.rows)

    def prediction_step(self, model: Any, inputs: Inputs, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        self._try_the_model()
        source = inputs.pop(SOURCE)
        batch = self._prepare_inputs(self._for_the_model(inputs))
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, measured = self._measure(self.compute_loss, model, batch)
        measured["loss"] = float(loss), self._count(batch)
        self._evaluated.add(measured)
        if source:
            self._evaluated.add(measured, f"{source}_")
        if prediction_loss_only:
            return None, None, None
        logits = self._logits(inputs)
        return None, logits, inputs["labels"].to(logits.device)

    def _maybe_log_save_evaluate(self, *arguments: Any, **named: Any) -> None:
        if self.control.should_log and self.state.global_step > self._globalstep_last_logged:
            self._to_log, self._means = self._training_means(), Means()
        super()._maybe_log_save_evaluate(*arguments, **named)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """The reader's state comes first, so that every whole checkpoint has one."""
        if self.args.should_save:
            step = self.state.global_step
            self._run.save(os.path.join(self._get_output_dir(trial), f"checkpoint-{step}"), step)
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
        usable = self._keys_of_the_model() | {"labels", "completion_mask"}
        is_wanted = not self.args.remove_unused_columns
        return {key: value for key, value in batch.items() if key in usable or (is_wanted and key not in MODEL_KEYS)}

    def _keys_of_the_model(self) -> set[str]:
        model = unwrap_peft_model(self.accelerator.unwrap_model(self.model, keep_torch_compile=False))
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return {*parameters, *(MODEL_KEYS if takes_any else ())}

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
                refuse_if_it_leaks(self._logits, self._untried.pop())
            finally:
                self.model.train(was_training)

    def _check(self, settings: Settings) -> None:
        name, layout = settings.first_source.name, settings.layout
        if bool(layout.row_kind.roles) != self._takes_pairs:
            remedy = "Use Trainer or SFTTrainer" if self._takes_pairs else "Use DPOTrainer"
            raise UsageError(f"{name} was prepared with --task {layout.task}. {remedy}.")
        config = getattr(self.model, "config", None)
        known = getattr(config.get_text_config(), "vocab_size", None) if config else None
        if known and known < layout.vocab_size:
            raise UsageError(
                f"{name} has a vocabulary of {layout.vocab_size:,} tokens, and the model only {known:,}. Prepare it "
                "with the model's tokenizer, or call the model's resize_token_embeddings()."
            )

    def _warn_of_another_batch_size(self) -> None:
        asked = self.args.per_device_train_batch_size
        own = self._rows_in_a_step // (self._world[1] * self.args.gradient_accumulation_steps)
        if asked not in (own, _DEFAULT_ROWS_ON_A_DEVICE):
            message = f"per_device_train_batch_size={asked} is not used: the reader's batch gives a device {own} rows."
            warnings.warn(message, stacklevel=3)

    @property
    def _rows_in_a_step(self) -> int:
        return max(self.reader._settings.batch_sizes.values)

    @property
    def _world(self) -> World:
        """The processes that share a model's layers take the same slice."""
        return self.args.process_index // self.get_tp_size(), self.args.world_size // self.get_tp_size()


def _accumulation(args: Any, settings: Settings) -> int:
    given = int(args.gradient_accumulation_steps)
    return given if given > 1 else settings.microbatches or 1


def _newest_whole_checkpoint(folder: str) -> str | None:
    """Returns None if a kill has cut short the only ones. `trainer_state.json` is the last file that is written."""
    checkpoints = [each for each in Path(folder).glob("checkpoint-*") if each.name.rpartition("-")[2].isdigit()]
    if not checkpoints:
        raise UsageError(f"There is no checkpoint in {folder} to resume from.")
    for checkpoint in sorted(checkpoints, key=lambda each: -int(each.name.rpartition("-")[2])):
        state = checkpoint / "trainer_state.json"
        if state.exists() and state.read_text().endswith("\n}\n"):
            return str(checkpoint)
    return None

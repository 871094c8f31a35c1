"""TRL's `SFTTrainer` and `DPOTrainer`, on the reader's batches. They keep their own losses and metrics."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import datasets
import torch
import trl

from reader.pytorch.trainers.feeds import Inputs
from reader.pytorch.trainers.trainer import Measured, Trainer
from reader.settings import Settings
from shard_format import UsageError

_DEFAULT_MAX_LENGTH = 1024  # of TRL's configs
_BY_TOKEN = ("input_ids", "attention_mask", "completion_mask", "token_type_ids", "mm_token_type_ids")


class _TrlTrainer(Trainer):
    def _stand_in_dataset(self) -> Any:
        return datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def _reject_skip_prepare_without_labels(self, *_: Any) -> None:
        """Every batch has its labels."""

    def _check(self, settings: Settings) -> None:
        super()._check(settings)
        limit, length = self.args.max_length, settings.layout.length
        if limit not in (None, _DEFAULT_MAX_LENGTH) and limit < length:
            raise UsageError(
                f"{settings.first_source.name} has rows of {length}, which are never cut. Leave max_length={limit} "
                f"out, or prepare it with --max-target-length {limit}."
            )

    def _measure(self, compute_loss: Callable[..., Any], model: Any, inputs: Inputs) -> tuple[torch.Tensor, Measured]:
        """TRL would gather each metric, needs as many pairs on every rank for that, and weights all batches alike."""
        own: defaultdict[str, list[float]] = defaultdict(list)
        alone = dict.fromkeys(("gather", "gather_for_metrics"), torch.atleast_1d)
        with patch.object(self, "_metrics", {"train": own, "eval": own}), patch.multiple(self.accelerator, **alone):
            loss, _ = super()._measure(compute_loss, model, inputs)
        own.pop("num_tokens", None)
        return loss, {name: (values[-1], self._weight(name, inputs)) for name, values in own.items()}

    def _weight(self, metric: str, inputs: Inputs) -> int:
        """Counts what a microbatch's metric is the mean of."""
        return self._count(inputs)

    def _training_means(self) -> dict[str, float]:
        self._means.add({"num_tokens": (self._total_train_tokens * self.args.world_size, 1)})
        return super()._training_means()


class SFTTrainer(_TrlTrainer, trl.SFTTrainer):
    """TRL's class, which takes text or chats as the reader's `Trainer` does."""

    def __init__(self, model: Any, args: Any = None, *arguments: Any, **named: Any) -> None:
        """With `assistant_only_loss`, TRL would look for messages, to make the masks that the rows have."""
        self._asks_for_answers_only = getattr(args, "assistant_only_loss", False)
        with patch.object(args, "assistant_only_loss", False) if self._asks_for_answers_only else nullcontext():
            super().__init__(model, args, *arguments, **named)

    def _measure(self, compute_loss: Callable[..., Any], model: Any, inputs: Inputs) -> tuple[torch.Tensor, Measured]:
        """TRL counts tokens by the mask, or else by the positions. Those of images reach the model behind its back."""
        mask, positions = inputs.get("attention_mask"), inputs["position_ids"]
        own = {"position_ids": positions} if positions.ndim == 3 else {}
        if isinstance(mask, dict) or (mask is not None and mask.ndim == 4):
            own["attention_mask"] = mask
        if not own:
            return super()._measure(compute_loss, model, inputs)
        plain = {key: value for key, value in inputs.items() if key not in own}
        plain["position_ids"] = positions[0] if positions.ndim == 3 else positions
        with model.register_forward_pre_hook(lambda _, given, named: (given, named | own), with_kwargs=True):
            return super()._measure(compute_loss, model, plain)

    def _check(self, settings: Settings) -> None:
        super()._check(settings)
        answers_only = self._asks_for_answers_only or self.args.completion_only_loss
        for source in settings.sources.values():
            if source.layout.row_kind.stores_loss_mask and answers_only not in (None, source.trains_answers_only):
                raise UsageError(
                    f"The masks of {source.name} contradict assistant_only_loss or completion_only_loss. Leave those "
                    "out, or prepare it with another --train-on."
                )


class DPOTrainer(_TrlTrainer, trl.DPOTrainer):
    """TRL's class, which takes pairs as the reader's `Trainer` takes chats. It trains no tool's result."""

    _takes_pairs = True

    def _count(self, inputs: Inputs) -> int:
        return int(inputs["completion_mask"].any(dim=1).sum()) // 2

    def _weight(self, metric: str, inputs: Inputs) -> int:
        chosen, rejected = (int(side.sum()) for side in inputs["completion_mask"].chunk(2))
        by_token = {"entropy": chosen + rejected, "mean_token_accuracy": chosen}
        return (by_token | {"logits/chosen": chosen, "logits/rejected": rejected}).get(metric, self._count(inputs))

    def _for_the_model(self, batch: Inputs) -> Inputs:
        """TRL makes its own labels. The padding that all the sequences have is left out."""
        width = max(2, int(batch["attention_mask"].sum(dim=1).max()))
        narrow = {key: batch[key][:, :width] for key in _BY_TOKEN if key in batch}
        return super()._for_the_model({key: value for key, value in batch.items() if key != "labels"} | narrow)

"""A trainer's arguments that cannot be honoured with the reader's batches."""

import warnings
from collections.abc import Mapping
from typing import Any

from reader.pytorch.ranks import process_group
from shard_format import UsageError

_UNUSABLE = (
    "data_collator",
    "formatting_func",
    "auto_find_batch_size",
    "batch_eval_metrics",
    "include_for_metrics",
    "precompute_ref_log_probs",
)


def refuse_unusable(given: Mapping[str, Any]) -> None:
    """Takes the constructor's arguments."""
    for name in _UNUSABLE:
        if given.get(name) or getattr(given.get("args"), name, None):
            raise UsageError(f"The reader gives whole batches, ready to train, so leave {name} out.")


def warn_of_unused(args: Any, rows_on_a_device: int) -> None:
    harmless = {
        "per_device_train_batch_size": (8, rows_on_a_device),  # each first value is the default
        "data_seed": (None,),
        "train_sampling_strategy": ("random",),
    }
    for name, values in harmless.items():
        if getattr(args, name) not in values:
            message = f"{name}={getattr(args, name)} is not used: the builder's batch() and shuffle() decide."
            warnings.warn(message, stacklevel=3)


def refuse_another_parallelism(trainer: Any) -> None:
    _, processes = process_group() or (0, trainer.args.world_size)
    if processes != trainer.args.world_size:
        raise UsageError(
            f"There are {processes} processes, but the trainer's arguments know of {trainer.args.world_size}, so each "
            "would train a model of its own. On a CPU, give them use_cpu=True."
        )
    if trainer.args.n_gpu > 1 or trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise UsageError("A batch cannot be cut up again. Use one process for each GPU, and no sequence parallelism.")

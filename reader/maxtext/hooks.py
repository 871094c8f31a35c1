"""The functions of MaxText and Tunix that the adapter wraps. Only a module that a trainer has imported is touched."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import jax

from reader.maxtext.iterators import TrainingIterator
from reader.maxtext.pairs import train_exactly
from reader.maxtext.resuming import go_to_step


def attach(iterator: TrainingIterator, config: Any) -> None:
    """Makes whichever trainer starts next move this iterator to its step, and fail if the iterator does."""

    def before_maxtexts_loop(theirs: Callable[..., Any], *arguments: Any, **others: Any) -> Any:
        _, _, _, start_step, *_ = arguments
        saves = (
            config.enable_checkpointing or config.enable_emergency_checkpoint or config.enable_multi_tier_checkpointing
        )
        folder = config.checkpoint_dir if saves else None
        go_to_step(iterator, start_step, folder, loaded_from=config.load_full_state_path)
        return theirs(*arguments, **others)

    def before_tunixs_loop(theirs: Callable[..., Any], trainer: Any, *arguments: Any, **others: Any) -> Any:
        if not iterator.has_begun:
            accumulation = trainer.config.gradient_accumulation_steps or 1
            go_to_step(iterator, trainer.train_steps, config.checkpoint_dir, accumulation)
            if hasattr(trainer, "dpo_config"):
                train_exactly(trainer, config.max_target_length)
        return theirs(trainer, *arguments, **others)

    _wrap("maxtext.utils.train_utils", "prepare_before_run_start", before_maxtexts_loop)
    _wrap("tunix.sft.peft_trainer", "PeftTrainer.train", before_tunixs_loop)
    _wrap("maxtext.layers.encoders", "VisionEncoder.__call__", _with_several_images_in_a_row)
    _wrap("maxtext.common.data_loader", "loader_exception_guard", _failing_on_errors)


def _with_several_images_in_a_row(theirs: Callable[..., Any], encoder: Any, input_images: Any, **others: Any) -> Any:
    """Qwen's encoder takes one image for each row. So it gets `[rows, images, ...]` as one long batch."""
    if input_images.ndim < 6:
        return theirs(encoder, input_images, **others)
    features = theirs(encoder, input_images.reshape(-1, *input_images.shape[2:]), **others)
    return jax.tree.map(lambda each: each.reshape(len(input_images), -1, each.shape[-1]), features)


@contextmanager
def _failing_on_errors(their_guard: Callable[[Any], Any], config: Any) -> Iterator[None]:
    """MaxText's guard turns any error of the iterator into a graceful stop. Only the end of the data is one."""
    try:
        with their_guard(config):
            yield
    except Exception as stop:
        if type(stop).__name__ == "StopTraining" and not isinstance(stop.__cause__, StopIteration | None):
            raise stop.__cause__ from stop.__cause__.__cause__
        raise


def _wrap(module: str, path: str, ours: Callable[..., Any]) -> None:
    """Replaces a function, or our earlier wrapper of it, with a call of `ours`, which gets the original first."""
    if module not in sys.modules:
        return
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, sys.modules[module])
    present = getattr(owner, name)
    theirs = getattr(present, "original", present)

    def wrapper(*arguments: Any, **others: Any) -> Any:
        return ours(theirs, *arguments, **others)

    vars(wrapper)["original"] = theirs
    setattr(owner, name, wrapper)

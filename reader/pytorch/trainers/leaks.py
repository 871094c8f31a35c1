"""Finds out, by trying, whether a model keeps the examples of one row apart."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch

from reader.pytorch.dataset import model_inputs
from reader.pytorch.keys import ToTorch
from reader.settings import Settings
from shard_format import UsageError
from shard_format.arithmetic import Array

_EXAMPLE = 8  # tokens
_TIMES_THE_NOISE = 10
_ROUNDING = 2e-6  # of the largest logit
LogitsOf = Callable[[dict[str, Any]], torch.Tensor]


def refuse_if_it_leaks(logits_of: LogitsOf, settings: Settings) -> None:
    padding_free = cast(ToTorch, settings.placement).padding_free
    if not (settings.is_packed or padding_free):
        return
    if symptom := _symptom(logits_of, settings):
        remedies = ["prepare the dataset with --packing none"] if settings.is_packed else []
        if padding_free:
            remedies.append("leave padding_free off")
        raise UsageError(
            f"Packed examples would leak into each other on this model: in a trial, {symptom} So that each has a row "
            f"to itself, {' and '.join(remedies)}. With convolutions or linear attention, a model may also pack once "
            "its GPU kernels are installed: causal-conv1d and flash-linear-attention."
        )


def _symptom(logits_of: LogitsOf, settings: Settings) -> str | None:
    """Packs three examples, changes the first, and looks at the second's logits.

    The third cannot reach those, so changing it shows how far rounding alone moves them, as it does among experts.
    """
    vocabulary = settings.layout.vocab_size  # its ends hold the special tokens
    first, second, third, other = np.random.default_rng(0).integers(vocabulary // 4, vocabulary // 2 + 1, (4, _EXAMPLE))

    def seconds_logits(*examples: Array) -> torch.Tensor:
        return logits_of(model_inputs(_row(examples), settings))[0, _EXAMPLE : 2 * _EXAMPLE].float()

    try:
        logits = seconds_logits(first, second, third)
    except (ValueError, TypeError) as error:
        return f'it refused them: "{error}"'
    leak = (seconds_logits(other, second, third) - logits).abs().max()
    noise = (seconds_logits(first, second, other) - logits).abs().max()
    if leak > _TIMES_THE_NOISE * noise + _ROUNDING * logits.abs().max():
        return f"changing one moved the next one's logits by {leak:.2g}."
    return None


def _row(examples: tuple[Array, ...]) -> dict[str, Array]:
    ids = np.concatenate(examples)[None]
    numbers, positions = np.divmod(np.arange(ids.size, dtype=np.int32)[None], _EXAMPLE)
    return {
        "inputs": ids,
        "inputs_position": positions,
        "inputs_segmentation": numbers + 1,
        "targets": ids,
        "targets_segmentation": numbers + 1,
    }

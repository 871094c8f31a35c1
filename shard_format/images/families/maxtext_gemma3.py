"""Gemma 3 as MaxText's own pipeline prepares it, which differs from transformers in its ids and its pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shard_format.images.families.family import Pixels
from shard_format.images.families.maxtext import MaxTextFamily, normalised, turns_template
from shard_format.images.policy import Size

_SIDE = 896
_FEATURES = 256


@dataclass(frozen=True)
class MaxTextGemma3(MaxTextFamily):
    name = "maxtext-gemma3"
    models = ("gemma3-4b", "gemma3-12b", "gemma3-27b")
    template = turns_template("<bos>", "<start_of_turn>", "model", "<end_of_turn>", has_system_turn=False)
    placeholder = run_token = "<start_of_image>"
    feature_id = 262144  # one past the vocabulary
    round_a_run = ((108, 255999), (256000, 108))
    side = _SIDE
    known_ids = {"<start_of_image>": 255999}

    def runs(self, size: Size) -> list[int]:
        return [_FEATURES]

    def most_images(self, length: int) -> int:
        return (length - 1) // (_FEATURES + 3)

    def pixels(self, image: Any, processor: Any) -> Pixels:
        from PIL.Image import Resampling

        method = Resampling.LANCZOS if max(image.size) > _SIDE else Resampling.BILINEAR
        return {"images": np.clip(normalised(image.resize((_SIDE, _SIDE), method)), -1, 1)[None]}

"""Qwen3-VL as MaxText's own pipeline prepares it: every image is stretched to one square."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shard_format.images.families.family import Pixels
from shard_format.images.families.maxtext import MaxTextFamily, normalised, turns_template
from shard_format.images.families.qwen import Qwen3Vl
from shard_format.images.policy import Size

_SIDE, _PATCH, _MERGE, _FRAMES = 768, 16, 2, 2
_GRID = _SIDE // _PATCH // _MERGE


@dataclass(frozen=True)
class MaxTextQwen3Vl(MaxTextFamily):
    name = "maxtext-qwen3-vl"
    models = ("qwen3-vl-2b", "qwen3-vl-4b", "qwen3-vl-30b-a3b")
    template = turns_template("", "<|im_start|>", "assistant", "<|im_end|>", has_system_turn=True)
    placeholder, run_token, other_tokens = Qwen3Vl.placeholder, Qwen3Vl.run_token, Qwen3Vl.other_tokens
    side = _SIDE
    known_ids = {"<|image_pad|>": 151655}

    def runs(self, size: Size) -> list[int]:
        return [_GRID**2]

    def most_images(self, length: int) -> int:
        return length // (_GRID**2 + len(self.other_tokens))

    def grid(self, size: Size) -> tuple[int, int]:
        return _GRID, _GRID

    def pixels(self, image: Any, processor: Any) -> Pixels:
        """The array is the list of patches, under a shape that only looks like a picture's."""
        from PIL.Image import Resampling

        values = normalised(image.resize((_SIDE, _SIDE), Resampling.BICUBIC))
        cut = values.reshape(_GRID, _MERGE, _PATCH, _GRID, _MERGE, _PATCH, 3, 1)
        patches = np.repeat(cut.transpose(0, 3, 1, 4, 6, 7, 2, 5), _FRAMES, axis=5)
        return {"images": patches.reshape(1, 3, _FRAMES, _SIDE, _SIDE)}

"""Gemma 4: an image keeps its shape, and is scaled to fill a budget of features."""

import math
from dataclasses import dataclass
from typing import Any, Self

from shard_format.images.families.family import SLIDING, Family, Model, Pixels, processed
from shard_format.images.policy import Size


@dataclass(frozen=True)
class Gemma4(Family):
    name = "gemma4"
    model_types = ("gemma4",)
    processors = ("Gemma4Processor",)
    image_processors = ("Gemma4ImageProcessor",)
    needs_config = True
    placeholder = run_token = "<|image|>"
    other_tokens = ("<|image>", "<image|>")
    type_key = "mm_token_type_ids"
    padding = {"image_position_ids": -1}

    patch: int  # its side in pixels
    pooling: int  # a feature is a square of this many patches a side
    most_features: int
    sliding_window: int
    is_two_way: bool  # the smaller models are causal throughout

    @classmethod
    def of(cls, model: Model) -> Self:
        own, text = model.image_processor, model.config.text_config
        if not own.do_resize:
            raise ValueError("do_resize must be true")
        is_two_way = text.use_bidirectional_attention == "vision"
        return cls(own.patch_size, own.pooling_kernel_size, own.max_soft_tokens, text.sliding_window, is_two_way)

    def spelled(self, size: Size) -> str:
        return f"<|image>{self.run_token}<image|>"

    def runs(self, size: Size) -> list[int]:
        """It rounds in the processor's own order."""
        unit = self.patch * self.pooling
        scale = math.sqrt(self.most_features * unit**2 / (size.width * size.height))
        features = math.prod(math.floor(scale * side / unit) for side in size)
        return [features or min(max(size) // min(size), self.most_features)]

    def most_images(self, length: int) -> int:
        """Only a very long and thin image has fewer than three quarters of the budget."""
        return length // (self.most_features * 3 // 4)

    def pixels(self, image: Any, processor: Any) -> Pixels:
        found = processed(image, processor)
        return {key: found[key] for key in ("pixel_values", "image_position_ids")}

    def features_in(self, pixels: Pixels) -> int:
        return int((pixels["image_position_ids"][..., 0] >= 0).sum()) // self.pooling**2

    def fits(self, config: Any) -> bool:
        text = config.text_config
        return (text.sliding_window, text.use_bidirectional_attention == "vision") == (
            self.sliding_window,
            self.is_two_way,
        )

    @property
    def two_way_layers(self) -> tuple[str, ...]:
        return (SLIDING,) if self.is_two_way else ()

    @property
    def window(self) -> int:
        return self.sliding_window

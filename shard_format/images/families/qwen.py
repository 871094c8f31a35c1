"""Qwen2.5-VL and Qwen3-VL: an image keeps its shape, within limits on its area, and has M-RoPE positions."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from shard_format.images.families.family import Family, Model, Pixels, processed
from shard_format.images.policy import Size

_MOST_ELONGATED = 200


@dataclass(frozen=True)
class Qwen25Vl(Family):
    name = "qwen2.5-vl"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_5_vl",)
    processors: ClassVar[tuple[str, ...]] = ("Qwen2_5_VLProcessor",)
    image_processors = ("Qwen2VLImageProcessor",)
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    run_token = "<|image_pad|>"
    other_tokens = ("<|vision_start|>", "<|vision_end|>")
    type_key = "mm_token_type_ids"
    passes_lengths_on = True

    patch: int  # its side in pixels
    merge: int  # a feature is a square of this many patches a side
    min_pixels: int
    max_pixels: int

    @classmethod
    def of(cls, model: Model) -> Self:
        own = model.image_processor
        if not own.do_resize:
            raise ValueError("do_resize must be true")
        return cls(own.patch_size, own.merge_size, own.size["shortest_edge"], own.size["longest_edge"])

    def runs(self, size: Size) -> list[int]:
        return [math.prod(self.grid(size))]

    def grid(self, size: Size) -> tuple[int, int]:
        """It rounds in the processor's own order."""
        if max(size) / min(size) > _MOST_ELONGATED:
            raise ValueError(f"one side is over {_MOST_ELONGATED} times the other")
        unit, area, sides = self.patch * self.merge, size.height * size.width, (size.height, size.width)
        lines, columns = (round(side / unit) for side in sides)
        if lines * columns * unit**2 > self.max_pixels:
            lines, columns = (max(1, math.floor(side / math.sqrt(area / self.max_pixels) / unit)) for side in sides)
        elif lines * columns * unit**2 < self.min_pixels:
            lines, columns = (math.ceil(side * math.sqrt(self.min_pixels / area) / unit) for side in sides)
        return lines, columns

    def most_images(self, length: int) -> int:
        return length // (len(self.other_tokens) + 1)

    def pixels(self, image: Any, processor: Any) -> Pixels:
        return processed(image, processor)

    def stand_in_pixels(self, image: Any, processor: Any) -> Pixels:
        return processed(image.resize((2 * self.patch * self.merge,) * 2), processor, do_resize=False)

    def features_in(self, pixels: Pixels) -> int:
        return len(pixels["pixel_values"]) // self.merge**2

    def slots(self, key: str, length: int, images: int) -> int:
        return length * self.merge**2 if key == "pixel_values" else images


@dataclass(frozen=True)
class Qwen3Vl(Qwen25Vl):
    name = "qwen3-vl"
    model_types = ("qwen3_vl",)
    processors = ("Qwen3VLProcessor",)

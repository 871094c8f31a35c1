"""Gemma 3: every image is one square, whose features all see each other."""

from dataclasses import dataclass
from typing import Any, Self

from shard_format.images.families.family import FULL, SLIDING, Family, Model
from shard_format.images.policy import Size


@dataclass(frozen=True)
class Gemma3(Family):
    name = "gemma3"
    model_types = ("gemma3",)
    processors = ("Gemma3Processor",)
    image_processors = ("Gemma3ImageProcessor",)
    needs_config = True
    placeholder = "<start_of_image>"
    run_token = "<image_soft_token>"
    other_tokens = ("<start_of_image>", "<end_of_image>")
    type_key = "token_type_ids"

    features: int
    sliding_window: int

    @classmethod
    def of(cls, model: Model) -> Self:
        if getattr(model.image_processor, "do_pan_and_scan", False):
            raise ValueError("do_pan_and_scan must be false")
        return cls(model.processor.get("image_seq_length", 256), model.config.text_config.sliding_window)

    def spelled(self, size: Size) -> str:
        return f"\n\n<start_of_image>{self.run_token}<end_of_image>\n\n"

    def runs(self, size: Size) -> list[int]:
        return [self.features]

    def fits(self, config: Any) -> bool:
        return bool(config.text_config.sliding_window == self.sliding_window)

    @property
    def two_way_layers(self) -> tuple[str, ...]:
        return FULL, SLIDING

    @property
    def window(self) -> int:
        return self.sliding_window

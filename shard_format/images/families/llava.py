"""LLaVA 1.5: every image is one square, with no markers around it."""

from dataclasses import dataclass
from typing import Self

from shard_format.images.families.family import Family, Model, Pixels
from shard_format.images.policy import Size


@dataclass(frozen=True)
class Llava(Family):
    name = "llava"
    model_types = ("llava",)
    processors = ("LlavaProcessor",)
    image_processors = ("CLIPImageProcessor", "LlavaImageProcessor", "SiglipImageProcessor")
    placeholder = run_token = "<image>"
    passes_lengths_on = misreads_lengths = True

    patch: int  # its side in pixels
    patches: int
    more_features: int  # 1 if the class token is one

    @classmethod
    def of(cls, model: Model) -> Self:
        own, settings = model.image_processor, model.processor
        size, patch = own.crop_size if own.do_center_crop else own.size, settings.get("patch_size")
        if not patch or not size.get("height"):
            raise ValueError("it needs a patch_size in processor_config.json, and images of one fixed size")
        if model.config and getattr(model.config.text_config, "sliding_window", None):
            raise ValueError("a language model with a sliding window is not supported")
        is_dropped = settings.get("vision_feature_select_strategy") == "default"
        more_features = settings.get("num_additional_image_tokens", 0) - is_dropped
        return cls(patch, (size["height"] // patch) * (size["width"] // patch), more_features)

    def runs(self, size: Size) -> list[int]:
        return [self.patches + self.more_features]

    def features_in(self, pixels: Pixels) -> int:
        count, _, height, width = pixels["pixel_values"].shape
        return int(count * ((height // self.patch) * (width // self.patch) + self.more_features))

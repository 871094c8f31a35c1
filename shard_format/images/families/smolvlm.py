"""SmolVLM and Idefics 3: a grid of square tiles, and then the whole image as one more."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

from shard_format.arithmetic import ceil_div
from shard_format.images.families.family import Family, Model, Pixels, processed
from shard_format.images.policy import Size

_EDGE, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LONGEST_SIDE = 4096


@dataclass(frozen=True)
class SmolVlm(Family):
    name = "smolvlm"
    model_types = ("idefics3", "smolvlm")
    processors = ("Idefics3Processor", "SmolVLMProcessor")
    image_processors = ("Idefics3ImageProcessor", "SmolVLMImageProcessor")
    placeholder = run_token = "<image>"
    other_tokens = (_EDGE,)
    optional_tokens = (_WHOLE, *(f"<row_{row}_col_{column}>" for row, column in product(range(1, 9), repeat=2)))
    has_batch_axis = True

    tile: int  # its side in pixels
    features: int  # of a tile
    longest_side: int | None  # to which an image is scaled before it is split. None if it is not split.

    @classmethod
    def of(cls, model: Model) -> Self:
        own = model.image_processor
        if not own.do_resize:
            raise ValueError("do_resize must be true")
        longest_side = own.size["longest_edge"] if own.do_image_splitting else None
        if (longest_side or 0) > _LONGEST_SIDE:
            raise ValueError(f"longest_edge may be at most {_LONGEST_SIDE}")
        return cls(own.max_image_size["longest_edge"], model.processor.get("image_seq_len", 169), longest_side)

    def spelled(self, size: Size) -> str:
        rows, columns = self._tiles(size)
        lines = [
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{self.run_token}" for column in range(columns))
            for row in range(rows)
        ]
        return "\n".join([*lines, "", ""] if lines else []) + f"{_EDGE}{_WHOLE}{self.run_token}{_EDGE}"

    def runs(self, size: Size) -> list[int]:
        return [self.features] * (math.prod(self._tiles(size)) + 1)

    def most_images(self, length: int) -> int:
        return length // self.features

    def pixels(self, image: Any, processor: Any) -> Pixels:
        found = processed(image, processor, do_pad=True)
        return {"pixel_values": found["pixel_values"][0], "pixel_attention_mask": found["pixel_attention_mask"][0] > 0}

    def stand_in_pixels(self, image: Any, processor: Any) -> Pixels:
        return {key: tiles[:1] for key, tiles in self.pixels(image, processor).items()}

    def slots(self, key: str, length: int, images: int) -> int:
        return min(length // self.features, images * len(self.runs(Size(1, 1))))

    def _tiles(self, size: Size) -> tuple[int, int]:
        """Returns the rows and columns, or 0 of each. It rounds in the processor's own order."""
        if self.longest_side is None:
            return 0, 0
        width, height = _with_longest_side(size, self.longest_side)
        width, height = (max(1, side if side == self.longest_side else side + side % 2) for side in (width, height))
        width, height = _with_longest_side(Size(width, height), ceil_div(max(width, height), self.tile) * self.tile)
        if not width or not height:
            raise ValueError("it is too narrow")
        rows, columns = ceil_div(height, self.tile), ceil_div(width, self.tile)
        return (rows, columns) if rows * columns > 1 else (0, 0)


def _with_longest_side(size: Size, side: int) -> Size:
    ratio = size.width / size.height
    return Size(side, int(side / ratio)) if size.width >= size.height else Size(int(side * ratio), side)

"""What a family declares. It works out an image's tokens from its size alone, so that no worker loads a processor."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from shard_format.arithmetic import Array
from shard_format.images.policy import Size

Pixels = dict[str, Array]  # one image's. Those of several are joined along the first axis.
FULL, SLIDING = "full_attention", "sliding_attention"  # kinds of layer, as transformers names them


class Model(NamedTuple):
    """What a model's files say."""

    image_processor: Any
    processor: dict[str, Any]  # its processor_config.json
    config: Any  # None if it has no config.json


@dataclass(frozen=True)
class Family:
    """A subclass's fields are the facts that a policy records."""

    name: ClassVar[str]  # it is stored, so never change one
    model_types: ClassVar[tuple[str, ...]] = ()  # as transformers names them
    processors: ClassVar[tuple[str, ...]] = ()
    image_processors: ClassVar[tuple[str, ...]] = ()
    needs_config: ClassVar[bool] = False
    template: ClassVar[str | None] = None  # in the place of the tokenizer's

    placeholder: ClassVar[str]  # what a chat template writes for an image
    run_token: ClassVar[str]  # in `spelled`, it stands for one run of features
    other_tokens: ClassVar[tuple[str, ...]] = ()  # that `spelled` needs
    optional_tokens: ClassVar[tuple[str, ...]] = ()  # that it uses if the tokenizer has them
    feature_id: ClassVar[int | None] = None  # if a run is not made of `run_token`
    round_a_run: ClassVar[tuple[tuple[int, ...], tuple[int, ...]]] = ((), ())  # the ids before and after it

    type_key: ClassVar[str | None] = None  # the input that tells features from text
    has_batch_axis: ClassVar[bool] = False  # whether the model wants its pixels inside one
    # Whether the lengths of packed examples reach its vision tower too. FlashAttention there then fails, or is wrong.
    passes_lengths_on: ClassVar[bool] = False
    misreads_lengths: ClassVar[bool] = False
    padding: ClassVar[dict[str, int]] = {}  # of the arrays that are not padded with 0
    stand_in: ClassVar[Size] = Size(64, 64)  # an image that costs little

    @classmethod
    def of(cls, model: Model) -> Self:
        """Raises `ValueError` for a setting that is not supported."""
        raise NotImplementedError

    @property
    def tokens(self) -> tuple[str, ...]:
        return self.run_token, *self.other_tokens, *self.optional_tokens

    def spelled(self, size: Size) -> str:
        """Returns the text that takes the placeholder's place."""
        return self.placeholder

    def runs(self, size: Size) -> list[int]:
        """Returns the features in each run. Raises `ValueError` for a size that the processor refuses."""
        raise NotImplementedError

    def most_images(self, length: int) -> int:
        """Returns the default limit for a row. It sizes the arrays that have fixed shapes."""
        return length // sum(self.runs(self.stand_in))

    def pixels(self, image: Any, processor: Any) -> Pixels:
        return {"pixel_values": processed(image, processor)["pixel_values"]}

    def stand_in_pixels(self, image: Any, processor: Any) -> Pixels:
        """Returns the least that the model takes of an image."""
        return self.pixels(image, processor)

    def features_in(self, pixels: Pixels) -> int:
        """Counts the features that the model will make of them."""
        return len(pixels["pixel_values"]) * self.runs(self.stand_in)[0]

    def slots(self, key: str, length: int, images: int) -> int:
        """Returns the most entries that one of the arrays of pixels may have for a row."""
        return images

    def grid(self, size: Size) -> tuple[int, int] | None:
        """Returns the lines and columns of its features, if the model has M-RoPE."""
        return None

    def fits(self, config: Any) -> bool:
        """Returns whether a model attends as the facts say."""
        return True

    @property
    def two_way_layers(self) -> tuple[str, ...]:
        """Those in which an image's features all see each other."""
        return ()

    @property
    def window(self) -> int:
        """That of the sliding layers. It is needed only with `two_way_layers`."""
        raise NotImplementedError


def processed(image: Any, processor: Any, **options: Any) -> Pixels:
    """Either back end's arrays become numpy's, with no copy."""
    kind = "pt" if processor.backend == "torchvision" else "np"
    return {key: np.asarray(value) for key, value in processor(images=[image], return_tensors=kind, **options).items()}

"""The image policy: how a dataset's images become tokens and pixels. Its layout records it."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

MARK = "<image>"  # stands for an image in a message's text


class Size(NamedTuple):
    """In pixels, once the image is upright."""

    width: int
    height: int


@dataclass(frozen=True)
class ImagePolicy:
    family: str
    facts: str  # as JSON, all that decides an image's tokens and who attends to them
    processor: str  # as JSON, the image processor's configuration. It is "" if the family makes its own pixels.
    token_id: int  # the token whose embedding an image's features replace
    most_in_a_row: int

    @property
    def identity(self) -> dict[str, Any]:
        return {"family": self.family, **json.loads(self.facts)}

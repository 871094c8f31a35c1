"""A segment's images, in the order of their tokens. Their bytes are in a file beside the shard."""

import builtins
import hashlib
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from shard_format.images.policy import Size
from shard_format.rows.payloads.payload import Payload

IMAGES = "images"
_IMAGE = struct.Struct("<16sQIII")


class StoredImage(NamedTuple):
    digest: builtins.bytes
    offset: int  # in the file, once the row is in a shard
    bytes: int
    width: int
    height: int

    @property
    def size(self) -> Size:
        return Size(self.width, self.height)


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def digests_in(part: bytes) -> list[str]:
    """Returns those of one segment's images, in hexadecimal."""
    return [digest.hex() for digest, *_ in _IMAGE.iter_unpack(part[len(part) % _IMAGE.size :])]


class Images(Payload):
    """A chat may give several segments, each with only some of its images. So the task makes their parts."""

    name = IMAGES

    @property
    def is_stored(self) -> bool:
        return self.layout.images is not None

    @property
    def most_in_a_row(self) -> int | None:  # type: ignore[override]
        return self.layout.images.most_in_a_row if self.layout.images else None

    def encode(self, value: Sequence[StoredImage]) -> bytes:
        return b"".join([_IMAGE.pack(*image) for image in value])

    def decode(self, content: bytes) -> list[StoredImage]:
        if len(content) % _IMAGE.size:
            raise ValueError("its list of images is cut short")
        return list(map(StoredImage._make, _IMAGE.iter_unpack(content)))

    def cost(self, value: Sequence[StoredImage]) -> int:
        return len(value)

    def as_columns(self, value: Any) -> dict[str, Any]:
        return {}

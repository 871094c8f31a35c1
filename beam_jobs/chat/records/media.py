"""Tells images, audio and video from metadata that has such a name. A job that cannot take them rejects them."""

import re
from typing import Any

from beam_jobs.bad_records import BadRecord
from shard_format.reasons import Rejection

MEDIA = ("image", "audio", "video")
_MEDIA_FILE = re.compile(
    r"(data:|https?://).*|.*\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|mov|avi|mkv|webm)|[\w+/=]{200,}",
    re.IGNORECASE | re.DOTALL,
)


def not_supported(what: str) -> BadRecord:
    is_an_image = "image" in what.lower()
    for_images = "For images, make a dataset with a vision-language model's --tokenizer and --image-policy transformers"
    return BadRecord(Rejection.MEDIA, what, for_images if is_an_image else "Keep only text and images")


def holds_media(value: Any) -> bool:
    """Returns whether a column or key with such a name holds the thing itself, or where to find it."""
    if isinstance(value, str):
        return _MEDIA_FILE.fullmatch(value) is not None
    return is_decoded(value) or (isinstance(value, list | dict | bytes) and bool(value))


def is_decoded(value: Any) -> bool:
    """Whether it is one of Pillow's images, as a formatter may give."""
    return hasattr(value, "getbands")

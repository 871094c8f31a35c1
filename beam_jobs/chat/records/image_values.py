"""Finds the images in a record's columns and in its messages' parts, in each form that people store them."""

import base64
import binascii
import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from typing import Any
from urllib.parse import unquote_to_bytes

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.json_fields import from_cell
from beam_jobs.chat.records.media import holds_media, is_decoded
from beam_jobs.columns import Record, describe
from beam_jobs.input_images import ImageFolders, InputImage
from beam_jobs.sources.discovery.file_names import PHOTO_EXTENSIONS, is_photo
from shard_format.reasons import Rejection

_COLUMNS = ("images", "image")
_RARER_COLUMNS = re.compile(
    r"(\w+_)?file_names?|(image|img)s?_?(\d+|paths?|files?|names?|urls?|bytes|base64|b64)?"
    rf"|([\w.-]*\.)?({'|'.join(PHOTO_EXTENSIONS)})"  # a WebDataset's members
)
# In the order in which they are tried: Hugging Face's, TRL's and Axolotl's, OpenAI's, Anthropic's and Gemini's.
_HOLDERS = ("bytes", "base64", "image", "path", "image_url", "url", "source", "inline_data", "inlineData", "data")
_ADDRESS = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR|[\w+/=\s-]{300})[\w+/=\s-]*", re.ASCII)
_ENCODED_KEYS = ("bytes", "base64", "data")
_AS_PYTHON_WRITES_IT = ("{'bytes': ", "[{'bytes': ")  # in a CSV file from `datasets`
_NUMBERED = re.compile(r"image_?\d+")


class _Form(Enum):
    ITSELF = auto()
    PATH = auto()
    ADDRESS = auto()


def image_columns(record: Record, *, is_sure: bool = False) -> list[str]:
    """Returns the columns that hold its images. Unless the job `is_sure` to have some, `image` may be a container's.

    Of several, those with the images themselves come first, as a path or an address may only name them.
    """
    usual, rarer, numbered = _named_for_images(tuple(record))
    usual = [
        name for name in usual if holds_media(record[name]) or _is_an_image(record[name]) or (is_sure and record[name])
    ]
    rarer = [name for name in rarer if _is_an_image(record[name])]
    others = [
        name for name, value in record.items() if isinstance(value, dict | list) and _is_hugging_faces(_first(value))
    ]
    if not (usual or rarer or others):
        return []
    numbered = [name for name in numbered if name in rarer]
    choices = [usual[:1] + numbered, rarer, others] if usual else [rarer, others]
    by_form = ([name for name in names if _form_of(record[name]) == form] for form in _Form for names in choices)
    return next(filter(None, by_form))


@lru_cache(maxsize=4096)
def _named_for_images(keys: tuple[Any, ...]) -> tuple[list[str], list[str], list[str]]:
    """Returns the usual names, the rarer ones, and those of the rarer that are numbered."""
    plain = {key: str(key).strip().lower().replace(" ", "_") for key in keys}
    usual = [key for wanted in _COLUMNS for key in keys if plain[key] == wanted]
    rarer = [key for key in keys if key not in usual and _RARER_COLUMNS.fullmatch(plain[key])]
    return usual, rarer, [key for key in rarer if _NUMBERED.fullmatch(plain[key])]


def images_in(value: Any, folders: ImageFolders) -> Iterator[InputImage]:
    """Takes one image or a list of them, which a CSV file has as text."""
    if isinstance(value, str) and value.startswith(("['", '["', "[{", "[]", "{'", '{"')):
        value = from_cell(value, "images", holds_bytes=value.startswith(_AS_PYTHON_WRITES_IT))
    if isinstance(value, list | tuple):
        for each in value:
            yield from images_in(each, folders)
    elif isinstance(value, InputImage):
        yield value
    elif value is not None:
        source = source_in(value)
        if source is None:
            raise BadRecord(Rejection.IMAGE_MISSING, "it has neither bytes nor a path")
        yield InputImage(source, folders)


def source_in(value: Any) -> str | bytes | None:
    """Returns an image's bytes or its path, or None for a part that only marks its place."""
    if isinstance(value, dict):
        key = next((key for key in _HOLDERS if value.get(key)), None)
        if key is None and value.get("file_id"):
            raise _an_address()
        is_encoded = key in _ENCODED_KEYS and isinstance(value[key], str) and not value[key].startswith("data:")
        return None if key is None else _decoded(value[key]) if is_encoded else source_in(value[key])
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if not isinstance(value, str):
        raise BadRecord(Rejection.IMAGE_UNREADABLE, f"it is {describe(value)}", "Give its file's bytes, or its path")
    if value.startswith("data:"):
        head, _, data = value.partition(",")
        return _decoded(data) if head.endswith(";base64") else unquote_to_bytes(data)
    if _BASE64.fullmatch(value):
        return _decoded(value)
    if _ADDRESS.match(value := value.removeprefix("file://")):
        raise _an_address()
    return value or None


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text + "==", altchars="-_")
    except (binascii.Error, ValueError):
        raise BadRecord(Rejection.IMAGE_UNREADABLE, "its base64 is damaged") from None


def _an_address() -> BadRecord:
    return BadRecord(Rejection.IMAGE_IS_AN_ADDRESS, remedy="Download it, and give its path below --image-root")


def _first(value: Any) -> Any:
    return next((each for each in value if each is not None), None) if isinstance(value, list | tuple) else value


def _form_of(value: Any) -> _Form:
    value = _first(value)
    if not isinstance(value, str) or value.startswith("data:") or _BASE64.fullmatch(value):
        return _Form.ITSELF
    return _Form.ADDRESS if _ADDRESS.match(value) else _Form.PATH


def _is_hugging_faces(value: Any) -> bool:
    """Its audio and video have the same form, but a name that tells."""
    is_a_file = isinstance(value, dict) and bool(value) and value.keys() <= {"bytes", "path"}
    return is_a_file and (is_photo(str(value["path"])) if value.get("path") else isinstance(value.get("bytes"), bytes))


def _is_an_image(value: Any) -> bool:
    value = _first(value)
    if isinstance(value, dict):
        return any(map(value.get, _HOLDERS))
    if not isinstance(value, str):
        return is_decoded(value) or isinstance(value, bytes)
    is_a_file = is_photo(value.rstrip("'\"]} ").partition("?")[0])
    return is_a_file or value.startswith(("data:image/", *_AS_PYTHON_WRITES_IT)) or _BASE64.fullmatch(value) is not None

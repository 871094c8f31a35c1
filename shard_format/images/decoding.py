"""The one way in which an image's bytes become RGB pixels, in the job and in the reader. It is part of the format.

An image is turned upright by its EXIF orientation, and laid over white where it is transparent. Palettes, grey and CMYK
are converted with no colour profile, 16 bits keep their upper 8, and an animation gives its first frame.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from shard_format.errors import UsageError
from shard_format.images.policy import Size

try:
    from PIL import Image, UnidentifiedImageError
except ImportError:
    raise UsageError("Images need Pillow. Install tokenmill with its `images` extra.") from None

MOST_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow would hand some others to outside programs
_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ON_ITS_SIDE = (5, 6, 7, 8)


class BadImage(ValueError):
    """Its message is the cause, and quotes nothing of the file."""


class TooManyPixels(BadImage):
    pass


def as_rgb(content: bytes) -> Image.Image:
    with _opened(content) as image:
        image.load()
        turn = _TURNS.get(_orientation(image))
        flat = _flattened(image)
        return flat if turn is None else flat.transpose(turn)


def checked_size(content: bytes) -> Size:
    """Returns the size that `as_rgb` will give, or raises what it would. A JPEG is decoded at an eighth of its size."""
    with _opened(content) as image:
        if image.format in ("JPEG", "MPO"):
            width, height = image.size
            image.draft("L", (1, 1))
            image.load()
            return Size(height, width) if _orientation(image) in _ON_ITS_SIDE else Size(width, height)
    return Size(*as_rgb(content).size)


def thumbnail(content: bytes, longest_side: int) -> bytes:
    """Returns a small JPEG."""
    image, file = as_rgb(content), io.BytesIO()
    image.thumbnail((longest_side, longest_side))
    Image.frombytes("RGB", image.size, image.tobytes()).save(file, "JPEG")  # with none of the file's metadata
    return file.getvalue()


def blank(size: Size) -> Image.Image:
    return Image.new("RGB", size, "white")


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    too_many = TooManyPixels(f"over {MOST_PIXELS:,}")
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise too_many
        yield image
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise too_many from None
    except UnidentifiedImageError:
        raise BadImage(f"it is none of {', '.join(FORMATS)}" if content else "it is empty") from None
    except MemoryError:  # which says nothing of the image
        raise
    except Exception:  # Pillow's parsers raise many unrelated types
        raise BadImage("it is cut short or damaged") from None


def _orientation(image: Image.Image) -> int:
    """Ask once it is loaded: Pillow turns a TIFF itself then. Damaged EXIF is passed over, as viewers do."""
    with suppress(Exception):
        return int(image.getexif().get(_ORIENTATION, 1))
    return 1


def _flattened(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip it
        values = np.asarray(image)
        grey = np.where(values == image.info.get("transparency", -1), 255, values >> 8)
        image = Image.fromarray(grey.astype(np.uint8))
    if image.mode in ("I", "F"):
        raise BadImage("its values have 32 bits, and no known range")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")

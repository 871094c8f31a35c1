"""How bytes become pixels, and how each family counts an image's features from its size."""

import random

import numpy as np
import pytest
import transformers
from PIL import Image, ImageOps

from shard_format.images.decoding import BadImage, as_rgb, blank, checked_size
from shard_format.images.families.family import Model
from shard_format.images.families.gemma4 import Gemma4
from shard_format.images.families.qwen import Qwen3Vl
from shard_format.images.families.smolvlm import SmolVlm
from shard_format.images.policy import Size
from tests.fixtures import DATA, needs_data
from tests.photos import encoded, opened, photo


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    lying = opened(photo(0))
    content = encoded(lying, kind, exif=exif, quality=95) if kind != "TIFF" else encoded(lying, kind, exif=exif)
    lying.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(lying)
    assert checked_size(content) == as_rgb(content).size == upright.size
    assert np.abs(np.asarray(as_rgb(content), int) - np.asarray(upright)).mean() < 5


@needs_data
def test_real_photos_of_one_scene_agree_however_they_were_stored():
    first, *others = (np.asarray(as_rgb(path.read_bytes()), int) for path in sorted(DATA.glob("images/exif/*.jpg")))
    assert len(others) == 2
    assert all(np.abs(each - first).mean() < 3 for each in others)


def in_a_palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("RGBA", (8, 8), (10, 20, 30, 0))), (255, 255, 255)),
        (encoded(Image.new("RGBA", (8, 8), (0, 0, 0, 128))), (127, 127, 127)),
        (encoded(Image.new("LA", (8, 8), (9, 0))), (255, 255, 255)),
        (encoded(Image.new("RGB", (8, 8), (1, 2, 3)), transparency=(1, 2, 3)), (255, 255, 255)),
        (encoded(in_a_palette()), (10, 20, 30)),
        (encoded(in_a_palette(), "GIF", transparency=1), (255, 255, 255)),
        (encoded(in_a_palette(), "GIF", save_all=True, append_images=[Image.new("RGB", (8, 8), "red")]), (10, 20, 30)),
        (encoded(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", quality=100), (0, 255, 255)),
        (encoded(Image.new("I;16", (8, 8), 0x8040)), (128, 128, 128)),
        (encoded(Image.new("I;16B", (8, 8), 0x8040), "TIFF"), (128, 128, 128)),
        (encoded(Image.new("1", (8, 8), 1), "BMP"), (255, 255, 255)),
    ],
    ids=range(11),
)
def test_each_kind_of_colour_has_one_treatment(content, colour):
    assert checked_size(content) == (8, 8)
    assert (as_rgb(content).mode, as_rgb(content).getpixel((3, 3))) == ("RGB", colour)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "progressive", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_whatever_the_job_accepts_the_reader_can_decode(kind):
    whole = photo(0, kind="JPEG", progressive=True) if kind == "progressive" else photo(0, kind=kind)
    rng, refused = random.Random(0), 0
    for _ in range(150):
        damaged = bytearray(whole[: rng.choice((len(whole), rng.randrange(1, len(whole))))])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            size = checked_size(bytes(damaged))
        except BadImage:
            refused += 1
        else:
            assert as_rgb(bytes(damaged)).size == size
    assert refused > 50


def sizes(count, longest):
    rng = random.Random(0)
    drawn = (Size(*(int(longest ** rng.random()) + 1 for _ in "wh")) for _ in range(count))
    return [*drawn, *(Size(side, side + more) for side in (1, 33, 500) for more in (0, 1))]


@pytest.mark.parametrize(
    ("kind", "processor"),
    [
        (
            SmolVlm,
            transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 16}),
        ),
        (
            SmolVlm,
            transformers.SmolVLMImageProcessorPil(size={"longest_edge": 45}, max_image_size={"longest_edge": 14}),
        ),
        (
            SmolVlm,
            transformers.SmolVLMImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 16}),
        ),
        (Qwen3Vl, transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=500, max_pixels=9000)),
        (Gemma4, transformers.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70)),
    ],
    ids=range(5),
)
def test_a_family_counts_what_the_processor_gives_for_any_size(kind, processor):
    family = kind.of(Model(processor, {"image_seq_len": 3}, transformers.Gemma4Config()))
    for size in sizes(250, 600):
        try:
            found = processor([blank(size)], **({"return_row_col_info": True} if kind is SmolVlm else {}))
        except ValueError:
            with pytest.raises(ValueError, match="too narrow|times the other"):
                family.runs(size)
            continue
        if kind is SmolVlm:
            rows, columns = found["rows"][0][0], found["cols"][0][0]
            assert family.runs(size) == [3] * len(found["pixel_values"][0]), size
            assert family.spelled(size).count(f"<row_{rows}_col_{columns}>") == (rows > 0), size
        elif kind is Qwen3Vl:
            assert family.grid(size) == tuple(found["image_grid_thw"][0][1:] // 2), size
        else:
            assert family.runs(size) == list(found["num_soft_tokens_per_image"]), size

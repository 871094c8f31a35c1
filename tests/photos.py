"""Made-up images, and chats about them. Every test environment can import this."""

import io
import json
import random

import numpy as np
from PIL import Image

_WORDS = "the mill wheel turns grain into flour while river water runs under old stone".split()  # noqa: SIM905


def photo(seed, size=(64, 48), kind="PNG", **options):
    """Blotches of colour, so that turning it, or taking another, changes the pixels."""
    blotches = np.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype=np.uint8)
    return encoded(Image.fromarray(blotches).resize(size, Image.Resampling.BILINEAR), kind, **options)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def opened(content):
    return Image.open(io.BytesIO(content)).convert("RGB")


def write_photos(folder, count, seed=0):
    """Writes `0.png` and so on, of many shapes, and returns their names."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(seed)
    for number in range(count):
        size = rng.randrange(20, 130), rng.randrange(20, 130)
        (folder / f"{number}.png").write_bytes(photo(1000 * seed + number, size))
    return [f"{number}.png" for number in range(count)]


def image_chats(names, count, seed=0):
    """As TRL takes them. Images are anywhere in any user's turn, and every fourth chat has none."""
    rng, chats = random.Random(seed), []

    def words():
        return {"type": "text", "text": " ".join(rng.choices(_WORDS, k=rng.randrange(1, 7))) + f" {len(chats)}"}

    for number in range(count):
        messages, images = [], []
        for _ in range(rng.choice((1, 1, 2))):
            own = rng.choices(names, k=0 if number % 4 == 3 else rng.choice((0, 1, 1, 2) if images else (1, 1, 2)))
            parts = [words()]
            for _ in own:
                parts.insert(rng.choice((0, len(parts))), {"type": "image"})
            messages += [{"role": "user", "content": parts}, {"role": "assistant", "content": [words()]}]
            images += own
        chats.append({"messages": messages, "images": images})
    return chats


def write_chats(path, chats):
    path.write_text("".join(json.dumps(each) + "\n" for each in chats))
    return path

"""Draws coloured squares, and makes up chats about them."""

import random
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

_COLOURS = {"red": b"\xd0\x20\x20", "green": b"\x20\xa0\x40", "blue": b"\x20\x40\xd0", "yellow": b"\xf0\xd0\x20"}
_WHITE = b"\xff" * 3


def png(width: int, height: int, colour: bytes, left: int, side: int) -> bytes:
    """Returns a white picture with a square on its top edge."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    through, below = _WHITE * left + colour * side + _WHITE * (width - left - side), _WHITE * width
    lines = b"".join(b"\0" + (through if line < side else below) for line in range(height))
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines, 0)) + chunk(b"IEND", b"")


def chats(folder: Path, count: int) -> Iterator[dict[str, object]]:
    """Writes each chat's picture below the folder, unless it is there."""
    rng = random.Random(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        colour, is_left, side = rng.choice(list(_COLOURS)), rng.random() < 0.5, rng.randint(20, 40)
        name, width = f"pictures/{number}.png", 96 + number
        if not (folder / name).exists():
            (folder / name).write_bytes(png(width, 64, _COLOURS[colour], 0 if is_left else width - side, side))
        turns = ["<image>What colour is the square?", f"It is {colour}.", "Where is it?"]
        turns.append(f"On the {'left' if is_left else 'right'}.")
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
        yield {"messages": messages, "images": [name]}

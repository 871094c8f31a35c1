"""Writes the headline's table into docs/performance.md, and its chart beside that."""

import math
import platform
import re
from html import escape
from pathlib import Path

from benchmarks.measuring import Result, table
from shard_format.io.machine_limits import usable_cores, usable_memory

_WRITTEN = re.compile(r"(?<=<!-- make bench -->\n).*(?=<!-- end -->)", re.DOTALL)
_LETTER, _TENFOLD = 6.5, 150  # pixels: a letter of a wide font, and a factor of ten


def publish(results: list[Result], page: Path) -> None:
    written = f"{table(results)}\n\nMeasured on {_machine()}.\n"
    text, count = _WRITTEN.subn(lambda _: written, page.read_text())
    if count != 1:
        raise ValueError(f"{page} has lost the comments that mark its table.")
    page.write_text(text)
    page.with_suffix(".svg").write_text(chart(results))


def chart(results: list[Result]) -> str:
    """Draws the speed-ups, on a logarithmic scale."""
    shown = [result for result in results if result.unit == "×"]
    labels = [f"{result.work}, against {result.against}".replace("`", "") for result in shown]
    lengths = [round(math.log10(result.figure) * _TENFOLD) for result in shown]  # negative where the peer is faster
    edge = round(max(map(len, labels)) * _LETTER)
    one = edge + 10 - min(0, *lengths)
    parts = []
    for number, (result, label, length) in enumerate(zip(shown, labels, lengths, strict=True)):
        y = 14 + 26 * number
        colour = "#3b78b5" if length >= 0 else "#d9822b"
        parts += [
            f'<text x="{edge}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{one + min(0, length)}" y="{y}" width="{abs(length)}" height="19" fill="{colour}"/>',
            f'<text x="{one + max(0, length) + 6}" y="{y + 14}">{result.figure:.1f}×</text>',
        ]
    width, height = one + max(200, *lengths) + 60, 26 * len(shown) + 44
    parts.append(f'<text x="{one}" y="{height - 12}" fill="#5a6873">Times as fast, on a logarithmic scale</text>')
    frame = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>'
    return "\n".join([start, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{usable_cores()} cores ({model[1] if model else platform.machine()})"
    return f"{cores}, {usable_memory() / 2**30:.0f} GiB of memory and Python {platform.python_version()}"

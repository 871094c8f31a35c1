"""Writes the headline's table into docs/performance.md, and its chart beside that."""

import math
import platform
import re
from html import escape
from pathlib import Path

from benchmarks.measuring import Result, table
from shard_format.io.machine_limits import usable_cores, usable_memory

_WRITTEN = re.compile(r"(?<=<!-- make bench -->\n).*(?=<!-- end -->)", re.DOTALL)
_LEFT, _TENFOLD, _WIDTH = 470, 150, 900  # pixels: where the labels end, a factor of ten, and the whole picture
_ONE = _LEFT + _TENFOLD  # where a bar starts, as it may go either way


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
    parts = []
    for number, result in enumerate(shown):
        y, end = 14 + 26 * number, _ONE + math.log10(result.figure) * _TENFOLD
        label = escape(f"{result.work}, against {result.against}".replace("`", ""))
        colour = "#3b78b5" if result.figure >= 1 else "#d9822b"
        parts += [
            f'<text x="{_LEFT + _TENFOLD // 4}" y="{y + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{min(end, _ONE):.0f}" y="{y}" width="{abs(end - _ONE):.0f}" height="19" fill="{colour}"/>',
            f'<text x="{max(end, _ONE) + 6:.0f}" y="{y + 14}">{result.figure:.1f}×</text>',
        ]
    height = 26 * len(shown) + 44
    parts.append(f'<text x="{_ONE}" y="{height - 12}" fill="#5a6873">Times as fast, on a logarithmic scale</text>')
    frame = f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="12"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>'
    return "\n".join([start, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{usable_cores()} cores ({model[1] if model else platform.machine()})"
    return f"{cores}, {usable_memory() / 2**30:.0f} GiB of memory and Python {platform.python_version()}"

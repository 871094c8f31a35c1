"""The speed-ups as a bar chart."""

from html import escape

from benchmarks.measuring import Result

# All but MaxText's online tokenizing, whose bar would dwarf the rest.
PEERS = (
    "datatrove",
    "sentencepiece",
    "datasets",
    "decon",
    "Levanter",
    "Megatron",
    "MaxText, pre",
    "MaxText, Mega",
    "a script",
)
LEFT, LONGEST, WIDTH = 480, 300, 830  # pixels: where the bars start, the longest of them, and the whole picture


def chart(results: list[Result]) -> str:
    shown = [result for result in results if result.unit == "×" and result.against.startswith(PEERS)]
    scale = LONGEST / max(max(result.figure, result.target or 0) for result in shown)
    parts = []
    for number, result in enumerate(shown):
        y, end, mark = 14 + 26 * number, LEFT + result.figure * scale, LEFT + (result.target or 0) * scale
        label = escape(f"{result.work}, against {result.against}")
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{end - LEFT:.0f}" height="19" fill="#3b78b5"/>',
            f'<text x="{max(end, mark) + 6:.0f}" y="{y + 14}">{result.figure:.1f}×</text>',
        ]
        if result.target:
            parts.append(f'<path d="M{mark:.0f} {y - 2}v23" stroke="#d9822b" stroke-width="2"/>')
    height = 26 * len(shown) + 44
    parts.append(
        f'<text x="{LEFT}" y="{height - 12}" fill="#5a6873">Times as fast. The orange mark is the target.</text>'
    )
    frame = f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>'
    return "\n".join([start, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])

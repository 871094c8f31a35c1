"""The report. Its figures were counted during the job, so only the sample rows are read from shards."""

import json
from collections import defaultdict
from importlib.resources import files
from itertools import islice
from typing import Any

import jinja2

from reader.sources import Source
from reader.tracing import row_segments
from shard_format.snapshot import Snapshot
from tokenmill.summary import figures
from tokenmill.terminal import printable

_INPUTS_SHOWN = 25
_ROWS_SHOWN = 3
_SEGMENTS_SHOWN = 6  # of a row


def report_page(source: Source) -> str:
    assert source.stored is not None
    manifest = source.stored.manifest
    rows = sorted({source.rows * number // _ROWS_SHOWN for number in range(_ROWS_SHOWN)})
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(
        n="{:,}".format, percent="{:.2%}".format, shown=lambda text: printable(text.replace("\t", "    "))
    )
    return environment.from_string(files(__package__).joinpath("report.html.jinja").read_text("utf-8")).render(
        root=source.stored.root,
        f=figures(manifest),
        recipe=json.dumps(manifest.recipe, indent=2, ensure_ascii=False),
        over=manifest.tally.get("examples_over_length", 0),
        lost=manifest.tally.get("tokens_over_length", 0),
        all_tokens=manifest.tokens + manifest.tally.get("tokens_cut", 0),
        lengths=_histogram(manifest.group("lengths")),
        inputs=_totals_by_input(source.stored),
        samples={row: list(islice(row_segments(source, row), _SEGMENTS_SHOWN)) for row in rows},
    )


def _histogram(counts: dict[str, int]) -> list[dict[str, Any]]:
    tops = sorted(map(int, counts))
    edges = [1 << power for power in range(tops[0].bit_length() - 1, tops[-1].bit_length())]
    most = max(counts.values())
    return [{"top": top, "count": (n := counts.get(str(top), 0)), "height": round(100 * n / most, 1)} for top in edges]


def _totals_by_input(snapshot: Snapshot) -> list[tuple[str, int, int]]:
    """Name, records kept and tokens for the largest inputs, and then for all the others together."""
    totals: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    for row in snapshot.inputs:
        totals[row.piece.path][0] += row.records_kept
        totals[row.piece.path][1] += row.tokens
    ranked = sorted(((path, kept, tokens) for path, (kept, tokens) in totals.items()), key=lambda row: -row[2])
    rest = ranked[_INPUTS_SHOWN:]
    others = [(f"{len(rest):,} other inputs", sum(r[1] for r in rest), sum(r[2] for r in rest))] if rest else []
    return ranked[:_INPUTS_SHOWN] + others

"""The report. Its figures were counted during the job, so only its examples are read from shards."""

import json
from collections import Counter, defaultdict
from importlib.resources import files
from itertools import islice
from typing import Any

import jinja2
import numpy as np

from reader.sources import Source
from reader.tracing import row_segments
from shard_format.tally import Count, Group
from tokenmill.terminal import printable_lines
from tokenmill.views import drops as drops_view
from tokenmill.views import funnel
from tokenmill.views.segments import shown_runs
from tokenmill.views.summary import fates, figures, usage_lines

_ROWS_SHOWN = 3
_SEGMENTS_SHOWN = 6  # of a row


def report_page(source: Source, *, with_text: bool = False) -> str:
    """Returns the HTML of a dataset's report. Every text in it is escaped. Only `with_text` shows dropped ones."""
    snapshot = source.snapshot_on_disk()
    manifest = snapshot.manifest
    tally = manifest.counts
    numbers = np.unique(source.rows * np.arange(_ROWS_SHOWN if source.rows else 0) // _ROWS_SHOWN)
    sample_rows = source.numbering.stored_rows(numbers).tolist()
    drops = funnel.examples(snapshot)
    examples = defaultdict(list)
    for shown in drops_view.with_texts(drops, snapshot) if with_text else map(drops_view.Shown, drops):
        examples[shown.listed.drop.reason].append(shown)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(n="{:,}".format, percent="{:.2%}".format)
    environment.filters["shown"] = lambda text: printable_lines(text.replace("\t", "    ").split("\n"))
    return environment.from_string(files(__package__).joinpath("report.html.jinja").read_text("utf-8")).render(
        root=snapshot.root,
        f=figures(manifest),
        fates=fates(tally, manifest.funnel),
        usage=list(usage_lines(manifest.usage)),
        runs_of=lambda segment: shown_runs(segment.model, segment.tokens, segment.trained),
        holds_documents=manifest.layout.row_kind.holds_documents,
        recipe=json.dumps(manifest.recipe, indent=2, ensure_ascii=False),
        over=tally[Count.EXAMPLES_OVER_LENGTH],
        lost=tally[Count.TOKENS_OVER_LENGTH],
        all_tokens=tally[Count.TOKENS] + tally[Count.TOKENS_CUT],
        lengths=_histogram(tally.group(Group.LENGTHS)),
        steps=funnel.losses(snapshot),
        inputs=funnel.totals_by_input(snapshot),
        examples=dict(examples),
        evidence=drops_view.evidence,
        why=drops_view.why,
        record_name=drops_view.record_name,
        benchmarks=funnel.hits_by_benchmark(snapshot),
        samples={row: list(islice(row_segments(source, row), _SEGMENTS_SHOWN)) for row in sample_rows},
    )


def _histogram(counts: dict[str, int]) -> list[dict[str, Any]]:
    """Returns a bar for each power of two from the shortest length to the longest, with its height in per cent."""
    by_top = Counter({int(top): count for top, count in counts.items()})
    tallest = max(by_top.values())
    tops = (1 << power for power in range(min(by_top).bit_length() - 1, max(by_top).bit_length()))
    return [{"top": top, "count": by_top[top], "height": round(100 * by_top[top] / tallest, 1)} for top in tops]

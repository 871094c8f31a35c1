"""The report. Its figures were counted during the job, so only its examples are read from shards."""

import base64
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

import jinja2
import numpy as np

from reader.sources import Source
from reader.tracing import Segment, row_segments
from shard_format.snapshot import Snapshot
from shard_format.tally import Count, Group
from tokenmill.terminal import counted, in_bytes, printable_lines
from tokenmill.views import drops as drops_view
from tokenmill.views import funnel
from tokenmill.views.segments import BRACKETS, shown_runs
from tokenmill.views.summary import fates, figures
from tokenmill.views.usage import usage_lines

_ROWS_SHOWN = 3
_SEGMENTS_SHOWN = 6  # of a row
_IMAGES_SHOWN = 8  # of a segment
_THUMBNAIL = 192  # pixels
_DOCUMENTS_SHOWN = 6
_BYTES_SHOWN = 4000  # of each


def report_page(snapshot: Snapshot, *, with_text: bool = False) -> str:
    """Returns the HTML of a report. Every text in it is escaped. Only `with_text` shows dropped ones."""
    manifest = snapshot.manifest
    drops = funnel.examples(snapshot)
    examples = defaultdict(list)
    for shown in drops_view.with_texts(drops, snapshot) if with_text else map(drops_view.Shown, drops):
        examples[shown.listed.drop.reason].append(shown)
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(n="{:,}".format, percent="{:.2%}".format, size=in_bytes, short=_short)
    environment.filters["counted"] = counted
    environment.filters["shown"] = lambda text: printable_lines(text.replace("\t", "    ").split("\n"))
    template, own = ("corpus", _of_a_corpus) if manifest.layout.is_a_corpus else ("report", _of_a_dataset)
    return environment.get_template(f"{template}.html.jinja").render(
        root=snapshot.root,
        f=figures(manifest),
        fates=fates(manifest.counts, manifest.funnel),
        usage=list(usage_lines(manifest.usage)),
        recipe=json.dumps(manifest.recipe, indent=2, ensure_ascii=False),
        steps=funnel.losses(snapshot),
        inputs=funnel.totals_by_input(snapshot),
        examples=dict(examples),
        evidence=drops_view.evidence,
        why=drops_view.why,
        record_name=drops_view.record_name,
        benchmarks=funnel.hits_by_benchmark(snapshot),
        **own(snapshot),
    )


def _of_a_dataset(snapshot: Snapshot) -> dict[str, Any]:
    source, tally = Source.open(snapshot.root, snapshot.manifest.snapshot), snapshot.manifest.counts
    numbers = np.unique(source.rows * np.arange(_ROWS_SHOWN if source.rows else 0) // _ROWS_SHOWN)
    sample_rows = source.numbering.stored_rows(numbers).tolist()
    return {
        "runs_of": _runs_of,
        "thumbnails": _thumbnails,
        "holds_documents": source.layout.row_kind.holds_documents,
        "over": tally[Count.EXAMPLES_OVER_LENGTH],
        "lost": tally[Count.TOKENS_OVER_LENGTH],
        "all_tokens": tally[Count.TOKENS] + tally[Count.TOKENS_CUT],
        "lengths": _histogram(tally.group(Group.LENGTHS)),
        "samples": {row: list(islice(row_segments(source, row), _SEGMENTS_SHOWN)) for row in sample_rows},
    }


def _runs_of(segment: Segment) -> list[tuple[str, bool]]:
    """The data's own brackets are spelled out, so that they cannot pass for the marks of trained text."""
    runs = shown_runs(segment.model, segment.tokens, segment.trained, segment.layout)
    return [(text.translate(BRACKETS), is_trained) for text, is_trained in runs]


def _thumbnails(segment: Segment) -> Iterator[tuple[str, str]]:
    """Yields a few of its images as the model gets them, each in base64 and with its size."""
    for image, content in zip(segment.stored_images[:_IMAGES_SHOWN], segment.images, strict=False):
        from shard_format.images.decoding import thumbnail

        yield base64.b64encode(thumbnail(content, _THUMBNAIL)).decode(), f"{image.width}x{image.height}"


def _of_a_corpus(snapshot: Snapshot) -> dict[str, Any]:
    from tokenmill.views.distributions import Distributions

    facts = figures(snapshot.manifest)
    of_records, both, left = {each.name: each for each in funnel.losses(snapshot)}, [], facts["records_read"]
    for text in funnel.text_losses(snapshot, facts["text_bytes_read"]):
        records = of_records.get(text.name, funnel.Loss(text.name, 0, left))
        both.append((records, text))
        left = records.left
    return {"both_steps": both, "distributions": Distributions(snapshot), "samples": list(_documents(snapshot))}


def _documents(corpus: Snapshot) -> Iterator[tuple[str, str]]:
    """Yields a few from all over it, each with its source."""
    from beam_jobs.snapshots.search.lookup import StoredBlock

    shards = [number * len(corpus.index) // _DOCUMENTS_SHOWN for number in range(_DOCUMENTS_SHOWN)]
    for block, count in Counter(StoredBlock.of_shard(corpus, corpus, shard) for shard in shards).items():
        records = dict(block.records())
        for kept in block.kept(list(records)[:: max(1, len(records) // count)][:count]):
            (content,) = records[kept.place]
            text = content[:_BYTES_SHOWN].tobytes().decode(errors="ignore")
            yield drops_view.record_name(*kept.source), text + (" …" if len(content) > _BYTES_SHOWN else "")


def _histogram(counts: dict[str, int]) -> list[dict[str, Any]]:
    """Returns a bar for each power of two from the shortest length to the longest, with its height in per cent."""
    by_top = Counter({int(top): count for top, count in counts.items()})
    tallest = max(by_top.values())
    tops = (1 << power for power in range(min(by_top).bit_length() - 1, max(by_top).bit_length()))
    return [{"top": top, "count": by_top[top], "height": round(100 * by_top[top] / tallest, 1)} for top in tops]


def _short(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{round(number, 4):.3g}"

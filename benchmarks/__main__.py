"""`python -m benchmarks` runs the headline and publishes it. With names, it runs those benchmarks and prints them."""

import sys
import traceback
from collections.abc import Callable, Iterator

from benchmarks import (
    buckets,
    chats,
    crawl,
    curating,
    curation_accuracy,
    dedup_elements,
    deduplicating,
    efficiency,
    extraction,
    filters,
    growth,
    headline,
    images,
    lanes,
    leaks,
    levanter,
    limits,
    preparing,
    reading,
    scale,
    steering,
    trainers,
)
from benchmarks.measuring import ROOT, Result, median_of, table
from benchmarks.publishing import publish

Benchmark = Callable[[], Iterator[Result]]

# Each with its rounds. One is enough for a count, for a measure of growth, and where the two sides are far apart.
HEADLINE: dict[Benchmark, int] = {
    headline.prepare_text: 5,
    headline.bare_script: 5,
    headline.start_up: 9,
    headline.one_gzip_file: 3,
    headline.curate_text: 3,
    headline.from_a_crawl: 1,
    headline.prepare_chats: 3,
    headline.read_for_jax: 3,
    headline.read_for_pytorch: 1,
}
OTHERS: dict[Benchmark, int] = {
    preparing.formats: 3,
    preparing.tokenizers: 3,
    preparing.sentencepiece: 3,
    preparing.t5: 3,
    levanter.levanter: 3,
    efficiency.steady_state: 3,
    efficiency.one_file: 3,
    efficiency.scaling: 3,
    chats.long_chats: 3,
    curating.decontamination: 3,
    curating.curation_costs: 3,
    curating.web_curation: 3,
    deduplicating.dedup_growth: 1,
    deduplicating.dedup_shuffle: 1,
    deduplicating.dedup_append: 1,
    dedup_elements.dedup_elements: 1,
    filters.block_list: 1,
    filters.scores: 3,
    curation_accuracy.quality: 1,
    curation_accuracy.languages: 1,
    curation_accuracy.boilerplate: 1,
    curation_accuracy.recall: 1,
    crawl.crawl_memory: 1,
    extraction.extraction: 1,
    leaks.contamination: 1,
    leaks.near_copies: 1,
    reading.other_maxtext_inputs: 3,
    reading.reader_since_the_release: 3,
    reading.to_devices: 3,
    reading.trace: 3,
    trainers.exports: 3,
    images.images: 1,
    images.image_memory: 1,
    steering.reader_options: 3,
    steering.removal: 3,
    scale.many_shards: 3,
    buckets.buckets: 1,
    lanes.lane_downloads: 1,
    lanes.shuffle_quality: 1,
    lanes.restoring: 3,
    limits.limits: 1,
    growth.appends: 1,
    growth.planning: 1,
}


def measure(benchmark: Benchmark) -> list[Result]:
    """Runs a benchmark's rounds, and returns the median of each of its rows."""
    rounds = [list(benchmark()) for _ in range((HEADLINE | OTHERS)[benchmark])]
    return [median_of(row) for row in zip(*rounds, strict=True)]


def main(names: list[str]) -> None:
    known = {benchmark.__name__: benchmark for benchmark in HEADLINE | OTHERS}
    if not set(names) <= known.keys():
        sys.exit(f"The benchmarks are: {', '.join(known)}.")
    chosen = [known[name] for name in names] or list(HEADLINE)
    if HEADLINE.keys() & chosen:
        headline.warm_up()
    results, failed = [], []
    for benchmark in chosen:
        print(f"Running {benchmark.__name__}", file=sys.stderr, flush=True)
        try:
            results += measure(benchmark)
        except Exception:  # the others go on
            traceback.print_exc()
            failed.append(benchmark.__name__)
    print(table(results))
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")
    if not names:
        publish(results, ROOT / "docs/performance.md")


main(sys.argv[1:])

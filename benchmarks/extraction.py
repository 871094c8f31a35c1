"""How well each extractor finds the text of real articles.

The pages, their labels and the metric are those of Scrapinghub's article extraction benchmark (MIT), whose authors
labelled them: https://github.com/scrapinghub/article-extraction-benchmark. The public samples hold 88 of its pages.
"""

import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from beam_jobs import Recipe
from beam_jobs.settings.choices import PageExtractor
from beam_jobs.sources.discovery.listing import input_files
from beam_jobs.sources.formats.table import read_piece
from beam_jobs.tasks import task_for
from benchmarks.corpora import samples
from benchmarks.measuring import Result

PRECISION, RECALL = 0.8, 0.95
_WORDS_IN_A_RUN = 4


def _runs(text: str) -> Counter[tuple[str, ...]]:
    words = re.findall(r"\w+", text)
    size = min(_WORDS_IN_A_RUN, len(words))
    return Counter(zip(*(words[offset:] for offset in range(size)), strict=False))


def extracted(crawl: Path, extractor: str) -> dict[str, str]:
    """Returns each article's text as a job reads it, by its label's key."""
    recipe = Recipe(input=crawl / "articles", output="unused", max_target_length=8, extractor=extractor)
    reading = task_for(recipe).reading
    pages = ((file, page) for file in input_files(recipe) for _, page in read_piece(file, reading))
    return {file.name.partition(".")[0]: page.get("text", "") for file, page in pages}


def precision_and_recall(crawl: Path, texts: dict[str, str]) -> tuple[float, float]:
    """Each is a mean over the pages, of the share of runs of four words that the text and its label have in common."""
    labels = json.loads((crawl / "ground-truth.json").read_text())
    pairs = [(_runs(texts[key]), _runs(label["articleBody"])) for key, label in labels.items()]
    precision = mean((found & true).total() / found.total() for found, true in pairs if found)
    return precision, mean((found & true).total() / true.total() for found, true in pairs if true)


def extraction() -> Iterator[Result]:
    crawl = samples() / "crawl"
    for extractor in PageExtractor:
        extracted(crawl, extractor)  # which imports and compiles
        started = time.process_time()
        texts = extracted(crawl, extractor)
        detail = f"{len(texts)} pages; {len(texts) / (time.process_time() - started):.0f} pages a CPU second"
        precision, recall = precision_and_recall(crawl, texts)
        yield Result(f"{extractor}, precision", "labelled articles", 100 * precision, "%", detail)
        yield Result(f"{extractor}, recall", "labelled articles", 100 * recall, "%", detail)

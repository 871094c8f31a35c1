"""From WARC files to packed rows: the speed beside datatrove's FineWeb pipeline, and a worker's memory."""

import gzip
import random
import re
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from benchmarks.corpora import FILES, samples
from benchmarks.measuring import CORES, GPT2, WORK, Result, Run, fresh, prepare, slow_peer, tokenizer_json
from examples.sample_crawl import write_warc
from shard_format.manifest import load_manifest
from shard_format.tally import Count

PAGES = 7200
AS_FINEWEB = ("--language=en", "--quality=c4,gopher,repetition,fineweb", "--mask-pii", "--dedup=near")
_MARKUP_OR_WORD = re.compile(
    r"""<!--.*?-->|<(script|style)\b.*?</\1|<(?:"[^"]*"|'[^']*'|[^>])*+>|&\w+;|(?P<word>[a-z]{5,}|[^\W\x00-\u024f]+)""",
    re.IGNORECASE | re.DOTALL,
)


def crawl(pages: int) -> Path:
    """The real articles over and over, each time with other words. Each record is compressed by itself."""
    folder = WORK / f"crawl-{pages}"
    if not folder.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        draft, articles = Path(tempfile.mkdtemp(dir=WORK)), sorted((samples() / "crawl/articles").iterdir())
        for file in range(FILES):
            numbers = range(pages * file // FILES, pages * (file + 1) // FILES)
            made = ((f"https://example.org/{n}", _reworded(articles[n % len(articles)], n)) for n in numbers)
            write_warc(draft / f"part-{file}.warc.gz", made)
        draft.rename(folder)
    return folder


def _reworded(article: Path, seed: int) -> str:
    """Half of its longer words become others of the page: it keeps its markup and language, and is no duplicate."""
    rng, (between, words) = random.Random(seed), _taken_apart(article)
    chosen = [rng.choice(words) if rng.random() < 0.5 else word for word in words]
    return "".join(part + word for part, word in zip(between, [*chosen, ""], strict=True))


@cache
def _taken_apart(article: Path) -> tuple[list[str], list[str]]:
    html = gzip.decompress(article.read_bytes()).decode()
    words = [found for found in _MARKUP_OR_WORD.finditer(html) if found["word"]]
    starts, stops = [0, *(word.end() for word in words)], [*(word.start() for word in words), len(html)]
    return [html[start:stop] for start, stop in zip(starts, stops, strict=True)], [word[0] for word in words]


def _ours(pages: int, *flags: object) -> tuple[Run, Path]:
    return prepare(crawl(pages), GPT2, "--workers", CORES, *AS_FINEWEB, *flags)


def against_fineweb(extractor: str) -> Result:
    """The peer always has trafilatura. Its URL filter and language model need downloads, and are left out."""
    ours, dataset = _ours(PAGES, "--extractor", extractor)
    manifest = load_manifest(str(dataset))
    settings = (fresh("peer"), tokenizer_json(dataset), manifest.tokenizer.named_tokens["eos_token"], CORES)
    theirs = slow_peer("peers", "datatrove_fineweb", crawl(PAGES), *settings)
    kept = f"{manifest.counts[Count.RECORDS_KEPT]:,} and {theirs.json:,} kept"
    detail = f"{ours.seconds:.1f} s against {theirs.seconds:.0f} s; {kept}"
    work = f"{PAGES:,} pages from WARC to rows, with {extractor}"
    return Result(work, "datatrove's FineWeb pipeline", theirs.seconds / ours.seconds, "×", detail)


def crawl_memory() -> Iterator[Result]:
    """The block size is fixed, as the default one grows with a small corpus."""
    small, large = (_ours(pages, f"--block-bytes={1 << 20}")[0] for pages in (PAGES // 10, PAGES))
    detail = f"{large.worker_mb:,.0f} MB against {small.worker_mb:,.0f} MB"
    work, against = f"{PAGES:,} pages, a worker's memory", f"{PAGES // 10:,}"
    yield Result(work, against, large.worker_mb / small.worker_mb, "×", detail)

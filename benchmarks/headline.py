"""The figures that the README and docs/performance.md lead with. All are on web-like pages, or on real ones."""

import sys
from collections.abc import Iterator

from benchmarks import chats, corpora, crawl, curating, efficiency, preparing, reading, trainers
from benchmarks.measuring import CORES, GPT2, Result, prepare, run


def warm_up() -> None:
    """Fetches the tokenizers and compiles the loops, which a machine does only once."""
    prepare(crawl.crawl(crawl.PAGES // 10), GPT2, *crawl.AS_FINEWEB, "--decontaminate", corpora.gsm8k())
    prepare(corpora.chats(100), chats.SMOLLM, "--task", "sft")


def prepare_text() -> Iterator[Result]:
    yield preparing.against_datatrove("web pages", corpora.web_pages(), GPT2)


def bare_script() -> Iterator[Result]:
    start_up, _ = prepare(corpora.one_line(), GPT2)
    yield from preparing.against_a_script("web pages", corpora.web_pages(), start_up.seconds)


def start_up() -> Iterator[Result]:
    ours, _ = prepare(corpora.one_line(), GPT2)
    beam = run(sys.executable, "-c", "import apache_beam")
    detail = f"{ours.seconds:.2f} s against {beam.seconds:.2f} s"
    yield Result("A job of one line", "`import apache_beam`", ours.seconds / beam.seconds, "× its time", detail)


def one_gzip_file() -> Iterator[Result]:
    yield efficiency.shared_by_workers(corpora.in_one_gzip_file(corpora.web_pages(480_000)), CORES)


def curate_text() -> Iterator[Result]:
    yield curating.all_against_datatrove(corpora.web_pages(16_000))


def from_a_crawl() -> Iterator[Result]:
    yield crawl.against_fineweb("resiliparse")
    yield crawl.against_fineweb("trafilatura")


def prepare_chats() -> Iterator[Result]:
    yield chats.against_trl(corpora.chats(60_000))


def read_for_jax() -> Iterator[Result]:
    yield from reading.against_maxtext("ids", batch_sizes=(64, 8))


def read_for_pytorch() -> Iterator[Result]:
    yield from trainers.against_trl_and_megatron(corpora.web_pages(32_000))

"""The speed of curation: beside datatrove and decon, and beside a plain job."""

import json
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from benchmarks import corpora
from benchmarks.measuring import CORES, GPT2, Result, Run, fresh, prepare, run, slow_peer, tokenizer_json
from shard_format.manifest import load_manifest
from shard_format.reasons import StageName

_PLANTED = 200
_EVERY_RULE = "gopher,repetition,fineweb"


def _ours(corpus: Path, *flags: object) -> tuple[Run, Path]:
    return prepare(corpus, GPT2, "--workers", CORES, *flags)


def _dropped(dataset: Path) -> str:
    by_stage = load_manifest(str(dataset)).counts.dropped_by_stage()
    return ", ".join(f"{count:,} {stage}" for stage, count in by_stage.items()) or "none"


def all_against_datatrove(corpus: Path) -> Result:
    flags = ["--dedup=near", "--quality", _EVERY_RULE, "--decontaminate", corpora.gsm8k()]
    ours, dataset = _ours(corpus, *flags)
    eos = load_manifest(str(dataset)).tokenizer.named_tokens["eos_token"]
    settings = (fresh("peer"), tokenizer_json(dataset), eos, CORES, corpora.gsm8k())
    theirs = slow_peer("peers", "datatrove_curation", corpus, *settings)
    work = f"Filter, decontaminate, deduplicate and prepare {corpora.size(corpus) / 1e6:,.0f} MB"
    detail = f"{ours.seconds:.1f} s against {theirs.seconds:.0f} s"
    return Result(work, "datatrove", theirs.seconds / ours.seconds, "×", detail)


def decontamination() -> Iterator[Result]:
    """Our time is that of the whole job, with tokenizing and packing. decon only reports."""
    corpus = fresh("contaminated")
    corpus.mkdir()
    for file in corpora.large().iterdir():
        (corpus / file.name).hardlink_to(file)
    items = map(json.loads, corpora.gsm8k().read_text().splitlines()[:_PLANTED])
    with (corpus / "planted.jsonl").open("w") as file:
        for item, text in zip(items, corpora.texts(corpora.prose()), strict=False):
            planted = textwrap.fill(f"{item['question']} {item['answer']}", 60)
            print(json.dumps({"text": f"{text[:3000]}\n{planted}\n{text[3000:]}"}), file=file)
    ours, dataset = _ours(corpus, "--decontaminate", corpora.gsm8k())
    found = load_manifest(str(dataset)).counts.dropped_by_stage()[StageName.CONTAMINATED]
    theirs = slow_peer("decon", "decon_detect", corpus, corpora.gsm8k(), fresh("peer"), CORES)
    detail = (
        f"{ours.seconds:.1f} s against {theirs.seconds:.0f} s; {found} and {theirs.json} dropped, of {_PLANTED} planted"
    )
    yield Result("decontamination and prepare, 1 GB", "decon", theirs.seconds / ours.seconds, "×", detail)


def curation_costs() -> Iterator[Result]:
    corpus = corpora.scored()
    jobs = {
        "--dedup near": ["--dedup=near"],
        "--dedup exact": ["--dedup=exact"],
        "--where": ["--where", "score >= 1 AND meta.lang = 'en'"],
    }
    plain, _ = _ours(corpus)
    for name, flags in jobs.items():
        ours, dataset = _ours(corpus, *flags)
        detail = f"{ours.seconds:.1f} s against {plain.seconds:.1f} s; {ours.peak_mb:,.0f} MB a process"
        detail += f"; dropped {_dropped(dataset)}"
        yield Result(f"`{name}`, 1 GB, time", "a plain job", ours.seconds / plain.seconds, "×", detail)


def web_curation() -> Iterator[Result]:
    corpus, flags = corpora.web_pages(), ["--dedup=near", "--quality", _EVERY_RULE, "--decontaminate", corpora.gsm8k()]
    _ours(corpora.web_pages(100), *flags)  # so that the loops have been compiled
    plain, _ = _ours(corpus)
    ours, dataset = _ours(corpus, *flags)
    work = "all rules, near dedup and decontamination, web-like pages, time"
    detail = f"{ours.seconds:.1f} s against {plain.seconds:.1f} s; dropped {_dropped(dataset)}"
    yield Result(work, "a plain job", ours.seconds / plain.seconds, "×", detail)

    folder = fresh("corpus")
    curated = run(sys.executable, "-m", "tokenmill", "curate", "--input", corpus, "--output", folder, *flags)
    yield Result(
        "`curate` with the same flags, time",
        "that job",
        curated.seconds / ours.seconds,
        "×",
        f"{curated.seconds:.1f} s",
    )
    again, _ = _ours(folder, "--where", "words >= 100")
    detail = f"{again.seconds:.1f} s; the corpus takes {load_manifest(str(folder)).bytes / 1e6:.0f} MB"
    yield Result(
        "preparing that corpus at another threshold, time", "that job", again.seconds / ours.seconds, "×", detail
    )

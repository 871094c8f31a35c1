"""`tokenmill prepare` beside itself: with other workers, more input, the first release, and its engine alone."""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks import corpora
from benchmarks.measuring import CORES, GPT2, TOKENIZERS, Result, peer, prepare, release_code, tokenizer_json
from shard_format.manifest import load_manifest
from shard_format.tally import Count


def _steady_rate(dataset: Path, workers: int) -> float:
    """Blocks a second, from each worker's first receipt to the last receipt."""
    times = sorted(entry.stat().st_mtime for entry in os.scandir(dataset / "receipts"))
    return (len(times) - workers) / (times[-1] - times[workers - 1])


def steady_state() -> Iterator[Result]:
    large = corpora.large()
    start_up, _ = prepare(corpora.one_line(), GPT2, "--workers", 1)
    one, dataset = prepare(large, GPT2, "--workers", 1)
    one_rate = _steady_rate(dataset, 1)
    work = one.cpu_seconds - start_up.cpu_seconds
    engine = peer(None, "engine_alone", large, tokenizer_json(dataset)).json
    detail = f"{work:.1f} CPU s against {engine:.1f}"
    yield Result("prepare, steady state, CPU time", "gigatoken alone", work / engine, "×", 2, detail, True)

    two, dataset = prepare(large, GPT2, "--workers", 2)
    rate = _steady_rate(dataset, 2)
    detail = f"{rate:.1f} against {one_rate:.1f} blocks/s; {two.cpu_seconds:.1f} CPU s against {one.cpu_seconds:.1f}"
    yield Result("2 workers, steady state", "1 worker", rate / one_rate, "×", 1.8, detail)
    detail = f"{two.seconds:.1f} s against {one.seconds:.1f} s"
    yield Result("the same, whole process", "1 worker", one.seconds / two.seconds, "×", None, detail)


def one_file() -> Iterator[Result]:
    one, dataset = prepare(corpora.one_gzip_file(), GPT2, "--workers", 1)
    one_rate = _steady_rate(dataset, 1)
    digest = load_manifest(str(dataset)).digest
    two, dataset = prepare(corpora.one_gzip_file(), GPT2, "--workers", 2)
    assert load_manifest(str(dataset)).digest == digest
    detail = f"{two.seconds:.1f} s against {one.seconds:.1f} s; the same shards"
    yield Result("one gzip file of 1 GB, 2 workers", "1 worker", one.seconds / two.seconds, "×", 1.6, detail)
    rate = _steady_rate(dataset, 2)
    detail = f"{rate:.1f} against {one_rate:.1f} blocks/s"
    yield Result("the same, steady state", "1 worker", rate / one_rate, "×", None, detail)


def scaling() -> Iterator[Result]:
    small, _ = prepare(corpora.tenth(), GPT2, "--workers", 2)
    large, dataset = prepare(corpora.large(), GPT2, "--workers", 2)
    times, detail = large.seconds / small.seconds, f"{large.seconds:.1f} s against {small.seconds:.1f} s"
    yield Result("ten times the input, time", "a tenth of 1 GB", times, "×", 11, detail, True)
    peaks, detail = large.peak_mb / small.peak_mb, f"{large.peak_mb:,.0f} MB against {small.peak_mb:,.0f} MB"
    yield Result("ten times the input, peak memory", "a tenth of 1 GB", peaks, "×", 1.1, detail, True)
    yield _fill(dataset, "1 GB", 99.95)
    yield _fill(prepare(corpora.large(), GPT2, length=8192)[1], "1 GB", 99.95)
    yield _fill(prepare(corpora.prose(), GPT2)[1], "prose", 99.9)


def exactness() -> Iterator[Result]:
    """What routing risky texts and hashing the inputs cost."""
    release = release_code("0.1")
    qwen3, gemma3 = TOKENIZERS / "qwen3-tokenizer", TOKENIZERS / "tokenizer.gemma3"
    for name, tokenizer, corpus in (
        ("GPT-2", GPT2, corpora.large()),
        ("GPT-2", GPT2, corpora.prose()),
        ("Qwen3", qwen3, corpora.prose()),
        ("Gemma 3", gemma3, corpora.prose()),
    ):
        theirs, _ = prepare(corpus, tokenizer, "--workers", CORES, code=release)
        ours, dataset = prepare(corpus, tokenizer, "--workers", CORES)
        routed = load_manifest(str(dataset)).counts[Count.DOCUMENTS_TO_REFERENCE]
        detail = f"{ours.seconds:.1f} s against {theirs.seconds:.1f} s; the reference took {routed}"
        work = f"prepare, {name}, {corpora.size(corpus) / 1e6:,.0f} MB, time"
        yield Result(work, "tokenmill 0.1", ours.seconds / theirs.seconds, "×", 1.1, detail, True)


def _fill(dataset: Path, corpus: str, target: float) -> Result:
    manifest = load_manifest(str(dataset))
    length = manifest.layout.length
    detail = f"{manifest.rows:,} rows in {manifest.shards} shards"
    return Result(
        f"best-fit fill at {length}, {corpus}", "", 100 * manifest.tokens / manifest.rows / length, "%", target, detail
    )

"""`tokenmill prepare` beside itself: with other workers, more input, and its engine alone."""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks import corpora
from benchmarks.measuring import CORES, GPT2, Result, peer, prepare, tokenizer_json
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
    yield Result("prepare, steady state, CPU time", "gigatoken alone", work / engine, "×", detail)

    two, dataset = prepare(large, GPT2, "--workers", 2)
    rate = _steady_rate(dataset, 2)
    detail = f"{rate:.1f} against {one_rate:.1f} blocks/s; {two.cpu_seconds:.1f} CPU s against {one.cpu_seconds:.1f}"
    yield Result("2 workers, steady state", "1 worker", rate / one_rate, "×", detail)
    detail = f"{two.seconds:.1f} s against {one.seconds:.1f} s"
    yield Result("the same, whole process", "1 worker", one.seconds / two.seconds, "×", detail)


def shared_by_workers(corpus: Path, workers: int) -> Result:
    one, dataset = prepare(corpus, GPT2, "--workers", 1)
    digest = load_manifest(str(dataset)).digest
    several, dataset = prepare(corpus, GPT2, "--workers", workers)
    manifest = load_manifest(str(dataset))
    assert manifest.digest == digest
    work = f"One gzip file of {manifest.counts[Count.CONTENT_BYTES] / 1e9:.1f} GB of text, {workers} workers"
    detail = f"{several.seconds:.1f} s against {one.seconds:.1f} s"
    return Result(work, "1 worker", one.seconds / several.seconds, "×", detail)


def one_file() -> Iterator[Result]:
    yield shared_by_workers(corpora.in_one_gzip_file(corpora.large()), CORES)


def scaling() -> Iterator[Result]:
    small, _ = prepare(corpora.tenth(), GPT2, "--workers", 2)
    large, dataset = prepare(corpora.large(), GPT2, "--workers", 2)
    times, detail = large.seconds / small.seconds, f"{large.seconds:.1f} s against {small.seconds:.1f} s"
    yield Result("ten times the input, time", "a tenth of 1 GB", times, "×", detail)
    peaks, detail = large.peak_mb / small.peak_mb, f"{large.peak_mb:,.0f} MB against {small.peak_mb:,.0f} MB"
    yield Result("ten times the input, peak memory", "a tenth of 1 GB", peaks, "×", detail)
    yield _fill(dataset, "1 GB")
    yield _fill(prepare(corpora.large(), GPT2, length=8192)[1], "1 GB")
    yield _fill(prepare(corpora.prose(), GPT2)[1], "prose")


def _fill(dataset: Path, corpus: str) -> Result:
    manifest = load_manifest(str(dataset))
    length = manifest.layout.length
    detail = f"{manifest.rows:,} rows in {manifest.shards} shards"
    return Result(
        f"best-fit fill at {length}, {corpus}", "", 100 * manifest.tokens / manifest.rows / length, "%", detail
    )

"""The reader, beside MaxText's pipelines and itself."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from beam_jobs.sources.formats.tf_example import Example
from benchmarks import corpora
from benchmarks.measuring import GPT2, ROOT, Result, export, fresh, peer, prepare, release_code, run
from shard_format.tables.shards import write_array_record


def _as_text() -> Path:
    (folder := fresh("peer")).mkdir()

    def examples() -> Iterator[bytes]:
        for text in corpora.texts(corpora.web_pages()):
            example = Example()
            example.features.feature.add(key="text").value.bytes_list.value.append(text.encode())
            yield example.SerializeToString()

    write_array_record(folder / "text.array_record", examples())
    return folder / "text.array_record"


def our_rate(dataset: Path, destination: str, size: int, code: Path = ROOT) -> float:
    script = (ROOT / "benchmarks/peers/our_reader.py").read_text()
    return float(run(sys.executable, "-c", script, dataset, destination, size, code=code).json)


def against_maxtext(mode: str, batch_sizes: tuple[int, ...]) -> Iterator[Result]:
    """Both sides read the same documents, in batches of the same size."""
    _, dataset = prepare(corpora.web_pages(), GPT2)
    against, files_of = {
        "ids": ("MaxText, on token ids", lambda: export(dataset, "tfds")[1] / "*.array_record-*"),
        "text": ("MaxText, tokenizing as it reads", _as_text),
        "mmap": ("MaxText, on Megatron's files", lambda: export(dataset, "megatron")[1]),
    }[mode]
    files = files_of()
    for size in batch_sizes:
        ours = our_rate(dataset, "numpy", size)
        theirs = peer("maxtext", "maxtext_reader", mode, files, GPT2, size).json
        detail = f"{ours / 1e6:.0f}M against {theirs / 1e6:.1f}M tokens/s"
        yield Result(f"Read batches of {size}", against, ours / theirs, "×", detail)


def other_maxtext_inputs() -> Iterator[Result]:
    for mode in ("text", "mmap"):
        yield from against_maxtext(mode, (64,))


def reader_since_the_release() -> Iterator[Result]:
    release = release_code()
    _, dataset = prepare(corpora.web_pages(), GPT2, code=release)
    for size in (8, 64, 256):
        theirs, ours = (our_rate(dataset, "numpy", size, code=code) for code in (release, ROOT))
        detail = f"{ours / 1e6:.0f}M against {theirs / 1e6:.0f}M tokens/s"
        yield Result(f"Read batches of {size}", "the last release", ours / theirs, "×", detail)


def to_devices() -> Iterator[Result]:
    _, dataset = prepare(corpora.web_pages(), GPT2)
    on_devices, as_numpy = (our_rate(dataset, destination, 256) for destination in ("mesh", "numpy"))
    detail = f"{on_devices / 1e6:.0f}M against {as_numpy / 1e6:.0f}M tokens/s"
    yield Result("Read batches of 256 to 8 CPU devices", "to numpy", on_devices / as_numpy, "×", detail)
    _, dataset = prepare(corpora.web_pages(16_000), GPT2, length=256)
    waiting = re.search(r"([\d.]+)% of the time", run(sys.executable, "examples/train.py", dataset).output)
    yield Result("examples/train.py, waiting for data", "its whole step", float(waiting[1]), "%", "on the CPU")


def trace() -> Iterator[Result]:
    _, dataset = prepare(corpora.prose(), GPT2)
    seconds = peer(None, "our_trace", dataset).json
    for against, kind in (("reading that batch", "alone"), ("a batch of a running reader", "running")):
        detail = f"{seconds['trace'] * 1e3:.1f} ms against {seconds[kind] * 1e3:.1f} ms"
        yield Result("`trace` of a step, with no text, time", against, seconds["trace"] / seconds[kind], "×", detail)

"""The reader, beside MaxText's pipelines and bare ArrayRecord reads."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from beam_jobs.sources.formats.tf_example import Example
from benchmarks import corpora
from benchmarks.measuring import GPT2, Result, export, fresh, peer, prepare, run
from shard_format.tables.shards import write_array_record


def _as_text(folder: Path) -> Path:
    def examples() -> Iterator[bytes]:
        for text in corpora.texts(corpora.prose()):
            example = Example()
            example.features.feature.add(key="text").value.bytes_list.value.append(text.encode())
            yield example.SerializeToString()

    write_array_record(folder / "text.array_record", examples())
    return folder / "text.array_record"


def reader() -> Iterator[Result]:
    _, dataset = prepare(corpora.prose(), GPT2)
    (folder := fresh("peer")).mkdir()
    ours = peer(None, "our_reader", dataset).json
    for against, mode, files, target in (
        ("MaxText, pre-tokenized", "ids", export(dataset, "tfds")[1] / "*.array_record-*", 25),
        ("MaxText, tokenizing online", "text", _as_text(folder), None),
        ("MaxText, Megatron mmap", "mmap", export(dataset, "megatron")[1], None),
    ):
        setting, rate = peer("maxtext", "maxtext_reader", mode, files, GPT2).json
        detail = f"{ours['numpy'] / 1e6:.0f}M against {rate / 1e6:.1f}M tokens/s ({setting})"
        yield Result("reader, to numpy", against, ours["numpy"] / rate, "×", target, detail)
    detail = f"{2048e6 / ours['numpy']:.1f} against {2048e6 / ours['bare']:.1f} µs a row"
    yield Result("reader, to numpy, time", "bare ArrayRecord reads", ours["bare"] / ours["numpy"], "×", 2, detail, True)
    detail = f"{ours['mesh'] / 1e6:.0f}M tokens/s"
    yield Result("reader, to 8 CPU devices", "the reader to numpy", ours["mesh"] / ours["numpy"], "×", None, detail)
    _, dataset = prepare(corpora.prose(), GPT2, length=256)
    waiting = re.search(r"([\d.]+)% of the time", run(sys.executable, "examples/train.py", dataset).output)
    yield Result("examples/train.py, waiting for data", "its whole step", float(waiting[1]), "%", None, "on the CPU")


def trace() -> Iterator[Result]:
    _, dataset = prepare(corpora.prose(), GPT2)
    seconds = peer(None, "our_trace", dataset).json
    for against, kind in (("reading that batch", "alone"), ("a batch of a running reader", "running")):
        detail = f"{seconds['trace'] * 1e3:.1f} ms against {seconds[kind] * 1e3:.1f} ms"
        yield Result(
            "`trace` of a step, with no text, time", against, seconds["trace"] / seconds[kind], "×", 3, detail, True
        )

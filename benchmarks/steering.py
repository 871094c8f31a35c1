"""What the reader's options cost, and how a removal's time grows with the dataset."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import corpora
from benchmarks.measuring import GPT2, Result, peer, prepare, run


def reader_options() -> Iterator[Result]:
    _, dataset = prepare(corpora.web_pages(), GPT2)
    seconds = peer(None, "our_steering", dataset).json
    plain = seconds.pop("plain")
    for option, own in seconds.items():
        detail = f"{own:.2f} s an epoch against {plain:.2f} s"
        yield Result(f"reader, `{option}`, time", "no option", own / plain, "×", detail)


def removal() -> Iterator[Result]:
    """Removes a record from each of nine rows."""
    seconds = []
    for corpus in (corpora.tenth(), corpora.large()):
        _, dataset = prepare(corpus, GPT2, f"--block-bytes={16 << 20}")
        seconds.append(median(_seconds_to_remove(dataset, row) for row in range(0, 9000, 1000)))
    small, large = seconds
    yield Result(
        "removing a record of 1 GB, time", "a tenth", large / small, "×", f"{large:.2f} s against {small:.2f} s"
    )


def _seconds_to_remove(dataset: Path, row: int) -> float:
    command = (sys.executable, "-m", "tokenmill")
    (segment, *_) = json.loads(run(*command, "inspect", dataset, f"--row={row}", "--json").output)
    return run(*command, "remove", dataset, f"--record={segment['file']}:{segment['record']}").seconds

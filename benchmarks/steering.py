"""What the reader's options cost, and how a removal's time grows with the dataset."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import corpora
from benchmarks.measuring import GPT2, ROOT, Result, prepare, release_code, run

_SCRIPT = (ROOT / "benchmarks/peers/our_steering.py").read_text()


def reader_options() -> Iterator[Result]:
    _, dataset = prepare(corpora.prose(), GPT2)
    released = run(sys.executable, "-c", _SCRIPT, dataset, code=release_code("0.1")).json["plain"]
    ours = run(sys.executable, "-c", _SCRIPT, dataset, "options").json
    for work, seconds, against, other_seconds, target in (
        ("no option", ours["plain"], "tokenmill 0.1", released, 1.1),
        ("`with_source_ids`", ours["source ids"], "no option", ours["plain"], 1.1),
        ("`split_rows(512)`", ours["split"], "no option", ours["plain"], None),
    ):
        detail = f"{seconds:.2f} s an epoch against {other_seconds:.2f} s"
        yield Result(f"reader, {work}, time", against, seconds / other_seconds, "×", target, detail, True)


def removal() -> Iterator[Result]:
    """Each side prepares its own dataset, and removes a record from each of nine rows."""
    seconds = []
    for corpus, code in ((corpora.tenth(), ROOT), (corpora.large(), ROOT), (corpora.large(), release_code("0.2"))):
        _, dataset = prepare(corpus, GPT2, f"--block-bytes={16 << 20}", code=code)
        seconds.append(median(_seconds_to_remove(dataset, row, code) for row in range(0, 9000, 1000)))
    small, large, released = seconds
    for against, other, target in (("a tenth", small, 2), ("tokenmill 0.2", released, 1)):
        detail = f"{large:.2f} s against {other:.2f} s"
        yield Result("removing a record of 1 GB, time", against, large / other, "×", target, detail, True)


def _seconds_to_remove(dataset: Path, row: int, code: Path) -> float:
    command = (sys.executable, "-m", "tokenmill")
    (segment, *_) = json.loads(run(*command, "inspect", dataset, f"--row={row}", "--json", code=code).output)
    return run(*command, "remove", dataset, f"--record={segment['file']}:{segment['record']}", code=code).seconds

"""Extreme inputs, each against a tenth of itself. Linear time is a ratio of at most about 10."""

import gzip
import json
import random
import string
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from benchmarks import corpora
from benchmarks.measuring import GPT2, Result, fresh, prepare


def _one_document(folder: Path, tenths: int) -> None:
    text = "\n".join(corpora.texts(corpora.tenth()))[: 5_000_000 * tenths]
    (folder / "a.jsonl").write_text(json.dumps({"text": text}))


def _no_white_space(folder: Path, tenths: int) -> None:
    (folder / "a.txt").write_text("".join(random.Random(0).choices(string.ascii_lowercase, k=1_000_000 * tenths)))


def _gzip(folder: Path, tenths: int) -> None:
    """The text repeats, so this shows time and memory against size, and is no measure of speed."""
    member = gzip.compress(b"".join(file.read_bytes() for file in sorted(corpora.tenth().iterdir())), 1)
    (folder / "a.jsonl.gz").write_bytes(member * 5 * tenths)


def _tiny_files(folder: Path, tenths: int) -> None:
    for number, text in enumerate(islice(corpora.texts(corpora.prose()), 10_000 * tenths)):
        (folder / f"{number}.txt").write_text(text[:200])


def _short_lines(folder: Path, tenths: int) -> None:
    lines = (line for text in corpora.texts(corpora.large()) for line in text.split("\n") if line)
    with (folder / "a.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": line}) + "\n" for line in islice(lines, 1_000_000 * tenths))


CASES: dict[str, Callable[[Path, int], None]] = {
    "a 50 MB document": _one_document,
    "10 MB with no white space": _no_white_space,
    "a gzip file of 5 GB of text": _gzip,
    "100,000 tiny files": _tiny_files,
    "10 million one-line documents": _short_lines,
}


def limits() -> Iterator[Result]:
    for name, write in CASES.items():
        runs = []
        for tenths in (1, 10):
            (folder := fresh("extreme")).mkdir()
            write(folder, tenths)
            runs.append(prepare(folder, GPT2)[0])
        small, large = runs
        detail = ", against ".join(f"{run.seconds:.1f} s and {run.peak_mb:,.0f} MB" for run in (large, small))
        yield Result(f"{name}, time", "a tenth of it", large.seconds / small.seconds, "×", detail)
    (folder := fresh("extreme")).mkdir()
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(b"a" * (1 << 26)) * 1500)
    refusal, start_up = prepare(folder, GPT2, status=1)[0], prepare(corpora.one_line(), GPT2)[0]
    ratio, detail = refusal.seconds / start_up.seconds, f"{refusal.seconds:.1f} s and {refusal.peak_mb:,.0f} MB"
    yield Result("refusing a gzip file of one 100 GB line, time", "a one-line job", ratio, "×", detail)

"""A dataset after 1,000 appends against itself after 100, and the memory that planning and committing take."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from beam_jobs import Recipe, launch, prepare
from beam_jobs.plan.work import plan_work
from beam_jobs.snapshots.clean import clean
from beam_jobs.steps import Steps
from benchmarks.measuring import GPT2, ROOT, Result, Run, fresh, run
from reader import GrainPipelineBuilder
from shard_format.io import stored_json
from shard_format.manifest import load_manifest

SMALL_TOKENIZER = ROOT / "tests/golden/writer-1/tokenizer"  # it loads at once, so it hides no growth
APPENDS = 1000
FILES_A_NIGHT = 10
FILES = 1_000_000
SHARDS = 250_000


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _append(raw: Path, dataset: Path, night: int, *, lists_all: bool) -> float:
    folder = raw / f"{night:04}"
    folder.mkdir(parents=True)
    for number in range(FILES_A_NIGHT):
        (folder / f"{number}.txt").write_text(f"File {number} of night {night}.")
    settings = {"tokenizer": SMALL_TOKENIZER, "max_target_length": 32, "engine": "reference", "append": True}
    return _seconds(lambda: prepare(Recipe(input=raw if lists_all else folder, output=dataset, **settings)))


def _state_bytes(dataset: Path, snapshots: int) -> int:
    """The state of a reader that has moved to each snapshot in turn, all within one epoch."""
    batches = iter(GrainPipelineBuilder(dataset, snapshot=1).shuffle(0).repeat(None).batch(1).build())
    for snapshot in range(2, snapshots + 1):
        next(batches)
        batches.move_to_snapshot(snapshot)
    return len(json.dumps(batches.get_state()))


def _costs(raw: Path, dataset: Path, nights: range) -> dict[str, tuple[float, str]]:
    """Appends these nights. Only the last five, which are timed, list the whole corpus as a nightly job does."""
    times = [_append(raw, dataset, night, lists_all=night in nights[-5:]) for night in nights]
    files = [file for file in dataset.rglob("*") if file.is_file() and file.parent.name != "shards"]
    return {
        "storage but for shards": (sum(file.stat().st_size for file in files) / 1e6, "MB"),
        "an append": (sorted(times[-5:])[2], "s"),
        "clean": (min(_seconds(lambda: clean(str(dataset), 3600)) for _ in range(3)), "s"),
        "a reader's state": (_state_bytes(dataset, nights.stop) / 1e3, "KB"),
    }


def appends() -> Iterator[Result]:
    raw, dataset = fresh("nightly-raw"), fresh("nightly")
    early = _costs(raw, dataset, range(APPENDS // 10))
    late = _costs(raw, dataset, range(APPENDS // 10, APPENDS))
    for name, (cost, unit) in late.items():
        detail = f"{cost:.2f} {unit} against {early[name][0]:.2f} {unit}"
        yield Result(f"after 1,000 appends, {name}", "after 100", cost / early[name][0], "×", detail)
    yield Result("the same state", "", late["a reader's state"][0], " KB", "after 999 moves in one epoch")


def _prepare(source: Path, dataset: Path, *flags: object) -> Run:
    """With one worker, the launch, the plan, the work and the commit are all in the process that is measured."""
    settings = ("--input", source, "--output", dataset, "--tokenizer", GPT2, "--max-target-length", 2048)
    return run(sys.executable, "-m", "tokenmill", "prepare", *settings, "--workers", 1, *flags)


def _memory(work: str, measured: Run) -> Result:
    return Result(f"{work}, peak memory", "", measured.peak_mb, " MB", f"in one process, in {measured.seconds:.0f} s")


def _many_files() -> Iterator[Result]:
    raw, dataset = fresh("tiny-files"), fresh("of-tiny-files")
    for number in range(FILES):
        folder = raw / f"crawl-{number // 1000:04}"
        if number % 1000 == 0:
            folder.mkdir(parents=True)
        (folder / f"document-{number:07}.txt").write_text(f"Document {number}.")
    yield _memory("preparing 1,000,000 files", _prepare(raw, dataset))
    (raw / "new.txt").write_text("Document 0, new.")
    yield _memory("appending one more to those", _prepare(raw, dataset, "--append"))
    assert load_manifest(str(dataset)).tally["records_kept"] == FILES + 1
    fresh("tiny-files")


def _many_shards() -> Result:
    """Finishes a run that died before its commit. Its receipts are copies of one, and its shards are sparse files."""
    line = json.dumps({"text": "A line that is a unit of its own."}) + "\n"
    source, dataset = fresh("lines") / "a.jsonl", fresh("of-many-shards")
    source.parent.mkdir()
    source.write_text(line * SHARDS)
    job = launch(Recipe(input=source, output=dataset, tokenizer=GPT2, max_target_length=2048, block_bytes=len(line)))
    steps = Steps(job)
    work, _ = plan_work(job, steps.reading_of)
    real = steps.write(steps.pack(steps.tokenize(next(steps.read(work[0].unit())))))
    for each in work[1:]:
        key = each.unit().key
        shard = replace(real.shard, path=real.shard.path.replace(real.unit, key))
        (dataset / shard.path).touch()
        os.truncate(dataset / shard.path, shard.bytes)
        (dataset / f"receipts/{key}-00000.json").write_bytes(stored_json.encode(replace(real, unit=key, shard=shard)))
    measured = _prepare(source, dataset, "--block-bytes", len(line))
    assert load_manifest(str(dataset)).shards == SHARDS
    fresh("of-many-shards")
    return _memory("planning and committing 250,000 shards", measured)


def planning() -> Iterator[Result]:
    yield _many_shards()
    yield from _many_files()

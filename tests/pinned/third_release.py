"""The datasets and reader states of the third release, as `tests/golden/writer-3` stores them.

There is a dataset for each feature of format 3, and a state for each of reader states 3 and 4. A dataset's inputs are
stored by the day on which they came: `1`, `2`, and `later` for the append that the tests make.
`tests/pinned/record_third_release.py` made them all.
"""

import hashlib
import json
from contextlib import contextmanager

import fsspec
import pyarrow.parquet as pq

from reader import GrainPipelineBuilder
from tests.fixtures import ROOT, take
from tests.pinned.cases import GOLDEN as FIRST_RELEASE
from tests.pinned.format_2 import as_lists, command

GOLDEN = ROOT / "tests/golden/writer-3"
DATASETS = GOLDEN / "datasets"
HOME = "memory://writer-3"  # so that no stored path is one machine's
_ROWS = [f"--tokenizer={HOME}/tokenizer", "--max-target-length=128", "--id-column=id"]
_HOLDOUT = "--holdout-fraction=0.3"
_PAGE_RULES = ["--quality=gopher", "--mask-pii", "--where=words < 100", "--sample-fraction=0.99"]
FLAGS = {
    "images": [*_ROWS, f"--tokenizer={HOME}/model", "--task=sft", "--dedup=exact", "--max-images-per-row=3"],
    "chats": [*_ROWS, "--task=sft", "--dedup=near", "--keep-columns=reward", _HOLDOUT],
    "pairs": [*_ROWS, "--task=dpo"],
    "prompts": [*_ROWS, "--task=prompts"],
    "token_ids": [*_ROWS, "--columns=ids"],
    "code": [*_ROWS, "--id-column=path"],
    "archive": [*_ROWS, f"--input={HOME}/inputs/archive/b.zip"],
    "pages": [*_ROWS, "--id-column=url", *_PAGE_RULES],
    "corpus": ["--task=corpus", "--id-column=id", "--dedup=near", "--partition-by=grade"],
    "from_corpus": [*_ROWS, "--where=grade = 2"],
    "purged": [*_ROWS, "--dedup=near"],
    "against": [*_ROWS, f"--dedup-against={HOME}/datasets/purged", f"--exclude-removed={HOME}/datasets/purged"],
    "corrected": [*_ROWS, "--dedup=exact", "--replace-changed", _HOLDOUT],
    "orphaned": [*_ROWS, "--dedup=exact", "--replace-changed"],
}
MADE_FROM = {"from_corpus": "corpus", "against": "purged"}


class _Stamp(float):
    """fsspec's memory gives a file's time as a number in a listing, and otherwise as it is. This makes them agree."""

    def timestamp(self):
        return self


def put(folder, name):
    """Copies files into memory, with a time stamp that is the same on every machine. An empty one deletes its name."""
    memory = fsspec.filesystem("memory")
    for file in filter(lambda each: each.is_file(), folder.rglob("*")):
        path = f"/writer-3/{name}/{file.relative_to(folder)}"
        if content := file.read_bytes():
            memory.pipe_file(path, content)
            memory.store[path].created = _Stamp(1)
        else:
            memory.rm(path)


def add_day(name, day):
    if name == "from_corpus" and day == "later":
        add_day("corpus", day)
        command(*nightly("corpus", f"{HOME}/datasets/corpus"))
    put(GOLDEN / "inputs" / name / day, f"inputs/{name}")


@contextmanager
def raw_files(name, days="12"):
    """All that a dataset was made from, as it was after those days."""
    put(FIRST_RELEASE / "tokenizer", "tokenizer")
    put(GOLDEN / "model", "model")
    if name in MADE_FROM:
        put(DATASETS / MADE_FROM[name], f"datasets/{MADE_FROM[name]}")
    for day in days:
        add_day(name, day)
        if name in MADE_FROM:
            add_day(MADE_FROM[name], day)
    try:
        yield
    finally:
        fsspec.filesystem("memory").rm(HOME, recursive=True)


def nightly(name, output):
    """The command that made a dataset, and that appends to it."""
    source = "datasets/corpus" if name == "from_corpus" else f"inputs/{name}"
    pattern = "/*.jsonl" if name in ("images", "archive") else ""
    return ["prepare", f"--input={HOME}/{source}{pattern}", f"--output={output}", "--append", *FLAGS[name]]


def contents(path):
    """A corpus's documents as another program finds them, or every segment of each split in the order of the rows."""
    if (path / "data").exists():
        files, columns = sorted(path.glob("data/*/*")), ["id", "text", "grade", "words", "other_columns"]
        tables = {file: pq.ParquetFile(file).read(columns) for file in files}
        return {"": [row | {"folder": file.parent.name} for file in files for row in tables[file].to_pylist()]}
    found = {}
    for split in ("", "holdout") if (path / "holdout").exists() else ("",):
        traced = GrainPipelineBuilder(path / split).batch(1000, drop_remainder=False).trace(0)
        found[split] = list(map(_described, traced))
    return found


def _described(segment):
    plain = {key: getattr(segment, key) for key in ("id", "file", "record", "row", "offset", "role", "columns")}
    arrays = {key: getattr(segment, key).astype(int).tolist() for key in ("tokens", "trained", "completion")}
    return plain | arrays | {"images": [hashlib.sha256(image).hexdigest() for image in segment.images]}


def reader_of(path, **shuffle):
    return GrainPipelineBuilder(path).shuffle(seed=5, **shuffle).repeat(None)


def _mixture(first, second, **shuffle):
    return GrainPipelineBuilder.mix({DATASETS / first: 2, DATASETS / second: 1}).shuffle(seed=5, **shuffle).shift()


def _lanes():
    return reader_of(DATASETS / "purged", lanes=2, window=4)


# For each state, its run's settings: those that it began with, and any that it was resumed with.
STATES = {
    "emptied": lambda: [reader_of(DATASETS / "corrected").batch(2)],
    "emptied_mixture": lambda: [_mixture("corrected", "purged").batch(3)],
    "moved": lambda: [
        GrainPipelineBuilder(DATASETS / "corrected", 1).shuffle(seed=5).repeat(None).batch(2),
        reader_of(DATASETS / "corrected").batch(2),
    ],
    "lanes": lambda: [_lanes().batch(8, microbatches=2)],
    "lanes_resized": lambda: [_lanes().batch(2), _lanes().batch(4)],
    "lanes_split": lambda: [_lanes().split_rows(32).batch(6), _lanes().split_rows(16).batch(4)],
    "lanes_emptied_mixture": lambda: [_mixture("corrected", "purged", lanes=2).batch(4)],
}


def next_batches(batches):
    """Pixels are left out, as they are Pillow's and the processor's."""
    without_pixels = ({key: batch[key] for key in batch if key != "pixel_values"} for batch in take(batches, 3))
    return {"step": batches.step, "batches": list(map(as_lists, without_pixels))}


def resumed(builder, state):
    batches = iter(builder.build())
    batches.set_state(state)
    return next_batches(batches)


def expected(name):
    return json.loads((GOLDEN / f"expected/{name}.json").read_text())

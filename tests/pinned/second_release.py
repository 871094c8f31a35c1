"""Datasets that the second release made with its working files, as `tests/golden/writer-2` stores them.

`python -m tests.pinned.second_release` recorded them, with that release's code. It never writes one again.
"""

import datetime
import json
import random
from contextlib import contextmanager

import fsspec

from reader import GrainPipelineBuilder
from tests.curation.helpers import prose
from tests.fixtures import ROOT, chat, take
from tests.pinned.cases import GOLDEN as FIRST_RELEASE
from tests.pinned.format_2 import as_lists, command

RELEASE = "2a01707ba437d386c133ec74357fca7a0f46a733"
GOLDEN = ROOT / "tests/golden/writer-2"
HOME = "memory://writer-2"  # so that no stored path is one machine's
_CURATION = ["--dedup=near", "--quality=gopher", "--where=mail <> 'zebulon@example.org'", "--max-bad-records=5"]
FLAGS = {
    "curated": [*_CURATION, "--holdout-fraction=0.3", "--id-column=id", f"--decontaminate={HOME}/inputs/quiz.jsonl"],
    "kept_columns": ["--task=sft", "--keep-columns=reward,tags", "--dedup=exact", "--holdout-fraction=0.3"],
    "pairs": ["--task=dpo", "--id-column=id", "--holdout-fraction=0.3", "--keep-columns=margin"],
    "plain": ["--id-column=id", "--holdout-fraction=0.3"],
    "corrected": ["--id-column=id", "--dedup=exact", "--replace-changed"],
}
REMOVED = {"curated": ["--id=p1"], "pairs": ["--id=2", "--id=3"], "plain": ["--id=p2"]}


def page(number, text=None, **others):
    return {"id": f"p{number}", "text": text or prose(number, 56), "mail": "desk@example.org"} | others


def _inputs():
    """Each dataset's first files, and `later.jsonl`, which is for an append."""
    rng = random.Random(0)
    odd = [page(20, prose(0, 56)), page(21, prose(1, 56) + " Yes."), page(22, "Zebulon is too short.")]
    odd += [page(23, mail="zebulon@example.org"), page(24, 7), page(25, f"{prose(90, 16)} {prose(25, 56)}")]
    chats = [chat(prose(n, 8)[:20], prose(n, 8)[20:]) | {"reward": n / 4, "tags": [n]} for n in range(16)]
    pairs = [
        {"id": n, "prompt": prose(n, 8)[:25], "chosen": " the mill", "rejected": " a stone", "margin": rng.random()}
        for n in range(20)
    ]
    return {
        "quiz.jsonl": [{"question": prose(90, 16)}],
        "curated/a.jsonl": [*map(page, range(10)), *odd],
        "curated/later.jsonl": [page(30, prose(2, 56) + " No."), page(31, prose(1, 56)), *map(page, range(32, 38))],
        "kept_columns/a.jsonl": [*chats[:10], chats[0]],
        "kept_columns/later.jsonl": chats[8:],
        "pairs/a.jsonl": pairs[:12],
        "pairs/later.jsonl": [*pairs[12:], pairs[2]],
        "plain/a.jsonl": [*map(page, range(8)), page(8, prose(0, 56))],
        "plain/later.jsonl": list(map(page, range(40, 46))),
        "corrected/a.jsonl": list(map(page, range(4))),
        "corrected/a.jsonl.corrected": [page(0), page(9)],
        "corrected/b.jsonl": [page(10, prose(0, 56)), page(11, prose(1, 56)), page(12)],
        "corrected/later.jsonl": [page(13)],
    }


def put(name, content):
    """Writes an input, with a time stamp that is the same on every machine."""
    memory = fsspec.filesystem("memory")
    memory.pipe_file(f"{HOME}/inputs/{name}", content)
    memory.store[f"/writer-2/inputs/{name}"].created = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)


def stored(name):
    return (GOLDEN / "inputs" / name).read_bytes()


@contextmanager
def raw_files(*, corrected=True):
    """The inputs as they were when the stored datasets were last changed."""
    memory = fsspec.filesystem("memory")
    memory.put(str(FIRST_RELEASE / "tokenizer"), f"{HOME}/tokenizer", recursive=True)
    for file in (GOLDEN / "inputs").rglob("[abq]*.jsonl"):
        put(name := str(file.relative_to(GOLDEN / "inputs")), stored(name))
    if corrected:
        put("corrected/a.jsonl", stored("corrected/a.jsonl.corrected"))
    try:
        yield
    finally:
        memory.rm(HOME, recursive=True)


def nightly(name, output):
    """The command that made a dataset, and that appends to it."""
    files = fsspec.filesystem("memory").find(f"{HOME}/inputs/{name}")
    settings = [f"--input=memory:/{file}" for file in files] + [f"--output={output}", f"--tokenizer={HOME}/tokenizer"]
    return ["prepare", *settings, "--max-target-length=128", "--block-bytes=2500", "--append", *FLAGS[name]]


def add_later_file(name):
    put(f"{name}/later.jsonl", stored(f"{name}/later.jsonl"))


def reader_of(path):
    return iter(GrainPipelineBuilder(path).shuffle(seed=5, window=2).repeat(None).batch(2).build())


def segments_in(path):
    """Every segment of each split, in the order of the rows."""
    found = {}
    for split in ("", "holdout") if (path / "holdout").exists() else ("",):
        traced = GrainPipelineBuilder(path / split).batch(1000, drop_remainder=False).trace(0)
        found[split] = [[s.file, s.record, s.id, s.offset, s.text, s.trained.sum().item(), s.columns] for s in traced]
    return found


def resumed(path, state):
    batches = reader_of(path)
    batches.set_state(state)
    return [as_lists(batch) for batch in take(batches, 3)]


def _copy_out(name, folder):
    memory = fsspec.filesystem("memory")
    for path in memory.find(f"{HOME}/{name}"):
        (file := folder / path.removeprefix(f"/writer-2/{name}/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(memory.cat_file(path))
    return folder


def _record(name, scratch):
    output = f"{HOME}/{name}"
    with raw_files(corrected=False):
        command(*nightly(name, output))
        if name in REMOVED:
            command("remove", output, *REMOVED[name])
        if name == "corrected":
            put("corrected/a.jsonl", stored("corrected/a.jsonl.corrected"))
            command(*nightly(name, output))
        dataset = _copy_out(name, GOLDEN / "datasets" / name)
        take(batches := reader_of(dataset), 3)
        state = batches.get_state()
        add_later_file(name)
        command(*nightly(name, output))
        appended = segments_in(_copy_out(name, scratch / name))
    return {"segments": segments_in(dataset), "state": state, "resumed": resumed(dataset, state), "appended": appended}


if __name__ == "__main__":
    import pathlib
    import tempfile

    GOLDEN.mkdir()
    for name, records in _inputs().items():
        (GOLDEN / "inputs" / name).parent.mkdir(parents=True, exist_ok=True)
        (GOLDEN / "inputs" / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    with tempfile.TemporaryDirectory() as scratch:
        expected = {name: _record(name, pathlib.Path(scratch)) for name in FLAGS}
    (GOLDEN / "expected.json").write_text(json.dumps(expected))

"""Workers take turns at a file that cannot be cut, and make the rows that one worker would."""

import gzip
import random
import shutil
from dataclasses import replace
from pathlib import Path

import apache_beam as beam
import pytest

from beam_jobs import PlanInputs, Prepare, Recipe, launch
from beam_jobs.dofns.preparing import METRICS_NAMESPACE
from beam_jobs.sources.formats import json_records
from beam_jobs.steps import Steps
from tests import eager_runner
from tests.fixtures import documents, summary, texts, write_jsonl

DOCUMENTS = documents(400)


@pytest.fixture
def new_job(tmp_path, tokenizer):
    lines = write_jsonl(tmp_path / "a", DOCUMENTS + DOCUMENTS[:20]).read_bytes() + b"not JSON\n"
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    defaults = {"input": tmp_path / "a.jsonl.gz", "tokenizer": tokenizer, "max_target_length": 64, "block_bytes": 6000}
    return lambda name, **settings: launch(Recipe(output=tmp_path / name, max_bad_records=1, **defaults | settings))


def run(job):
    (eager_runner.Pipeline() | Prepare(job)).pipeline.run()


def rows_counted_by_beam(job):
    """Runs the job on Beam, and returns how many rows the workers wrote."""
    pipeline = beam.Pipeline("FnApiRunner", argv=[])
    pipeline | Prepare(job)
    rows = beam.metrics.MetricsFilter().with_namespace(METRICS_NAMESPACE).with_name("rows")
    return sum(counter.committed for counter in pipeline.run().metrics().query(rows)["counters"])


def pieces_of_work(job):
    return len(list(eager_runner.Pipeline() | PlanInputs(job)))


def shards(job):
    return {path.relative_to(job.root): path.read_bytes() for path in Path(job.root).rglob("*.array_record")}


@pytest.mark.parametrize("settings", [{}, {"holdout_fraction": 0.2, "dedup": "exact"}])
def test_each_block_is_written_once_and_as_one_worker_would(new_job, cli, settings):
    alone, shared = new_job("alone", workers=1, **settings), new_job("shared", workers=3, **settings)
    run(alone)
    assert rows_counted_by_beam(shared) == summary(alone.root)["rows"]
    assert shards(shared) == shards(alone)
    assert len(shards(shared)) > 6
    assert cli("verify", shared.root, "--deep", "--sample", "all")[0] == 0


def gathered(job, work):
    steps = Steps(job)
    blocks = steps.read(work.unit(), work.plan, ends=work.block_ends())
    return [
        (each.number, each.places(), each.tally, each.positions, each.contents) for each in blocks if work.takes(each)
    ]


@pytest.mark.parametrize("seed", range(6))
def test_whichever_notes_a_worker_finds_it_gathers_the_same_blocks(new_job, tmp_path, seed):
    """The notes of all three are there, and some are then lost, as if their workers were behind."""
    rng = random.Random(seed)
    records = [{"text": text, "keep": rng.random() < 0.8} for text in DOCUMENTS * 12]
    lines = write_jsonl(tmp_path / "b", records).read_bytes().replace(b"}\n", b"}\n\n", 999)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(lines))
    job = new_job(
        "out", input=tmp_path / "b.jsonl.gz", workers=3, block_bytes=40000, where="keep" if seed % 2 else None
    )
    works = list(eager_runner.Pipeline() | PlanInputs(job))
    alone = gathered(job, replace(works[0], sharers=1))
    for work in works:
        gathered(job, work)
    for note in sorted(Path(job.root).glob("runs/*.end")):
        if rng.random() < 0.3:
            note.unlink()
    assert len(alone) > 9
    assert sorted(block for work in works for block in gathered(job, work)) == alone


def test_a_worker_does_not_parse_a_block_that_another_has_gathered(new_job, monkeypatch):
    job = new_job("out", workers=2)
    first, second = eager_runner.Pipeline() | PlanInputs(job)
    gathered(job, first)
    parsed = []
    monkeypatch.setattr(
        json_records, "_parse", lambda line, parse=json_records._parse: parsed.append(line) or parse(line)
    )
    own = sum(len(places) for _, places, *_ in gathered(job, second))
    assert own < len(parsed) < 0.7 * len(DOCUMENTS)


def test_no_note_outlasts_its_job(new_job):
    run(job := new_job("out", workers=3))
    assert len(shards(job)) > 6
    assert not list(Path(job.root).rglob("*.end"))


@pytest.mark.parametrize("seed", range(3))
def test_other_workers_finish_what_was_left(new_job, seed):
    first = new_job("out", workers=3)
    run(first)
    expected = shards(first)
    shutil.rmtree(Path(first.root, "snapshots"))
    Path(first.root, "manifest.json").unlink()
    for receipt in random.Random(seed).sample(sorted(Path(first.root).glob("receipts/*")), 3):
        receipt.unlink()
    run(new_job("out", workers=2))
    assert shards(first) == expected
    assert texts(first.root) == DOCUMENTS + DOCUMENTS[:20]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 1), ({"workers": 3}, 3), ({"workers": 99}, 8), ({"workers": 3, "formatter": "copy:copy"}, 1)],
)
def test_how_many_workers_share_a_file(new_job, settings, expected):
    assert pieces_of_work(new_job("out", **settings | {"block_bytes": 2000})) == expected


def test_files_that_keep_every_worker_busy_are_not_shared(new_job, tmp_path):
    shutil.copy(tmp_path / "a.jsonl.gz", tmp_path / "b.jsonl.gz")
    assert pieces_of_work(new_job("out", input=tmp_path / "*.gz", workers=2)) == 2

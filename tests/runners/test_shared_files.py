"""Workers take turns at a file that cannot be cut, and make the rows that one worker would."""

import gzip
import random
import shutil
from pathlib import Path

import apache_beam as beam
import pytest

from beam_jobs import PlanInputs, Prepare, Recipe, launch
from beam_jobs.dofns.preparing import METRICS_NAMESPACE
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

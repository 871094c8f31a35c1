"""Pipelines that a user wires by hand. However the steps are joined, a commit takes all its records or none."""

import shutil
from pathlib import Path

import apache_beam as beam
import pytest

from beam_jobs import BatchRecords, CommitDataset, Pack, ReadInputs, Recipe, TokenizeAndChunk, WriteShards, launch
from tests import eager_runner
from tests.fixtures import documents, summary, texts, write_jsonl

DOCUMENTS = documents(100)


@pytest.fixture
def new_job(tmp_path, tokenizer):
    source = write_jsonl(tmp_path / "a.jsonl", DOCUMENTS)
    defaults = {"input": source, "output": tmp_path / "out", "tokenizer": tokenizer, "max_target_length": 64}
    return lambda **settings: launch(Recipe(**defaults | {"block_bytes": 4000} | settings))


def finish(blocks, job, label=""):
    steps = (TokenizeAndChunk(job), Pack(job), WriteShards(job), CommitDataset(job))
    for step in steps:
        blocks |= label + step.label >> step
    return blocks


def run(*jobs):
    """Runs the five steps, each with its own job."""
    flow = eager_runner.Pipeline()
    for step, job in zip((ReadInputs, TokenizeAndChunk, Pack, WriteShards, CommitDataset), jobs, strict=True):
        flow |= step(job)
    flow.pipeline.run()


def die_before_the_commit(job, lost_receipts):
    run(*[job] * 5)
    shutil.rmtree(Path(job.root, "snapshots"))
    Path(job.root, "manifest.json").unlink()
    for receipt in sorted(Path(job.root).glob("receipts/*"))[:lost_receipts]:
        receipt.unlink()


@pytest.mark.parametrize("lost_receipts", [0, 1, 99])
@pytest.mark.parametrize("second_from", [1, 4])
def test_a_resumed_run_from_two_launches_commits_every_record(new_job, cli, lost_receipts, second_from):
    die_before_the_commit(new_job(), lost_receipts)
    first, second = new_job(), new_job()
    run(*[first] * second_from, *[second] * (5 - second_from))
    assert texts(first.root) == DOCUMENTS
    assert cli("verify", first.root, "--deep", "--sample", "all")[0] == 0


@pytest.mark.parametrize("lost_receipts", [0, 1])
@pytest.mark.parametrize("step", range(1, 5))
@pytest.mark.parametrize("difference", ["recipe", "output"])
def test_a_step_of_another_job_is_refused(new_job, tmp_path, lost_receipts, step, difference):
    die_before_the_commit(new_job(), lost_receipts)
    jobs = [new_job()] * 5
    jobs[step] = new_job(packing="none") if difference == "recipe" else new_job(output=tmp_path / "other")
    with pytest.raises(RuntimeError, match="one job for all its steps"):
        run(*jobs)
    assert not list(tmp_path.glob("*/snapshots"))


def test_a_step_that_loses_a_block_stops_the_commit(new_job):
    job = new_job()
    with pytest.raises(RuntimeError, match="is missing"), beam.Pipeline("FnApiRunner", argv=[]) as pipeline:
        finish(pipeline | ReadInputs(job) | beam.Filter(lambda block: block.pieces[0].start > 0), job)
    assert not Path(job.root, "snapshots").exists()


@pytest.mark.parametrize("append", [False, True])
def test_a_step_of_ones_own_sees_only_real_blocks_when_all_were_finished(new_job, tmp_path, append):
    if append:
        run(*[new_job(input=write_jsonl(tmp_path / "0.jsonl", ["first"]))] * 5)
    for commits in (False, True):
        job = new_job(append=append)
        with beam.Pipeline("FnApiRunner", argv=[]) as pipeline:
            blocks = pipeline | ReadInputs(job) | beam.Filter(lambda block: block.documents and block.pieces[0].path)
            receipts = blocks | TokenizeAndChunk(job) | Pack(job) | WriteShards(job)
            if commits:
                receipts | CommitDataset(job)
    assert texts(job.root) == ["first"] * append + DOCUMENTS


@pytest.mark.parametrize("difference", [{"columns": "other"}, {"holdout_fraction": 0.5}])
def test_ones_own_records_cannot_be_gathered_by_one_recipe_and_committed_by_another(new_job, difference):
    first, second = new_job(input=(), **difference), new_job(input=())
    with pytest.raises(RuntimeError, match="one job for all"), beam.Pipeline("FnApiRunner", argv=[]) as pipeline:
        finish(pipeline | beam.Create([{"text": "a", "other": "b"}]) | BatchRecords(first), second)


def test_steps_out_of_order_are_named(new_job):
    job = new_job()
    with pytest.raises(RuntimeError, match="out of order"), beam.Pipeline("FnApiRunner", argv=[]) as pipeline:
        pipeline | ReadInputs(job) | TokenizeAndChunk(job) | WriteShards(job)


@pytest.mark.parametrize("overlap", [False, True])
def test_two_reads_into_one_commit_give_both_inputs_and_no_file_twice(new_job, tmp_path, overlap):
    other = write_jsonl(tmp_path / "b.jsonl", ["more"])
    jobs = new_job(), new_job(input=[other, tmp_path / "a.jsonl"] if overlap else other)
    pipeline = beam.Pipeline("FnApiRunner", argv=[])
    finish([pipeline | str(n) >> ReadInputs(job) for n, job in enumerate(jobs)] | beam.Flatten(), jobs[0])
    if overlap:
        with pytest.raises(RuntimeError, match="a.jsonl reaches CommitDataset from two ReadInputs"):
            pipeline.run()
    else:
        pipeline.run()
        assert texts(jobs[0].root) == [*DOCUMENTS, "more"]


def test_ones_own_records_can_feed_two_datasets(new_job, tmp_path):
    jobs = [new_job(input=(), output=tmp_path / str(length), max_target_length=length) for length in (32, 64)]
    with beam.Pipeline("FnApiRunner", argv=[]) as pipeline:
        blocks = pipeline | beam.Create(DOCUMENTS) | BatchRecords(jobs[0])
        for job in jobs:
            finish(blocks, job, label=job.run_id)
    assert [summary(job.root)["max_target_length"] for job in jobs] == [32, 64]
    assert all(sorted(texts(job.root)) == sorted(DOCUMENTS) for job in jobs)

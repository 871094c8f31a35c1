"""A dataset that the first release made can be run again, finished, appended to, checked and repaired."""

import shutil

import pytest

from tests.fixtures import creating_under
from tests.pinned import cases


def stamps(folder, pattern="**/*"):
    return {file: file.stat().st_mtime_ns for file in folder.glob(pattern) if file.is_file()}


@pytest.fixture(params=cases.STORED_CASES)
def task(request):
    with cases.raw_files():
        yield request.param


@pytest.fixture
def dataset(task, tmp_path):
    return shutil.copytree(cases.GOLDEN / "datasets" / task, tmp_path / "dataset")


def test_the_same_job_changes_nothing(task, dataset):
    before = stamps(dataset)
    cases.run(cases.STORED_CASES[task], dataset)
    assert stamps(dataset) == before


@pytest.mark.parametrize("task", ["pretrain", "sft"], indirect=True)  # the others are made anew, by the new rules
def test_a_run_that_died_before_its_commit_is_finished_from_its_receipts(task, dataset):
    expected, shards = cases.described(dataset), stamps(dataset, "**/shards/*")
    for file in [*dataset.glob("**/snapshots/*"), *dataset.glob("**/manifest.json")]:
        file.unlink()
    with creating_under(holdout_rule=1):
        assert cases.described(cases.run(cases.STORED_CASES[task], dataset)) == expected
    assert stamps(dataset, "**/shards/*") == shards


def test_an_append_adds_what_the_release_would_have_and_all_verifies_deeply(task, dataset, cli):
    case = cases.STORED_CASES[task]
    lines = (cases.GOLDEN / "inputs" / case["input"]).read_bytes().splitlines()
    cases.add_raw_file("more.jsonl", b"\n".join(lines[:20]))
    cases.run(case | {"input": "more.jsonl", "append": True}, dataset)
    expected = cases.expected(f"{task}, appended")
    found = cases.described(dataset)
    if task == "dpo":  # the release would have cut a question again, where now the pair is dropped
        cut = "noted/the prompt was cut on the left"
        assert expected["tally"][cut] > found["tally"][cut] == cases.expected(task)["tally"][cut]
        found, expected = ({key: each[key] for key in ("identity", "layout")} for each in (found, expected))
    assert found == expected
    status, output, errors = cli("verify", dataset, "--deep", "--sample", "all")
    assert (status, errors) == (0, "")
    assert f"{len(cases.described(dataset)['shards'])} shards equal the reference" in output


def test_a_lost_shard_is_rebuilt_byte_for_byte(dataset, cli):
    shard = next(dataset.glob("shards/*"))
    content = shard.read_bytes()
    shard.unlink()
    assert cli("verify", dataset, "--repair")[0] == 0
    assert shard.read_bytes() == content


@pytest.mark.slow
def test_a_nightly_job_on_local_files_goes_on_after_an_upgrade(released, tmp_path, cli):
    raw, dataset = tmp_path / "raw", tmp_path / "dataset"
    nightly = ["prepare", "--input", raw, "--output", dataset, "--tokenizer", cases.GOLDEN / "tokenizer"]
    nightly += ["--max-target-length", 48, "--holdout-fraction", 0.25, "--append"]
    raw.mkdir()
    shutil.copy(cases.GOLDEN / "inputs/text.jsonl", raw)
    released(cases.RELEASE, *nightly)
    assert cli(*nightly)[1].startswith("Nothing to do")
    shutil.copy(cases.GOLDEN / "inputs/text.csv", raw)
    assert "222 read" in cli(*nightly)[1]
    assert cli("verify", dataset, "--deep", "--sample", "all")[0] == 0

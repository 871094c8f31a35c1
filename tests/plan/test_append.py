import os
import time
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from beam_jobs.snapshots.clean import clean
from reader import DatasetError, GrainPipelineBuilder
from shard_format import DataError, UsageError
from shard_format.io import storage
from tests.fixtures import documents, everything, row_keys, same, summary, take, texts, write_jsonl


def contents(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*") if file.is_file()}


def test_append_adds_only_new_files_and_every_snapshot_stays_open(nightly):
    dataset = nightly(5)
    first, before = everything(dataset), contents(dataset)
    nightly()
    assert contents(dataset) == before
    nightly(1, 7)
    assert [file.name for file, stamp in before.items() if contents(dataset)[file] != stamp] == ["manifest.json"]
    assert texts(dataset) == documents(30, 1) + documents(30, 5) + documents(30, 7)
    assert (summary(dataset)["snapshot"], summary(dataset)["records_read"]) == (2, 90)
    assert same(next(iter(GrainPipelineBuilder(dataset, snapshot=1).batch(len(first["inputs"])).build())), first)


def test_a_changed_file_or_recipe_is_refused_with_the_difference(nightly, tmp_path):
    nightly(1)
    with pytest.raises(UsageError, match=r"packing \(--packing\) was the default and is now none"):
        nightly(2, packing="none")
    write_jsonl(tmp_path / "raw/1.jsonl", ["other"])
    with pytest.raises(UsageError, match="1.jsonl has changed since"):
        nightly()


@pytest.mark.parametrize("window", [None, 1])
@pytest.mark.parametrize("steps", [0, 3, None])
def test_a_state_keeps_its_snapshot_until_it_is_moved_and_then_repeats_no_row(nightly, window, steps):
    def reader(**settings):
        return iter(GrainPipelineBuilder(dataset, **settings).shuffle(0, window=window).batch(4, False).build())

    dataset = nightly(1, block_bytes=3000)
    old = reader()
    seen = list(old) if steps is None else take(old, steps)
    state = old.get_state()
    nightly(2, block_bytes=3000)
    resumed = reader()
    resumed.set_state(state)
    assert [row_keys(batch) for batch in resumed] == [row_keys(batch) for batch in old]
    resumed.set_state(state)
    resumed.move_to_snapshot()
    seen += take(resumed, 2)
    again = reader()
    again.set_state(resumed.get_state())
    assert sorted(key for batch in [*seen, *again] for key in row_keys(batch)) == sorted(row_keys(everything(dataset)))
    with pytest.raises(UsageError, match="snapshot 1 .* but snapshot=2"):
        reader(snapshot=2).set_state(state)


@pytest.mark.parametrize(("theirs", "snapshots"), [([3], 3), ([1, 2], 2), ([1], None)])
def test_a_run_that_loses_the_race_to_commit_builds_on_the_winner(
    nightly, mill, tmp_path, monkeypatch, theirs, snapshots
):
    dataset, create = nightly(0, holdout_fraction=0.2), storage.create

    def after_another_run(path, content):
        monkeypatch.undo()
        if 3 in theirs:
            write_jsonl(tmp_path / "raw/3.jsonl", documents(30, seed=3))
        mill(tuple(tmp_path / f"raw/{day}.jsonl" for day in theirs), output=dataset, append=True, holdout_fraction=0.2)
        create(path, content)

    monkeypatch.setattr(storage, "create", after_another_run)
    if snapshots is None:  # the two runs grouped the same file differently
        with pytest.raises(DataError, match="run the same command again"):
            nightly(1, 2, holdout_fraction=0.2)
        nightly(holdout_fraction=0.2)
    else:
        nightly(1, 2, holdout_fraction=0.2)
    expected = [text for day in {0, 1, 2, *theirs} for text in documents(30, day)]
    assert sorted(texts(dataset) + texts(f"{dataset}/holdout")) == sorted(expected)
    assert summary(dataset)["snapshot"] == summary(f"{dataset}/holdout")["snapshot"] == (snapshots or 3)


def test_clean_removes_only_what_dead_runs_left_and_only_after_the_grace(nightly, tmp_path, cli):
    dataset, settings = nightly(1, block_bytes=3000), {"block_bytes": 3000}
    nightly(2, **settings)
    (tmp_path / "out/shards/notes.txt").write_text("a user's own file")
    needed = {file for file in contents(dataset) if file.parent.name != "runs"}
    write_jsonl(tmp_path / "raw/9.jsonl", [*documents(60), {"text": 7}])
    with pytest.raises(DataError):
        nightly(**settings)
    dead = set(contents(dataset)) - needed
    assert any(file.suffix == ".array_record" for file in dead)
    assert cli("clean", dataset)[1].startswith("Deleted 0 files")

    for file in contents(dataset):
        os.utime(file, (time.time() - 9e5,) * 2)
    with pytest.raises(DataError):  # a new run, which is reusing the old shards
        nightly(**settings)
    cli("clean", dataset)
    assert {file for file in dead if file.parent.name != "runs"} <= set(contents(dataset))

    cli("clean", dataset, "--grace-hours", 0)
    assert set(contents(dataset)) == needed
    assert cli("verify", dataset)[0] == cli("verify", dataset, "--snapshot", 1)[0] == 0


@pytest.mark.parametrize("is_first", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_clean_at_any_write_of_a_run_never_harms_what_is_committed(nightly, tmp_path, monkeypatch, cli, is_first):
    write, create = storage.write, storage.create
    for moment in count():
        settings = {"output": tmp_path / str(moment), "holdout_fraction": 0.3}
        if not is_first:
            nightly(1, **settings)
        writes = count()

        def after_a_clean(call, path, content, writes=writes, moment=moment, root=settings["output"]):
            if next(writes) == moment:
                with suppress(DatasetError):  # nothing is there yet
                    clean(str(root), grace_seconds=0)
            call(path, content)

        with monkeypatch.context() as patch, suppress(DataError):
            patch.setattr(storage, "write", partial(after_a_clean, write))
            patch.setattr(storage, "create", partial(after_a_clean, create))
            nightly(1, 2, **settings)
        if (settings["output"] / "manifest.json").exists():
            assert cli("verify", settings["output"])[0] == 0
        dataset = nightly(**settings)
        assert sorted(texts(dataset) + texts(f"{dataset}/holdout")) == sorted(documents(30, 1) + documents(30, 2))
        (tmp_path / "raw/2.jsonl").unlink()
        if next(writes) <= moment:
            break
    assert moment > 10

"""After any fault, the same command finishes the job with the same rows, and no part is ever readable."""

import errno
import gzip
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import psutil
import pytest

from beam_jobs import Recipe, prepare
from beam_jobs.steps import Steps
from reader import DatasetError, GrainPipelineBuilder
from shard_format import DataError
from shard_format.io import storage
from tests.fixtures import documents, everything, same, summary, texts, write_jsonl


@pytest.fixture
def settings(tmp_path, tokenizer):
    source = write_jsonl(tmp_path / "a.jsonl", documents(60))
    return {"input": source, "tokenizer": tokenizer, "max_target_length": 64, "block_bytes": 9000}


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).glob("receipts/*.json")}


@pytest.mark.slow
def test_a_full_disk_at_each_write_loses_nothing(settings, tmp_path, monkeypatch):
    settings |= {"holdout_fraction": 0.3, "engine": "reference"}
    clean, flush = prepare(Recipe(output=tmp_path / "clean", **settings)).job.root, storage._flush
    for failing in count():
        writes, recipe = count(), Recipe(output=tmp_path / str(failing), **settings)

        def fill_up(local, writes=writes, failing=failing):
            if next(writes) >= failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            flush(local)

        with monkeypatch.context() as patch:
            patch.setattr(storage, "_flush", fill_up)
            try:
                prepare(recipe)
                break
            except DataError as error:
                assert "No space left" in str(error)
        with pytest.raises(DatasetError):
            GrainPipelineBuilder(recipe.output)
        finished = {
            file: stamp
            for file, stamp in stamps(recipe.output).items()
            if (file.parent.parent / "holdout/receipts" / file.name).exists()
        }
        prepare(recipe)
        assert finished.items() <= stamps(recipe.output).items()
        assert all(same(everything(f"{recipe.output}/{s}"), everything(f"{clean}/{s}")) for s in ("", "holdout"))
    assert failing > 20  # tokenizer files, the plan, shards, receipts, tables, snapshots and manifests


@pytest.mark.on_beam
def test_a_workers_full_disk_is_named_through_beams_own_error(settings, tmp_path, monkeypatch):
    flush = storage._flush

    def fill_up(local):
        if "receipts" in str(local):
            raise OSError(errno.ENOSPC, "No space left on device")
        flush(local)

    monkeypatch.setattr(storage, "_flush", fill_up)
    with pytest.raises(DataError, match="No space left"):
        prepare(Recipe(output=tmp_path / "out", **settings))


@pytest.mark.parametrize("victim", ["launcher", "worker"])
@pytest.mark.slow
def test_a_real_kill_costs_only_the_unfinished_work(settings, tmp_path, victim):
    settings |= {"input": write_jsonl(tmp_path / "b.jsonl", documents(6000)), "engine": "reference"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    line = [sys.executable, "-m", "tokenmill", "prepare", *flags, f"--output={tmp_path / 'out'}", "--workers=2"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as job:
        while len(stamps(tmp_path / "out")) < 5:
            assert job.poll() is None
            time.sleep(0.01)
        family = psutil.Process(job.pid).children(recursive=True)
        os.kill(job.pid if victim == "launcher" else family[-1].pid, signal.SIGKILL)
        errors = job.communicate(timeout=60)[1]
    assert job.returncode != 0
    assert victim == "launcher" or "A worker died" in errors
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(family, timeout=3)[1])
    assert not (tmp_path / "out/manifest.json").exists()
    finished = stamps(tmp_path / "out")
    resumed, clean = (prepare(Recipe(output=tmp_path / name, **settings)).job.root for name in ("out", "clean"))
    assert finished.items() < stamps(resumed).items()
    assert same(everything(resumed), everything(clean))


def test_work_items_that_run_twice_change_nothing(settings, tmp_path):
    twice = prepare(Recipe(output=tmp_path / "twice", **settings), ["--direct_runner_bundle_repeat=1"]).job.root
    assert texts(twice) == documents(60)
    assert (summary(twice)["snapshot"], summary(twice)["records_read"]) == (1, 60)


@pytest.mark.slow
def test_two_runs_at_once_make_one_whole_dataset(settings, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    line = [sys.executable, "-m", "tokenmill", "prepare", *flags, f"--output={tmp_path / 'out'}"]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(subprocess.call, [line] * 2)) == [0, 0]
    assert texts(tmp_path / "out") == documents(60)
    assert summary(tmp_path / "out")["snapshot"] == 1


def uncommit(root):
    shutil.rmtree(Path(root, "snapshots"))
    Path(root, "manifest.json").unlink()


@pytest.mark.parametrize("change", ["recipe", "tokenizer", "input", "lost shard"])
def test_receipts_are_reused_only_for_the_same_work(settings, tmp_path, change):
    uncommit(prepare(Recipe(output=tmp_path / "out", **settings)).job.root)
    if change == "recipe":
        settings["packing"] = "none"
    elif change == "tokenizer":
        settings["tokenizer"] = shutil.copytree(settings["tokenizer"], tmp_path / "other")
        model = settings["tokenizer"] / "tokenizer.json"
        model.write_text(model.read_text().replace('"add_prefix_space": false', '"add_prefix_space": true'))
    elif change == "input":
        settings["input"].write_bytes(settings["input"].read_bytes().replace(b"mill", b"mull"))
    else:
        next(tmp_path.glob("out/shards/*")).unlink()
    again, fresh = (prepare(Recipe(output=tmp_path / name, **settings)).job.root for name in ("out", "fresh"))
    assert same(everything(again), everything(fresh))


@pytest.mark.on_beam
def test_a_file_that_changes_under_the_job_stops_it(settings, tmp_path, monkeypatch):
    write = Steps.write
    monkeypatch.setattr(Steps, "write", lambda *a: settings["input"].touch() or write(*a))
    with pytest.raises(DataError, match="a.jsonl has changed"):
        prepare(Recipe(output=tmp_path / "out", **settings))


@pytest.mark.parametrize("limits", [(2000, 10**6), (10**6, 2000)])
def test_a_rerun_with_another_size_limit_neither_loses_nor_repeats_records(mill, tmp_path, cli, limits):
    docs = [*documents(3), "x" * 9000, *documents(90, seed=1)]
    (source := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(write_jsonl(tmp_path / "a", docs).read_bytes()))
    settings = {"output": tmp_path / "out", "block_bytes": 8000, "max_bad_records": 1, "append": True}
    uncommit(mill(source, max_record_bytes=limits[0], **settings))
    next(tmp_path.glob("out/receipts/*-00001.json")).unlink()
    assert texts(mill(source, max_record_bytes=limits[1], **settings)) == [d for d in docs if len(d) < limits[1]]
    mill(["more"], max_record_bytes=limits[0], **settings)
    assert cli("verify", tmp_path / "out", "--deep", "--sample", "all")[0] == 0


def test_a_damaged_tokenizer_is_never_used(mill, tmp_path, cli):
    dataset = mill(["the mill"], output=tmp_path / "out", append=True)
    next(tmp_path.glob("out/tokenizer-*/tokenizer.json")).write_text("{}")
    for arguments in (["verify", dataset], ["inspect", dataset, "--row", 0]):
        assert "tokenizer.json is damaged" in cli(*arguments)[2]
    assert sorted(texts(mill(["the stone"], output=dataset, append=True))) == ["the mill", "the stone"]


def test_a_copy_that_lacks_a_snapshot_is_neither_cleaned_nor_rolled_back(mill, tmp_path, cli):
    for text in "ab":
        dataset = mill([text], output=tmp_path / "out", append=True)
    (tmp_path / "out/snapshots/000002.json").unlink()
    for name in ("verify", "clean"):
        assert "000002.json is missing" in cli(name, dataset)[2]
    with pytest.raises(DatasetError, match="000002.json is missing"):
        mill(["c"], output=dataset, append=True)
    assert sorted(texts(dataset)) == ["a", "b"]


def test_a_table_that_a_failed_commit_leaves_unfinished_prints_no_traceback():
    """Python 3.13 always reports an error in a finalizer. Earlier ones do so in development mode."""
    program = (
        "from shard_format.tables.inputs import InputsWriter; w = InputsWriter(); w.cycle = w; del w; gc.collect()"
    )
    done = subprocess.run([sys.executable, "-X", "dev", "-c", f"import gc; {program}"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")

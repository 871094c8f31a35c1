"""gs:// against the emulator. Google's clients are all pointed at loopback."""

import json

import apache_beam as beam
import pytest
from gcp_storage_emulator.server import create_server

from beam_jobs import Prepare, Recipe, launch
from reader import DatasetError, GrainPipelineBuilder
from shard_format import DataError
from shard_format.io import storage
from tests.fixtures import documents, everything, free_port, same, summary, texts, write_jsonl
from tests.servers import StrictStorage, as_cloud_storage


@pytest.fixture(scope="module")
def emulator():
    server = create_server("127.0.0.1", port := free_port(), in_memory=True, default_bucket="bucket")
    server.start()
    with as_cloud_storage(StrictStorage(port)) as front:
        yield front
    server.stop()


@pytest.fixture
def store(emulator):
    yield emulator
    emulator.fault = lambda *_: None


@pytest.mark.slow
def test_input_output_tokenizer_and_recipe_can_all_be_remote(store, mill, tokenizer, tmp_path, cli):
    source = write_jsonl(tmp_path / "a.jsonl", documents(60))
    storage.write("gs://bucket/raw/a.jsonl", source.read_bytes())
    storage.write("gs://bucket/raw/_SUCCESS", b"-")
    for file in tokenizer.iterdir():
        storage.write(f"gs://bucket/tokenizer/{file.name}", file.read_bytes())
    recipe = {"input": "gs://bucket/raw", "output": "gs://bucket/out", "tokenizer": "gs://bucket/tokenizer"}
    storage.write("gs://bucket/r.yaml", json.dumps(recipe | {"max_target_length": 64, "block_bytes": 6000}).encode())
    assert cli("prepare", "gs://bucket/r.yaml", "--workers", 2)[0] == 0
    assert same(everything("gs://bucket/out"), everything(mill(source, block_bytes=6000)))
    storage.write("gs://bucket/raw/b.jsonl", b'{"text": "more"}')
    assert cli("prepare", "gs://bucket/r.yaml", "--append", "--input", "gs://bucket/raw/*.jsonl")[0] == 0
    assert texts("gs://bucket/out") == [*documents(60), "more"]
    assert cli("clean", "gs://bucket/out", "--grace-hours", 0)[1].startswith("Deleted 4 files")
    assert cli("verify", "gs://bucket/out", "--deep")[0] == 0


def test_a_megatron_pair_is_written_to_a_bucket_and_read_from_it(store, mill, cli):
    assert cli("export", mill(documents(60), block_bytes=6000), "--to=megatron", "--output=gs://bucket/pair/a")[0] == 0
    assert sorted(storage.listing("gs://bucket/pair")) == ["a.bin", "a.idx"]
    assert texts(mill("gs://bucket/pair", block_bytes=2000)) == documents(60)


def test_a_failed_upload_leaves_no_dataset_and_the_same_command_finishes(store, mill, tmp_path):
    source, settings = (
        write_jsonl(tmp_path / "a.jsonl", documents(60)),
        {"output": "gs://bucket/up", "block_bytes": 6000},
    )
    uploads = []
    store.fault = lambda method, url, body: (
        403 if b"up/shards/" in body and (uploads.append(url) or uploads[1:]) else None
    )
    with pytest.raises(DataError, match="Cannot write to gs://bucket/up"):
        mill(source, **settings)
    with pytest.raises(DatasetError, match="unfinished"):
        GrainPipelineBuilder("gs://bucket/up")
    store.fault = lambda *_: None
    assert texts(mill(source, **settings)) == documents(60)


def test_overlapping_commits_both_land_where_create_if_absent_is_enforced(store, mill, monkeypatch):
    settings, create = {"output": "gs://bucket/race", "append": True}, storage.create

    def after_another_run(path, content):
        monkeypatch.undo()
        mill(["theirs"], **settings)
        create(path, content)

    monkeypatch.setattr(storage, "create", after_another_run)
    dataset = mill(["ours"], **settings)
    assert store.refused == 1
    assert (sorted(texts(dataset)), summary(dataset)["snapshot"]) == (["ours", "theirs"], 2)


def test_workers_list_no_input_and_a_read_that_fails_once_does_not_stop_the_runners_retry(store, tokenizer):
    storage.write("gs://bucket/retry/a.jsonl", b'{"text": "the mill"}')
    job = launch(
        Recipe(input="gs://bucket/retry", output="gs://bucket/retried", tokenizer=tokenizer, max_target_length=8)
    )

    def attempt():
        with beam.Pipeline("FnApiRunner", argv=[]) as pipeline:
            pipeline | Prepare(job)

    store.fault = lambda method, url, body: 403 if "a.jsonl" in url else None
    with pytest.raises(RuntimeError, match="access is denied"):
        attempt()
    store.fault = lambda method, url, body: 403 if "prefix=retry/" in url else None
    attempt()
    assert texts(job.root) == ["the mill"]


@pytest.mark.parametrize("write", [storage.write, storage.create])
def test_a_conflict_over_a_file_that_is_not_there_is_a_failure(store, write):
    store.fault = lambda method, url, body: 409 if method == "POST" else None
    with pytest.raises(DataError, match="Cannot write to gs://bucket/conflict"):
        write("gs://bucket/conflict", b"a")

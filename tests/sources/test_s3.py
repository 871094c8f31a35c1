"""s3:// as input, output and training source, against moto's S3 server on loopback."""

import os
import random
from unittest import mock
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
import tensorflow_datasets as tfds
from moto.moto_api._internal import moto_api_backend
from moto.server import ThreadedMotoServer

from reader import GrainPipelineBuilder, SlowReadWarning
from shard_format.errors import StorageError
from shard_format.io import storage
from tests.corpus.helpers import curate, pages
from tests.curation.helpers import kept_ids
from tests.fixtures import documents, everything, free_port, same, segments, summary, texts, write_jsonl
from tests.servers import as_s3, forward, serving


@pytest.fixture(scope="module", autouse=True)
def server():
    moto = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    moto.start()
    with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}"):
        s3fs.S3FileSystem.clear_instance_cache()
        storage.filesystem("s3://bucket").mkdir("bucket")
        yield
    moto.stop()
    moto_api_backend.reset()  # its buckets outlast the server, and another module may start one
    s3fs.S3FileSystem.clear_instance_cache()


def test_a_corpus_is_appended_to_purged_and_prepared_on_s3(mill, tmp_path, cli):
    corpus, settings = "s3://bucket/corpus", {"append": True, "id_column": "id", "partition_by": "grade"}
    for day in range(2):
        curate(write_jsonl(tmp_path / f"{day}.jsonl", pages(range(4 * day, 4 * day + 4))), corpus, **settings)
    assert cli("remove", corpus, "--id", 4, "--purge")[0] == cli("verify", corpus)[0] == 0
    found = pq.read_table("bucket/corpus/data", filesystem=storage.filesystem(corpus))
    assert sorted(found["id"].to_pylist()) == [0, 1, 2, 3, 5, 6, 7]
    assert kept_ids(mill(f"{corpus}/data/1", id_column="id")) == [1, 7]


@pytest.mark.slow
def test_a_nightly_job_with_workers_and_then_repair_clean_and_export_work_on_s3(mill, tokenizer, tmp_path, cli):
    source = write_jsonl(tmp_path / "a.jsonl", documents(60))
    storage.write("s3://bucket/raw/a.jsonl", source.read_bytes())
    dataset = "s3://bucket/out"
    nightly = ["prepare", "--input", "s3://bucket/raw", "--output", dataset, "--tokenizer", tokenizer, "--append"]
    nightly += ["--max-target-length", 64, "--block-bytes", 6000]
    assert cli(*nightly, "--workers", 2)[0] == 0
    expected = everything(mill(source, block_bytes=6000))
    assert same(everything(dataset), expected)
    with pytest.warns(SlowReadWarning):
        by_row = GrainPipelineBuilder(dataset).batch(len(expected["inputs"])).reading(cache_bytes=0).build()
        assert same(next(iter(by_row)), expected)

    storage.write("s3://bucket/raw/b.jsonl", b'{"text": "more"}')
    assert cli(*nightly)[0] == 0
    assert cli(*nightly)[1].startswith("Nothing to do")
    storage.remove(f"{dataset}/shards/{min(storage.listing(f'{dataset}/shards'))}")
    assert "1 rebuilt" in cli("verify", dataset, "--repair", "--deep")[1]
    assert cli("clean", dataset, "--grace-hours", 0)[1].startswith("Deleted 4 files")
    again = mill(dataset, output="s3://bucket/again", tokenizer=None, max_target_length=2048)
    assert summary(again)["records_kept"] == 61
    assert cli("export", again, "--to", "tfds", "--output", "s3://bucket/tfds")[0] == 0
    storage.filesystem(dataset).get("bucket/tfds", str(tmp_path / "tfds"), recursive=True)
    assert len(tfds.builder_from_directory(tmp_path / "tfds").as_data_source("train")) == 61


@pytest.mark.slow
def test_exports_and_token_files_work_on_s3(mill, cli):
    dataset = mill(documents(60), block_bytes=6000)
    for to in ("megatron", "parquet"):
        assert cli("export", dataset, "--to", to, "--output", f"s3://bucket/exports/{to}")[0] == 0
    parts = [
        f"parquet/train-{n:05d}-of-{summary(dataset)['shards']:05d}.parquet" for n in range(summary(dataset)["shards"])
    ]
    assert sorted(storage.listing("s3://bucket/exports")) == [
        "megatron.bin",
        "megatron.idx",
        "parquet/_SUCCESS",
        *parts,
    ]
    assert texts(mill("s3://bucket/exports/megatron.idx", block_bytes=2000)) == documents(60)


def test_only_the_first_of_two_commits_creates_the_file():
    storage.create("s3://bucket/race", b"first")
    with pytest.raises(FileExistsError):
        storage.create("s3://bucket/race", b"second")
    assert storage.read("s3://bucket/race") == b"first"


@pytest.mark.slow
def test_a_write_that_is_kept_but_answered_with_an_error_counts_once(nightly, cli):
    endpoint, failed = urlsplit(os.environ["AWS_ENDPOINT_URL"]), []

    def failing_once(method, url, headers, body):
        answer = forward(endpoint.port, method, url, headers, body)
        if headers.get("If-None-Match") and url not in failed:
            failed.append(url)
            return 500, {}, b"<Error><Code>InternalError</Code></Error>"
        return answer

    with as_s3(failing_once):
        for day in (1, 2, 3):
            dataset = nightly(day, output="s3://bucket/retried")
        assert "Undid snapshot 3" in cli("undo", dataset)[1]
        assert ": removed\n" in cli("remove", dataset, f"--record={segments(dataset)[0].file}:1")[1]
        assert (summary(dataset)["snapshot"], summary(dataset)["records_kept"], len(failed)) == (5, 59, 5)


def test_a_file_that_another_client_has_added_is_read():
    storage.write("s3://bucket/shared/a", b"a")
    storage.filesystem("s3://bucket").ls("bucket/shared")
    s3fs.S3FileSystem(skip_instance_cache=True).pipe_file("bucket/shared/b", b"b")
    assert storage.read("s3://bucket/shared/b") == b"b"


@pytest.mark.slow
def test_a_multipart_upload_with_a_large_unread_column_is_known_after_a_rename(mill, tmp_path):
    rng = random.Random(0)
    pq.write_table(pa.table({"text": documents(4), "raw": [rng.randbytes(3 << 20) for _ in range(4)]}), tmp_path / "a")
    store = storage.filesystem("s3://bucket")
    store.put_file(str(tmp_path / "a"), "bucket/parquet/a.parquet", chunksize=5 << 20)
    tag = store.info("bucket/parquet/a.parquet")["ETag"]
    settings = {"output": tmp_path / "out", "append": True}
    mill("s3://bucket/parquet", **settings)
    store.mv("bucket/parquet/a.parquet", "bucket/parquet/b.parquet")
    assert "-" in tag and store.info("bucket/parquet/b.parquet")["ETag"] != tag
    assert texts(mill("s3://bucket/parquet", **settings)) == documents(4)


def test_an_absent_bucket_is_named():
    with pytest.raises(StorageError, match="s3://absent/a: its bucket does not exist"):
        storage.write("s3://absent/a", b"")


def test_a_refusal_gives_its_cause(monkeypatch):
    denied = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
    with serving(lambda *_: (403, {}, denied)) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        s3fs.S3FileSystem.clear_instance_cache()
        for request in (storage.read, storage.exists, storage.listing):
            with pytest.raises(StorageError, match="s3://bucket/a: access is denied"):
                request("s3://bucket/a")
    s3fs.S3FileSystem.clear_instance_cache()

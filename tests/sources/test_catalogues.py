"""TFDS and Hugging Face datasets."""

import os

import datasets
import pytest
import tensorflow_datasets as tfds

from shard_format import UsageError
from shard_format.tables.shards import write_array_record
from tests.fixtures import command, documents, segments, summary, texts, write_jsonl
from tests.servers import Hub, failure, serving
from tests.sources.test_formats import DOCS, FILES, examples, tfrecord

TOKEN = "hf_secret0123456789"
CARD = b"""---
configs:
- config_name: en
  data_files: [{split: train, path: en/train-*}, {split: test, path: en/test-*}]
- config_name: de
  data_files: [{split: train, path: de/*}]
---
"""


@pytest.mark.parametrize("kind", ["tfrecord", "array_record"])
def test_a_tfds_dataset_opens_by_name_or_folder_with_split_slices(mill, tmp_path, kind):
    docs, folder = documents(20), tmp_path / "notes/1.0.0"
    folder.mkdir(parents=True)
    for shard in range(2):
        path, part = folder / f"notes-train.{kind}-0000{shard}-of-00002", docs[10 * shard : 10 * shard + 10]
        path.write_bytes(tfrecord(part)) if kind == "tfrecord" else write_array_record(path, examples(part))
    features, splits = {"text": tfds.features.Text()}, [tfds.core.SplitInfo("train", [10, 10], 0)]
    tfds.folder_dataset.write_metadata(data_dir=folder, features=features, split_infos=splits, check_data=False)
    assert texts(mill(folder)) == docs
    sliced = mill("tfds:notes", data_dir=tmp_path, split="train[25%:65%]")
    assert texts(sliced) == docs[5:13]
    assert segments(sliced)[0].record == 6
    with pytest.raises(UsageError, match="mixes per cent"):
        mill(folder, split="train[25%:13]")
    with pytest.raises(UsageError, match="(?s)split `test`.*train"):
        mill(folder, split="test")


def test_a_folder_from_save_to_disk_opens_by_split(mill, tmp_path):
    splits = {
        name: datasets.Dataset.from_dict({"text": documents(9, seed)}) for seed, name in enumerate(("train", "test"))
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    assert texts(mill(tmp_path / "saved")) == documents(9, 0)
    assert texts(mill(tmp_path / "saved", split="test")) == texts(mill(tmp_path / "saved/test")) == documents(9, 1)
    with pytest.raises(UsageError, match="no split `dev`. Give --split: train, test"):
        mill(tmp_path / "saved", split="dev")


@pytest.mark.slow
def test_a_hub_dataset_opens_by_config_split_and_revision_and_its_token_is_never_kept(tmp_path, tokenizer):
    hub, newer = Hub(TOKEN), write_jsonl(tmp_path / "x", ["newer"]).read_bytes()
    first = {
        "README.md": CARD,
        "en/train-0.jsonl": newer,
        "en/test-0.jsonl": FILES["a.jsonl"],
        "de/0.parquet": FILES["a.parquet"],
    }
    hub.branches = {"v1": first, "main": first | {"en/test-1.jsonl": newer}}
    with serving(hub) as url:
        environment = os.environ | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "home")}

        def prepare(output, *flags):
            settings = ("--output", tmp_path / output, "--tokenizer", tokenizer, "--max-target-length", 64)
            done = command("prepare", *flags, *settings, "--hf-token", TOKEN, "--verbose", env=environment)
            assert done.returncode == 0, done.stderr
            assert TOKEN not in done.stdout + done.stderr
            return texts(tmp_path / output)

        by_name = ("--input", "hf:org/set", "--dataset-config", "en", "--split", "test", "--append")
        assert prepare("out", *by_name, "--dataset-revision", "v1") == DOCS
        assert prepare("out", *by_name) == [*DOCS, "newer"]  # a file that a later commit keeps is not new
        assert prepare("globbed", "--input", "hf://datasets/org/set/de/*.parquet", "--workers", 2) == DOCS
    assert summary(tmp_path / "out")["snapshot"] == 2
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.glob("out/**/*") if file.is_file())


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", [pytest.param("hf:org/set", marks=pytest.mark.slow), "hf://datasets/org/set/data/*.jsonl"]
)
def test_the_hub_is_listed_once_and_its_rate_limit_is_waited_out(tmp_path, tokenizer, source):
    hub, requests, limited = Hub(TOKEN), [], set()
    files = {f"data/train-{n:02d}.jsonl": write_jsonl(tmp_path / "x", documents(9, n)).read_bytes() for n in range(30)}
    hub.branches = {"main": files}

    def limiting(method, url, headers, body):
        kind = "api" if url.startswith("/api/") else "file"
        requests.append((kind, url))
        if kind not in limited:
            limited.add(kind)
            return failure(429, RateLimit='"api";r=0;t=1')
        if kind == "file" and "train-05" in url:  # a commit arrives while the job runs
            hub.branches = {"old": files, "main": dict.fromkeys(files, b"{}")}
        return hub(method, url, headers, body)

    with serving(limiting) as url:
        environment = os.environ | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": TOKEN}
        flags = ("--output", tmp_path / "out", "--tokenizer", tokenizer, "--max-target-length", 64)
        done = command("prepare", "--input", source, *flags, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("limits our requests") >= (2 if "://" in source else 1)  # `datasets` does without a card
    assert texts(tmp_path / "out") == [text for n in range(30) for text in documents(9, n)]
    listings = [
        url for kind, url in requests if kind == "api" and "/tree/" in url and "data" in url.partition("/tree/")[2]
    ]
    assert 1 <= len(listings) <= 2, listings
    assert len([url for kind, url in requests if kind == "api"]) < 30

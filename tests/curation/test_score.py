"""`--score` in whole jobs, against the real fastText library, and the large files that bring a model to the workers."""

import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import duckdb
import fsspec
import pytest

from beam_jobs import Recipe, launch, prepare
from beam_jobs.curation.large_files import LargeFile
from beam_jobs.document import Text
from beam_jobs.dry_run.estimate import estimate
from beam_jobs.snapshots.clean import clean
from beam_jobs.steps import Steps
from shard_format import DataError, UsageError
from shard_format.io import storage
from tests.curation.fasttext_models import predicted, text_like, train
from tests.curation.helpers import as_documents, kept_ids, numbered
from tests.fixtures import chat, everything, previewed, same, segments, write_jsonl
from tests.sources.test_s3 import server as server

_RNG = random.Random(0)
TEXTS = [text_like(label, _RNG, 4) + "\n" + text_like("hq", _RNG, n % 5) for n, label in enumerate(["hq", "cc"] * 10)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train(tmp_path_factory.mktemp("model") / "model.bin")


@pytest.fixture(scope="module")
def grades(tmp_path_factory):
    return train(tmp_path_factory.mktemp("model") / "grades.bin", ("0", "2", "5"))


def values(dataset, name):
    return {segment.id: segment.columns[name] for segment in segments(dataset)}


def test_scores_are_columns_that_where_tests_and_a_dataset_keeps(mill, model, grades):
    records = [record | {"Q": 7} for record in numbered(TEXTS)]  # the flag's column takes the place of this one
    entries = [f"q={model}", f"bad={model}:__label__cc", f"grade={grades}:mean"]
    dataset = mill(records, score=entries, where="q > 0.5", keep_columns="q,bad,grade", id_column="id")
    good, by_grade = predicted(model, TEXTS)["hq"], predicted(grades, TEXTS)
    kept = [number for number, value in enumerate(good) if value > 0.5]
    assert kept_ids(dataset) == kept and 0 < len(kept) < len(TEXTS)
    for name, expected in {"q": good, "bad": 1 - good, "grade": 2 * by_grade["2"] + 5 * by_grade["5"]}.items():
        assert values(dataset, name) == pytest.approx({number: expected[number] for number in kept}, abs=1e-4)


def test_a_chat_is_scored_by_what_its_turns_say(mill, model):
    records = numbered(chat(*text.split("\n")[:1], "yes") for text in TEXTS)
    dataset = mill(records, task="sft", score={"label": model}, keep_columns="label:json", id_column="id")
    expected = predicted(model, [text.split("\n")[0] + " yes" for text in TEXTS])["hq"]
    assert values(dataset, "label") == pytest.approx(dict(enumerate(expected)), abs=1e-4)


@pytest.mark.slow
def test_a_corpus_has_the_score_and_its_report_plots_it(cli, model, grades, tmp_path):
    source, corpus = write_jsonl(tmp_path / "in.jsonl", numbered(TEXTS)), tmp_path / "corpus"
    flags = ["--input", source, "--output", corpus, "--score", f"helpful={model}:hq", "--where", "helpful > 0.5"]
    assert cli("curate", *flags, "--score", f"grade={grades}:top", "--partition-by", "grade")[0] == 0
    by_grade = predicted(grades, TEXTS)
    for number, file in duckdb.sql(f"SELECT id, filename FROM '{corpus}/data/**/*.parquet'").fetchall():
        assert Path(file).parent.name.endswith(max(by_grade, key=lambda grade: by_grade[grade][number]))
    found = dict(duckdb.sql(f"SELECT id, helpful FROM '{corpus}/data/**/*.parquet'").fetchall())
    assert found == pytest.approx({n: p for n, p in enumerate(predicted(model, TEXTS)["hq"]) if p > 0.5}, abs=1e-4)
    assert cli("report", corpus, "--output", tmp_path / "report.html")[0] == 0
    assert "helpful" in (tmp_path / "report.html").read_text().partition("thresholds drop most")[2]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{model}", "must be NAME=MODEL"),
        ("my score={model}", "must be NAME=MODEL"),
        ("q={model}:good", "no label `good`. Give q=.*:LABEL, with one of: cc, hq. `top` gives"),
        ("q={model}:mean", "no label `mean`"),
        ("q={grades}", "needs a label.* one of: 5, 2, 0. .* If those are grades, `mean`"),
        ("q={model}.gone", "no such file"),
        ("q={model.parent}", "it is a folder"),
        ("Text={model}", "already used by this job"),
        ("language={model}", "already used by this job"),
        ("q=s3://me:secret@bucket/model.bin", "^(?!.*secret).*holds a password"),
    ],
)
def test_a_wrong_entry_is_refused(mill, model, grades, entry, message):
    with pytest.raises(UsageError, match=message):
        mill(TEXTS, score=entry.format(model=model, grades=grades))


@pytest.mark.slow
def test_a_model_may_move_between_appends_but_not_change(nightly, cli, model, grades, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(model, "first.bin")
    dataset = nightly(1, score="q=first.bin", keep_columns="q")
    os.rename("first.bin", "v:2.bin")
    nightly(2, score="q=v:2.bin", keep_columns="q")
    for other in ("q=v:2.bin:cc", f"q={grades}:5"):
        with pytest.raises(UsageError, match="label of --score q was"):
            nightly(3, score=other, keep_columns="q")
    assert not list(Path(dataset).rglob("*.large")), "workers on this machine need no copy"

    monkeypatch.chdir("/")
    whole, shard = everything(dataset), min(Path(dataset).glob("shards/*"))
    shard.unlink()
    (tmp_path / "v:2.bin").rename(tmp_path / "aside")
    shutil.copy(train(tmp_path / "again.bin", epoch=2), tmp_path / "v:2.bin")
    status, out, err = cli("verify", dataset, "--repair")
    assert status and "label of --score q" in out + err
    (tmp_path / "aside").rename(tmp_path / "v:2.bin")
    assert cli("verify", dataset, "--repair")[0] == 0 and same(everything(dataset), whole)


def test_a_remote_model_is_fetched_once_and_looking_writes_nothing(tokenizer, model, tmp_path):
    source, url = write_jsonl(tmp_path / "in.jsonl", TEXTS), f"memory://{tmp_path.name}/model.bin"
    storage.write(url, model.read_bytes())
    settings = {"tokenizer": tokenizer, "score": f"q={url}:hq", "where": "q > 0.5"}
    dropped = (predicted(model, TEXTS)["hq"] <= 0.5).sum()
    with mock.patch.object(storage, "download", wraps=storage.download) as download:
        assert previewed(source, **settings)[0].count("where: the condition is not true") == dropped
        recipe = Recipe(input=source, output=tmp_path / "out", max_target_length=64, **settings)
        assert estimate(recipe).dropped == dropped
        assert download.call_count == 1 and not (tmp_path / "out").exists()
        storage.write(url, b"a new version")
        with pytest.raises(UsageError, match=f"{url}: it is not a fastText model"):
            prepare(recipe)


def test_workers_elsewhere_get_one_copy_which_appends_reuse_and_clean_deletes(tokenizer, model, tmp_path, monkeypatch):
    own, root = shutil.copy(model, tmp_path / "own.bin"), f"memory://{tmp_path.name}/out"
    settings = {"output": root, "tokenizer": tokenizer, "max_target_length": 64, "score": f"q={own}"}
    recipe = Recipe(input=write_jsonl(tmp_path / "in.jsonl", TEXTS), **settings)
    with mock.patch.object(storage, "upload", wraps=storage.upload) as upload:
        job, _ = launch(recipe), launch(recipe)
    (copy,) = (name for name in storage.listing(root) if name.endswith(".large"))
    assert upload.call_count == 1

    own.unlink()
    monkeypatch.setenv("TOKENMILL_CACHE_DIR", str(tmp_path / "another machine"))
    with mock.patch.object(storage, "download", wraps=storage.download) as download, ThreadPoolExecutor(4) as pool:
        workers = list(pool.map(lambda _: Steps(job).curator._loaded(0), range(4)))
    documents = as_documents(map(Text, TEXTS))
    workers[0](documents)
    assert [each.columns["q"] for each in documents] == pytest.approx(predicted(model, TEXTS)["hq"], abs=1e-4)
    assert download.call_count == 1

    stored = fsspec.filesystem("memory").store[storage.without_scheme(f"{root}/{copy}")]
    stored.created = stored.modified = stored.created.replace(year=2001)
    assert not clean(root, 3600), "a run that may be alive needs it"
    assert f"{root}/{copy}" in clean(root, 0)


@pytest.mark.slow
def test_two_workers_block_mask_and_score_with_files_and_an_output_on_s3(server, cli, model, tokenizer, tmp_path):
    records = [each | {"url": f"https://{each['id'] % 3}.example/"} for each in numbered(TEXTS)]
    storage.upload(str(model), "s3://bucket/model.bin")
    storage.write("s3://bucket/list", b"0.example")
    flags = ["--input", write_jsonl(tmp_path / "in.jsonl", records), "--output", "s3://bucket/out", "--workers", 2]
    flags += ["--score", "q=s3://bucket/model.bin:hq", "--where", "q > 0.5", "--block-urls", "s3://bucket/list"]
    flags += ["--mask-pii", "--id-column", "id", "--tokenizer", tokenizer, "--max-target-length", 64]
    assert cli("prepare", *flags, "--block-bytes", 300)[0] == 0
    good = predicted(model, TEXTS)["hq"]
    assert kept_ids("s3://bucket/out") == [n for n in range(len(TEXTS)) if good[n] > 0.5 and n % 3]


def test_a_damaged_or_missing_copy_stops_a_worker(tmp_path):
    (tmp_path / "own").write_bytes(b"weights")
    file = LargeFile.at(str(tmp_path / "own"), str(tmp_path / "out"), "--score")
    file.ship()
    (tmp_path / "own").write_bytes(b"retrained")
    Path(file.copy).write_bytes(b"weightz")
    with pytest.raises(DataError, match="is damaged. Delete it"):
        file.mapped()
    Path(file.copy).unlink()
    with pytest.raises(DataError, match="own was changed or deleted"):
        file.mapped()


def test_a_file_that_is_written_over_while_mapped_is_noticed_and_a_replaced_one_serves(tmp_path):
    for name in ("edited", "replaced"):
        (tmp_path / name).write_bytes(b"weights")
    edited, replaced = (LargeFile.at(str(tmp_path / name), "out", "").mapped() for name in ("edited", "replaced"))
    (tmp_path / "edited").write_bytes(b"retrained")
    (tmp_path / "edited").with_name("new").write_bytes(b"retrained")
    (tmp_path / "new").replace(tmp_path / "replaced")
    replaced.check_unchanged()
    assert replaced.bytes.tobytes() == b"weights"
    with pytest.raises(DataError, match="was changed"):
        edited.check_unchanged()


def test_a_machine_forgets_a_file_a_week_after_its_last_use(cache_folder):
    old, used = (LargeFile.holding(memoryview(content), "out", "a list") for content in (b"old", b"used"))
    for entry in cache_folder.glob("*/*"):
        os.utime(entry, (time.time() - 8 * 24 * 3600,) * 2)
    used.mapped()
    LargeFile.holding(memoryview(b"new"), "out", "a list")
    names = " ".join(entry.name for entry in cache_folder.glob("*/*"))
    assert used.digest in names and old.digest not in names


@pytest.mark.slow
def test_the_example_stage_gives_the_scores_that_transformers_gives(mill):
    by_transformers = {
        "A water mill works by letting a river turn a wheel, whose axle drives the stones that grind the grain.": 10.06,
        "Cheap shoes!": -11.22,
        "The wheel of a water mill is turned by the stream. " * 80: 6.75,
        "Größe 水車": -10.59,
    }
    settings = {"stage": "examples.hub_score:HubScore", "keep_columns": "hub_score", "id_column": "id"}
    dataset = mill(numbered(by_transformers), where="hub_score > -11", **settings)
    expected = {number: score for number, score in enumerate(by_transformers.values()) if score > -11}
    assert values(dataset, "hub_score") == pytest.approx(expected, abs=0.011)

"""`data/` has the newest snapshot's documents, each once, after any change and any fault."""

import errno
import random
import signal
import subprocess
import sys
from itertools import count

import pyarrow.parquet as pq
import pytest

from examples.sample_crawl import write_warc
from shard_format import DataError, DatasetError, UsageError
from shard_format.io import storage
from tests.corpus.helpers import curate, data_of, ids_in, pages, query
from tests.curation.helpers import kept_ids, prose
from tests.fixtures import summary, write_jsonl

SETTINGS = {"append": True, "id_column": "id", "partition_by": "grade", "dedup": "near"}
_KILLED_AS_DATA_CHANGES = """
import os, signal, sys
from tokenmill.cli import main
sys.addaudithook(lambda name, of: name == "os.rename" and "/data/" in of[1] and os.kill(os.getpid(), signal.SIGKILL))
main(sys.argv[1:])
"""


@pytest.fixture
def nightly(tmp_path):
    def run(name=None, records=(), output="corpus", **settings):
        if name:
            write_jsonl(tmp_path / f"raw/{name}.jsonl", records)
        return curate(tmp_path / "raw", tmp_path / output, **SETTINGS | settings)

    return run


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_any_changes_leave_what_a_plain_model_has(nightly, cli, tmp_path, seed):
    rng, files, removed = random.Random(seed), {"0": list(range(9))}, set()
    corpus = nightly("0", pages(files["0"]))

    def expected():
        return sorted({n for numbers in files.values() for n in numbers} - removed)

    for step in rng.sample(["append", "replace", "remove", "purge", "undo", "clean", "repair"] * 2, 14):
        name = rng.choice(list(files)) if step == "replace" else str(len(files))
        numbers = rng.sample(range(60), 12)  # some are copies of earlier ones
        if step in ("append", "replace"):
            files[name] = numbers
            nightly(name, pages(numbers), replace_changed=True)
        elif step == "undo":
            nightly(name, pages(range(100, 109)))
            (tmp_path / f"raw/{name}.jsonl").unlink()
            assert cli("undo", corpus)[0] == 0
        elif step in ("remove", "purge"):
            removed.add(victim := rng.choice(expected()))
            assert cli("remove", corpus, "--id", victim, *(["--purge"] if step == "purge" else []))[0] == 0
        elif step == "clean":
            assert cli("clean", corpus, "--grace-hours", 0)[0] == 0
        else:
            before = data_of(corpus)
            for name in rng.sample(sorted(before), 2):
                (corpus / name).write_bytes(b"damaged")  # and with it the shard
            assert cli("verify", corpus)[0] == 1
            assert cli("verify", corpus, "--repair")[0] == 0
            assert data_of(corpus) == before
        assert ids_in(corpus) == expected(), step
        assert sum(summary(corpus)["partitions"].values()) == len(expected())
    assert cli("verify", corpus, "--deep", "--sample", "all")[0] == 0


def test_a_purge_leaves_the_text_in_no_file(nightly, cli):
    nightly("a", pages(range(9)))
    corpus = nightly("b", pages(range(9, 18)))
    assert cli("remove", corpus, "--id", 4, "--purge")[0] == 0
    stored = [*corpus.glob("shards/*"), *corpus.glob("data/*/*")]
    assert {text for file in stored for text in pq.read_table(file)["text"].to_pylist()} == {
        prose(n) for n in range(18) if n != 4
    }
    assert not list(corpus.glob("records/*.documents.*"))


def test_a_dataset_follows_its_corpus_with_no_document_twice(nightly, mill, cli, tmp_path):
    settings = {"output": tmp_path / "rows", "append": True, "id_column": "id"}
    corpus = nightly("a", pages(range(9)))
    mill(corpus, **settings)
    assert kept_ids(mill(nightly("b", pages(range(5, 14))), **settings)) == list(range(14))
    cli("remove", corpus, "--id", 2)
    with pytest.raises(UsageError, match="has changed.*--replace-changed"):
        mill(corpus, **settings)
    dataset = mill(corpus, replace_changed=True, **settings)
    assert kept_ids(dataset) == ids_in(corpus) and summary(dataset)["records_kept"] == 13
    assert kept_ids(mill(tmp_path / "raw", exclude_removed=corpus, id_column="id")) == ids_in(corpus)
    assert kept_ids(mill(pages(range(12, 16)), dedup_against=corpus, id_column="id")) == [14, 15]


@pytest.mark.parametrize(("later", "files"), [((), ""), (range(10, 16), ""), ((), "data/*/*.parquet")])
def test_an_undo_reaches_the_dataset_too(nightly, mill, cli, tmp_path, later, files):
    settings = {"output": tmp_path / "rows", "append": True, "id_column": "id"}
    nightly("a", pages(range(6)))
    mill((corpus := nightly("b", pages(range(6, 12)))) / files, **settings)
    assert cli("undo", corpus)[0] == 0
    if later:
        nightly("b", [page | {"grade": 7} for page in pages(later)])
    with pytest.raises(UsageError, match="an undo has since taken it out.*--replace-changed"):
        mill(corpus / files, **settings)
    for _ in range(2):
        dataset = mill(corpus / files, replace_changed=True, **settings)
        assert kept_ids(dataset) == [*range(6), *later] and summary(dataset)["records_kept"] == 6 + len(later)
    assert summary(dataset)["snapshot"] == 2
    assert cli("verify", dataset, "--deep")[0] == 0


@pytest.mark.parametrize("change", [("remove", "--id", 2), ("remove", "--id", 2, "--purge"), ("undo",)])
def test_a_change_reaches_the_dataset_from_a_corpus_that_has_moved(nightly, mill, cli, tmp_path, change):
    settings = {"output": tmp_path / "rows", "append": True, "id_column": "id"}
    nightly("a", pages(range(6)))
    mill(corpus := nightly("b", pages(range(6, 12))), **settings)
    corpus = corpus.rename(tmp_path / "moved")
    assert cli(change[0], corpus, *change[1:])[0] == 0
    with pytest.raises(UsageError, match="--replace-changed"):
        mill(corpus, **settings)
    for _ in range(2):
        dataset = mill(corpus, replace_changed=True, **settings)
        assert kept_ids(dataset) == ids_in(corpus) and summary(dataset)["records_kept"] == len(ids_in(corpus))
    assert summary(dataset)["snapshot"] == 2


def test_no_part_of_an_unfinished_first_snapshot_is_prepared(nightly, mill):
    corpus = nightly("a", pages(range(9)))
    (corpus / "manifest.json").unlink()
    for path in (corpus, corpus / "data", corpus / "data/0"):
        with pytest.raises(DatasetError, match="unfinished"):
            mill(path)


@pytest.mark.parametrize("settings", [{"mask_pii": True}, {"extractor": "trafilatura"}])
def test_a_removal_through_a_corpus_holds_for_its_raw_files(mill, cli, tmp_path, settings):
    html = "<article><h1>Mills</h1><p>{} Ask ann@mill.org.</p><p>{}</p></article>"
    write_warc(tmp_path / "a.warc", [(f"https://a.example/{n}", html.format(prose(n), prose(9 + n))) for n in range(3)])
    corpus = curate(tmp_path / "a.warc", tmp_path / "corpus", **settings)
    for source, file in ((corpus, corpus / "data/00000000.parquet"), (tmp_path / "a.warc", tmp_path / "a.warc")):
        dataset = mill(source, **{} if source is corpus else settings)
        assert cli("remove", dataset, "--record", f"{file}:2")[0] == 0
        again = mill(tmp_path / "a.warc", exclude_removed=dataset, id_column="url")
        assert kept_ids(again) == ["https://a.example/0", "https://a.example/2"]


@pytest.fixture
def masked_corpus(tmp_path):
    records = [{"id": n, "text": f"{prose(n)} Ask ann{n}@mill.org."} for n in range(4)]
    settings = {"mask_pii": True, "id_column": "id", "append": True}
    raw = write_jsonl(tmp_path / "a.jsonl", records)
    return raw, lambda **more: curate(raw, tmp_path / "corpus", **settings | more)


@pytest.mark.parametrize("purged", [0, 2])
def test_it_holds_after_a_purge_of_the_corpus_and_is_refused_with_no_corpus(masked_corpus, mill, cli, purged):
    raw, curated = masked_corpus
    dataset = mill(corpus := curated(), id_column="id")
    assert cli("remove", dataset, "--id", 2)[0] == cli("remove", corpus, "--id", purged, "--purge")[0] == 0
    assert summary(mill(raw, exclude_removed=dataset))["records_kept"] == 3
    moved = corpus.rename(corpus.with_name("moved"))
    with pytest.raises(UsageError, match="Only the corpus .* can tell its raw text"):
        mill(raw, exclude_removed=dataset)
    assert kept_ids(mill(raw, exclude_removed=dataset, id_column="id")) == [0, 1, 3]
    assert summary(mill(raw, exclude_removed=moved))["records_kept"] == 3


@pytest.mark.parametrize("way", ["purged", "dropped", "chunked again", "inherited", "two corpora"])
def test_it_holds_on_any_way_from_the_raw_files(masked_corpus, mill, cli, tmp_path, way):
    raw, curated = masked_corpus
    corpus = curate(curated(), tmp_path / "second") if way == "two corpora" else curated()
    dataset = mill(corpus, id_column="id", where="id != 2" if way == "dropped" else None)
    dataset = mill(dataset, max_target_length=16) if way == "chunked again" else dataset
    assert cli("remove", dataset, "--id", 2, *(["--purge"] if way == "purged" else []))[0] == 0
    dataset = mill(corpus, exclude_removed=dataset) if way == "inherited" else dataset
    assert summary(mill(raw, exclude_removed=dataset))["records_kept"] == 3


def test_a_removal_from_a_corpus_dataset_holds_for_the_corpus_where_it_has_moved(masked_corpus, mill, cli):
    dataset = mill(corpus := masked_corpus[1](), id_column="id")
    assert cli("remove", dataset, "--id", 2)[0] == 0
    assert summary(mill(corpus.rename(corpus.with_name("moved")), exclude_removed=dataset))["records_kept"] == 3


def test_a_removal_from_the_raw_files_dataset_must_reach_the_corpus(masked_corpus, mill, cli):
    raw, curated = masked_corpus
    dataset = mill(raw, id_column="id")
    assert cli("remove", dataset, "--id", 2)[0] == 0
    with pytest.raises(UsageError, match="`tokenmill curate --append` instead"):
        mill(curated(), exclude_removed=dataset)
    assert ids_in(corpus := curated(exclude_removed=dataset)) == [0, 1, 3]
    assert summary(mill(corpus, exclude_removed=dataset))["records_kept"] == 3


def test_a_file_that_is_lost_from_data_is_named_and_restored(nightly, mill, cli):
    corpus = nightly("a", pages(range(9)))
    (lost := min(corpus.glob("data/*/*"))).unlink()
    with pytest.raises(DataError, match="verify.*--repair"):
        mill(corpus)
    assert str(lost) in cli("verify", corpus)[2]
    assert cli("verify", corpus, "--repair")[0] == 0
    assert ids_in(corpus) == list(range(9))
    (corpus / "data/stray.parquet").write_bytes(lost.read_bytes())
    assert "stray.parquet is not one" in cli("verify", corpus)[2]


@pytest.mark.slow
@pytest.mark.parametrize("is_a_correction", [False, True])
def test_a_fault_at_each_write_shows_nothing_uncommitted_and_loses_nothing(
    nightly, tmp_path, monkeypatch, is_a_correction
):
    name, new = ("a", range(4, 20)) if is_a_correction else ("b", range(9, 20))
    calls = {name: getattr(storage, name) for name in ("_flush", "copy")}
    for failing in count():
        (tmp_path / "raw/b.jsonl").unlink(missing_ok=True)
        corpus, writes = nightly("a", pages(range(9)), output=str(failing)), count()

        def fill_up(*arguments, call, writes=writes, failing=failing):
            if next(writes) >= failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            call(*arguments)

        with monkeypatch.context() as patch:
            for each, call in calls.items():
                patch.setattr(storage, each, lambda *arguments, call=call: fill_up(*arguments, call=call))
            try:
                nightly(name, pages(new), output=str(failing), replace_changed=True)
                break
            except (DataError, OSError) as error:
                assert "No space left" in str(error)
        shown = ids_in(corpus)
        assert shown == list(range(9)) or (corpus / "snapshots/000002.json").exists()
        assert len(set(shown)) == len(shown)
        nightly(output=str(failing), replace_changed=True)
        assert [row["text"] for row in query(corpus, "text")] == [prose(n) for n in range(4 * is_a_correction, 20)]
    assert failing > 20


def test_an_undo_of_a_whole_partition_says_what_its_dataset_still_has(nightly, mill, cli, tmp_path):
    settings = {"output": tmp_path / "rows", "append": True, "replace_changed": True, "id_column": "id"}
    nightly("a", pages([0, 3]))
    corpus = nightly("b", pages([1, 4]))
    mill(corpus / "data/0", **settings)
    assert kept_ids(mill(corpus / "data/1", **settings)) == [0, 1, 3, 4]
    assert cli("undo", corpus)[0] == 0
    with pytest.raises(UsageError, match="An undo has taken all of .*data/1 .* still has those documents"):
        mill(corpus / "data/1", **settings)
    assert kept_ids(mill(corpus / "data/0", **settings)) == [0, 3]


@pytest.mark.parametrize("is_a_purge", [False, True])
def test_a_kill_in_a_commit_leaves_no_draft_in_data_and_verify_names_it(nightly, cli, is_a_purge):
    corpus = nightly("a", pages(range(9)))
    line = ["remove", str(corpus), "--id=4", *["--purge"] * is_a_purge]
    assert subprocess.run([sys.executable, "-c", _KILLED_AS_DATA_CHANGES, *line]).returncode == -signal.SIGKILL
    assert {file.suffix for file in corpus.glob("data/*/*")} == {".parquet"}
    status, _, said = cli("verify", corpus)
    assert status == 1 and "has not finished" in said and "run it again" in said
    assert cli(*line)[0] == cli("verify", corpus)[0] == 0
    assert 4 not in ids_in(corpus)
    assert not is_a_purge or not list(corpus.rglob("*.draft"))


def test_a_killed_undo_that_is_run_again_goes_no_further_back(nightly, cli):
    nightly("a", pages(range(4)))
    assert cli("remove", corpus := nightly("b", pages(range(4, 8))), "--id=1")[0] == 0
    assert subprocess.run([sys.executable, "-c", _KILLED_AS_DATA_CHANGES, "undo", corpus]).returncode == -signal.SIGKILL
    assert "is now done" in cli("undo", corpus)[2]
    assert ids_in(corpus) == list(range(8))
    assert cli("verify", corpus)[0] == 0

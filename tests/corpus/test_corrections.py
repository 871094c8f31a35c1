"""A correction that reaches a dataset through a corpus, which moves its records to other files."""

import random

import pyarrow.parquet as pq
import pytest

from tests.corpus.helpers import curate, query
from tests.curation.helpers import kept_ids, prose
from tests.fixtures import summary, texts, write_jsonl

CHANGING = {"id_column": "id", "append": True, "replace_changed": True}
COUNT = 30


@pytest.fixture(params=[1, 2], ids=["one corpus", "two corpora"])
def corpus_of(request, tmp_path):
    def run(ending, name="a"):
        records = [{"id": n, "text": f"{prose(n, 20)} {ending}"} for n in range(COUNT)]
        source = write_jsonl(tmp_path / f"raw/{name}.jsonl", records).parent
        for number in range(request.param):
            source = curate(source, tmp_path / f"corpus{number}", **CHANGING)
        return source

    return run


@pytest.fixture
def follow(mill, tmp_path):
    return lambda corpus, **settings: mill(corpus, output=tmp_path / "rows", **CHANGING | settings)


def place_of(corpus, its_id):
    for file in corpus.glob("data/*.parquet"):
        if its_id in (ids := pq.read_table(file)["id"].to_pylist()):
            return f"{file}:{ids.index(its_id) + 1}"


def test_each_record_keeps_its_side(corpus_of, follow, cli, mill):
    def held_out(corpus):
        return kept_ids(follow(corpus, holdout_fraction=0.4) + "/holdout")

    first = held_out(corpus_of("Teh end."))
    assert 0 < len(first) < COUNT
    corpus_of("A version that the dataset never sees.")
    assert held_out(corpus := corpus_of("The end.")) == first
    assert kept_ids(mill(corpus, id_column="id", holdout_fraction=0.4) + "/holdout") != first
    assert cli("undo", corpus)[0] == 0
    assert held_out(corpus) == first


@pytest.mark.parametrize("flags", [[], ["--purge"]])
def test_a_removed_record_stays_out_when_it_is_edited(corpus_of, follow, cli, mill, flags):
    dataset = follow(corpus := corpus_of("Teh end."))
    assert cli("remove", dataset, "--record", place_of(corpus, 0), *flags)[0] == 0
    for ending in ("The end.", "The very end."):
        assert kept_ids(follow(corpus_of(ending))) == list(range(1, COUNT))
    assert kept_ids(mill(corpus, id_column="id", exclude_removed=dataset)) == list(range(1, COUNT))


def test_sides_and_removals_hold_when_the_corpus_has_also_moved(corpus_of, follow, cli, tmp_path):
    dataset = follow(corpus := corpus_of("Teh end."), holdout_fraction=0.4)
    assert cli("remove", dataset, "--record", place_of(corpus, 0))[0] == 0
    before = kept_ids(dataset), kept_ids(f"{dataset}/holdout")
    follow(corpus_of("The end.").rename(tmp_path / "moved"), holdout_fraction=0.4)
    assert (kept_ids(dataset), kept_ids(f"{dataset}/holdout")) == before
    assert all(text.endswith("The end.") for text in texts(dataset))


def test_it_stays_out_when_an_undo_brings_back_its_old_version(corpus_of, follow, cli):
    corpus_of("Teh end.")
    dataset = follow(corpus := corpus_of("The end."))
    assert cli("remove", dataset, "--record", place_of(corpus, 0))[0] == cli("undo", corpus)[0] == 0
    assert kept_ids(follow(corpus)) == list(range(1, COUNT))


def test_a_new_file_may_use_its_id(corpus_of, follow, cli):
    dataset = follow(corpus := corpus_of("The end."))
    assert cli("remove", dataset, "--record", place_of(corpus, 0))[0] == 0
    assert kept_ids(follow(corpus_of("Another file.", "b"))) == list(range(COUNT))


def test_a_purge_erases_its_old_version(corpus_of, follow, cli):
    follow(corpus_of("Teh end."))
    dataset = follow(corpus := corpus_of("The end."))
    old_version = ["find", dataset, "--snapshot", 1, "--text"]
    assert cli(*old_version, prose(0, 20))[0] == 0
    assert cli("remove", dataset, "--record", place_of(corpus, 0), "--purge")[0] == 0
    assert cli(*old_version, prose(0, 20))[0] == 1
    assert cli(*old_version, prose(1, 20))[0] == 0


def test_erasing_only_the_old_version_keeps_later_ones(corpus_of, follow, cli):
    follow(corpus := corpus_of("Teh end."))
    old = place_of(corpus, 0)
    assert cli("remove", follow(corpus_of("The end.")), "--snapshot", 1, "--record", old, "--purge")[0] == 0
    assert kept_ids(follow(corpus_of("The very end."))) == list(range(COUNT))


def test_it_stays_out_after_a_version_that_kept_nothing(follow, cli, tmp_path):
    def followed(text):
        write_jsonl(tmp_path / "raw/a.jsonl", [{"id": 0, "text": text}])
        return follow(curate(tmp_path / "raw", tmp_path / "corpus", where="text <> 'Gone.'", **CHANGING))

    write_jsonl(tmp_path / "raw/b.jsonl", [{"id": 1, "text": prose(1)}])
    assert cli("remove", followed(prose(0)), "--record", place_of(tmp_path / "corpus", 0))[0] == 0
    followed("Gone.")
    assert kept_ids(followed(f"{prose(0)} Edited.")) == [1]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_a_dataset_has_just_its_corpus_texts_though_files_come_to_have_the_same_bytes(follow, cli, tmp_path, seed):
    """Files of one record are often emptied, filled again by an undo, or written again under another number."""
    rng, corpus = random.Random(seed), tmp_path / "corpus"

    def write(number):
        write_jsonl(tmp_path / f"raw/{number}.jsonl", [{"id": number, "text": prose(number * 2 + rng.randrange(2), 9)}])
        curate(tmp_path / "raw", corpus, **CHANGING)

    for number in range(3):
        write(number)
    for _ in range(20):
        step, present = rng.choice(["write", "write", "remove", "undo", "undo"]), query(corpus, "id, text")
        if step == "write":
            write(rng.randrange(3))
        elif step == "remove" and len(present) > 1:
            assert cli("remove", corpus, "--id", rng.choice(present)["id"])[0] == 0
        else:
            cli("undo", corpus)  # which the first snapshot refuses
        dataset, expected = follow(corpus), sorted(row["text"] for row in query(corpus, "text"))
        assert summary(dataset)["records_kept"] == len(expected)
        assert sorted(texts(dataset)) == expected

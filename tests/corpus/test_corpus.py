"""`tokenmill curate`: what it writes, what other programs make of it, and what `prepare` does."""

import datetime
import json
import random
from decimal import Decimal

import apache_beam as beam
import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_jobs import Prepare, Recipe, launch
from beam_jobs.corpus.partitions import folder_of
from reader import GrainPipelineBuilder
from shard_format import DataError, UsageError
from tests.corpus.helpers import curate, data_of, ids_in, pages, query
from tests.curation.helpers import drops, kept_ids, prose
from tests.fixtures import chat, segments, summary, texts, write_jsonl

CURATION = {"where": "id % 10 > 0", "quality": "gopher", "dedup": "near", "id_column": "id"}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    records = pages(range(60), kind="page")
    records[7]["text"] = "Too short."
    records[41]["text"] = f"{records[3]['text']} More."
    return write_jsonl(tmp_path_factory.mktemp("raw") / "a.jsonl", records)


@pytest.fixture(scope="module")
def corpus(raw, tmp_path_factory):
    return curate(raw, tmp_path_factory.mktemp("corpus"), partition_by="grade", **CURATION)


KEPT = [n for n in range(60) if n % 10 and n not in (7, 41)]


def test_duckdb_datasets_and_arrow_open_it(corpus, tmp_path):
    found = query(corpus)
    assert [(each["id"], each["text"], each["url"]) for each in found] == [
        (each["id"], each["text"], each["url"]) for each in pages(KEPT)
    ]
    assert [each["words"] for each in found] == [len(prose(n).split()) for n in KEPT]
    assert all(each["language"] and each["other_columns"] is None for each in found)
    loaded = datasets.load_dataset(str(corpus), split="train", cache_dir=tmp_path)
    assert sorted(loaded["id"]) == KEPT == sorted(pq.read_table(corpus / "data")["id"].to_pylist())


def test_partitions_are_deduplicated_together_and_prepared_apart(corpus, mill):
    assert [drop["match"]["id"] for drop in drops(corpus) if drop["id"] == 41] == [3]
    assert summary(corpus)["partitions"] == {str(grade): sum(n % 3 == grade for n in KEPT) for grade in range(3)}
    for grade in range(3):
        expected = [n for n in KEPT if n % 3 == grade]
        assert ids_in(corpus, str(grade)) == expected == kept_ids(mill(corpus / f"data/{grade}", id_column="id"))
    with pytest.raises(UsageError, match="no partition.*It has: 0, 1, 2"):
        mill(corpus / "data/3")


@pytest.mark.parametrize("later", [(), ("quality",), ("dedup", "where")])
def test_preparing_a_corpus_gives_the_documents_of_one_job(raw, mill, tmp_path, later):
    for_rows = {"id_column": "id", "holdout_fraction": 0.3, "keep_columns": "kind"}
    whole = mill(raw, **CURATION | for_rows)
    early = {name: value for name, value in CURATION.items() if name not in later}
    in_two = mill(curate(raw, tmp_path, **early), **{name: CURATION[name] for name in later} | for_rows)
    for split in ("", "/holdout"):
        assert texts(in_two + split) == texts(whole + split) != []
        assert {(s.id, *s.columns.values()) for s in segments(in_two + split)} == {
            (s.id, *s.columns.values()) for s in segments(whole + split)
        }


def test_a_measure_can_be_tested_in_a_corpus_and_in_one_job(mill, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"id": n, "text": prose(n, 8 * n + 8)} for n in range(12)])
    for given in (source, curate(source, tmp_path / "corpus")):
        assert kept_ids(mill(given, where="words > 80", id_column="id")) == [10, 11]
    own = write_jsonl(tmp_path / "b.jsonl", [{"id": n, "text": prose(n), "words": n} for n in range(4)])
    assert kept_ids(mill(own, where="words > 2", id_column="id")) == [3]
    assert query(curate(own, tmp_path / "own"), "words, source_words")[1] == {"words": 80, "source_words": 1}


def any_value(rng, depth=0):
    kinds = [None, True, rng.randint(-9, 9), rng.random(), "a", "水", 1 << 62]
    if depth < 3 and rng.random() < 0.5:
        items = [any_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        return rng.choice([items, dict(zip(rng.sample("xyz", 3), items, strict=False))])
    return rng.choice(kinds)


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(4))
def test_columns_of_any_shape_come_back_and_every_file_has_one_schema(mill, tmp_path, seed):
    rng, output = random.Random(seed), tmp_path / "corpus"
    records = [{"id": n, "text": prose(n, 16), "a": any_value(rng), "b": any_value(rng)} for n in range(80)]
    records[70]["late"] = {"k": [1]}
    write_jsonl(tmp_path / "raw/a.jsonl", records[:3])
    curate(tmp_path / "raw", output)
    write_jsonl(tmp_path / "raw/b.jsonl", records[3:])
    curate(tmp_path / "raw", output, append=True)
    assert len({pq.read_schema(file).to_string() for file in output.glob("data/*")}) == 1
    assert summary(output)["usage"]["other_column"]["late"] == 1
    kept = {s.id: s.columns for s in segments(mill(output, id_column="id", keep_columns="a:json,b:json,late:json"))}
    for record in records:
        assert without_nulls(kept[record["id"]]) == without_nulls({k: record.get(k) for k in ("a", "b", "late")})


def test_a_tables_types_stay_through_a_removal(tmp_path, cli):
    noon = datetime.datetime(2024, 5, 6, 12, 0, 0, 7)
    typed = {"at": noon, "utc": noon.replace(tzinfo=datetime.UTC), "day": noon.date(), "blob": b"\xff", "tags": ["a"]}
    typed["meta"] = {"seen": [noon], "score": 0.1}
    pq.write_table(pa.Table.from_pylist(pages(range(3), **typed, price=Decimal("1.10"))), tmp_path / "a.parquet")
    corpus = curate(tmp_path / "a.parquet", tmp_path / "corpus", id_column="id")
    assert cli("remove", corpus, "--id", 1)[0] == cli("verify", corpus, "--deep")[0] == 0
    assert pq.read_table(corpus / "data", columns=[*typed, "price"]).to_pylist() == [typed | {"price": "1.10"}] * 2


def test_no_column_undoes_a_formatters_masking(write_module, tmp_path):
    write_module("mask.py", "def mask(record):\n    return {'page': {'body': 'Masked ' + record['id'], 'size': 1}}")
    records = [{"id": "a", "page": {"body": "SECRET"}, "html": "SECRET", "url": "https://a.example/SECRET"}]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    (row,) = query(curate(source, tmp_path / "out", formatter="mask:mask", columns="page.body", id_column="id"))
    assert "SECRET" not in json.dumps(row)
    assert (row["text"], row["page"], row["id"]) == ("Masked a", {"size": 1}, "a")


def test_a_nested_address_is_the_url_and_no_column_takes_anothers_place(tmp_path):
    record = {"id": 0, "text": prose(0), "meta": {"url": "https://a.example/"}, "language": "C", "source_language": "B"}
    corpus = curate(write_jsonl(tmp_path / "a.jsonl", [record]), tmp_path / "out")
    (row,) = query(corpus, "url, source_language, source_source_language")
    assert list(row.values()) == ["https://a.example/", "B", "C"]
    assert summary(corpus)["usage"]["renamed_column"] == {"language as source_source_language": 1}


def test_a_tables_cells_are_numbers_and_times_of_pandas_are_times(tmp_path):
    rows = "".join(f"{n},{prose(n, 8)},{n / 10 if n else ''},00{n},{10**20 + n}\n" for n in range(30))
    (tmp_path / "a.csv").write_text(f"id,text,score,code,hash\n{rows}")
    corpus = curate(tmp_path / "a.csv", tmp_path / "out", partition_by="score")
    expected = {"id": 27, "score": 2.7, "code": "0027", "hash": str(10**20 + 27)}
    assert query(corpus, "id, score, code, hash", "3")[2] == expected and ids_in(corpus, "none") == [0]
    times = pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns"))
    pq.write_table(pa.table({"id": [0, 1], "text": ["a", "b"], "at": times}), tmp_path / "a.parquet")
    found = query(curate(tmp_path / "a.parquet", tmp_path / "times"), '"at"')
    assert found == [{"at": datetime.datetime(2023, 11, 14, 22, 13, 20, 123456)}, {"at": None}]


def test_no_cell_loses_its_spelling(mill, tmp_path):
    rows = "".join(f"1.{n},{prose(n, 8)},3.{n}0,+4930{n},12e345{n}\n" for n in (1, 10, 2))
    (file := tmp_path / "a.csv").write_text(f"id,text,version,phone,commit\n{rows}")
    corpus = curate(file, tmp_path / "out", id_column="id")
    assert query(corpus, "id, phone, commit")[1] == {"id": "1.10", "phone": "+493010", "commit": "12e34510"}
    assert kept_ids(mill(corpus, id_column="id", where="version = '3.10'")) == ["1.1"]
    records = [{"id": n, "text": prose(n), "n": value} for n, value in enumerate([1, 2, 3, 4, "1.10", "+49", "1e999"])]
    mixed = curate(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "mixed")
    assert [row["other_columns"] for row in query(mixed, "other_columns")[4:]] == [
        json.dumps({"n": record["n"]}) for record in records[4:]
    ]


def test_a_dotted_name_may_stand_beside_a_nested_one(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"id": 0, "text": "A page.", "meta": {"x": 1}, "meta.x": 2}])
    assert query(curate(file, tmp_path / "out"), 'meta, "meta.x"') == [{"meta": {"x": 1}, "meta.x": 2}]


def test_a_measure_is_taken_of_the_inputs_that_lack_it(corpus, mill, tmp_path):
    raw = write_jsonl(tmp_path / "more/a.jsonl", pages([100]))
    settings = {"where": "words >= 50", "id_column": "id"}
    assert kept_ids(mill((corpus, raw), **settings)) == [*KEPT, 100]
    assert ids_in(curate((corpus, raw), tmp_path / "both", **settings)) == [*KEPT, 100]
    dataset = mill(corpus, **settings)
    with pytest.raises(UsageError, match="a.jsonl has no column `words`"):
        mill((corpus, raw), output=dataset, append=True, **settings)


def test_no_folder_of_anothers_is_taken_over(raw, corpus, web, mill, tmp_path):
    write_jsonl(tmp_path / "data/mine.jsonl", ["a"])
    with pytest.raises(UsageError, match="data has files"):
        curate(raw, tmp_path)
    with pytest.raises(UsageError, match="is a dataset"):
        curate(raw, web)
    with pytest.raises(UsageError, match="is a corpus"):
        mill(raw, output=corpus)


def test_ones_own_pipeline_writes_one(mill, tmp_path):
    job = launch(Recipe(task="corpus", output=tmp_path, id_column="id", partition_by="grade"))
    with beam.Pipeline("FnApiRunner") as pipeline:
        pipeline | beam.Create(pages(range(6))) | Prepare(job)
    assert ids_in(tmp_path, "1") == ["1", "4"]
    assert kept_ids(mill(tmp_path, id_column="id", where="grade = 2")) == [2, 5]


def test_no_columns_name_undoes_the_masking(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", pages(range(2), seen={"ann@mill.org": 1}))
    corpus = curate(source, tmp_path / "out", mask_pii=True)
    assert query(corpus, "seen")[0] == {"seen": {"email@example.com": 1}}
    assert "mill.org" not in (corpus / "manifest.json").read_text()


def test_a_stages_column_is_a_column_and_can_partition(write_module, tmp_path):
    code = "class Grade:\n  def __call__(self, documents):\n    for each in documents:\n"
    write_module("grading.py", code + "      each.columns['level'] = each.columns.pop('id') % 2")
    source = write_jsonl(tmp_path / "a.jsonl", pages(range(6)))
    corpus = curate(source, tmp_path / "out", stage="grading:Grade", partition_by="level")
    assert [row["level"] for row in query(corpus, folder="1", order="url")] == [1, 1, 1]
    assert "id" not in summary(corpus)["columns"]


def test_any_value_gives_a_plain_folder_of_its_own(tmp_path):
    values = ["C#", "C++", "..", ".", "_x", "a/b", "a b", "a%20b", "test", "中文", "*", None, "~", "x."]
    source = write_jsonl(tmp_path / "a.jsonl", [page | {"kind": values[page["id"] % 14]} for page in pages(range(28))])
    corpus = curate(source, tmp_path / "out", partition_by="kind")
    assert len(list(corpus.glob("data/*/"))) == len(values)
    assert pq.read_table(corpus / "data").num_rows == 28
    assert [folder_of(each, "") for each in (3, 3.0, "3", True, 2.5, 0.49)] == ["3", "3", "3", "true", "3", "0"]


def test_a_command_prints_what_a_corpus_holds(raw, tmp_path, cli):
    flags = ["--input", raw, "--output", tmp_path / "out", "--quality", "gopher", "--partition-by", "grade"]
    assert "dropped   1\ntext " in cli("curate", *flags, "--dry-run")[1]
    assert not (tmp_path / "out").exists()
    status, said, _ = cli("curate", *flags)
    assert status == 0 and "60 read, 59 kept" in said and "folders   0: 20, 2: 20, 1: 19" in said
    assert "token" not in said and "not read" not in said
    assert cli("inspect", tmp_path / "out")[1] == said
    assert cli("curate", *flags)[1].startswith("Nothing to do")
    assert "│ Too short." in cli("dropped", tmp_path / "out", "--text")[1]
    assert "a.jsonl, record 6" in cli("find", tmp_path / "out", "--text", prose(5)[:30])[1]


def test_a_corpus_is_not_trained_on_or_exported(corpus, tmp_path, cli):
    with pytest.raises(UsageError, match="is a corpus.*tokenmill prepare --input"):
        GrainPipelineBuilder(corpus)
    assert "is a corpus" in cli("export", corpus, "--to", "parquet", "--output", tmp_path / "out")[2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer": "gpt2"}, "--tokenizer does not apply to a corpus"),
        ({"holdout_fraction": 0.1}, "Give it when you prepare the corpus"),
        ({"partition_by": "level"}, "no `level`.*grade"),
        ({"partition_by": "url"}, "a folder of its own"),
        ({"partition_by": "words"}, "a folder of its own"),
    ],
)
def test_bad_settings_are_refused(raw, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        curate(raw, tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_what_is_no_text_is_refused(web, corpus, mill, tmp_path):
    for records, settings in (([{"ids": [1, 2]}], {"columns": "ids"}), ([chat("a", "b")], {})):
        with pytest.raises(UsageError, match="token ids|holds a chat"):
            curate(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out", **settings)
    with pytest.raises(UsageError, match="token ids"):
        curate(web, tmp_path / "out")
    with pytest.raises(UsageError, match="applies to `tokenmill curate`"):
        mill(corpus, partition_by="grade")


def test_too_many_partitions_stop_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr("beam_jobs.corpus.partitions.MOST_PARTITIONS", 2)
    source = write_jsonl(tmp_path / "a.jsonl", sorted(pages(range(60)), key=lambda page: page["grade"]))
    with pytest.raises(DataError, match="over 2 folders"):
        curate(source, tmp_path / "out", partition_by="grade")
    assert not data_of(tmp_path / "out")

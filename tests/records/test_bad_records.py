import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

from shard_format import DataError
from tests.fixtures import command, documents, summary, texts, write_jsonl

BAD = {
    b'{"text": "cut': "not valid JSON",
    b'{"text": "\xff"}': "not valid Unicode",
    b'{"text": "\\ud800"}': "not valid Unicode",
    b'{"text": 7}': "not text",
    b'{"text": null}': "is null",
    b'{"body": "x"}': "a column is missing",
    b"null": "not an object",
    b'"words"': "not an object",
    b'{"x": ' + b"[" * 3000 + b"]" * 3000 + b"}": "nested too deeply",
    b'{"text": "' + b"x" * 9000 + b'"}': "too large",
}


@pytest.fixture
def spoiled(tmp_path):
    """200 good lines, an empty document, and a bad line at 150, 155 and so on."""
    lines = write_jsonl(tmp_path / "a.jsonl", [*documents(200), ""]).read_bytes().splitlines()
    for number, line in enumerate(BAD):
        lines.insert(149 + 5 * number, line)
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(lines))
    return tmp_path / "a.jsonl"


@pytest.mark.slow
def test_the_first_bad_record_stops_the_job_with_its_place_and_no_traceback(tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", [*documents(150), {"text": 7}, *documents(50)])
    flags = ["--output", tmp_path / "out", "--tokenizer", tokenizer, "--max-target-length", 64, "--block-bytes", 8000]
    done = command("prepare", "--input", path, *flags, "--workers", 2)
    assert done.returncode == 1
    assert done.stderr == (
        f"tokenmill: {path}, line 151: a column is not text (`text` is a number). Fix or remove the record, "
        "or give --max-bad-records N to set up to N bad records aside.\n"
    )
    assert not (tmp_path / "out/manifest.json").exists()


def test_a_budget_sets_bad_records_aside_and_raising_it_reuses_the_shards(mill, spoiled, tmp_path):
    settings = {"output": tmp_path / "out", "block_bytes": 8000, "max_record_bytes": 8000}
    with pytest.raises(DataError, match="more bad records than --max-bad-records 9"):
        mill(spoiled, max_bad_records=9, **settings)
    assert not (tmp_path / "out/manifest.json").exists()
    written = {shard: shard.stat().st_mtime_ns for shard in tmp_path.glob("out/shards/*")}
    dataset = mill(spoiled, max_bad_records=10, **settings)
    assert len(written) > 3
    assert written.items() <= {shard: shard.stat().st_mtime_ns for shard in tmp_path.glob("out/shards/*")}.items()
    figures = summary(dataset)
    assert [figures[f"records_{name}"] for name in ("read", "kept", "dropped", "rejected")] == [211, 200, 1, 10]
    assert texts(dataset) == documents(200)
    rejects = [json.loads(line) for line in Path(dataset, *figures["rejects_files"]).read_text().splitlines()]
    assert [(r["file"], r["line"]) for r in rejects] == [(str(spoiled), 150 + 5 * n) for n in range(10)]
    assert all(cause in r["cause"] and r["remedy"] for r, cause in zip(rejects, BAD.values(), strict=True))


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.json", b'[{"text": "a"}, {"text": "\xff"}, {"text": "b"}]', "record 2"),
        ("a.csv", b'id,text\n1,"a"\n"2\n2",\xff\n3,b\n', "line 3"),
        ("a.csv", b"id,text\n1,a\n2,x,y\n3,b\n", "line 3"),
    ],
)
def test_one_bad_record_does_not_cost_its_file(mill, tmp_path, name, content, place):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}, {place}: "):
        mill(tmp_path / name)
    assert texts(mill(tmp_path / name, max_bad_records=1)) == ["a", "b"]


@pytest.mark.parametrize("ids", [[5, 10**6], [-1], [1.5], "text", [[1, 2]]])
def test_token_ids_must_be_in_the_vocabulary(mill, ids):
    with pytest.raises(DataError, match="line 2: .*(outside the vocabulary|not a list of)"):
        mill([{"ids": [1, 2]}, {"ids": ids}], columns="ids")


@pytest.mark.parametrize("first", ["text", None, [], [1.5], {"a": 1}, 7])
def test_a_bad_first_line_of_token_ids_costs_only_itself(mill, first):
    dataset = mill([{"ids": first}, *({"ids": [1, number]} for number in range(9))], columns="ids", max_bad_records=1)
    assert (summary(dataset)["records_kept"], summary(dataset)["tokens"]) == (9, 18)


def test_a_run_that_keeps_nothing_makes_no_dataset(mill):
    with pytest.raises(DataError, match="None of the 2 records read was kept(.|\n)*2: the document is empty"):
        mill(["", ""])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", b'{"text": "'), ("a.json", b'[{"text": "'), ("a.txt", b""), ("a.csv", b"text\n")]
)
def test_an_archive_that_expands_enormously_is_refused_in_bounded_memory(mill, tmp_path, name, start):
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(start) + gzip.compress(b"a" * (1 << 24)) * 600)  # 10 GB
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="--max-record-bytes"):
            mill(tmp_path / f"{name}.gz", max_record_bytes=1 << 20)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_the_nesting_limit_can_be_raised(mill):
    record = {"prompt": "a", "completion": "b", "deep": json.loads("[" * 80 + "]" * 80)}
    with pytest.raises(DataError, match="nested too deeply.*--max-nesting"):
        mill([record], task="sft")
    assert summary(mill([record], task="sft", max_nesting=100))["records_kept"] == 1

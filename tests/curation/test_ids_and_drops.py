"""Every record is kept under its own id, or listed with its reason."""

import json
import shutil

import pytest

from reader import GrainPipelineBuilder
from shard_format import UsageError
from tests.curation.helpers import drops, kept_ids, numbered, prose
from tests.fixtures import chat, documents, everything, same, segments, summary, write_jsonl

FORMATTERS = """
from beam_jobs import Dropped

def sections(record):
    if "spam" in record["body"]:
        return Dropped("it is spam")
    if "raise" in record["body"]:
        raise Dropped("it asked to go")
    return [{"text": part} for part in record["body"].split("|") if part != "nothing"]

def in_place(record):
    for part in record["body"].split("|"):
        record["text"] = part
        yield record

def by_length(record):
    return Dropped(f"{len(record['text'])} long") if record["id"] else record
"""


def test_ids_follow_their_documents_through_chunks_and_a_rechunk_and_change_no_row(mill, cli, tmp_path):
    docs = documents(40)
    ids = [n if n % 2 else f"https://例.org/{n}" for n in range(40)]
    source = write_jsonl(
        tmp_path / "a.jsonl", [{"text": t, "meta": {"url": i}} for t, i in zip(docs, ids, strict=True)]
    )
    dataset = mill(source, id_column="meta.url", block_bytes=3000)
    assert same(everything(dataset), everything(mill(source, block_bytes=3000)))
    again = mill(dataset, tokenizer=None, max_target_length=50)
    for each in (dataset, again):
        assert {(segment.record, segment.id) for segment in segments(each)} == set(enumerate(ids, 1))
    (first, *_) = json.loads(cli("inspect", again, "--row", 0, "--json")[1])
    assert first["id"] == ids[first["record"] - 1]
    assert f"id {first['id']}" in cli("trace", again, "--step", 0, "--batch-size", 1)[1]
    shutil.rmtree(f"{dataset}/records")
    assert len(list(GrainPipelineBuilder(dataset).batch(1).build())) == summary(dataset)["rows"]


def test_a_missing_id_warns_and_an_unknown_column_is_refused(mill):
    records = [{"text": "a", "id": "x"}, {"text": "b"}]
    dataset = mill(records, id_column="id")
    assert [segment.id for segment in segments(dataset)] == ["x", None]
    assert "has no id" in summary(dataset)["warnings"][0]
    with pytest.raises(UsageError, match="no `url` in the first records; the columns are: text, id"):
        mill(records, id_column="url")


def test_a_smaller_sample_is_part_of_a_larger_whatever_the_files_and_has_its_holdout(mill):
    records = numbered(documents(600, longest=5))
    small = mill(records, sample_fraction=0.2, id_column="id", holdout_fraction=0.2)
    large = set(kept_ids(mill(records[::-1], sample_fraction=0.5, id_column="id", block_bytes=2000)))
    trained, held_out = kept_ids(small), kept_ids(f"{small}/holdout")
    assert {*trained, *held_out} < large
    assert (70 < len(trained) < 125, 10 < len(held_out) < 40, 260 < len(large) < 340) == (True, True, True)
    assert sorted([*trained, *held_out, *(drop["id"] for drop in drops(small))]) == list(range(600))
    assert (summary(small)["records_held_out"], summary(small)["warnings"]) == (len(held_out), [])


def test_min_tokens_counts_a_documents_own_tokens(mill, oracle):
    docs = documents(60, longest=12)
    dataset = mill(numbered(docs), min_tokens=10, id_column="id")
    lengths = [len(oracle.encode(text, add_special_tokens=False)) for text in docs]
    assert {9, 10} <= set(lengths)
    assert kept_ids(dataset) == [number for number, length in enumerate(lengths) if length >= 10]
    chats = numbered([chat("a", "b"), chat("a", "the mill " * 15)])
    assert kept_ids(mill(chats, task="sft", min_tokens=30, id_column="id")) == [1]


def test_a_formatter_gives_reasons_and_several_records(mill, write_module, cli):
    write_module("cutting.py", FORMATTERS)
    long = "the mill " * 60
    bodies = [f"{long}|wheel||{long}!", "spam", "nothing", "raise", "wheel|stone"]
    dataset = mill(
        numbered({"body": body} for body in bodies), formatter="cutting:sections", id_column="id", dedup="exact"
    )
    assert [(drop["id"], drop["part"], drop["reason"]) for drop in drops(dataset)] == [
        (0, 2, "the document is empty"),
        (1, 0, "formatter: it is spam"),
        (2, 0, "the formatter returned None"),
        (3, 0, "formatter: it asked to go"),
        (4, 0, "exact duplicate"),
    ]
    assert drops(dataset)[-1]["match"]["part"] == 1
    figures = summary(dataset)
    assert [figures[key] for key in ("records_read", "records_added", "records_kept")] == [9, 4, 4]
    assert cli("verify", dataset, "--deep", "--formatter=cutting:sections")[0] == 0
    whole = segments(mill(dataset, tokenizer=None, max_target_length=1000))
    expected = [(0, long), (0, "wheel"), (0, long + "!"), (4, "stone")]
    assert sorted((segment.id, segment.text.removesuffix("</s>")) for segment in whole) == sorted(expected)
    yielded = segments(mill([{"body": "a|b"}], formatter="cutting:in_place"))
    assert sorted((segment.part, segment.text) for segment in yielded) == [(0, "a</s>"), (1, "b</s>")]


def test_a_formatters_many_reasons_are_all_listed_but_do_not_fill_the_manifest(mill, write_module):
    write_module("cutting.py", FORMATTERS)
    dataset = mill(numbered("x" * (n + 1) for n in range(101)), formatter="cutting:by_length")
    assert len({drop["reason"] for drop in drops(dataset)}) == sum(summary(dataset)["dropped"].values()) == 100
    assert len(summary(dataset)["dropped"]) == 41


def test_drops_are_listed_with_no_flag_at_all_by_their_lines_in_either_split(mill, cli):
    chats = [chat(f"ask {n}", "the mill " * (50 if n % 3 == 0 else 1)) for n in range(60)]
    dataset = mill(chats, task="sft", overlong="drop", holdout_fraction=0.3, block_bytes=1500)
    listed = [json.loads(line) for line in cli("dropped", dataset, "--json", "--text")[1].splitlines()]
    assert sorted((drop["record"], drop["id"]) for drop in listed) == [(n + 1, None) for n in range(0, 60, 3)]
    assert all(drop["excerpt"].startswith(f"ask {drop['record'] - 1}\n") for drop in listed)


def test_dropped_and_the_report_show_each_drop_as_text(mill, cli, tmp_path):
    hostile = "<script>alert(1)</script>\x1b[2J"
    benchmark = write_jsonl(tmp_path / "bench.jsonl", [prose(1, 16), hostile + prose(2, 16)])
    docs = [f"{hostile} {prose(0)}", f"{hostile} {prose(0)} Again.", hostile + prose(2), "x", prose(3)]
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": t, "id": f"{hostile}{n}", "n": n} for n, t in enumerate(docs)])
    flags = {"dedup": "near", "decontaminate": benchmark, "min_tokens": 2, "where": "n < 4", "id_column": "id"}
    dataset = mill(source, max_target_length=512, **flags)
    status, out, _ = cli("dropped", dataset, "--text")
    assert (status, "\x1b" in out, out.splitlines()[-1]) == (0, False, "4 dropped records.")
    duplicate, its_text, kept, difference, _ = cli("dropped", dataset, "--reason=near", "--text")[1].splitlines()
    assert ("record 2" in duplicate, "a.jsonl, record 1" in kept, its_text.endswith(f"{prose(0)} Again.")) == (
        True,
    ) * 3
    assert difference == f"   difference: {' '.join(prose(0).split()[-5:])} {{+Again.+}}"
    cli("report", dataset, "--output", tmp_path / "report.html", "--text")
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page
    for words in (
        "n is 4",
        prose(2),
        "near duplicate (similarity",
        "bench.jsonl: 1 items, in 1 records",
        "bench.jsonl, record 2",
    ):
        assert words in page
    assert (
        page.index("<td>where") < page.index("<td>contaminated") < page.index("<td>short") < page.index("<td>duplicate")
    )


def test_preview_and_the_dry_run_apply_the_filters(cli, tokenizer, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", numbered([prose(0), "Short.", prose(1), prose(2)]))
    flags = [
        "--input",
        source,
        "--tokenizer",
        tokenizer,
        "--max-target-length=64",
        "--quality=gopher",
        "--where=id < 3",
    ]
    flags += ["--dedup=near", "--decontaminate", write_jsonl(tmp_path / "bench.jsonl", [prose(1, 16)])]
    shown = cli("preview", *flags, "--records=4")[1]
    for words in (
        "2, dropped: quality: gopher min_words",
        "3, dropped: contaminated",
        "4, dropped: where",
        "Duplicates are",
    ):
        assert words in shown
    assert "dropped   3\n" in cli("prepare", *flags, "--output", tmp_path / "out", "--dry-run")[1]
    assert not (tmp_path / "out").exists()

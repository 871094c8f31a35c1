"""Which side of the holdout a record falls on."""

import hashlib
import random

import pytest

from beam_jobs.job import NEWEST_RULE
from beam_jobs.sources.holdout import Holdout
from shard_format import DataError, UsageError
from tests.fixtures import chat, documents, segments, summary, texts, write_jsonl

DOCUMENTS = documents(150)


def held_out(dataset):
    """The numbers of the records that are held out. Both sides must have some."""
    numbers = {segment.record for segment in segments(f"{dataset}/holdout")}
    assert 0.1 < len(numbers) / summary(dataset)["records_read"] < 0.5
    return numbers


def test_a_formatters_edits_move_no_record(mill, write_module):
    write_module(
        "edits.py",
        "def loud(r): return {'text': r['text'].upper()}\n"
        "def plain(r): return {'text': r['body']}\n"
        "def titled(r): return {'text': 'Title: ' + r['body']}\n",
    )
    plain, edited = (held_out(mill(DOCUMENTS, holdout_fraction=0.3, formatter=name)) for name in (None, "edits:loud"))
    assert plain == edited
    records = [{"body": text} for text in DOCUMENTS]
    plain, edited = (held_out(mill(records, holdout_fraction=0.3, formatter=f"edits:{n}")) for n in ("plain", "titled"))
    assert plain == edited


def test_a_chat_falls_on_one_side_in_every_layout(mill):
    layouts = [
        chat,
        lambda ask, say: {"instruction": ask, "output": say},
        lambda ask, say: {"prompt": ask, "completion": f" {say}\n", "id": 7},
        lambda ask, say: {"conversations": [{"from": "human", "value": ask}, {"from": "gpt", "value": say}]},
        lambda ask, say: {"prompt": chat(ask)["messages"], "completion": [{"role": "assistant", "content": say}]},
        lambda ask, say: chat(ask, {"role": "assistant", "content": [{"type": "text", "text": say}]}),
        lambda ask, say: chat(ask, f"<think>Easy.</think>{say}"),
        lambda ask, say: chat(ask, say) | {"system": "Be brief."},
    ]
    first, *others = (
        held_out(mill([layout(f"Double {n}.", str(2 * n)) for n in range(100)], task="sft", holdout_fraction=0.3))
        for layout in layouts
    )
    assert others == [first] * len(others)


@pytest.mark.parametrize("task", ["pretrain", "sft"])
def test_a_key_keeps_its_records_together_in_any_format(mill, tmp_path, task):
    records = [
        {"text": t, "prompt": "a", "completion": str(n), "meta": {"site": n % 30}} for n, t in enumerate(DOCUMENTS)
    ]
    numbers = held_out(mill(records, task=task, holdout_fraction=0.3, holdout_key="meta.site"))
    sites = {(number - 1) % 30 for number in numbers}
    assert len(numbers) == 5 * len(sites)
    (table := tmp_path / "a.csv").write_text("text,site\n" + "".join(f"x,{site}\n" for site in range(30)))
    assert {line - 2 for line in held_out(mill(table, holdout_fraction=0.3, holdout_key="site"))} == sites


def test_a_record_that_lacks_the_key_is_bad_and_a_key_needs_a_holdout(mill):
    with pytest.raises((DataError, UsageError), match="no `site`"):
        mill(DOCUMENTS, holdout_fraction=0.3, holdout_key="site")
    with pytest.raises(UsageError, match="--holdout-key needs --holdout-fraction"):
        mill(DOCUMENTS, holdout_key="site")


def test_a_dataset_keeps_the_rule_that_it_was_created_with(mill, tmp_path):
    chats = [chat(f"Double {n}.", str(2 * n)) for n in range(100)]
    settings = {"task": "sft", "holdout_fraction": 0.3, "append": True}
    first = held_out(mill(chats, output=tmp_path / "out", holdout_rule=1, **settings))
    assert first != held_out(mill(chats, **settings))
    again = [record | {"id": 1} for record in chats]
    assert held_out(mill(again, output=tmp_path / "out", **settings)) == first
    assert summary(tmp_path / "out/holdout")["records_read"] == 2 * len(first)
    with pytest.raises(UsageError, match="holdout_rule"):
        mill([chat("a", "b")], output=tmp_path / "out", holdout_rule=2, **settings)


def test_rechunking_keeps_the_holdout_and_the_first_sources(mill, tmp_path, cli):
    for name, docs in (("a", DOCUMENTS), ("b", documents(40, seed=1))):
        write_jsonl(tmp_path / f"raw/{name}.jsonl", docs)
    first = mill(tmp_path / "raw", holdout_fraction=0.3, block_bytes=8000)
    second = mill(first, tokenizer=None, max_target_length=100)
    third = mill(second, tokenizer=None, max_target_length=32)
    for split in ("", "/holdout"):
        for dataset in (second, third):
            assert texts(dataset + split) == texts(first + split)
            sources = ({(each.file, each.record) for each in segments(name + split)} for name in (first, dataset))
            assert next(sources) == next(sources)
    assert cli("verify", third, "--deep", "--sample", "all")[0] == 0


def test_both_sides_share_one_budget_of_bad_records(mill):
    records = [{"ids": [number, 10**6 if number % 10 == 0 else 1]} for number in range(100)]
    settings = {"columns": "ids", "holdout_fraction": 0.5, "block_bytes": 200}
    with pytest.raises(DataError, match="more bad records than --max-bad-records 9"):
        mill(records, max_bad_records=9, **settings)
    dataset = mill(records, max_bad_records=10, **settings)
    assert summary(dataset)["records_rejected"] + summary(f"{dataset}/holdout")["records_rejected"] == 10


def test_copies_that_differ_only_in_ids_and_addresses_stay_together_under_a_formatter(mill, write_module):
    write_module("bodies.py", "def plain(r): return {'text': r['body']}\n")
    records = [
        {
            "id": n,
            "url": f"https://example.org/{n}",
            "seen": f"2026-01-01 10:{n}",
            "body": f"{text} and a few more words",
        }
        for n, text in enumerate(DOCUMENTS * 2)
    ]
    dataset = mill(records, holdout_fraction=0.3, formatter="bodies:plain")
    assert held_out(dataset)
    assert set(texts(dataset)).isdisjoint(texts(f"{dataset}/holdout"))


def test_a_side_that_was_decided_by_too_little_gets_a_warning(mill, write_module):
    chats = [chat("Classify this.", "yes") | {"system": f"Review {n}."} for n in range(200)]
    assert "where about 20 were asked for" in summary(mill(chats, task="sft", holdout_fraction=0.1))["warnings"][0]
    dataset = mill(chats, task="sft", holdout_fraction=0.1, holdout_key="system")
    assert not any("held out" in warning for warning in summary(dataset)["warnings"])
    write_module("sites.py", "def host(r): return r | {'site': r['site'][:1]}\n")
    records = [{"text": text, "site": f"{n % 9}/{n}"} for n, text in enumerate(DOCUMENTS)]
    dataset = mill(records, holdout_fraction=0.3, holdout_key="site", formatter="sites:host")
    assert "the formatter changed the --holdout-key" in summary(dataset)["warnings"][0]


def test_a_rechunked_copy_keeps_a_holdout_that_was_empty_at_first(mill, tmp_path):
    for docs in (["a"], DOCUMENTS):
        source = mill(docs, output=tmp_path / "source", holdout_fraction=0.1, append=True)
        copy = mill(source, output=tmp_path / "copy", tokenizer=None, append=True)
        assert (summary(f"{copy}/holdout")["rows"] > 0) == (docs == DOCUMENTS)
    assert texts(f"{copy}/holdout") == texts(f"{source}/holdout")


def test_the_newest_rule_hashes_a_text_without_its_case_and_spacing():
    rng, holdout = random.Random(0), Holdout(0.5, None, None, NEWEST_RULE, None, lambda _, content: content)
    for _ in range(2000):
        text = "".join(rng.choices("aZ \t\x1f\xa0\u3000’éÉßİ中\ud800", k=rng.randrange(6)))
        plain = "".join(text.casefold().split()).encode(errors="surrogatepass")
        assert holdout.after_formatting({}, None, text) == int(hashlib.sha256(plain).hexdigest()[:16], 16)

"""Which side of the holdout a record falls on."""

import json
import random

import pytest
import tokenizers
import transformers
import xxhash

from beam_jobs.hashes import essence_of, essences_of
from shard_format import DataError, UsageError
from tests.curation.helpers import prose, words
from tests.fixtures import CASES, CHATML, chat, creating_under, documents, segments, summary, texts, write_jsonl

DOCUMENTS = documents(150)


def held_out(dataset):
    """The numbers of the records that are held out. Both sides must have some."""
    numbers = {segment.record for segment in segments(f"{dataset}/holdout")}
    assert 0.1 < len(numbers) / summary(dataset)["records_read"] < 0.5
    return numbers


def by_side(dataset):
    return [{segment.record - 1 for segment in segments(split)} for split in (dataset, f"{dataset}/holdout")]


def test_the_text_that_is_trained_decides_whatever_a_formatter_strips(mill, write_module):
    write_module("edits.py", "def body(r): return {'text': r['page'].partition('|')[2].upper()}\n")
    pages = [{"page": f"Seen {copy} times|{text}"} for copy in range(2) for text in DOCUMENTS]
    plain = held_out(mill(DOCUMENTS, holdout_fraction=0.3))
    assert held_out(mill(pages, holdout_fraction=0.3, formatter="edits:body")) == plain | {n + 150 for n in plain}


def test_a_document_has_one_side_as_text_as_ids_and_in_a_dataset(mill, oracle):
    expected = held_out(mill(DOCUMENTS, holdout_fraction=0.3))
    assert held_out(mill([f"\n{text.replace(' ', '  ')}\r\n" for text in DOCUMENTS], holdout_fraction=0.3)) == expected
    as_ids = [{"ids": [*oracle.encode(text), oracle.eos_token_id]} for text in DOCUMENTS]
    assert held_out(mill(as_ids, columns="ids", holdout_fraction=0.3)) == expected
    assert held_out(mill(mill(DOCUMENTS), holdout_fraction=0.3)) == expected


@pytest.mark.parametrize(("name", "task"), [("in", "dpo"), ("sft", "sft"), ("prefixes", "sft"), ("sft", "prompts")])
def test_no_held_out_opening_question_is_trained(mill, name, task):
    source = CASES / f"curation/holdout-prompt/{name}.jsonl"
    records = list(map(json.loads, source.read_text().splitlines()))
    dataset = mill(source, task=task, holdout_fraction=0.1, max_target_length=512)
    trained, held = (
        {str((records[n].get("prompt") or records[n]["messages"])[0]) for n in own} for own in by_side(dataset)
    )
    assert held and trained and held.isdisjoint(trained)


def test_a_question_has_one_side_in_every_task(mill):
    asks = ["Good {} please.", "Hi, define {}.", "Hello, how are you {}?", "{}, thanks."] * 25
    questions = list(map(str.format, asks, words(random.Random(0), 100)))
    forms = [
        ("sft", lambda ask: chat(ask.upper(), "Nobody.", "Are you sure?", "Yes.") | {"system": "Be brief."}),
        ("prompts", chat),
        ("sft", lambda ask: chat("Good morning, everyone!", "Hello.", ask, "Nobody.")),
        (
            "dpo",
            lambda ask: {
                "prompt": f"\n\nHuman: {ask}\n\nAssistant: Who?\n\nHuman: Well?",
                "chosen": "A",
                "rejected": "B",
            },
        ),
        ("dpo", lambda ask: {"prompt": ask, "chosen": "A miller.", "rejected": "No."}),
        ("dpo", lambda ask: {"chosen": f"{ask} It is a miller.", "rejected": f"{ask} It is not known."}),
    ]
    settings = {"holdout_fraction": 0.3, "max_target_length": 256}
    first, *others = (held_out(mill(list(map(form, questions)), task=task, **settings)) for task, form in forms)
    assert others == [first] * 5


@pytest.mark.parametrize(
    "greeting",
    [
        "Hi",
        "Hello there!",
        "Hello, how are you?",
        "Hello again",
        "Hey assistant, good day! How are you?",
        "Okay, thanks",
        "你好",
    ],
)
def test_after_a_greeting_more_of_the_chat_decides(mill, greeting):
    settings = {"task": "sft", "holdout_fraction": 0.3, "max_target_length": 256}
    answered_twice = [chat(greeting, "Yes?", f"Double {n}.", answer) for answer in "ab" for n in range(100)]
    numbers = held_out(mill(answered_twice, **settings))
    assert {n + 100 for n in numbers if n <= 100} == {n for n in numbers if n > 100}
    assert held_out(mill([chat(greeting, text) for text in documents(100, longest=9)], **settings))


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
    with pytest.raises(DataError, match="line 1: .*no `site`"):
        mill(DOCUMENTS, holdout_fraction=0.3, holdout_key="site")
    with pytest.raises(UsageError, match="--holdout-key needs --holdout-fraction"):
        mill(DOCUMENTS, holdout_key="site")


def test_a_dataset_keeps_the_rule_that_it_was_created_with(mill, tmp_path):
    chats = [chat(f"Double {n}.", str(2 * n)) for n in range(100)]
    settings = {"task": "sft", "holdout_fraction": 0.3, "append": True}
    with creating_under(holdout_rule=1):
        first = held_out(mill(chats, output=tmp_path / "out", **settings))
    assert first != held_out(mill(chats, **settings))
    again = [record | {"id": 1} for record in chats]
    assert held_out(mill(again, output=tmp_path / "out", **settings)) == first
    assert summary(tmp_path / "out/holdout")["records_read"] == 2 * len(first)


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


def test_both_sides_share_one_budget_of_bad_records(mill, tmp_path):
    """A template refuses a chat only once it has a side. What is refused on reading all counts in the main one."""
    (template := tmp_path / "picky.jinja").write_text(
        "{% if messages[-1].content == 'Never.' %}{{ raise_exception('refused') }}{% endif %}" + CHATML
    )
    records = [chat(f"Double {n}.", "Never." if n % 10 == 9 else str(2 * n)) for n in range(100)]
    settings = {"task": "sft", "chat_template": str(template), "holdout_fraction": 0.5}
    with pytest.raises(DataError, match="more bad records than --max-bad-records 9"):
        mill(records, max_bad_records=9, **settings)
    dataset = mill(records, max_bad_records=10, **settings)
    rejected = [summary(split)["records_rejected"] for split in (dataset, f"{dataset}/holdout")]
    assert sum(rejected) == 10 and all(rejected)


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


def test_a_share_that_is_far_off_stops_the_job_and_its_remedy_works(mill, tmp_path):
    chats = [chat("Classify this review.", "yes") | {"system": f"Review {n}."} for n in range(200)]
    settings = {"task": "sft", "holdout_fraction": 0.1, "output": tmp_path / "out"}
    with pytest.raises(DataError, match="about 20 were asked for: many records open with the same"):
        mill(chats, **settings)
    assert not (tmp_path / "out/manifest.json").exists()
    assert not any("held out" in each for each in summary(mill(chats, holdout_key="system", **settings))["warnings"])
    by_few = mill(chats, task="sft", holdout_fraction=0.3, holdout_key="messages", output=tmp_path / "keyed")
    assert "where about 60 were asked for" in summary(by_few)["warnings"][0]


def test_a_share_that_is_far_off_by_chance_is_no_error(mill):
    unlucky = [text for text in (f"page {n}" for n in range(200)) if essence_of(text) >= 2**64 // 10]
    figures = summary(mill(unlucky, holdout_fraction=0.1))
    assert (figures["records_kept"], figures["records_held_out"]) == (len(unlucky), 0)
    assert "by chance" in figures["warnings"][0]


def test_an_append_that_puts_the_share_far_off_adds_nothing(mill, tmp_path):
    settings = {"holdout_fraction": 0.2, "output": tmp_path / "out", "append": True}
    dataset = mill(DOCUMENTS, **settings)
    with pytest.raises(DataError, match="(?s)copies of a few.*leave the new files out"):
        mill(["Page not found"] * 2000, **settings)
    assert summary(dataset)["snapshot"] == 1
    assert summary(mill(["Page not found"] * 50, **settings))["snapshot"] == 2


def test_a_key_that_a_formatter_edits_counts_as_edited(mill, write_module):
    write_module("sites.py", "def host(r): return r | {'site': r['site'].partition('/')[0]}\n")
    records = [{"text": text, "site": f"{n % 30}/{n}"} for n, text in enumerate(DOCUMENTS)]
    dataset = mill(records, holdout_fraction=0.3, holdout_key="site", formatter="sites:host")
    trained, held = ({n % 30 for n in own} for own in by_side(dataset))
    assert held and held.isdisjoint(trained)


def test_curating_a_dataset_keeps_its_holdout_and_warns_of_nothing(mill):
    source = mill([*map(prose, range(60)), *(f"Too short, {n}." for n in range(20))], holdout_fraction=0.5)
    curated = mill(source, tokenizer=None, quality="gopher", holdout_fraction=0.1)
    assert summary(curated)["warnings"] == []
    held = {text for text in texts(f"{source}/holdout") if "short" not in text}
    assert len(held) > 20 and held == set(texts(f"{curated}/holdout"))


@pytest.mark.parametrize("is_normalised", [False, True])
def test_a_sample_takes_the_same_documents_from_raw_files_and_from_their_dataset(
    mill, tokenizer, tmp_path, is_normalised
):
    if is_normalised:  # then its tokens do not give the text back
        loaded = transformers.AutoTokenizer.from_pretrained(tokenizer)
        loaded.backend_tokenizer.normalizer = tokenizers.normalizers.NFKD()
        loaded.save_pretrained(tokenizer := tmp_path / "tokenizer")
    docs = [f"Café {text}" for text in DOCUMENTS]
    from_raw = texts(mill(docs, tokenizer=tokenizer, sample_fraction=0.4))
    assert 40 < len(from_raw) < 80
    assert texts(mill(mill(docs, tokenizer=tokenizer), tokenizer=None, sample_fraction=0.4)) == from_raw


def test_a_rechunked_copy_keeps_a_holdout_that_was_empty_at_first(mill, tmp_path):
    for docs in (["a"], DOCUMENTS):
        source = mill(docs, output=tmp_path / "source", holdout_fraction=0.1, append=True)
        copy = mill(source, output=tmp_path / "copy", tokenizer=None, append=True)
        assert (summary(f"{copy}/holdout")["rows"] > 0) == (docs == DOCUMENTS)
    assert texts(f"{copy}/holdout") == texts(f"{source}/holdout")


def test_the_essences_of_a_large_block_are_those_of_its_texts():
    rng = random.Random(0)
    plain = [*map(chr, range(128)), "’", "é", "中", "\ud800"]
    texts = ["".join(rng.choices(plain, k=rng.choice([0, 1, 9, 700]))) for _ in range(3000)] * 9
    texts = [text + rng.choice("\xa0\u3000ÉßİΣЖ\U00010400") if rng.random() < 0.1 else text for text in texts]
    assert sum(map(len, texts)) > 4 << 20
    folded = ("".join(text.casefold().split()).encode(errors="surrogatepass") for text in texts)
    assert essences_of(texts) == list(map(xxhash.xxh3_64_intdigest, folded))


def test_an_essence_is_the_hash_of_a_text_without_its_case_and_spacing():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("aZ \t\x1f\xa0\u3000’éÉßİΣЖ中\ud800", k=rng.randrange(16)))
        assert essence_of(text) == xxhash.xxh3_64_intdigest(
            "".join(text.casefold().split()).encode(errors="surrogatepass")
        )

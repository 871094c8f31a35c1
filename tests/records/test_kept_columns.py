"""A value for each example, from its record to the batch."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from beam_jobs import Recipe
from reader import GrainPipelineBuilder, UsageError
from shard_format import DataError
from shard_format.tally import Group
from tests.fixtures import chat, documents, everything, previewed, said, segments, summary, write_jsonl

TEXTS = documents(60, longest=60)
SHORT = [text + "." for text in documents(60, longest=4)]
RECORDS = {
    "pretrain": [{"text": text} for text in TEXTS],
    "sft": [chat(text, "flour") for text in SHORT],
    "dpo": [{"prompt": text, "chosen": " flour", "rejected": " water"} for text in SHORT],
    "prompts": [{"question": text, "answer": text[::-1]} for text in SHORT],
}


def values_of(number):
    """Those of the record with this number, from 1."""
    return {"reward": number / 4 - 3, "meta.good": number % 2 == 0, "tags": [f"line\n{number}", {"é": None}]}


def with_values(records):
    given = [values_of(number) for number in range(1, len(records) + 1)]
    return [
        r | {"reward": v["reward"], "meta": {"good": v["meta.good"]}, "tags": v["tags"]}
        for r, v in zip(records, given, strict=True)
    ]


def check(builder, rows=200):
    """Each token has its own record's numbers, and padding has 0."""
    builder = builder.batch(rows, drop_remainder=False)
    batch, traced = next(iter(builder.build())), builder.trace(0)
    for name in ("reward", "meta.good"):
        wanted = np.zeros((rows, builder.layout.length if "inputs" in batch else 1), np.float32)
        for each in traced:
            wanted[each.batch_row, each.start : each.start + each.length] = values_of(each.record)[name]
        assert batch[name].dtype == np.float32
        assert np.array_equal(batch[name], wanted)
    assert "tags" not in batch
    assert traced
    assert [each.columns for each in traced] == [values_of(each.record) for each in traced]


KEEP = {"keep_columns": "reward,meta.good,tags", "block_bytes": 3000}


@pytest.mark.parametrize(
    ("task", "settings"),
    [("pretrain", {"packing": "concat"}), ("pretrain", {"bos_every_chunk": True}), *((task, {}) for task in RECORDS)],
)
def test_values_reach_the_batch_and_survive_a_removal(mill, cli, tmp_path, task, settings):
    source = write_jsonl(tmp_path / "a.jsonl", with_values(RECORDS[task]))
    dataset = mill(source, task=task, **KEEP, **settings)
    check(GrainPipelineBuilder(dataset).shuffle(1))
    assert Group.UNREAD_COLUMN not in summary(dataset)["usage"]
    before = {each.record: each.completion.tolist() for each in segments(dataset)}
    assert cli("remove", dataset, "--record", f"{source}:7", "--purge")[0] == 0
    check(GrainPipelineBuilder(dataset))
    assert {each.record: each.completion.tolist() for each in segments(dataset)} == {
        n: c for n, c in before.items() if n != 7
    }
    assert cli("verify", dataset, "--sample", "all")[0] == 0


def test_values_follow_split_rows_merged_rows_and_a_new_length(mill):
    dataset = mill(with_values(RECORDS["pretrain"]), **KEEP)
    check(GrainPipelineBuilder(dataset).split_rows(24), rows=300)
    check(GrainPipelineBuilder(mill(dataset, tokenizer=None, max_target_length=40)))
    merged = next(iter(GrainPipelineBuilder(dataset).merge_segments().batch(summary(dataset)["rows"]).build()))
    assert np.array_equal(merged["reward"], everything(dataset)["reward"])


def test_a_pairs_value_reaches_a_mesh_that_splits_the_sequence(mill):
    builder = GrainPipelineBuilder(mill(with_values(RECORDS["dpo"]), task="dpo", **KEEP)).batch(4).with_source_ids()
    batch = next(iter(builder.to_mesh(jax.make_mesh((4, 2), ("a", "b")), PartitionSpec("a", "b")).build()))
    assert np.asarray(batch["reward"]).tolist() == [[values_of(n)["reward"]] for n in range(1, 5)]


def test_a_kept_label_keeps_the_answers_that_are_bad(mill, tmp_path):
    (tmp_path / "kto.csv").write_text("prompt,completion,label,zip\na,b,TRUE,007\nc,d,False,010\n")
    found = segments(mill(tmp_path / "kto.csv", task="sft", keep_columns="label,zip"))
    assert [each.columns for each in found] == [{"label": True, "zip": "007"}, {"label": False, "zip": "010"}]


def test_a_label_that_is_spelled_in_json_reaches_the_batch(mill):
    records = [chat("a", "b") | {"label": label, "hash": 2**60 + 1} for label in ("true", "false")]
    dataset = mill(records, task="sft", keep_columns="label,hash", packing="none")
    batch = everything(dataset)
    assert (batch["label"][:, 0].tolist(), "hash" in batch) == ([1, 0], False)


def test_csv_spells_numbers_more_freely_than_json(mill, tmp_path):
    (tmp_path / "a.csv").write_text("text,w\na,.5\nb,1.\nc,+1\nd,-.25e1\n")
    assert everything(mill(tmp_path / "a.csv", keep_columns="w", packing="none"))["w"][:, 0].tolist() == [
        0.5,
        1,
        1,
        -2.5,
    ]


def test_a_formatters_value_comes_before_the_records(mill, write_module):
    write_module("halves.py", "def f(r):\n    return [{'text': 'a'}, {'text': 'b', 'w': r['w'] / 2}]")
    found = segments(mill([{"w": 3}], formatter="halves:f", keep_columns="w"))
    assert sorted((each.part, each.columns["w"]) for each in found) == [(0, 3), (1, 1.5)]


@pytest.mark.parametrize("value", [None, "1/2", 1e39, [1, 2], "nan"])
def test_a_number_that_is_none_is_a_bad_record_and_the_remedy_works(mill, value):
    records = [{"text": "a", "w": 1}, {"text": "b", "w": 2}, {"text": "c", "w": value}]
    with pytest.raises(DataError, match="line 3: a kept column is not a finite number .*--keep-columns w:json"):
        mill(records, keep_columns="w")
    assert segments(mill(records, keep_columns="w:json"))[2].columns == {"w": value}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("rewrad", "no value of `rewrad`.*the columns are: text, w"),
        ("w,w", "twice"),
        ("w:float", "w:number or w:json"),
        ("targets", "clash"),
    ],
)
def test_a_column_that_cannot_be_kept_is_refused_at_launch(mill, names, message):
    with pytest.raises(UsageError, match=message):
        mill([{"text": "a", "w": 1, "targets": 2}], keep_columns=names)


def test_an_append_and_a_mixture_need_the_same_numbers(mill):
    dataset = mill([{"text": "a", "w": 1}], keep_columns="w")
    with pytest.raises(UsageError, match="--keep-columns was .'w:number'. and is now .'w:json'."):
        mill([{"text": "b", "w": "2"}], keep_columns="w:json", output=dataset, append=True)
    mill([{"text": "b", "w": "2"}], keep_columns="w", output=dataset, append=True)
    assert everything(dataset)["w"][:, 0].tolist() == [1, 2]
    with pytest.raises(UsageError, match="different batch arrays"):
        GrainPipelineBuilder.mix({dataset: 1, mill(["c"]): 1})


def test_a_long_document_may_not_repeat_a_large_value(mill):
    with pytest.raises(DataError, match="over 65,536 bytes"):
        mill([{"text": "a", "page": "x" * 70_000}], keep_columns="page")


@pytest.mark.parametrize(
    ("record", "settings", "answer"),
    [
        ({"question": "q", "answer": "It is\n#### 72"}, {"reasoning_separator": "####"}, "72"),
        ({"question": "q", "answer": ["Paris", 1900]}, {}, ["Paris", "1900"]),
        ({"ask": "q", "ok": {"text": ["a", "b"]}}, {"columns": "ask,ok.text"}, ["a", "b"]),
        ({"prompt": chat("q")["messages"], "reward_model": {"ground_truth": 7}}, {}, "7"),
        (chat("q", "a long proof") | {"ground_truth": "7"}, {}, "7"),
        (chat("p", "r", "q", "7"), {"system": "s"}, "7"),
        (chat("q", "<think>hmm</think>\n7"), {}, "7"),
        ({"prompt": "q", "response": "It is 3, I think", "answer": "2"}, {}, "2"),
        ({"question": "q", "answer": "so #### 3", "ground_truth": "2"}, {"reasoning_separator": "####"}, "2"),
        ({"question": "q", "answers": ["2", "", None]}, {}, ["2"]),
        ({"prompt": "q", "reward_model": {"ground_truth": {"target": ["a", "b"]}}}, {}, ["a", "b"]),
        ({"prompt": "q", "ground_truth": {"in": [1], "out": [2]}}, {}, '{"in": [1], "out": [2]}'),
        ({"prompt": "q"}, {}, None),
    ],
)
def test_an_answer_is_kept_as_plain_text_or_a_list(tokenizer, tmp_path, record, settings, answer):
    source = write_jsonl(tmp_path / "a.jsonl", [record])
    _, preview = previewed(source, tokenizer=tokenizer, task="prompts", keep_answers=True, **settings)
    assert "not read" not in said(preview)
    assert ("missing or null" in said(preview)) == (answer is None)
    (shown,) = preview.records()
    assert shown.segments[0].columns == {"question": "q", "answer": answer}


def test_prompts_for_sampling_are_padded_on_the_left(mill, oracle):
    settings = {"task": "prompts", "max_prompt_length": 40, "keep_answers": True, **KEEP}
    dataset = mill(with_values(RECORDS["prompts"]), packing="none", **settings)
    builder = GrainPipelineBuilder(dataset).batch(64, drop_remainder=False).for_sampling(with_text=True)
    (batch,) = builder.to_mesh(jax.make_mesh((8,), ("data",))).build()
    chats = [chat(text)["messages"] for text in SHORT]
    texts = oracle.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    wanted = oracle(texts + [""] * 4, padding="max_length", max_length=40, padding_side="left")
    assert np.asarray(batch["prompt_ids"]).tolist() == wanted["input_ids"]
    assert np.asarray(batch["prompt_mask"]).tolist() == wanted["attention_mask"]
    assert batch["prompts"].tolist() == texts + [""] * 4
    assert batch["answer"].tolist() == [text[::-1] for text in SHORT] + [None] * 4
    assert (np.asarray(batch["reward"])[2].tolist(), batch["tags"][2]) == (
        [values_of(3)["reward"]],
        values_of(3)["tags"],
    )

    with pytest.raises(UsageError, match="--packing none"):
        GrainPipelineBuilder(mill(RECORDS["prompts"], task="prompts")).for_sampling()
    with pytest.raises(UsageError, match="applies to --task prompts"):
        Recipe(output="x", max_target_length=8, keep_answers=True)

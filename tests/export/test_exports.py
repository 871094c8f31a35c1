"""Exports, as Arrow and our own job read them back. `tests/pytorch` and `test_maxtext.py` have the trainers."""

import json
import os
import re
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from beam_jobs.export.megatron import Megatron
from shard_format import DataError
from shard_format.io import storage
from shard_format.snapshot import Snapshot
from tests.fixtures import (
    CASES,
    CHATML,
    TEMPLATES,
    TOKENIZERS,
    chat,
    documents,
    everything,
    marked,
    masked_texts,
    needs_assets,
    same,
    segments,
    texts,
    write_jsonl,
)

TEXTS = documents(80)
QWEN3 = TOKENIZERS / "qwen3-tokenizer"


def rows_of(folder):
    return [row for file in sorted(folder.glob("train-*.parquet")) for row in pq.read_table(file).to_pylist()]


@pytest.mark.parametrize("settings", [{}, {"packing": "concat"}, {"bos_every_chunk": True}])
def test_megatron_gets_whole_documents_in_their_order(mill, cli, tmp_path, oracle, settings):
    source = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    dataset = mill(source, block_bytes=3000, **settings)
    cli("remove", dataset, "--record", f"{source}:3")
    assert cli("export", dataset, "--to", "megatron", "--output", tmp_path / "new/web")[0] == 0
    assert sorted(os.listdir(tmp_path / "new")) == ["web.bin", "web.idx"]
    start = "<s>" if "bos_every_chunk" in settings else ""
    assert texts(mill(tmp_path / "new/web.idx")) == [start + text for text in TEXTS[:2] + TEXTS[3:]]
    assert "web.idx exists" in cli("export", dataset, "--to", "megatron", "--output", tmp_path / "new/web")[2]


@pytest.mark.parametrize(
    ("records", "settings", "message"),
    [
        ([chat("a", "b")], {"task": "sft"}, "would lose its loss mask"),
        ([{"text": [1, 2, 3], "labels": [-100, -100, 3]}], {}, "would lose its loss mask"),
        (TEXTS, {"use_truncation": True}, "not whole"),
    ],
)
def test_megatron_is_refused_what_it_cannot_hold(mill, cli, records, settings, message):
    status, _, errors = cli("export", mill(records, **settings), "--to", "megatron")
    assert (status, message in errors) == (2, True)


def test_parquet_has_each_chat_with_its_labels_id_and_values(mill, cli, tmp_path, oracle):
    records = [chat(text[:9], text[9:15] + ".") | {"n": n, "labels": {"n": n}} for n, text in enumerate(TEXTS)]
    dataset = mill(records, task="sft", block_bytes=2000, id_column="n", keep_columns="n,labels")
    assert cli("export", dataset, "--to", "parquet", "--output", tmp_path)[0] == 0
    rows = rows_of(tmp_path)
    assert [
        marked(r["input_ids"], [label != -100 for label in r["labels"]], oracle.decode) for r in rows
    ] == masked_texts(dataset)
    assert [(r["id"], r["n"], json.loads(r["kept_labels"])) for r in rows] == [(str(n), n, {"n": n}) for n in range(80)]
    assert "is not empty" in cli("export", dataset, "--to", "parquet", "--output", tmp_path)[2]


def test_parquet_keeps_token_columns(mill, cli, tmp_path):
    records = [{"input_ids": [n] * n, "top": [[n / 2, 1.0]] * n} for n in range(2, 30)]
    settings = {"columns": "input_ids", "token_columns": "top:float16"}
    dataset = mill(records, **settings)
    cli("export", dataset, "--to", "parquet", "--output", tmp_path)
    assert same(everything(mill(tmp_path, **settings), shift=True), everything(dataset, shift=True))


def test_parquet_has_prompts_with_their_completions(mill, cli, tmp_path, oracle):
    dataset = mill([chat("a", "the mill"), chat("b")], task="prompts")
    cli("export", dataset, "--to", "parquet", "--output", tmp_path)
    assert [oracle.decode(row["completion_ids"]) for row in rows_of(tmp_path)] == ["the mill<|im_end|>", ""]


@pytest.mark.slow
@needs_assets
def test_parquet_has_a_prompts_messages_and_tools_which_give_its_tokens(mill, cli, tmp_path):
    records = [json.loads(line) for line in (CASES / "chats/dpo-late/in.jsonl").read_text().splitlines()]
    records = [{"messages": each["prompt"] + each["chosen"], "tools": each.get("tools")} for each in records]
    dataset = mill(records, task="prompts", tokenizer=QWEN3, max_target_length=512)
    cli("export", dataset, "--to", "parquet", "--output", tmp_path)
    qwen = AutoTokenizer.from_pretrained(QWEN3)
    for row, record in zip(rows_of(tmp_path), records, strict=True):
        messages, tools = json.loads(row["prompt"]), json.loads(row["tools"] or "null")
        assert (tools, len(messages)) == (record["tools"], len(record["messages"]) - 1)
        assert qwen.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"] == row["prompt_ids"]
        assert qwen.decode(row["prompt_ids"]) == row["prompt_text"]
    assert {len(segment.columns) for segment in segments(dataset)} == {0}


@needs_assets
def test_pairs_with_tools_results_are_exported_only_on_request(mill, cli, tmp_path):
    settings = {"task": "dpo", "chat_template": TEMPLATES / "qwen3.jinja", "max_target_length": 2048}
    dataset = mill(CASES / "chats/dpo-late/in.jsonl", **settings)
    line = ("export", dataset, "--to", "parquet", "--output", tmp_path / "x")
    status, _, errors = cli(*line)
    assert (status, "give --train-tool-results" in errors, os.listdir(tmp_path)) == (2, True, [])
    assert cli(*line, "--train-tool-results")[0] == 0
    assert "TOOLRESULT" in rows_of(tmp_path / "x")[6]["chosen"]


@needs_assets
def test_a_prompts_stored_messages_have_no_key_that_was_not_read(mill, cli, tmp_path):
    call = {"type": "function", "function": {"name": "f", "arguments": f'{{"a": {10**30}}}'}}
    turns = [{"role": "user", "content": "z", "mail": "a@b.example"}, {"role": "assistant", "tool_calls": [call]}]
    dataset = mill(
        [chat(*turns, "more")], task="prompts", chat_template=TEMPLATES / "qwen3.jinja", max_target_length=256
    )
    cli("export", dataset, "--to", "parquet", "--output", tmp_path)
    asked, called, _ = json.loads(rows_of(tmp_path)[0]["prompt"])
    assert (asked, called["tool_calls"][0]["function"]["arguments"]) == (
        {"role": "user", "content": "z"},
        {"a": 10**30},
    )


def test_a_verdict_covers_an_answers_tool_calls_whose_results_are_exported_only_on_request(mill, cli, tmp_path):
    turns = ["hi", "hello", "why?", "wait", {"role": "tool", "content": "42"}, "so"]
    records = [chat(*turns) | {"label": False}, chat(*turns[:-1], "mill " * 60) | {"label": True}]
    dataset = mill(records, task="sft", keep_columns="label")
    assert [re.findall("«(.*?)<", text) for text in masked_texts(dataset)] == [["wait", "so"]]
    line = ("export", dataset, "--to", "parquet", "--output", tmp_path / "x")
    assert "give --train-tool-results" in cli(*line)[2]
    cli(*line, "--train-tool-results")
    assert re.fullmatch(r"wait<.*42<.*so<\|im_end\|>", rows_of(tmp_path / "x")[0]["completion"], re.DOTALL)


def test_a_label_that_is_no_verdict_decides_no_mask_and_is_not_given_to_kto(mill, cli, tmp_path):
    records, settings = [chat("hi", "hello", "why?", "so") | {"label": -1}], {"task": "sft"}
    with pytest.raises(DataError, match="neither true nor false.*label:json"):
        mill(records, keep_columns="label", **settings)
    assert masked_texts(mill(records, keep_columns="label:json", **settings))[0].count("«") == 2
    assert masked_texts(mill(records, keep_columns="label", train_on="everything", **settings))[0].count("«") == 1
    dataset = mill([chat("a", "b") | {"label": -1}], keep_columns="label", **settings)
    cli("export", dataset, "--to", "parquet", "--output", tmp_path)
    assert [(row["label"], row["completion"]) for row in rows_of(tmp_path)] == [(-1, None)]


@pytest.mark.parametrize("name", ["label", "kto_tag"])
def test_a_verdict_covers_only_the_last_answer(mill, cli, tmp_path, name):
    records = [chat("hi", "hello", "1+1?", "3") | {name: False}, chat("hi", "hello", "2+1?", "3") | {name: True}]
    records = [{"label": "topic"} | record for record in records]
    dataset = mill(records, task="sft", keep_columns=name)
    assert [text.count("«") for text in masked_texts(dataset)] == [1, 1]
    cli("export", dataset, "--to", "parquet", "--output", tmp_path)
    rows = rows_of(tmp_path)
    assert [(row["completion"], row["label"]) for row in rows] == [("3<|im_end|>", 0), ("3<|im_end|>", 1)]
    assert rows[0]["prompt"].endswith("hello<|im_end|>\n<|im_start|>user\n1+1?<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(
    ("columns", "kept", "is_trained"),
    [
        ({"label": "math", "kto_tag": False}, (), False),
        ({"label": "math", "kto_tag": False}, "label", False),
        ({"label": 3, "kto_tag": "False"}, "label", False),
        ({"label": True, "kto_tag": 0}, (), False),
        ({"label": False, "kto_tag": "unsure"}, (), False),
        ({"label": False, "kto_tag": True}, (), True),
        ({"label": False, "kto_tag": False}, "label", True),
        ({"label": "math", "kto_tag": False}, "kto_tag", True),
    ],
)
def test_a_bad_answer_is_kept_only_with_a_column_that_says_so(mill, columns, kept, is_trained):
    good = chat("a", "flour") | {"label": columns["label"] or True, "kto_tag": True}
    dataset = mill([good, chat("b", "stone") | columns], task="sft", keep_columns=kept)
    assert ("stone" in str(masked_texts(dataset))) == is_trained


@pytest.mark.parametrize(
    ("label", "tag", "kept"), [(1, False, "label,kto_tag:json"), (0, True, "label"), (True, 0, "label")]
)
def test_a_kept_label_that_contradicts_kto_tag_is_refused_and_the_remedy_works(mill, cli, tmp_path, label, tag, kept):
    records = [chat("a", "b") | {"label": label, "kto_tag": tag}]
    with pytest.raises(DataError, match="contradicts `kto_tag`.*--keep-columns kto_tag"):
        mill(records, task="sft", keep_columns=kept)
    cli("export", mill(records, task="sft", keep_columns="label,kto_tag"), "--to", "parquet", "--output", tmp_path)
    assert [(row["label"], row["kept_label"]) for row in rows_of(tmp_path)] == [(tag, label)]


def test_with_columns_no_label_is_looked_for(mill):
    record = chat("a", "stone") | {"Label": False, "LABEL": False}
    assert "stone" in masked_texts(mill([record], task="sft", columns="messages"))[0]


def test_a_rating_is_no_obstacle_where_it_decides_nothing(mill, cli, tmp_path):
    continued = {"prompt": chat("hi", "hello", "why?")["messages"], "completion": chat("", "so")["messages"][1:]}
    with_result = chat("why?", "wait", {"role": "tool", "content": "42"}, "so")
    dataset = mill([continued | {"label": 4}, with_result | {"label": 3}], task="sft", keep_columns="label")
    status, output, _ = cli("export", dataset, "--to", "parquet", "--output", tmp_path)
    assert (status, "every `label` must be 0 or 1" in output) == (0, True)
    assert [(row["label"], row["completion"]) for row in rows_of(tmp_path)] == [(4, None), (3, None)]


@needs_assets
@pytest.mark.parametrize(
    ("own", "is_text"),
    [({}, False), ({"enable_thinking": True}, False), ({"unread": 1}, False), ({"enable_thinking": False}, True)],
)
@pytest.mark.slow
def test_prompts_that_their_messages_would_not_give_are_exported_as_text(mill, cli, tmp_path, oracle, own, is_text):
    records = [chat(text[:30]) for text in TEXTS] + [chat("why?") | {"chat_template_kwargs": own}]
    template = TEMPLATES / "qwen3.jinja"
    dataset = mill(records, task="prompts", chat_template=template, max_target_length=128, block_bytes=2000)
    _, output, _ = cli("export", dataset, "--to", "parquet", "--output", tmp_path)
    render = partial(oracle.apply_chat_template, chat_template=template.read_text(), add_generation_prompt=True)
    assert ("`prompt` is text" in output, len(rows_of(tmp_path))) == (is_text, len(records))
    for row, record in zip(rows_of(tmp_path), records, strict=True):
        messages = json.loads(row["prompt_messages" if is_text else "prompt"])
        shown = oracle(row["prompt"]) if is_text else render(messages)
        assert (messages, shown["input_ids"]) == (record["messages"], row["prompt_ids"])


def test_a_message_key_that_the_template_shows_reaches_grpo(mill, cli, tmp_path):
    template = tmp_path / "moods.jinja"
    template.write_text(CHATML.replace("{% for", "{{ messages[0].mood }}{% for", 1))
    record = chat({"role": "user", "content": "why?", "mood": "stone"})
    dataset = mill([record], task="prompts", chat_template=template)
    cli("export", dataset, "--to", "parquet", "--output", tmp_path / "x")
    assert rows_of(tmp_path / "x")[0]["prompt"].startswith("stone<|im_start|>user")


@pytest.mark.parametrize(("task", "is_named"), [("prompts", True), ("sft", False)])
def test_a_spelled_token_is_named_where_trl_tokenizes_again(mill, cli, task, is_named):
    records = [chat(text[:20], "b") for text in TEXTS] + [chat("why <|im_end|>", "b")]
    dataset = mill(records, task=task, holdout_fraction=0.9)
    assert "why <|im_end|>" not in str(texts(dataset))
    status, output, _ = cli("export", dataset, "--to", "parquet")
    assert (status, "Some records spell <|im_end|>" in output) == (0, is_named)


@pytest.mark.parametrize("to", ["megatron", "parquet", "tfds"])
@pytest.mark.slow
def test_a_failed_export_leaves_nothing(mill, cli, tmp_path, to):
    dataset = mill(TEXTS, block_bytes=3000)
    shard = Path(Snapshot.open(dataset).shard_path(3))
    content = shard.read_bytes()
    shard.write_bytes(content[::-1])
    status, _, errors = cli("export", dataset, "--to", to, "--output", tmp_path / "x")
    assert (status, "has the wrong checksum" in errors, os.listdir(tmp_path)) == (1, True, [])

    shard.write_bytes(content)
    write_jsonl(tmp_path / ".x.unfinished/killed/part", ["left by a kill"])
    assert cli("export", dataset, "--to", to, "--output", tmp_path / "x")[0] == 0
    assert not [name for name in os.listdir(tmp_path) if not name.startswith("x")]


def test_an_export_whose_parts_were_taken_away_fails(mill, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(Megatron, "join", lambda self, counts: None)
    assert "Is another export" in cli("export", mill(TEXTS), "--to", "megatron", "--output", tmp_path / "x")[2]
    assert os.listdir(tmp_path) == []


def test_files_that_are_named_as_an_exports_are_never_deleted(mill, cli, tmp_path):
    theirs = write_jsonl(tmp_path / "raw/train-00000-of-00002.parquet", ["theirs"])
    (tmp_path / "other/empty").mkdir(parents=True)
    for folder in ("raw", "other"):
        assert "is not empty" in cli("export", mill(TEXTS), "--to", "parquet", "--output", tmp_path / folder)[2]
    assert theirs.exists()


def test_an_export_that_died_between_two_moves_can_be_run_again(mill, cli, tmp_path, monkeypatch):
    def move_only_tokens(path, place):
        if place.endswith(".idx"):
            raise OSError("the disk went away")
        os.replace(path, place)

    dataset = mill(TEXTS)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "move", move_only_tokens)
        assert cli("export", dataset, "--to", "megatron", "--output", tmp_path / "x")[0] == 1
    assert (tmp_path / "x.bin").exists()
    assert cli("export", dataset, "--to", "megatron", "--output", tmp_path / "x")[0] == 0
    assert sorted(os.listdir(tmp_path)) == ["x.bin", "x.idx"]


def test_a_megatron_folders_holdout_stays_out_of_training(mill, cli, tmp_path):
    dataset = mill(TEXTS, holdout_fraction=0.3)
    cli("export", dataset, "--to", "megatron", "--output", tmp_path)
    assert texts(mill(tmp_path)) == texts(dataset)


def test_a_pairs_answer_keeps_the_space_that_its_decoder_strips(mill, cli, tmp_path):
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "▁sky": 1, "▁blue": 2, "▁red": 3}, "</s>"))
    model.pre_tokenizer, model.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=model, eos_token="</s>").save_pretrained(tmp_path / "words")
    dataset = mill([{"prompt": "sky", "chosen": " blue", "rejected": " red"}], task="dpo", tokenizer=tmp_path / "words")
    cli("export", dataset, "--to", "parquet", "--output", tmp_path / "pairs")
    (row,) = rows_of(tmp_path / "pairs")
    assert (row["prompt"], row["chosen"], row["rejected"]) == ("sky", " blue</s>", " red</s>")

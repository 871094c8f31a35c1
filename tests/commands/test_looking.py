"""inspect --row, preview, trace, verify and export."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from beam_jobs.job import ROWS_VERSION
from beam_jobs.output import write
from beam_jobs.steps import Steps
from beam_jobs.tokenizer import audited
from reader import GrainPipelineBuilder
from tests.fixtures import chat, documents, segments, summary, take, write_jsonl


def test_a_row_shows_its_segments_masks_and_sources_with_control_characters_defused(mill, tmp_path, cli):
    source = write_jsonl(tmp_path / "chats.jsonl", [chat("a\x1b[2J\r\u202e", "b⟧"), chat("c", "d")])
    status, output, _ = cli("inspect", mill(source, task="sft", max_target_length=128), "--row", 0)
    assert status == 0
    assert "│ a\\x1b[2J\\r\\u202e<|im_end|>↵\n│ <|im_start|>assistant↵\n│ ⟦b\\u27e7<|im_end|>⟧↵" in output
    assert [line.split(": ")[-1] for line in output.splitlines() if line[0] == "─"] == [
        f"{source}, record {number}, from token 0" for number in (1, 2)
    ]


def test_a_row_that_does_not_exist_is_bad_usage(web, cli):
    assert cli("inspect", web, "--row", summary(web)["rows"])[0] == 2


def test_preview_shows_the_first_records_and_writes_nothing(tmp_path, tokenizer, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "c.jsonl", [chat("a", "b"), chat("a"), {"messages": 3}, chat("never", "shown")])
    status, output, _ = cli(
        "preview", "--input=c.jsonl", f"--tokenizer={tokenizer}", "--task=sft", "--max-target-length=64"
    )
    assert status == 1
    assert "⟦b<|im_end|>⟧" in output
    assert "record 2, dropped: there is no answer to train" in output
    assert "record 3, rejected: a column is not a list of messages" in output
    assert "never" not in output
    assert os.listdir() == ["c.jsonl"]


def test_trace_finds_a_past_step_from_a_state_or_from_settings(web, mill, tmp_path, cli):
    other = mill(documents(40, seed=8))
    first = iter(GrainPipelineBuilder.mix({web: 1, other: 3}).shuffle(5).batch(4).build())
    seen = take(first, 3)
    second = iter(GrainPipelineBuilder.mix({web: 3, other: 1}).shuffle(5).batch(6).build())
    second.set_state(first.get_state())
    seen += take(second, 3)
    (state := tmp_path / "state.json").write_text(json.dumps(second.get_state()))
    traces = [json.loads(cli("trace", other, web, "--state", state, "--step", step, "--json")[1]) for step in range(6)]
    for batch, found in zip(seen, traces, strict=True):
        assert [token for s in found for token in s["tokens"]] == batch["inputs"][
            batch["inputs_segmentation"] > 0
        ].tolist()
        for s in found:
            document = json.loads(Path(s["file"]).read_text().splitlines()[s["record"] - 1])["text"]
            assert s["text"].removesuffix("</s>").strip("\ufffd") in document
    settings = ("--weights", 1, 3, "--seed", 5, "--batch-size", 4, "--step", 2, "--json")
    assert json.loads(cli("trace", web, other, *settings)[1]) == traces[2]
    assert "not among the sources given" in cli("trace", web, "--state", state, "--step", 0)[2]


def test_trace_says_what_it_assumed_and_finds_the_state_in_a_checkpoints_folder(web, tmp_path, cli):
    assert "taken to be unshuffled" in cli("trace", web, "--batch-size", 4, "--step", 0)[2]
    for step, seed in ((9, 1), (10, 2)):
        (folder := tmp_path / f"checkpoints/{step}/reader").mkdir(parents=True)
        state = iter(GrainPipelineBuilder(web).shuffle(seed).batch(4).build()).get_state()
        (folder / "process_0.json").write_text(json.dumps(state))
    _, output, errors = cli("trace", web, "--state", tmp_path / "checkpoints", "--step", 0)
    assert "10/reader/process_0.json" in errors
    assert cli("trace", web, "--batch-size", 4, "--seed", 2, "--step", 0)[1:] == (output, "")


@pytest.mark.parametrize("flags", [[], pytest.param(["--workers", 2], marks=pytest.mark.slow)])
def test_verify_names_each_damaged_shard_and_repair_rebuilds_only_those(web, tmp_path, cli, flags):
    copy = shutil.copytree(web, tmp_path / "copy")
    missing, short, flipped, *sound = sorted(copy.glob("shards/*"))
    stamps = [shard.stat().st_mtime_ns for shard in sound]
    missing.unlink()
    os.truncate(short, 100)
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"x")
    status, _, errors = cli("verify", copy, *flags)
    assert status == 1
    for shard, what in ((missing, "is missing"), (short, "has a size of 100"), (flipped, "has the wrong checksum")):
        assert f"{shard} {what}" in errors
    assert "3 rebuilt" in cli("verify", copy, "--repair", *flags)[1]
    assert [shard.stat().st_mtime_ns for shard in sound] == stamps
    assert all(s.read_bytes() == Path(web, "shards", s.name).read_bytes() for s in (missing, short, flipped))


def test_verify_checks_the_accounting(web, tmp_path, cli):
    manifest = shutil.copytree(web, tmp_path / "copy") / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"records_kept": 300', '"records_kept": 301'))
    status, _, errors = cli("verify", manifest.parent)
    assert status == 1
    assert "counts 301 records kept, but the shards give 300" in errors


def test_verify_checks_the_rows_themselves(mill, cli, monkeypatch):
    def past_the_vocabulary(self, block):
        block.chunks.values["tokens"][3] = 60000
        return encode(self, block)

    encode = Steps.encode
    monkeypatch.setattr(Steps, "encode", past_the_vocabulary)
    assert "row 0: a token is outside the vocabulary" in cli("verify", mill(documents(5)))[2]


def with_reversed_tokens(mill, monkeypatch, version=ROWS_VERSION):
    with monkeypatch.context() as patch:
        patch.setattr(write, "ROWS_VERSION", version)
        encode = audited.AuditedTokenizer.encode
        patch.setattr(audited.AuditedTokenizer, "encode", lambda *given: [ids[::-1] for ids in encode(*given)])
        return mill(documents(20))


def test_a_shard_from_an_older_version_of_the_algorithms_is_not_called_damaged(mill, cli, monkeypatch):
    dataset = with_reversed_tokens(mill, monkeypatch, version=1)
    status, output, _ = cli("verify", dataset, "--deep")
    assert status == 0
    assert "1 shards are intact, but from an older version" in output
    next(Path(dataset).glob("shards/*")).unlink()
    assert "from an older version of tokenmill" in cli("verify", dataset, "--repair")[2]


def test_a_deep_check_finds_what_the_audit_missed(mill, cli, monkeypatch):
    dataset = with_reversed_tokens(mill, monkeypatch)
    assert cli("verify", dataset)[0] == 0
    assert "differs at row 0 from what the reference tokenizer makes" in cli("verify", dataset, "--deep")[2]


@pytest.mark.parametrize("task", ["pretrain", "sft", "dpo", "prompts"])
def test_every_task_verifies_deeply_until_its_source_changes(mill, tmp_path, cli, task):
    records = [{"text": t, "prompt": t[:9], "completion": "a", "chosen": "a", "rejected": "b"} for t in documents(30)]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    dataset = mill(source, task=task, holdout_fraction=0.2, block_bytes=4000)
    status, output, _ = cli("verify", dataset, "--deep", "--sample", "all")
    assert status == 0
    assert f"{summary(dataset)['shards']} shards equal the reference" in output
    source.write_text("{}")
    assert "a.jsonl has changed" in cli("verify", dataset, "--deep")[2]


def test_an_export_opens_in_tfds_with_every_chunk(mill, tmp_path, cli):
    import tensorflow_datasets as tfds

    dataset = mill(documents(80), holdout_fraction=0.2, block_bytes=9000)
    (tmp_path / "tfds").mkdir()
    assert cli("export", dataset, "--to", "tfds", "--output", tmp_path / "tfds")[0] == 0
    builder = tfds.builder_from_directory(tmp_path / "tfds")
    for split, folder in (("train", dataset), ("validation", f"{dataset}/holdout")):
        exported = [np.asarray(example["ids"]).tolist() for example in builder.as_data_source(split)]
        assert sorted(exported) == sorted(s.tokens.tolist() for s in segments(folder))
    assert "is not empty" in cli("export", dataset, "--to", "tfds", "--output", tmp_path / "tfds")[2]


def test_an_export_that_would_lose_a_mask_is_refused(mill, cli):
    status, _, errors = cli("export", mill([chat("a", "b")], task="sft"), "--to", "tfds")
    assert status == 2
    assert "would lose its loss mask" in errors

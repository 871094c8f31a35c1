"""Beam's options are checked, and the tests' own runner does what Beam's does."""

from pathlib import Path

import apache_beam as beam
import pytest

from beam_jobs import Prepare, Recipe, launch
from beam_jobs.runners.options import parse_options
from shard_format import UsageError
from tests import eager_runner
from tests.fixtures import chat, documents, summary, write_jsonl

TEXTS = documents(60)
RECORDS = {
    "pretrain": TEXTS,
    "sft": [chat(text[:30], text[30:50]) for text in TEXTS],
    "dpo": [{"prompt": text[:30], "chosen": " the mill", "rejected": " old stone"} for text in TEXTS],
    "prompts": [chat(text[:30], text[30:50]) for text in TEXTS],
}


def test_an_abbreviated_option_of_beams_is_refused(cli, tokenizer, tmp_path):
    assert parse_options(["--temp_location=scratch"]).get_all_options()["temp_location"] == "scratch"
    with pytest.raises(UsageError, match="--temp_loc is neither a tokenmill flag nor a Beam option"):
        parse_options(["--temp_loc=scratch"])
    flags = ["--input", write_jsonl(tmp_path / "a.jsonl", ["the mill"]), "--output", tmp_path / "out"]
    status, _, errors = cli("prepare", *flags, "--tokenizer", tokenizer, "--max-target-length=8", "--temp_loc", "a")
    assert (status, (tmp_path / "out").exists()) == (2, False)
    assert "--temp_loc is neither" in errors


@pytest.mark.parametrize("task", RECORDS)
def test_beams_runner_and_the_eager_one_write_the_same_shards(task, tokenizer, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", RECORDS[task] + RECORDS[task][::7])
    settings = {"input": source, "tokenizer": tokenizer, "task": task, "max_target_length": 64, "block_bytes": 3000}
    settings |= {"dedup": "near", "holdout_fraction": 0.3}

    def shards_from(pipeline, root):
        pipeline | Prepare(launch(Recipe(output=root, **settings)))
        pipeline.run().wait_until_finish()
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*.array_record")}

    expected = shards_from(beam.Pipeline("FnApiRunner", argv=[]), tmp_path / "beam")
    assert shards_from(eager_runner.Pipeline(), tmp_path / "eager") == expected
    assert {path.parent for path in expected} == {Path("shards"), Path("holdout/shards")}
    assert len(expected) > 2
    assert 0 < sum(summary(tmp_path / "beam" / split)["records_kept"] for split in ("", "holdout")) <= len(TEXTS)

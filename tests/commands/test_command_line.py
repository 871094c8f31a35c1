import json
import os
import pty
import subprocess
import sys

import pytest

from beam_jobs import Recipe
from shard_format import UsageError
from tests.fixtures import command, documents, summary, write_jsonl


@pytest.fixture
def flags(tmp_path, tokenizer):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": t, "meta": {"url": "u"}} for t in [*documents(200), ""]])
    return ["--input", source, "--output", tmp_path / "out", "--tokenizer", tokenizer, "--max-target-length", 64]


def test_prepare_prints_a_summary_and_no_log_and_inspect_repeats_it(flags, tmp_path, cli):
    done = command("prepare", *flags, "--workers", 2, "--block-bytes", 9000)
    assert (done.returncode, done.stderr) == (0, "")
    assert "201 read, 200 kept, 1 dropped, 0 rejected" in done.stdout
    assert cli("inspect", tmp_path / "out")[1] == done.stdout
    figures = json.loads(cli("inspect", tmp_path / "out", "--json")[1])
    assert [figures[f"records_{name}"] for name in ("read", "kept", "dropped", "rejected")] == [201, 200, 1, 0]


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(flags):
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "tokenmill", "prepare", *map(str, flags)]
    environment = os.environ | {"TQDM_NCOLS": "80", "TQDM_NROWS": "24"}
    subprocess.run(line, stderr=theirs, stdout=subprocess.DEVNULL, check=True, env=environment)
    os.close(theirs)
    assert b"Preparing" in os.read(ours, 4096)


def test_flags_override_the_recipe_file(flags, tmp_path, cli):
    (tmp_path / "r.yaml").write_text("max_target_length: 16\npacking: none\nadd-eos: true\n")
    assert cli("prepare", "--runner", "DirectRunner", tmp_path / "r.yaml", *flags, "--no-add-eos")[0] == 0
    recipe = summary(tmp_path / "out")["recipe"]
    assert (recipe["max_target_length"], recipe["packing"], recipe["add_eos"]) == (64, "none", False)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--columns", "body"], "no `body`; the columns are: text, meta.url"),
        (["--input", "nowhere/*.jsonl"], "No input file matches nowhere/*.jsonl"),
        (["--packing", "tight"], "'best_fit', 'first_fit', 'concat' or 'none'"),
        (["--max-target-length", "0"], "--max-target-length cannot be '0'"),
        (["--pakcing=none"], "Try --packing"),
        (["--tokenizer", "./absent"], "no tokenizer at ./absent"),
        (["--task", "sft", "--packing", "concat"], "would split sft examples"),
        (["--task", "sft", "--use-truncation"], "--use-truncation applies to --task pretrain"),
        (["--task", "sft"], "no known shape"),
        (["--output", "ftp://me:secret@127.0.0.1:9/out"], "--output: An address holds a password"),
        (["--encoding", "klingon"], "no such text encoding"),
        (["--runner=DataflowRunner"], "cannot reach the local path"),
        (["--runner=NoSuchRunner"], "Beam refuses its options"),
    ],
)
def test_bad_usage_is_named_before_any_work(flags, tmp_path, cli, more, message):
    status, _, errors = cli("prepare", *flags, *more)
    assert status == 2
    assert message in errors
    assert not (tmp_path / "out").exists()


def test_an_unknown_key_is_named_with_the_known_ones():
    with pytest.raises(UsageError, match=r"no key `pakcing`. Did you mean `packing`\? The keys are: input, output"):
        Recipe(output="x", max_target_length=8, pakcing="none")


def test_a_dry_run_estimates_and_writes_nothing(flags, tmp_path, cli):
    for number in range(20):
        write_jsonl(tmp_path / f"more/{number}.jsonl", documents(50, seed=number))
    flags += ["--input", tmp_path / "more"]
    status, output, _ = cli("prepare", *flags, "--dry-run")
    assert status == 0
    assert not (tmp_path / "out").exists()
    estimates = {line.split()[0]: line.split()[1].replace(",", "") for line in output.splitlines()}
    cli("prepare", *flags)
    for name in ("tokens", "rows"):
        assert int(estimates[name]) == pytest.approx(summary(tmp_path / "out")[name], rel=0.05)


def test_a_dry_run_refuses_a_mistyped_flag(flags, cli):
    status, _, errors = cli("prepare", *flags, "--holdout-fracton", 0.5, "--dry-run")
    assert status == 2
    assert "--holdout-fracton" in errors

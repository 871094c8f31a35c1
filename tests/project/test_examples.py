"""The examples, and the installed package."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from beam_jobs import Prepare, Recipe, launch
from tests.fixtures import (
    DATA,
    ROOT,
    TOKENIZERS,
    documents,
    needs_assets,
    needs_data,
    summary,
    texts,
    write_jsonl,
)

BIN = Path(sys.executable).parent


def python(*arguments, **settings):
    return subprocess.run(
        [sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True, **settings
    ).stdout


@pytest.mark.slow
def test_the_stages_can_follow_a_filter_of_ones_own(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("too short\nthe mill wheel turns the stone\n")
    python(ROOT / "examples/own_pcollection.py", tmp_path / "*.txt", tmp_path / "out", tokenizer)
    assert texts(tmp_path / "out") == ["the mill wheel turns the stone"]


def test_ones_own_records_are_committed_once_under_retries(tmp_path, tokenizer):
    job = launch(Recipe(output=tmp_path / "out", tokenizer=tokenizer, max_target_length=64, block_bytes=3000))
    with beam.Pipeline(FnApiRunner(bundle_repeat=1), argv=[]) as pipeline:
        pipeline | beam.Create([{"text": text} for text in documents(60)]) | Prepare(job)
    assert sorted(texts(job.root)) == sorted(documents(60))
    assert summary(job.root)["shards"] > 2


@pytest.mark.slow
def test_the_tiny_transformer_learns_and_resumes_with_the_same_losses(web, tmp_path):
    def losses(steps, *flags):
        output = python(ROOT / "examples/train.py", web, f"--steps={steps}", *flags)
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    whole, saving = losses(20), f"--checkpoints={tmp_path}"
    assert losses(8, saving) + losses(20, saving) == whole
    assert whole[-1] < whole[0] - 1


@pytest.mark.slow
def test_the_tiny_transformer_logs_its_loss_by_source(mill, tmp_path):
    easy, hard = (
        mill(texts, holdout_fraction=0.2) for texts in ([f"{n}" + " mill" * 60 for n in range(60)], documents(60))
    )
    (tmp_path / "run.yaml").write_text(f"{{seed: 0, batch: 8, sources: {{a: {{path: {easy}}}, b: {{path: {hard}}}}}}}")
    output = python(ROOT / "examples/train.py", tmp_path / "run.yaml", "--steps=25", "--evaluate")
    losses = re.findall(rf"{easy} (\S+), {hard} (\S+)", output)
    assert len(losses) == 26 and "held out: " in output
    assert all(float(low) < float(high) - 1 for low, high in losses[-2:])


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize(
    ("recipe", "flags", "records"),
    [
        ("c4_tfds", ["--input=tfds:__local_c4_builder/en:3.0.1", f"--data-dir={DATA}/text/c4_tfds"], 1000),
        ("fineweb", [f"--input={DATA}/text/c4_parquet"], 200),
        ("c4_mlperf_train", [f"--input={DATA}/text/c4_array_record/*train*"], 1000),
        ("c4_mlperf_validation", [f"--input={DATA}/text/c4_tokenized"], 1024),
        ("gsm8k", [f"--input={DATA}/chat/gsm8k_test.jsonl"], 1319),
    ],
)
def test_the_example_recipes_run_on_public_samples(cli, tmp_path, recipe, flags, records):
    status, _, errors = cli("prepare", ROOT / f"examples/{recipe}.yaml", *flags, "--output", tmp_path)
    assert status == 0, errors
    figures = summary(tmp_path)
    assert figures["records_kept"] + figures["dropped"].get("held out", 0) == records


@pytest.mark.slow
@needs_data
@needs_assets
@pytest.mark.parametrize(("folder", "task", "records"), [("chat", "sft", 2277), ("preference", "dpo", 344)])
def test_every_public_chat_and_pair_is_kept(mill, folder, task, records):
    dataset = mill(
        DATA / folder, task=task, tokenizer=TOKENIZERS / "qwen3-tokenizer", max_target_length=16384, split="all"
    )
    assert summary(dataset)["records_kept"] == summary(dataset)["records_read"] == records


@pytest.mark.parametrize("how", ["wheel", "git"])
@pytest.mark.slow
def test_the_installed_package_runs_the_main_job_away_from_the_checkout(tmp_path, tokenizer, how):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "out", "build", "*.egg-info", "__pycache__"))
    if how == "wheel":
        subprocess.run([BIN / "uv", "build", "-q", source, "--out-dir", tmp_path], check=True)
        package = next(tmp_path.glob("*.whl"))
    else:
        for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
            subprocess.run(["git", *step.split()], cwd=source, check=True)
        package = f"git+{source.as_uri()}"
    subprocess.run([BIN / "uv", "venv", "-q", "--python", sys.executable, tmp_path / "env"], check=True)
    subprocess.run(
        [BIN / "uv", "pip", "install", "-q", "-p", tmp_path / "env", "-c", ROOT / "constraints.txt", package],
        check=True,
    )
    shutil.rmtree(source)
    write_jsonl(tmp_path / "a.jsonl", documents(20))
    for line in (
        f"tokenmill prepare --input a.jsonl --output out --tokenizer {tokenizer} --max-target-length 64".split(),
        ["tokenmill", "report", "out", "--output", "report.html"],
        ["python", "-c", "from reader import GrainPipelineBuilder as B; assert next(iter(B('out').batch(2).build()))"],
    ):
        subprocess.run(
            [tmp_path / "env/bin" / line[0], *line[1:]], cwd=tmp_path, check=True, env=os.environ | {"PYTHONPATH": ""}
        )
    assert texts(tmp_path / "out") == documents(20)


@pytest.mark.slow
def test_the_reader_installs_alone(tmp_path, web):
    source = tmp_path / "source"
    for folder in ("reader-only", "reader", "shard_format"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("build", "*.egg-info"))
    subprocess.run([BIN / "uv", "venv", "-q", "--python", sys.executable, tmp_path / "env"], check=True)
    install = [BIN / "uv", "pip", "install", "-q", "-p", tmp_path / "env", "-c", ROOT / "constraints.txt"]
    subprocess.run([*install, "./reader-only[jax]"], cwd=source, check=True)
    shutil.rmtree(source)
    script = (
        "import importlib.util, jax, reader.maxtext_adapter, reader.run_file; "
        "from reader import GrainPipelineBuilder as B; "
        f"assert next(iter(B({web!r}).batch(8).to_mesh(jax.make_mesh((8,), ('a',))).build())); "
        "assert not any(map(importlib.util.find_spec, ['apache_beam', 'beam_jobs', 'transformers', 'pyarrow']))"
    )
    subprocess.run([tmp_path / "env/bin/python", "-c", script], cwd=tmp_path, check=True)


def test_the_reader_alone_has_the_version_and_the_bounds_of_the_whole():
    whole, alone = (
        tomllib.loads((ROOT / f).read_text())["project"] for f in ("pyproject.toml", "reader-only/pyproject.toml")
    )
    assert (alone["version"], alone["requires-python"]) == (whole["version"], whole["requires-python"])
    needs = [set(each["dependencies"]).union(*each["optional-dependencies"].values()) for each in (alone, whole)]
    assert needs[0] <= needs[1]

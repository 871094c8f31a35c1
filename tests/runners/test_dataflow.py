"""All of a Dataflow launch that can be checked with no Google Cloud."""

import base64
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import version

import pytest
from google.cloud import dataflow_v1beta3
from packaging.requirements import Requirement

from beam_jobs import Recipe, flex_template, prepare
from beam_jobs.plan import preflight
from beam_jobs.runners import dataflow
from beam_jobs.runners.options import parse_options
from beam_jobs.runners.prepare import Status
from beam_jobs.sources.discovery import listing
from shard_format.io import storage
from shard_format.tables.inputs import Piece
from tests.fixtures import ROOT, texts, write_jsonl
from tests.sources.test_cloud_storage import emulator  # noqa: F401

TOFU = ROOT / ".tools/tofu"
OFFLINE = ["--runner=DataflowRunner", "--dry_run=true", "--no_auth", "--project=my-project", "--region=us-central1"]
OFFLINE += ["--temp_location=gs://bucket/temp", "--sdk_location=container", "--experiments=skip_gcs_bucket_checks"]


def requirements_of(wheel):
    return wheel.read(next(name for name in wheel.namelist() if name.endswith("METADATA"))).decode()


def machine_for(*arguments):
    options = parse_options([*OFFLINE, "--sdk_container_image=image", *arguments])
    dataflow.configure(options, None)
    return tuple(options.get_all_options()[name] for name in ("machine_type", "disk_size_gb"))


def test_a_users_own_machine_and_disk_win():
    assert machine_for() == ("n2-highmem-8", 200)
    assert machine_for("--worker_machine_type=e2-standard-2", "--disk_size_gb=30") == ("e2-standard-2", 30)
    for leaving_it_open in ("--resource_hints=min_ram=8GB", "--dataflow_service_options=enable_prime"):
        assert machine_for(leaving_it_open) == (None, 200)


def test_workers_get_the_projects_bounds_and_the_extras_of_the_templates_image():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.search(r'"\.\[(.*)\]"', (ROOT / "deploy/Dockerfile").read_text())[1].split(",")
    assert extras == list(dataflow.EXTRAS)
    lines = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    declared = {each.name.replace(".", "-"): each.specifier for each in map(Requirement, lines)}
    with zipfile.ZipFile(dataflow.worker_wheel()) as wheel:
        lines = re.findall("Requires-Dist: (.*)", requirements_of(wheel))
    staged = {each.name.replace(".", "-"): each for each in map(Requirement, lines)}
    assert declared.keys() - staged.keys() == {"apache-beam", "grain", "jax", "packaging", "transformers", "wheel"}
    assert not any(each.marker for each in staged.values())
    pinned = {name for name, each in staged.items() if each.specifier == f"=={version(name)}"}
    assert pinned == dataflow._PINNED
    assert [name for name in staged.keys() - pinned if staged[name].specifier != declared[name]] == []


@pytest.mark.slow
def test_dataflow_translates_a_small_graph_with_a_fusion_break_and_no_token(emulator, tokenizer, monkeypatch):  # noqa: F811
    files = [Piece(f"gs://bucket/raw/{n:06d}.jsonl.gz", "json", 10**8, "1") for n in range(100_000)]
    monkeypatch.setattr(listing, "list_inputs", lambda *_: files)
    monkeypatch.setattr(preflight, "read_piece", lambda piece, reading: iter([(0, {"text": "a"})]))
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    recipe = Recipe(input="gs://bucket/raw", output="gs://bucket/big", tokenizer=tokenizer, max_target_length=2048)
    outcome = prepare(recipe, OFFLINE, hf_token="hf_secret")
    job = outcome.result.job
    graph, options = job.proto_pipeline, job.options.get_all_options(drop_default=True)
    assert outcome.status is Status.SUBMITTED
    assert graph.ByteSize() < 200_000
    names = [transform.unique_name for transform in graph.components.transforms.values()]
    assert {
        "Prepare/ReadInputs/PlanInputs/Plan",
        "Prepare/ReadInputs/ReadUnits/Spread",
        "Prepare/CommitDataset/Commit",
    } <= set(names)
    assert [name for name in names if name.endswith("GroupByKey") and "/Spread/" not in name] == [
        "Prepare/CommitDataset/Gathered/GroupByKey"
    ]
    assert "hf_secret" not in f"{graph}{options}{outcome.job}"
    assert options["number_of_worker_harness_threads"] == 1
    with zipfile.ZipFile(*options["extra_packages"]) as wheel:
        assert "beam_jobs/transforms.py" in wheel.namelist()
        assert "trafilatura" not in requirements_of(wheel)


def test_the_launcher_takes_the_templates_parameters(tmp_path, tokenizer, monkeypatch):
    source = write_jsonl(tmp_path / "a.jsonl", [{"body": "the mill"}])
    (tmp_path / "r.yaml").write_text(f"tokenizer: {tokenizer}\nmax_target_length: 8\n")
    given = {"recipe": tmp_path / "r.yaml", "input": source, "output": tmp_path / "out", "columns": "body"}
    given |= {"append": "true", "max_target_length": "16", "holdout_fraction": ""}
    assert given.keys() <= {parameter["name"] for parameter in flex_template.metadata()["parameters"]}
    arguments = [*(f"--{name}={value}" for name, value in given.items()), "--job_name=nightly"]
    monkeypatch.setattr(sys, "argv", ["launcher.py", *arguments])
    with pytest.raises(SystemExit, match="^0$"):
        runpy.run_path(str(ROOT / "deploy/launcher.py"), run_name="__main__")
    assert flex_template.launch_template(arguments) == 0  # with nothing new
    assert texts(tmp_path / "out") == ["the mill"]
    assert flex_template.launch_template([*arguments, "--packing=tight"]) == 2


def test_the_metadata_is_the_recipes_and_is_valid_for_google():
    text = (ROOT / "deploy/metadata.json").read_text()
    assert json.loads(text) == flex_template.metadata(), "Run `make docs`."
    assert len(dataflow_v1beta3.TemplateMetadata.from_json(text).parameters) == len(Recipe.model_fields)


def test_the_image_has_the_beam_of_the_constraints():
    (beam,) = re.findall(r"ARG BEAM_VERSION=(\S+)", (ROOT / "deploy/Dockerfile").read_text())
    assert f"apache-beam=={beam}" in (ROOT / "constraints.txt").read_text().split()


@pytest.mark.slow
@pytest.mark.skipif(not TOFU.exists(), reason="`make .tools/tofu` installs OpenTofu and Google's provider")
def test_the_terraform_is_valid_and_its_request_is_one_that_google_parses(tmp_path):
    folder = shutil.copytree(ROOT / "deploy/terraform", tmp_path / "terraform", ignore=shutil.ignore_patterns(".*"))
    mirror = tmp_path / "mirror"  # the provider is packaged for Terraform's registry, and OpenTofu asks for its own
    shutil.copytree(next(TOFU.rglob("registry.*")), mirror / "registry.opentofu.org", copy_function=os.symlink)
    (tmp_path / "tofurc").write_text(f'provider_installation {{\n filesystem_mirror {{\n path = "{mirror}"\n }}\n}}\n')

    def tofu(*arguments):
        environment = os.environ | {"TF_CLI_CONFIG_FILE": str(tmp_path / "tofurc")}
        done = subprocess.run(
            [TOFU / "bin/tofu", *arguments], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    for step in (["fmt", "-check", "-diff", "-recursive"], ["init"], ["validate"]):
        tofu(*step)
    body = re.search(r'body\s+= "([^"]+)"', tofu("test", "-verbose", "-no-color"))[1]
    request = dataflow_v1beta3.LaunchFlexTemplateRequest.from_json(base64.b64decode(body)).launch_parameter
    assert dict(request.parameters) == {"recipe": "gs://my-bucket/config/web.yaml", "append": "true"}
    assert request.environment.sdk_container_image.endswith("/tokenmill:v1")
    assert (request.environment.machine_type, request.environment.disk_size_gb) == machine_for()


def test_dataflow_translates_a_job_with_every_curation_stage(emulator, tokenizer, tmp_path):  # noqa: F811
    storage.write("gs://bucket/raw/a.jsonl", b'{"text": "a", "id": 1}')
    benchmark = write_jsonl(tmp_path / "test.jsonl", ["How many sacks of grain does the miller carry?"])
    settings = {
        "dedup": "near",
        "quality": "gopher",
        "where": "id > 0",
        "decontaminate": benchmark,
        "max_target_length": 8,
    }
    outcome = prepare(
        Recipe(input="gs://bucket/raw", output="gs://bucket/curated", tokenizer=tokenizer, **settings), OFFLINE
    )
    names = {each.unique_name for each in outcome.result.job.proto_pipeline.components.transforms.values()}
    assert {f"Prepare/ReadInputs/DeduplicateInputs/{name}" for name in ("Scan", "Link: to relays", "Choose")} <= names
    assert storage.exists(outcome.job.run_file("assets")), "workers cannot read the launcher's own files"
    with zipfile.ZipFile(*outcome.result.job.options.get_all_options()["extra_packages"]) as wheel:
        assert f"numba=={version('numba')}" in requirements_of(wheel)
        assert any(name.endswith(".tsv") for name in wheel.namelist())

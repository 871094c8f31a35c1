"""The public docstrings' examples run, their `Args:` name the parameters, and the modules that pages name exist."""

import inspect
import re
import shutil
import textwrap

import apache_beam as beam
import jax
import pytest

import beam_jobs
from beam_jobs import Document, Dropped, Prepare, Recipe, launch, prepare
from beam_jobs.document import Text
from beam_jobs.job import OUR_PACKAGES
from reader import BatchIterator, GrainPipelineBuilder, maxtext_adapter
from reader.progress import Progress
from reader.tracing import trace_state
from tests.curation.helpers import as_documents
from tests.fixtures import ROOT, documents, write_jsonl

METHODS = [
    method
    for owner in (GrainPipelineBuilder, Progress)
    for name, method in inspect.getmembers(owner, inspect.isroutine)
    if not name.startswith("_")
]
FUNCTIONS = [*METHODS, GrainPipelineBuilder, trace_state, maxtext_adapter.create_data_iterator]
FUNCTIONS += [prepare, launch, Prepare, Recipe, Recipe.load, Dropped, Document.drop]


def section(documented, title):
    return textwrap.dedent(inspect.getdoc(documented).partition(f"\n{title}:\n")[2].partition("\n\n")[0])


@pytest.fixture(scope="module")
def folder(web, mill, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    shutil.copytree(web, folder / "out/web")
    mill(documents(10, seed=1), output=folder / "out/code")
    source = write_jsonl(folder / "a.jsonl", documents(10))
    (folder / "recipe.yaml").write_text(
        f"{{input: {source}, output: out/a, tokenizer: {tokenizer}, max_target_length: 64}}"
    )
    return folder


@pytest.mark.parametrize("documented", [each for each in (*FUNCTIONS, BatchIterator) if section(each, "Example")])
def test_an_example_runs(documented, folder, tokenizer, monkeypatch):
    monkeypatch.chdir(folder)
    names = {"GrainPipelineBuilder": GrainPipelineBuilder, "trace_state": trace_state, "jax": jax}
    names |= {"beam": beam, **{name: getattr(beam_jobs, name) for name in beam_jobs.__all__}}
    exec(section(documented, "Example").replace("openai-community/gpt2", str(tokenizer)), names)


def test_the_stage_of_the_example_does_what_it_shows():
    exec(section(Document, "Example"), names := {})
    names["Tidy"]()(documents := as_documents([Text(" a "), Text("lorem ipsum")]))
    assert [(each.columns["size"], each.problem is None) for each in documents] == [(1, True), (11, False)]


def test_every_parameter_is_described():
    for function in FUNCTIONS:
        parameters = [name for name in inspect.signature(function).parameters if name != "self"]
        parameters = ["settings"] if function is Recipe else parameters
        assert re.findall(r"(?m)^\**(\w+):", section(function, "Args")) == parameters, function


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/contributing.md", "docs/format.md", "pyproject.toml"])
def test_every_module_that_is_named_exists(page):
    modules = [
        f"/{file.relative_to(ROOT)}" for each in (*OUR_PACKAGES, "tests") for file in (ROOT / each).rglob("*.py")
    ]
    named = re.findall(r"[\w/]+\.py\b", (ROOT / page).read_text())
    assert named
    assert [name for name in named if not any(module.endswith(f"/{name}") for module in modules)] == []

"""The reader's public docstrings: their examples run, and their `Args:` name the parameters."""

import inspect
import re
import shutil
import textwrap

import jax
import pytest

from reader import BatchIterator, GrainPipelineBuilder, maxtext_adapter
from reader.progress import Progress
from reader.tracing import trace_state
from tests.fixtures import documents

METHODS = [
    method
    for owner in (GrainPipelineBuilder, Progress)
    for name, method in inspect.getmembers(owner, inspect.isroutine)
    if not name.startswith("_")
]
FUNCTIONS = [*METHODS, GrainPipelineBuilder, trace_state, maxtext_adapter.create_data_iterator]


def section(documented, title):
    return textwrap.dedent(inspect.getdoc(documented).partition(f"\n{title}:\n")[2].partition("\n\n")[0])


@pytest.fixture(scope="module")
def folder(web, mill, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    shutil.copytree(web, folder / "out/web")
    mill(documents(10, seed=1), output=folder / "out/code")
    return folder


@pytest.mark.parametrize("documented", [each for each in (*FUNCTIONS, BatchIterator) if section(each, "Example")])
def test_an_example_runs(documented, folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = {"GrainPipelineBuilder": GrainPipelineBuilder, "trace_state": trace_state, "jax": jax}
    exec(section(documented, "Example"), names)


def test_every_parameter_is_described():
    for function in FUNCTIONS:
        parameters = [name for name in inspect.signature(function).parameters if name != "self"]
        assert re.findall(r"(?m)^\**(\w+):", section(function, "Args")) == parameters, function

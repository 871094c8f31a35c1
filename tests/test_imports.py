"""Imports point one way, and the quick commands stay light."""

import ast
import subprocess
import sys

import pytest

from tests.fixtures import ROOT

FORBIDDEN = {
    "shard_format": {"beam_jobs", "reader", "tokenmill", "apache_beam", "transformers", "grain", "jax", "pydantic"},
    "beam_jobs": {"reader", "tokenmill", "grain", "jax"},
    "reader": {"beam_jobs", "tokenmill", "apache_beam", "transformers", "pyarrow", "pydantic"},
}
HEAVY = {"apache_beam", "transformers", "jax", "grain", "pyarrow"}


@pytest.mark.parametrize("package", FORBIDDEN)
def test_a_package_imports_only_what_lies_below_it(package):
    nodes = [node for file in (ROOT / package).rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert names
    assert not {name.partition(".")[0] for name in names} & FORBIDDEN[package]


def loaded_by(code):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    return set(output.splitlines()[-1].split())


def test_reading_loads_neither_beam_nor_transformers(web):
    loaded = loaded_by(f"from reader import GrainPipelineBuilder as B; next(iter(B({web!r}).batch(2).build()))")
    assert loaded & HEAVY == {"grain", "jax"}


@pytest.mark.parametrize(
    "arguments", [["--help"], ["prepare", "--help"], ["inspect", "{}"], ["inspect", "{}", "--row=0"]]
)
def test_help_and_inspect_load_nothing_heavy(web, arguments):
    assert not loaded_by(f"from tokenmill.cli import main; main({[a.format(web) for a in arguments]})") & HEAVY

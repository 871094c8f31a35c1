"""A reader in a forked child, behind Grain's worker processes, and at exit."""

import subprocess
import sys

import pytest

from tests.fixtures import ROOT

pytestmark = pytest.mark.slow
START = """
import os, sys, grain
from reader import GrainPipelineBuilder, UsageError
dataset = GrainPipelineBuilder(sys.argv[1]).shuffle(0).repeat(None).batch(4).reading(threads=4).build()
batches = iter(dataset)
first = next(batches)
"""
FORKED = """
if os.fork() == 0:
    try:
        next(batches)
    except UsageError as error:
        print(error)
    again = iter(dataset)
    again.set_state(batches.get_state())
    print(next(again)["inputs"].sum(), flush=True)
    os._exit(0)
os.wait()
print(next(batches)["inputs"].sum())
"""
# Python empties the modules that are still held, the last imported first. A daemon thread may hold them too.
OUTLIVES_OUR_MODULES = """
sys.held = dict(sys.modules)
os.batches = batches
del batches
"""
WORKERS = """
from absl import flags
flags.FLAGS.mark_as_parsed()
print((next(iter(dataset.mp_prefetch(grain.MultiprocessingOptions(1))))["inputs"] == first["inputs"]).all())
try:
    next(iter(dataset.mp_prefetch(grain.MultiprocessingOptions(2))))
except Exception as error:
    print(error)
"""


@pytest.fixture
def program(web):
    def run(rest):
        line = [sys.executable, "-W", "ignore", "-c", START + rest, web]
        return subprocess.run(line, capture_output=True, text=True, cwd=ROOT, timeout=120, check=True)

    return run


@pytest.mark.parametrize("rest", ["", OUTLIVES_OUR_MODULES], ids=["plain", "late"])
def test_an_exit_with_no_close_is_quiet(program, rest):
    assert program(rest).stderr == ""


def test_a_started_iterator_in_a_forked_child_is_refused_and_the_remedy_works(program):
    message, childs, parents = program(FORKED).stdout.splitlines()
    assert "started before the process forked" in message
    assert childs == parents


def test_mp_prefetch_gives_batches_with_one_worker_and_a_clear_error_with_two(program):
    output = program(WORKERS).stdout
    assert output.startswith("True")
    assert "cannot be shared among mp_prefetch's workers" in output

"""The cache of machine code. Each run is a new process, which tells what it got and whether it had to compile."""

import os
import subprocess
import sys

import pytest

from tests.fixtures import ROOT

pytestmark = pytest.mark.slow

KERNEL = """
import numpy as np
import constants
from beam_jobs.compiled import compiled
from helper import scaled

@compiled
def total(pair):
    return scaled(np.empty(pair.first)) + constants.OFFSET
"""
HELPER = """
from typing import NamedTuple
import numpy as np
from beam_jobs.compiled import compiled

class Pair(NamedTuple):
    first: object
    second: object

FACTORS = np.array([2, 3])

@compiled
def scaled(numbers):
    return len(numbers) * FACTORS[1]
"""
SCRIPT = "import sys, helper, kernel; print(kernel.total(helper.Pair({}, 2)), 'numba.np.linalg' in sys.modules)"


@pytest.fixture
def code(tmp_path):
    for name, text in {"kernel": KERNEL, "helper": HELPER, "constants": "OFFSET = 100"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    return tmp_path


def start(code, number="1"):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"PYTHONPATH": f"{code}:{ROOT}", "XDG_CACHE_HOME": str(code / "home")}
    command = [sys.executable, "-B", "-c", SCRIPT.format(number)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def result_of(process):
    total, has_compiled = process.communicate()[0].split()
    return int(total), has_compiled == "True"


def run(code, number="1"):
    return result_of(start(code, number))


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


def test_machine_code_is_kept_until_anything_that_it_uses_changes(code):
    assert [run(code), run(code)] == [(103, True), (103, False)]
    edit(code / "constants.py", "100", "200")
    assert run(code) == (203, True)
    edit(code / "helper.py", "[2, 3]", "[2, 4]")
    assert run(code) == (204, True)
    edit(code / "helper.py", ") * F", ") + F")
    assert run(code) == (205, True)
    edit(code / "helper.py", "first: object\n    second", "second: object\n    first")
    assert run(code) == (206, True)
    (file,) = (code / "__pycache__").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert run(code) == (206, True)


def test_a_folder_that_cannot_be_written_is_passed_over(code):
    (code / "__pycache__").touch()  # which stops even root
    assert [run(code), run(code)] == [(103, True), (103, False)]
    (code / "home").rename(code / "old")
    (code / "home").touch()
    assert run(code) == (103, True)


def test_processes_may_compile_at_once_and_for_other_types(code):
    numbers = ["1", "kernel.np.int8(2)"]
    assert [result_of(process)[0] for process in [start(code, number) for number in numbers]] == [103, 106]
    assert [run(code, number) for number in numbers] == [(103, False), (106, False)]

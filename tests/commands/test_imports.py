"""What each command loads. `make lint` holds the layers, with import-linter."""

import subprocess
import sys

import pytest

from tests.fixtures import ROOT, write_jsonl

HEAVY = {"apache_beam", "transformers", "jax", "grain", "pyarrow", "numba"}


def loaded_by(code):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    return set(output.splitlines()[-1].split())


@pytest.mark.slow
def test_reading_loads_neither_beam_nor_transformers(web):
    loaded = loaded_by(f"from reader import GrainPipelineBuilder as B; next(iter(B({web!r}).batch(2).build()))")
    assert loaded & HEAVY == {"grain", "jax"}


@pytest.mark.parametrize(
    "arguments", [["--help"], ["prepare", "--help"], ["inspect", "{}"], ["inspect", "{}", "--row=0"]]
)
def test_help_and_inspect_load_nothing_heavy(web, arguments):
    arguments = [each.format(web) for each in arguments]
    assert not loaded_by(f"from tokenmill.cli import main; sys.exit(main({arguments}))") & HEAVY


def test_a_removal_does_not_load_the_job(mill):
    dataset = mill([{"text": "a", "id": 1}, {"text": "b", "id": 2}], id_column="id")
    loaded = loaded_by(f"from tokenmill.cli import main; assert main(['remove', {dataset!r}, '--id=1']) == 0")
    assert not loaded & {*HEAVY, "pydantic"}


def test_beams_private_interfaces_are_in_two_modules():
    sources = [file for package in ("beam_jobs", "tokenmill") for file in (ROOT / package).rglob("*.py")]
    assert [file.name for file in sources if "apache_beam.runners" in file.read_text()] == [
        "forked_runner.py",
        "local_shuffle.py",
    ]


@pytest.mark.parametrize(("workers", "is_loaded"), [(1, False), (2, True)])
@pytest.mark.slow
def test_that_module_is_loaded_only_to_fork_workers(tmp_path, tokenizer, workers, is_loaded):
    arguments = ["prepare", f"--input={write_jsonl(tmp_path / 'a.jsonl', ['a'])}", f"--output={tmp_path / 'out'}"]
    arguments += [f"--tokenizer={tokenizer}", "--max-target-length=8", f"--workers={workers}"]
    loaded = loaded_by(f"from tokenmill.cli import main; assert main({arguments}) == 0")
    assert ("beam_jobs.runners.forked_runner" in loaded) == is_loaded
    assert "transformers" not in loaded  # another process loads the tokenizer meanwhile


@pytest.mark.slow
def test_a_small_job_loads_numba_only_to_read_words(tmp_path, tokenizer):
    records = [
        {"text": f"The mill has turned {number} times since the harvest began.", "n": number} for number in range(9)
    ]
    source, output = write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out"
    prepare = ["prepare", f"--input={source}", f"--tokenizer={tokenizer}", "--max-target-length=32", "--workers=1"]

    def loads_numba(*commands):
        return "numba" in loaded_by(f"from tokenmill.cli import main; assert not any(map(main, {commands}))")

    assert loads_numba([*prepare, f"--output={output}", "--dedup=near", "--id-column=n"])
    assert not loads_numba(
        [*prepare, f"--output={tmp_path / 'plain'}"],
        [*prepare, f"--output={tmp_path / 'some'}", "--where=n > 1", "--sample-fraction=0.9", "--dedup=exact"],
        *([command, str(output)] for command in ("inspect", "verify", "dropped")),
        ["remove", str(output), "--id=1"],
    )


def test_a_command_that_reached_a_job_server_ends_without_freeing_anything(tmp_path):
    code = """
import atexit, os, sys
from beam_jobs.runners.choice import open_runner
from tokenmill.cli import script
class Stuck:
    def __del__(self, leave=os._exit):
        leave(99)
sys.stuck = Stuck()
atexit.register(print, "cleaned up")
with open_runner(["--runner=PortableRunner"], 1, 1):
    sys.exit(script())
"""
    done = subprocess.run([sys.executable, "-c", code, "inspect", tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "cleaned up\n"), done.stderr

"""Runs a command as a whole process, and holds one row of results."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from shard_format.manifest import load_manifest

ROOT = Path(__file__).parent.parent
WORK = Path(os.environ.get("TOKENMILL_BENCH_DIR", Path.home() / ".cache" / "tokenmill-bench"))
TOOLS = ROOT / ".tools"
TOKENIZERS = TOOLS / "assets/maxtext/assets/tokenizers"
CORES = 2
GPT2 = "openai-community/gpt2"
RELEASE = "2a01707ba437d386c133ec74357fca7a0f46a733"  # 0.2


@dataclass(frozen=True)
class Result:
    work: str
    against: str
    figure: float
    unit: str
    detail: str
    low: float | None = None  # the range over the rounds, if there were several
    high: float | None = None

    def line(self) -> str:
        """Returns it as a row of a Markdown table."""
        digits = 2 if self.figure < 10 or self.unit == "%" else 1
        figure = f"{self.figure:.{digits}f}{self.unit}"
        if self.low is not None:
            figure += f" ({self.low:.{digits}f} to {self.high:.{digits}f})"
        return f"| {self.work} | {self.against} | {figure} | {self.detail} |"


def table(results: Sequence[Result]) -> str:
    return "\n".join(["| Work | Against | Result | Measured |", "|---|---|---|---|", *map(Result.line, results)])


def median_of(rounds: Sequence[Result]) -> Result:
    """Takes an odd number of rounds of one row. Returns the middle one, with the range of all."""
    ordered = sorted(rounds, key=lambda result: result.figure)
    if len(ordered) == 1:
        return ordered[0]
    return replace(ordered[len(ordered) // 2], low=ordered[0].figure, high=ordered[-1].figure)


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_mb: float  # of the largest process
    worker_mb: float  # of the largest that the command itself started
    launcher_mb: float  # of the command itself
    output: str

    @property
    def json(self) -> Any:
        return json.loads(self.output.strip().splitlines()[-1])


# Linux starts a child's peak memory at its parent's, so the command is started from this small process.
_METER = """
import contextlib, psutil, resource, subprocess, sys, threading, time
start = time.perf_counter()
command, worker_kb, own_kb = subprocess.Popen(sys.argv[1:]), 0, 0

def peak_kb(pid):
    return int(open(f"/proc/{pid}/status").read().split("VmHWM:")[1].split()[0])

def watch():
    global worker_kb, own_kb
    while True:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            own_kb = peak_kb(command.pid)
            for child in psutil.Process(command.pid).children(recursive=True):
                worker_kb = max(worker_kb, peak_kb(child.pid))
        time.sleep(0.25)

threading.Thread(target=watch, daemon=True).start()
status = command.wait()
seconds, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
peaks = (kb / 1024 for kb in (used.ru_maxrss, worker_kb, own_kb))
print("metered:", seconds, used.ru_utime + used.ru_stime, *peaks, file=sys.stderr)
sys.exit(status)
"""


def run(*command: object, status: int = 0, code: Path = ROOT) -> Run:
    """`code` is the folder to run in, whose packages come before the installed ones."""
    line = [sys.executable, "-c", _METER, *map(str, command)]
    done = subprocess.run(line, capture_output=True, text=True, errors="replace", cwd=code)
    if done.returncode != status:
        raise RuntimeError(f"{command} gave status {done.returncode}:\n{done.stderr[-3000:]}")
    return Run(*map(float, done.stderr.rpartition("metered:")[2].split()[:5]), done.stdout)


def peer(environment: str | None, script: str, *arguments: object) -> Run:
    python = TOOLS / environment / "bin/python" if environment else sys.executable
    return run(python, "-m", f"benchmarks.peers.{script}", *arguments)


@cache
def slow_peer(environment: str | None, script: str, *arguments: object) -> Run:
    """Runs a peer that takes minutes only once, for all the rounds. Its files may be gone by a later round."""
    return peer(environment, script, *arguments)


def fresh(name: str) -> Path:
    shutil.rmtree(path := WORK / "out" / name, ignore_errors=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def release_code() -> Path:
    """Returns a folder with the last release's code."""
    folder = fresh("release")
    folder.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def prepare(source: object, tokenizer: object, *flags: object, length: int = 2048, **how: Any) -> tuple[Run, Path]:
    output = fresh("ours")
    settings = ("--input", source, "--output", output, "--tokenizer", tokenizer, "--max-target-length", length)
    return run(sys.executable, "-m", "tokenmill", "prepare", *settings, *flags, **how), output


def tokenizer_json(dataset: Path) -> Path:
    """Returns the tokenizer that a dataset saved, so that a peer needs no hub."""
    return dataset / load_manifest(str(dataset)).tokenizer.folder / "tokenizer.json"


def export(dataset: Path, to: str) -> tuple[Run, Path]:
    """Returns the run, and the export's folder or prefix."""
    (folder := fresh(to)).mkdir()
    output = folder / "export"
    return run(sys.executable, "-m", "tokenmill", "export", dataset, "--to", to, "--output", output), output

import os

from tests.loopback import STAY_ON_LOOPBACK

os.environ.update(
    STAY_ON_LOOPBACK, GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8"
)

import functools
import importlib
import itertools
import shutil
import subprocess
import sys
import threading
from unittest import mock

import pytest
import transformers
from cachetools import LRUCache

from beam_jobs import Recipe, prepare
from beam_jobs.runners.choice import InProcess
from beam_jobs.tokenizer import audited, huggingface
from tests import eager_runner, fixtures, quick_beam
from tokenmill.cli import main

quick_beam.install()
os.fsync = lambda _: None  # no test cuts the power
ON_BEAM, InProcess.new_pipeline = InProcess.new_pipeline, eager_runner.new_pipeline
_ENGINES = LRUCache(8)


@pytest.fixture(autouse=True)
def runner(request, monkeypatch):
    if request.node.get_closest_marker("on_beam"):
        monkeypatch.setattr(InProcess, "new_pipeline", ON_BEAM)


@pytest.fixture(autouse=True, scope="session")
def tokenizers_are_fetched_once(tokenizer):
    """transformers takes seconds to load and save a large one, and they do not change."""
    fetch = huggingface._fetch
    remembered = functools.cache(fetch)

    def quick(name, *arguments):
        is_fixed = name in (fixtures.GPT2, fixtures.SMOLLM, str(tokenizer)) or name.startswith(str(fixtures.TOKENIZERS))
        return (remembered if is_fixed else fetch)(name, *arguments)

    with mock.patch.object(huggingface, "_fetch", quick):
        yield


@pytest.fixture(autouse=True, scope="module")
def engines_are_tried_once(request):
    """A worker takes a third of a small job's time to load and probe its fast engine. Their own tests do it anew."""
    choose = audited._first_agreeing_engine

    def quick(reference, for_chats):
        key = (hash(reference.engine_model()), tuple(reference.markers.items()), for_chats, threading.get_ident())
        if key not in _ENGINES:
            _ENGINES[key] = choose(reference, for_chats)
        return _ENGINES[key]

    with mock.patch.object(
        audited, "_first_agreeing_engine", choose if request.path.parent.name == "tokenizer" else quick
    ):
        yield


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test's readers start with an empty shard cache, and leave the user's alone."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TOKENMILL_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """A small byte-level BPE with a ChatML template. Its pad token is its EOS, and id 0 is a real token."""
    return fixtures.small_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def oracle(tokenizer):
    return transformers.AutoTokenizer.from_pretrained(tokenizer)


@pytest.fixture(scope="session")
def mill(tokenizer, tmp_path_factory):
    """Prepares records or files in this process, and returns the dataset's path."""
    folder, numbers = tmp_path_factory.mktemp("mill"), itertools.count()

    def run(source, **settings):
        number = next(numbers)
        if isinstance(source, list):
            source = fixtures.write_jsonl(folder / f"input-{number}.jsonl", source)
        defaults = {"output": folder / f"dataset-{number}", "tokenizer": tokenizer, "max_target_length": 64}
        return prepare(Recipe(input=source, **defaults | settings)).job.root

    return run


@pytest.fixture
def nightly(mill, tmp_path):
    """Writes the given days' files, and appends all that the folder holds."""

    def run(*days, **settings):
        for day in days:
            fixtures.write_jsonl(tmp_path / f"raw/{day}.jsonl", fixtures.documents(30, seed=day))
        return mill(tmp_path / "raw", **{"output": tmp_path / "out", "append": True} | settings)

    return run


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes a module in the current folder, and forgets the test's modules, as a new process would have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(f"{tmp_path}/"):
                del sys.modules[name]
        importlib.invalidate_caches()

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        forget()

    yield write
    forget()


@pytest.fixture(scope="session")
def web(mill):
    """A pretraining dataset of several shards."""
    return mill(fixtures.documents(300), block_bytes=8000)


@pytest.fixture
def cli(capsys):
    """Runs `tokenmill` in this process, and returns its status, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Runs a release's own command line, from the repository's history."""

    @functools.cache
    def code_of(commit):
        archive = shutil.which("git") and subprocess.run(
            ["git", "archive", commit], cwd=fixtures.ROOT, capture_output=True
        )
        if not archive or archive.returncode:
            pytest.skip("needs git, and a clone with the releases in its history")
        folder = tmp_path_factory.mktemp("release")
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
        return folder

    def run(commit, *arguments):
        line, folder = [sys.executable, "-m", "tokenmill", *map(str, arguments)], code_of(commit)
        subprocess.run(line, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}, check=True)

    return run

"""The tokenizer is loaded in another process while the launcher imports Beam."""

import importlib
import os
import signal
import sys
from functools import partial

import pytest

from beam_jobs.settings.fields import flag
from beam_jobs.tokenizer.aside import call_aside
from reader.arguments import whole
from shard_format import DataError, UsageError
from tests.fixtures import command, summary, write_jsonl


def test_both_sides_run_and_printing_does_not_spoil_the_answer():
    done = []
    assert call_aside(os.getppid, lambda: done.append(True)) == os.getpid()
    assert call_aside(partial(print, "noise", flush=True), list) is None
    assert done == [True]


def test_the_other_process_finds_the_same_modules(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def answer(): return 7")
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path, str(tmp_path)])  # Python ignores the Path
    assert call_aside(importlib.import_module("only_here").answer, list) == 7


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (partial(whole, "size", 0, 1), UsageError, "size"),
        (partial(int, "x"), DataError, "status 1. ValueError: invalid literal"),
        (partial(signal.raise_signal, signal.SIGKILL), DataError, "status -9"),
    ],
)
def test_a_failure_keeps_its_cause(function, kind, message):
    with pytest.raises(kind, match=message):
        call_aside(function, list)


@pytest.mark.slow
def test_a_job_is_the_same_wherever_its_tokenizer_was_loaded(mill, tokenizer, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["the mill <|new|>"])
    settings = {"tokenizer": tokenizer, "max_target_length": 64, "add_tokens": "<|new|>"}
    flags = [f"{flag(name)}={value}" for name, value in settings.items()]
    assert command("prepare", "--input", source, "--output", tmp_path / "out", *flags).returncode == 0
    assert summary(tmp_path / "out")["fingerprint"] == summary(mill(source, **settings))["fingerprint"]

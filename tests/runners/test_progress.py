"""A job whose output is no terminal says now and then how far it has come."""

import gzip
import re
import threading

import pytest

from beam_jobs import Recipe, launch
from beam_jobs.plan.work import plan_work
from beam_jobs.runners import progress
from beam_jobs.steps import Steps
from tests.fixtures import documents, write_jsonl


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_log_gets_lines_that_follow_the_work(tmp_path, tokenizer, monkeypatch, is_compressed):
    source = write_jsonl(tmp_path / "a.jsonl", documents(400))
    if is_compressed:  # which is one unit of many blocks
        (source := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    job = launch(
        Recipe(input=source, output=tmp_path / "o", tokenizer=tokenizer, max_target_length=64, block_bytes=6000)
    )
    lines, has_printed, steps = [], threading.Semaphore(0), Steps(job)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.001)
    monkeypatch.setattr(progress, "_GAP", 0)
    monkeypatch.setattr(progress, "print", lambda line, **_: (lines.append(line), has_printed.release()), False)

    def next_line():
        seen = len(lines)
        while len(lines) < seen + 2:  # the first may have been worked out before now
            assert has_printed.acquire(timeout=60)
        return lines[-1]

    with progress.showing_progress(job):
        assert "waiting for the workers" in next_line()
        works, _ = plan_work(job, steps.reading_of)
        shown = [next_line()]
        for block in (block for work in works for block in steps.read(work.unit(), work.plan)):
            steps.write(steps.pack(steps.tokenize(block)))
            shown.append(next_line())
    form = re.compile(r"\[[\d:]+\] Preparing: (\d+)% of about [\d.]+kB(, [\d:]+ left)?")
    shares = [int(form.fullmatch(each)[1]) for each in shown]
    assert (shares[0], shares[-1]) == (0, 100)
    assert shares == sorted(shares)
    assert len(set(shares)) > 4
    assert shown[1].endswith(" left")

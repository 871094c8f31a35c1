"""docs/architecture.md says that a task is one file, one line and a name. This adds one to a copy of the source."""

import os
import shutil

from tests.fixtures import ROOT, chat, command, write_jsonl

SHOUTING = """
from dataclasses import replace

from beam_jobs.tasks.chats.sft import Sft


class Shout(Sft):
    def read_example(self, offer):
        chat = super().read_example(offer)
        return replace(chat, messages=[m | {"content": m["content"].upper()} for m in chat.messages])
"""


def replace_once(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))


def test_a_new_task_needs_no_other_change(tmp_path, tokenizer):
    for package in ("beam_jobs", "reader", "shard_format", "tokenmill"):
        shutil.copytree(ROOT / package, tmp_path / package)
    (tmp_path / "beam_jobs/tasks/shout.py").write_text(SHOUTING)
    tasks = tmp_path / "beam_jobs/tasks/__init__.py"
    replace_once(tasks, "prompts, sft\n", "prompts, sft, shout\n")
    replace_once(tasks, "    Task.SFT:", "    Task.SHOUT: shout.Shout,\n    Task.SFT:")
    replace_once(tmp_path / "shard_format/rows/kinds.py", "    SFT = ", '    SHOUT = "shout", Chats\n    SFT = ')
    write_jsonl(tmp_path / "a.jsonl", [chat("a", "b", "c", "d")])

    def run(line):
        done = command(*line.split(), cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
        assert done.returncode == 0, done.stderr
        return done.stdout

    flags = f"--input a.jsonl --output out --tokenizer {tokenizer} --max-target-length 64"
    run(f"prepare --task shout --train-on last {flags}")
    run("verify out --deep")
    shown = run("trace out --step 0 --batch-size 1")
    assert "│ B<|im_end|>" in shown
    assert "⟦D<|im_end|>⟧" in shown

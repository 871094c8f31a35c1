"""What counts as a change to a formatter."""

import re
import shutil

import pytest

from shard_format import UsageError
from tests.fixtures import documents, summary, texts, write_jsonl

FORMATTER = """
from rules.words import is_short

BANNED = open("banned.txt").read().split()

def keep(record):
    if is_short(record["text"]) or record["text"].split()[0] in BANNED:
        return None
    return record
"""


@pytest.fixture
def settings(write_module, tmp_path):
    write_module("banned.txt", "none")
    write_module("rules/__init__.py", "")
    write_module("rules/words.py", "def is_short(text):\n    return len(text) < 2\n")
    write_module("filtering.py", FORMATTER)
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/a.bin").write_bytes(b"read by C code")
    return {"formatter": "filtering:keep", "formatter_files": "lists"}


CHANGES = {
    "file banned.txt": ("banned.txt", "1.0"),
    "file lists": ("lists/b.bin", "another"),
    "module rules.words": ("rules/words.py", "def is_short(text):\n    return False\n"),
    "module filtering": ("filtering.py", FORMATTER.replace(" or ", " and ")),
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_is_refused_until_that_very_change_is_accepted(nightly, settings, write_module, what):
    nightly(1, **settings)
    write_module(*CHANGES[what])
    with pytest.raises(UsageError, match=f"formatter has changed .*: {what}\\.") as refusal:
        nightly(**settings)
    code = re.search(r"--accept-formatter (\w+)", str(refusal.value))[1]
    nightly(2, accept_formatter=code, **settings)
    assert summary(nightly(3, **settings))["records_read"] == 90
    write_module("banned.txt", "yet another")
    with pytest.raises(UsageError, match="file banned.txt"):
        nightly(4, accept_formatter=code, **settings)


def test_comments_docstrings_and_layout_are_no_change(nightly, settings, write_module, cli):
    nightly(1, **settings)
    write_module("filtering.py", f'"""Drops spam."""\n# A comment.\n{FORMATTER.replace(" = ", "  =  ")}')
    dataset = nightly(2, **settings)
    assert texts(dataset) == documents(30, 1) + documents(30, 2)
    assert cli("verify", dataset, "--deep", "--sample", "all", "--formatter", "filtering:keep")[0] == 0


def test_an_unfinished_runs_blocks_are_not_reused_after_a_data_file_changes(mill, settings, write_module, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", documents(30))
    mill(source, output=tmp_path / "out", **settings)
    shutil.rmtree(tmp_path / "out/snapshots")
    (tmp_path / "out/manifest.json").unlink()
    write_module("banned.txt", "0.0")
    assert texts(mill(source, output=tmp_path / "out", **settings)) == documents(30)[1:]


def test_a_named_file_that_is_absent_is_refused(nightly, settings):
    with pytest.raises(UsageError, match="no file matches absent/"):
        nightly(1, **settings | {"formatter_files": "absent/*"})


@pytest.mark.parametrize("change", ["added", "deleted", "edited"])
def test_a_change_among_the_files_that_an_import_reads_is_noticed(nightly, write_module, tmp_path, monkeypatch, change):
    code = "from pathlib import Path\nBANNED = [p.read_text() for p in Path(__file__).parent.glob('bans/*')]\n"
    write_module("bans/a.txt", "a")
    write_module("globbing.py", code + "def keep(record): return record\n")
    nightly(1, formatter="globbing:keep")
    monkeypatch.chdir(tmp_path / "bans")
    write_module("bans/a.txt", "a")
    assert summary(nightly(2, formatter="globbing:keep"))["snapshot"] == 2  # another folder is no change
    write_module("bans/b.txt" if change == "added" else "bans/a.txt", "b")
    if change == "deleted":
        (tmp_path / "bans/a.txt").unlink()
    with pytest.raises(UsageError, match="formatter has changed"):
        nightly(formatter="globbing:keep")

"""docs/contributing.md says what a new feature takes. These add a task, a stage and a payload to a copy of the source.

Each is one file and one line of its table, beside the import of that file. A task also gets a name.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.fixtures import ROOT, chat, write_jsonl

SHOUT = """
from dataclasses import replace

from beam_jobs.tasks.chats.sft import Sft


class Shout(Sft):
    def read_example(self, record):
        chat = super().read_example(record)
        return replace(chat, messages=[m | {"content": m["content"].upper()} for m in chat.messages])
"""

REDACT = """
from pathlib import Path
from typing import Annotated

from beam_jobs.settings.fields import setting
from beam_jobs.stage import Assets, Stage


class Redact(Stage):
    redact: Annotated[str | None, setting("curation", "A file of words to take out.", in_identity=False)] = None
    most_redactions: Annotated[int, setting("curation", "Drop a document with more of them.")] = 9

    def assets(self, recipe, remarks):
        content = Path(self.redact).read_bytes()
        return Assets(content, {"redacted_words": sorted(content.decode().split())})

    def load(self, assets, rules):
        banned = set(assets.decode().split())

        def curate(documents):
            for document in documents:
                words = document.text.split()
                document.text = " ".join(word for word in words if word not in banned)
                document.columns["redactions"] = sum(word in banned for word in words)
                if document.columns["redactions"] > self.most_redactions:
                    document.drop("too little is left")

        return curate
"""

TAGS = """
import numpy as np

from shard_format.rows.payloads.payload import Payload


class Tags(Payload):
    name = column = "tags"
    most_in_a_row = 3
    batch_keys = ("tag_counts",)

    def encode(self, value):
        return "\\n".join(value).encode()

    def decode(self, content):
        return content.decode().splitlines()

    def cost(self, value):
        return len(value)

    def arrays(self, values, rows):
        return {"tag_counts": rows.by_token(np.array(list(map(len, values)), np.int32))}
"""

# One process serves all of a test's commands, as each would otherwise import Beam.
SERVER = """
import contextlib, io, json, sys
from reader import GrainPipelineBuilder
from tokenmill.cli import main

for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            status = print(json.dumps(eval(line[1:]))) or 0 if line[0] == "=" else main(line.split())
        except SystemExit as end:
            status = end.code
    print(json.dumps([status, (errors if status else said).getvalue()]), flush=True)
"""


def insert(path, before, line, imported=""):
    text = path.read_text()
    assert text.count(before) == 1
    path.write_text(text.replace(before, f"{line}\n{before}").replace("\nfrom ", f"\n{imported}\nfrom ", 1))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extended")
    for package in ("beam_jobs", "reader", "shard_format", "tokenmill"):
        shutil.copytree(ROOT / package, folder / package)
    for module, name, source, table, before, line in [
        ("beam_jobs.tasks.shout", "Shout", SHOUT, "__init__.py", "    Task.SFT:", "    Task.SHOUT: Shout,"),
        ("beam_jobs.curation.redact", "Redact", REDACT, "stages.py", "    Quality,", "    Redact,"),
        ("shard_format.rows.payloads.tags", "Tags", TAGS, "table.py", "    KeptValues,", "    Tags,"),
    ]:
        (file := folder / f"{module.replace('.', '/')}.py").write_text(source)
        insert(file.parent / table, before, line, f"from {module} import {name}")
    insert(folder / "shard_format/rows/kinds.py", "    SFT = ", '    SHOUT = "shout", Chats')
    return folder


@pytest.fixture(scope="module")
def run(folder, tokenizer):
    how = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": folder}
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], env=os.environ | {"PYTHONPATH": str(folder)}, **how
    ) as server:

        def run(line, status=0):
            flags = (
                f" --tokenizer {tokenizer} --max-target-length 64" if line.startswith(("prepare", "preview")) else ""
            )
            print(line + flags, file=server.stdin, flush=True)
            found, said = json.loads(server.stdout.readline())
            assert found == status, said
            return said

        yield run


def traced(run, dataset):
    rows = json.loads(run(f"inspect {dataset} --json"))["rows"]
    segments = json.loads(run(f"trace {dataset} --step 0 --batch-size {rows} --json"))
    return sorted(segments, key=lambda segment: segment["record"])


def repaired(run, dataset):
    shards = {path: path.read_bytes() for path in Path(dataset).rglob("*.array_record")}
    for path in shards:
        path.unlink()
    run(f"verify {dataset} --repair --deep")
    return shards and {path: path.read_bytes() for path in shards} == shards


def test_a_new_task(folder, run):
    write_jsonl(folder / "chats.jsonl", [chat("a", "b", "c", "d")])
    run("prepare --task shout --train-on last --input chats.jsonl --output shouted")
    run("verify shouted --deep")
    shown = run("trace shouted --step 0 --batch-size 1")
    assert "│ B<|im_end|>" in shown
    assert "⟦D<|im_end|>⟧" in shown


def test_a_new_stage(folder, run):
    (folder / "words.txt").write_text("red")
    write_jsonl(folder / "pages.jsonl", ["the red mill", "red red red", "the mill", "red red river", "stone"])
    flags = "--input pages.jsonl --redact words.txt --most-redactions 2 --where redactions<2"
    assert "A file of words to take out." in run("prepare --help")
    assert "needs --redact" in run("preview --input pages.jsonl --most-redactions 2", status=2)
    assert "redact: too little is left" in run(f"preview {flags}")
    summary = run(f"prepare {flags} --output redacted --dedup exact")
    assert summary.index("redact: too little") < summary.index("where: ") < summary.index("exact duplicate")
    assert [segment["text"] for segment in traced(run, "redacted")] == ["the mill</s>", "stone</s>"]
    assert '"stage": "redact"' in run("dropped redacted --json")
    assert repaired(run, folder / "redacted")
    (folder / "words.txt").write_text("mill")
    assert "redacted_words was" in run(f"prepare {flags} --output redacted --dedup exact --append", status=2)


def test_a_new_payload(folder, run, cli):
    tags = [["a", "b"], [], ["c", "d"], ["e"], ["f"]]
    records = [{"text": f"mill {min(n, 3)}", "tags": own, "id": n, "weight": n} for n, own in enumerate(tags)]
    write_jsonl(folder / "tagged.jsonl", [*records, records[0] | {"tags": list("abcd")}, records[0] | {"tags": 7}])
    flags = "--id-column id --keep-columns weight --max-bad-records 2"
    assert "2 rejected" in run(f"prepare --input tagged.jsonl --output tagged {flags}")
    segments = traced(run, "tagged")
    assert [each["columns"] for each in segments] == [{"tags": own, "weight": n} for n, own in enumerate(tags)]
    assert [sum(len(each["columns"]["tags"]) for each in segments if each["row"] == row) for row in (0, 1)] == [3, 3]
    counts = json.loads(run("=next(iter(GrainPipelineBuilder('tagged').batch(2).build()))['tag_counts'].tolist()"))
    for each, own in zip(segments, tags, strict=True):
        assert counts[each["batch_row"]][each["start"] :][: each["length"]] == [len(own)] * each["length"]
    assert "5 kept" in run("prepare --input tagged.jsonl --output distinct --max-bad-records 2 --dedup exact")

    assert repaired(run, folder / "tagged")
    run("remove tagged --id 2")
    run("prepare --input tagged --output again")
    run("export again --to parquet --output exported")
    exported = pq.read_table(next(folder.glob("exported/*.parquet")))["tags"].to_pylist()
    assert list(map(json.loads, exported)) == tags[:2] + tags[3:]
    assert "does not know the payload 'tags'" in cli("inspect", folder / "tagged", "--row", 0)[2]

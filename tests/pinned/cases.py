"""The jobs that are pinned, and how their output is described.

These use only the public interface and the files on disk, so that no change inside the packages can alter them.
"""

import datetime
import gzip
import hashlib
import json
import os
import re
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pyarrow as pa
from array_record.python.array_record_module import ArrayRecordReader

from beam_jobs import Recipe, prepare
from beam_jobs.chat.records.media import not_supported
from beam_jobs.plan import launch
from beam_jobs.plan.append.existing import continuing
from tests.fixtures import ROOT, TOKENIZERS

RELEASE = "3a590b2b7348c345f669d9ac102afa6daada1dfa"
GOLDEN = ROOT / "tests/golden/writer-1"
RAW = "memory://pinned"
MIB = 1 << 20
# Keys of the manifest and the inputs table that the first release does not have.
LATER_KEYS = {
    "dropped",
    "rejected",
    "attachments",
    "earlier_index",
    "earlier_inputs",
    "restores",
    "formatter_dependencies",
    "remarks",
}
LATER_KEYS |= {
    "removals",
    "digests_before_purges",
    "operation",
    "commit",
    "skipped",
    "skipped_rows",
    "funnel",
    "orphans",
}
LATER_KEYS |= {"changed_at", "share", "content", "algorithms", "origins", "settings", "index_version", "other_datasets"}
LATER_COUNTS = ("engine/", "shape/", "unread_", "as_text/", "noted/the pair's strings", "noted/with no template")
# The causes whose details could quote a record, and so are no longer stored.
_QUOTING = (
    r'("cause": "(?:a column is missing|a column.s name|a field is|a message has|a message.s weight|a part of|only the'
    r'|images)[^("]*) \(.*\)(?=", "remedy")'
)

_TEXT = {"input": "text.jsonl"}
_CHATS = {"input": "chats.jsonl", "task": "sft", "max_target_length": 96}
_PAIRS = {"input": "pairs.jsonl", "task": "dpo"}
_PROMPTS = {"input": "chats.jsonl", "task": "prompts", "max_target_length": 96}
_IDS = {"input": "ids.jsonl", "columns": "ids"}
WRITER_CASES = {
    **{f"pretrain, {p}": _TEXT | {"packing": p} for p in ("best_fit", "first_fit", "concat", "none")},
    **{f"sft, {p}": _CHATS | {"packing": p} for p in ("best_fit", "first_fit", "none")},
    **{f"prompts, {p}": _PROMPTS | {"packing": p} for p in ("best_fit", "first_fit", "none")},
    "dpo": _PAIRS,
    "pretrain, several units": _TEXT | {"block_bytes": 4000, "holdout_fraction": 0.25},
    "pretrain, several blocks in a unit": {"input": "text.csv", "block_bytes": 2000},
    "pretrain, two segments a row": _TEXT | {"max_segments_per_seq": 2},
    "pretrain, truncated": _TEXT | {"use_truncation": True, "add_eos": False},
    "pretrain, BOS in every chunk": _TEXT | {"bos_every_chunk": True},
    "pretrain, two columns": {"input": "text.csv", "columns": "title,text", "add_bos": True},
    "pretrain, paragraphs": {"input": "text.txt", "text_unit": "paragraph"},
    "pretrain, bad records": {"input": "bad.jsonl", "max_bad_records": 9},
    "pretrain, a formatter": _TEXT
    | {"formatter": "tests.pinned.formatter:longer_than", "formatter_args": {"size": 90}},
    "token ids": _IDS | {"add_eos": True, "holdout_fraction": 0.25},
    "token ids with columns": _IDS | {"token_columns": "score:float16,top"},
    "sft, last turn": _CHATS | {"train_on": "last", "overlong": "truncate"},
    "sft, everything": _CHATS | {"train_on": "everything", "overlong": "drop"},
    "sft, expanded": _CHATS | {"expand_turns": True},
    "sft, held out": _CHATS | {"holdout_fraction": 0.25, "block_bytes": 4000},
    "sft, no template": _CHATS | {"input": "text.csv", "columns": "title,text", "chat_template": "none"},
    "sft, column templates": _CHATS
    | {"input": "text.csv", "prompt_template": "On {title}:", "completion_template": "{text}!"},
    "sft, bad records": _CHATS | {"input": "bad-chats.jsonl", "max_bad_records": 20},
    "dpo, cut": _PAIRS | {"overlong": "truncate", "max_prompt_length": 20, "holdout_fraction": 0.25},
    "prompts, short": _PROMPTS | {"max_prompt_length": 40},
}
REAL_TOKENIZERS = ("tokenizer.llama2", "tokenizer.gemma3", "tokenizer_llama3.tiktoken", "qwen3-tokenizer")
# Input bytes and row length, from the smallest block to the largest.
BLOCK_SIZE_CASES = [(MIB, 2048), (10 * MIB, 2048), (110 * MIB, 2048), (300 * MIB, 2048), (300 * MIB, 64)]
BLOCK_SIZE_CASES += [(4200 * MIB, 64), (4200 * MIB, 1 << 16)]
# The datasets that are stored whole.
STORED_CASES = {
    "pretrain": _TEXT | {"holdout_fraction": 0.25, "block_bytes": 12000},
    "sft": _CHATS,
    "dpo": _PAIRS,
    "prompts": _PROMPTS,
}


@contextmanager
def raw_files():
    """The stored inputs, at the same paths and with the same time stamps on every machine."""
    memory = fsspec.filesystem("memory")
    for file in (GOLDEN / "inputs").iterdir():
        add_raw_file(file.name, file.read_bytes())
    try:
        yield
    finally:
        memory.rm(RAW, recursive=True)


def add_raw_file(name, content):
    memory = fsspec.filesystem("memory")
    memory.pipe_file(f"{RAW}/{name}", content)
    memory.store[f"/pinned/{name}"].created = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)


def settings_of(case):
    return {"tokenizer": GOLDEN / "tokenizer", "max_target_length": 48} | case | {"input": f"{RAW}/{case['input']}"}


def run(case, output):
    return Path(prepare(Recipe(output=output, **settings_of(case))).job.root)


@contextmanager
def released_rules():
    """A new dataset gets the rules that a released one keeps, and its rows as checking or repairing one makes them."""

    def as_released(job, existing):
        later = ("holdout_rule", "pair_rule", "keeps_messages", "loss_mask")
        identity = {key: value for key, value in job.identity.items() if key not in later}
        layout = replace(job.layout, keeps_messages=False)
        if "loss_mask" in job.identity:
            layout = replace(layout, columns=layout.columns[:-1])
        if "pair_rule" in job.identity:
            layout = replace(layout, prompt_length=layout.prompt_length or layout.length // 2)
        return continuing(replace(job, identity=identity, layout=layout, rows_version=2), existing)

    with mock.patch.object(launch, "continuing", as_released):
        yield


def with_real_tokenizer(name):
    return _TEXT | {"tokenizer": TOKENIZERS / name}


def block_size(input_bytes, length, folder):
    """Prepares one document from a sparse file of that size: an Arrow stream ends at its end mark."""
    table = pa.table({"text": ["the mill"]})
    with pa.ipc.new_stream(folder / "a.arrows", table.schema) as writer:
        writer.write_table(table)
    os.truncate(folder / "a.arrows", input_bytes)
    settings = {"tokenizer": GOLDEN / "tokenizer", "max_target_length": length, "workers": 1}
    prepare(Recipe(input=folder / "a.arrows", output=folder / "out", **settings))
    return described(folder / "out")["inputs"][0]["cutting"]["block_bytes"]


def described(dataset):
    """All that a dataset stores, but for time, local paths, and what depends on a library's version."""
    manifest = json.loads((dataset / "manifest.json").read_text())
    index = np.load(dataset / manifest["index"]["path"])
    return {
        "keys": sorted(manifest.keys() - LATER_KEYS),
        **{key: manifest[key] for key in ("fingerprint", "identity", "tokenizer")},
        "layout": {
            key: value
            for key, value in manifest["layout"].items()
            if key not in ("kept_columns", "keeps_messages", "payloads", "images")
        },
        "tally": {key: count for key, count in manifest["tally"].items() if not key.startswith(LATER_COUNTS)},
        "inputs": json.loads(
            gzip.decompress((dataset / manifest["inputs"]["path"]).read_bytes()), object_hook=_released
        ),
        "rejects": [(dataset / name).read_text() for name in manifest["rejects"]],
        "shards": [_described_shard(dataset, entry) for entry in index],
        "holdout": described(dataset / "holdout") if manifest["holdout"] else None,
    }


def expected(name):
    """What the release gave, but for its format's version and for what its rejects quoted of their records."""

    def as_now(stored):
        if "rejects" not in stored:
            return stored
        rejects = [re.sub(_QUOTING, r"\1", text) for text in stored["rejects"]]
        rejects = [text.replace("Keep only text", not_supported("image").remedy) for text in rejects]
        rejects = [text.replace("Mend or", "Fix or").replace("or mend", "or fix") for text in rejects]
        return {key: value for key, value in stored.items() if key != "format_version"} | {"rejects": rejects}

    return json.loads((GOLDEN / "expected.json").read_text(), object_hook=as_now)[name]


def _released(stored):
    return {
        key: value
        for key, value in stored.items()
        if key not in {*LATER_KEYS, "split", "name", "has_siblings", "image_root"}
    }


def _described_shard(dataset, entry):
    path = entry["path"].decode()
    rows = ArrayRecordReader(str(dataset / path)).read_all()
    return {
        "name": path.rpartition("-")[0],
        "place": [int(entry["first_piece"]), int(entry["block"])],
        "rows": len(rows),
        "sha256 of the rows": hashlib.sha256(b"".join(hashlib.sha256(row).digest() for row in rows)).hexdigest(),
    }

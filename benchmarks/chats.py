"""`--task sft`, beside transformers and TRL."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from benchmarks import corpora
from benchmarks.measuring import CORES, TOOLS, Result, fresh, peer, prepare
from shard_format.manifest import load_manifest
from shard_format.tally import Count

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def _whole_tokens(chats: Path) -> int:
    """With no cuts, and reading spelled special tokens as the peer does, the two must count the same tokens."""
    _, dataset = prepare(chats, SMOLLM, "--task", "sft", "--trust-content", length=1 << 15)
    return load_manifest(str(dataset)).tokens


def against_trl(chats: Path) -> Result:
    template = TOOLS / "assets/trl/chat_templates/smollm2_training.jinja"
    ours, dataset = prepare(chats, SMOLLM, "--task", "sft", "--workers", CORES)
    count = load_manifest(str(dataset)).counts[Count.RECORDS_READ]
    theirs = peer("peers", "trl_sft", chats, fresh("peer"), SMOLLM, template, 2048, CORES).json
    assert _whole_tokens(chats) == theirs["tokens"], (_whole_tokens(chats), theirs)
    detail = f"{ours.seconds:.1f} s against {theirs['map']:.1f} s"
    return Result(f"Prepare {count:,} chats", "`datasets.map`", theirs["map"] / ours.seconds, "×", detail)


def long_chats() -> Iterator[Result]:
    with (corpora.chats() / "chats.jsonl").open() as lines:
        turns = [turn for line in lines for turn in json.loads(line)["messages"]][:100_000]
    (folder := fresh("turns")).mkdir()
    times = {}
    for size in (10, 500):
        records = (json.dumps({"messages": turns[n : n + size]}) + "\n" for n in range(0, len(turns), size))
        (folder / "chats.jsonl").write_text("".join(records))
        times[size] = prepare(folder, SMOLLM, "--task", "sft", "--workers", 1, length=1 << 17)[0].seconds
    detail = f"{times[500]:.1f} s against {times[10]:.1f} s"
    yield Result("SFT, 100,000 turns in chats of 500, time", "chats of 10", times[500] / times[10], "×", detail)

"""`--task sft`, beside transformers and TRL."""

import json
from collections.abc import Iterator

from benchmarks import corpora
from benchmarks.measuring import TOOLS, Result, fresh, peer, prepare
from shard_format.manifest import load_manifest

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sft() -> Iterator[Result]:
    chats, templates = corpora.chats(), TOOLS / "assets/trl/chat_templates"
    ours, _ = prepare(chats, SMOLLM, "--task", "sft", "--workers", 2)
    theirs = peer("peers", "trl_sft", chats, fresh("peer"), SMOLLM, templates / "smollm2_training.jinja", 2048, 2)
    # With no cuts, and reading spelled special tokens as the peer does, the two must count the same tokens.
    whole = load_manifest(str(prepare(chats, SMOLLM, "--task", "sft", "--trust-content", length=1 << 15)[1]))
    assert whole.tokens == theirs.json["tokens"], (whole.tokens, theirs.json)
    work, detail = f"SFT, {whole.tally['records_read']:,} chats", f"{ours.seconds:.1f} s against {{:.1f}} s"
    for against, seconds in (
        ("datasets.map", theirs.json["map"]),
        ("datasets.map, then TRL's packing", theirs.seconds),
    ):
        yield Result(work, against, seconds / ours.seconds, "×", 3, detail.format(seconds))

    with (chats / "chats.jsonl").open() as lines:
        turns = [turn for line in lines for turn in json.loads(line)["messages"]][:100_000]
    (folder := fresh("turns")).mkdir()
    times = {}
    for size in (10, 500):
        records = (json.dumps({"messages": turns[n : n + size]}) + "\n" for n in range(0, len(turns), size))
        (folder / "chats.jsonl").write_text("".join(records))
        times[size] = prepare(folder, SMOLLM, "--task", "sft", "--workers", 1, length=1 << 17)[0].seconds
    detail = f"{times[500]:.1f} s against {times[10]:.1f} s"
    yield Result(
        "SFT, 100,000 turns in chats of 500, time", "chats of 10", times[500] / times[10], "×", 2, detail, True
    )

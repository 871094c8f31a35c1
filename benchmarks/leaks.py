"""What decontamination finds and spares, and which edited copies deduplication drops. Each is a whole job's result."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import corpora
from benchmarks.measuring import GPT2, Result, fresh, prepare
from benchmarks.near_copies import CHATS, CODE, PROSE, Edit, Kind, python_files
from benchmarks.printed_items import BENCHMARKS, Form
from shard_format.reasons import StageName, stage_of
from shard_format.snapshot import Snapshot
from shard_format.tables.drop_lists import DropLists

_CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _dropped(records: list[Any], stage: StageName, *flags: object) -> set[int]:
    """Takes texts, or lists of turns. Returns the numbers of those that the stage drops."""
    file = fresh("sample") / "records.jsonl"
    file.parent.mkdir()
    is_chat = isinstance(records[0], list)
    with file.open("w") as lines:
        for record in records:
            turns = (
                [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(record)]
                if is_chat
                else []
            )
            print(json.dumps({"messages": turns} if is_chat else {"text": record}), file=lines)
    _, dataset = prepare(file, *((_CHAT_TOKENIZER, "--task=sft") if is_chat else (GPT2,)), *flags, length=16384)
    drops = DropLists(Snapshot.open(dataset)).all()
    return {each.record.source.record - 1 for each in drops if stage_of(each.drop.reason) == stage}


def _share(work: str, names: list[str], dropped: set[int]) -> Result:
    totals, found = Counter(names), Counter(name for number, name in enumerate(names) if number in dropped)
    detail = f"of {len(names):,}: " + ", ".join(f"{name} {found[name] / totals[name]:.1%}" for name in totals)
    return Result(work, "what was planted", 100 * found.total() / len(names), "%", detail)


def _planted(name: str, forms: dict[str, Form], samples: Path, work: str) -> Result:
    pages, items = corpora.c4(), BENCHMARKS[name].items(samples)
    printed = [(form, text) for form, printing in forms.items() for text in map(printing, items) if text]
    texts = [f"{pages[at % 1000][:500]}\n{text}\n{pages[at % 1000][500:900]}" for at, (_, text) in enumerate(printed)]
    dropped = _dropped(
        [*texts, "A clean page."], StageName.CONTAMINATED, "--decontaminate", samples / BENCHMARKS[name].file
    )
    return _share(f"{name}'s items {work}", [form for form, _ in printed], dropped)


def contamination() -> Iterator[Result]:
    samples = corpora.samples()
    for name, benchmark in BENCHMARKS.items():
        yield _planted(name, benchmark.whole, samples, "that are found")
        yield _planted(name, benchmark.cut, samples, "found when cut off")
    clean = {"C4": corpora.c4(), "Python's library": python_files(), "prose": list(corpora.texts(corpora.prose()))}
    flags = [f"--decontaminate={samples / benchmark.file}" for benchmark in BENCHMARKS.values()]
    dropped = _dropped([text for texts in clean.values() for text in texts], StageName.CONTAMINATED, *flags)
    detail = f"{len(dropped)} of " + ", ".join(f"{len(texts):,} in {name}" for name, texts in clean.items())
    share = 100 * len(dropped) / sum(map(len, clean.values()))
    yield Result("clean documents that those three drop", "none", share, "%", detail)


def _edited(work: str, kind: Kind, edits: dict[str, Edit], originals: list[Any]) -> Result:
    names, before, after = zip(*kind.pairs(originals, edits), strict=True)
    dropped = _dropped([*before, *after], StageName.DUPLICATE, "--dedup=near")
    planted = [number for number in range(len(names)) if number not in dropped]  # an original may be a copy itself
    found = {place for place, number in enumerate(planted) if len(names) + number in dropped}
    return _share(work, [names[number] for number in planted], found)


def near_copies() -> Iterator[Result]:
    pairs = json.loads((corpora.samples() / "preference/dpo_en_demo.json").read_text())
    chats = [[turn["value"] for turn in (*pair["conversations"], pair["chosen"])] for pair in pairs]
    problems = [list(json.loads(line).values()) for line in corpora.gsm8k().read_text().splitlines()]
    for name, kind, originals in (
        ("prose", PROSE, [page for page in corpora.c4() if len(page.split()) >= 150]),
        ("code", CODE, [code for code in python_files() if 150 <= len(code.split()) < 10_000]),
        ("chats", CHATS, [turns for turns in chats + problems if len(turns) % 2 == 0]),
    ):
        yield _edited(f"near copies of {name} that are dropped", kind, kind.copies, originals)
        yield _edited(f"edits of {name} that matter, and are dropped", kind, kind.others, originals)

"""How right curation is on real text: against datatrove's verdicts, and against Jaccard similarity by brute force."""

import json
import random
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

from beam_jobs.curation.quality.stage import Quality, RuleSet
from beam_jobs.document import Document, Text
from benchmarks import corpora
from benchmarks.measuring import GPT2, Result, fresh, peer, prepare
from shard_format.rows.places import Place
from shard_format.rules import Rules
from shard_format.snapshot import Snapshot
from shard_format.tables.drop_lists import DropLists

_WORD = re.compile(r"[\u3005-\u30ff\u3400-\u9fff]|[^\W_\u3005-\u30ff\u3400-\u9fff]+")
_ACCENT = re.compile("[\u0300-\u036f\u3099\u309a]")

Shingles = frozenset[int]


def _saved(texts: list[str]) -> Path:
    file = fresh("sample") / "texts.jsonl"
    file.parent.mkdir()
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


def quality() -> Iterator[Result]:
    english = [text for text in corpora.texts(corpora.prose()) if text.isascii() and 2000 < len(text) < 30_000]
    for name, texts in {"C4": corpora.c4(), "documentation": random.Random(1).sample(english, 1500)}.items():
        theirs = peer("peers", "datatrove_curation", "verdicts", _saved(texts)).json
        theirs["all"] = [all(verdicts) for verdicts in zip(*theirs.values(), strict=True)]
        shares = {}
        for key, kept in theirs.items():
            documents = [Document(Place(0, number), {}, {}, example=Text(text)) for number, text in enumerate(texts)]
            Quality(quality=list(RuleSet) if key == "all" else [key]).load(b"", Rules(False, True, False))(documents)
            agreeing = (is_kept == (each.problem is None) for each, is_kept in zip(documents, kept, strict=True))
            shares[key] = sum(agreeing) / len(kept)
        detail = ", ".join(f"{key} {share:.1%}" for key, share in shares.items())
        detail += f"; it keeps {sum(theirs['all']):,} of {len(texts):,}"
        yield Result(f"the same verdict on {name}, at worst", "datatrove", 100 * min(shares.values()), "%", 97, detail)


def _shingles(text: str) -> Shingles:
    words = _WORD.findall(_ACCENT.sub("", unicodedata.normalize("NFKD", text)).casefold())
    return frozenset(hash(tuple(words[start : start + 5])) for start in range(len(words) - 4))


def _jaccard(first: Shingles, second: Shingles) -> float:
    shared = len(first & second)
    return shared / max(1, len(first) + len(second) - shared)


def _pairs_from(sets: list[Shingles], least: float) -> set[tuple[int, int]]:
    """Finds every pair that is this similar. Such a pair must share one of each side's rarest few shingles."""
    counts = Counter(shingle for each in sets for shingle in each)
    holders = defaultdict(list)
    for number, each in enumerate(sets):
        rarest_first = sorted(each, key=lambda shingle: (counts[shingle], shingle))
        for shingle in rarest_first[: int(len(each) * (1 - least)) + 2]:
            if counts[shingle] > 1:
                holders[shingle].append(number)
    candidates = {pair for numbers in holders.values() for pair in combinations(numbers, 2)}
    return {pair for pair in candidates if _jaccard(sets[pair[0]], sets[pair[1]]) >= least}


def recall() -> Iterator[Result]:
    """The prose, and the kernel's device trees, many of which are edited copies of others."""
    texts = [*corpora.texts(corpora.prose()), *(text for text in corpora.texts(corpora.large()) if "/dts-v1/;" in text)]
    texts = list(dict.fromkeys(texts))
    _, dataset = prepare(_saved(texts), GPT2, "--dedup=near")
    lists = DropLists(Snapshot.open(dataset))
    duplicates = (each for each in lists.with_matches(lists.all()) if each.kept)
    matches = {each.record.source.record - 1: each.kept.source.record - 1 for each in duplicates}
    sets = list(map(_shingles, texts))

    alike = _pairs_from(sets, 0.9)
    missed = [pair for pair in alike if matches.keys().isdisjoint(pair)]
    detail = f"{len(missed)} of {len(alike):,} pairs are both kept, in {len(texts):,} documents"
    yield Result(
        "pairs from 0.9 that lose a record", "brute force", 100 - 100 * len(missed) / len(alike), "%", None, detail
    )
    true = sorted(_jaccard(sets[dropped], sets[kept]) for dropped, kept in matches.items() if sets[dropped])
    false_drops = sum(1 for each in true if each < 0.6)
    detail = (
        f"of {len(true):,}; the least similar is {true[0]:.2f}, with {sum(each < 0.75 for each in true)} under 0.75"
    )
    yield Result("drops below 0.6", "brute force", 100 * false_drops / len(true), "%", 0, detail, True)

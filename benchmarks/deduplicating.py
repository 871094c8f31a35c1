"""Near deduplication as the corpus grows: its time and memory, what it shuffles, and what an append costs."""

import json
import os
import random
import shutil
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path

from benchmarks import corpora
from benchmarks.measuring import CORES, GPT2, Result, Run, fresh, median_of, peer, prepare, run
from shard_format.manifest import load_manifest
from shard_format.reasons import StageName

_AS_LETTERS = str.maketrans("0123456789", "bcdfghjklm")
# The block size is fixed, as the default one grows with a small corpus.
_FLAGS = ("--dedup=near", f"--block-bytes={4 << 20}", f"--workers={CORES}")
_APPENDED = 100_000


def _paragraphs() -> Iterator[str]:
    return (part for text in corpora.texts(corpora.large()) for part in text.split("\n\n") if len(part) > 200)


def _written(texts: Iterable[str], name: str = "growing") -> Path:
    (folder := fresh(name)).mkdir()
    with (folder / "a.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return folder


def _duplicates(dataset: Path) -> int:
    return load_manifest(str(dataset)).counts.dropped_by_stage()[StageName.DUPLICATE]


def _growth(work: str, against: str, small: Run, large: Run, dropped: int) -> Iterator[Result]:
    detail = f"{large.seconds:.1f} s against {small.seconds:.1f} s; dropped {dropped:,}"
    yield Result(f"{work}, time", against, large.seconds / small.seconds, "×", detail)
    for whose, field in (("a worker's", "worker_mb"), ("the launcher's", "launcher_mb")):
        less, more = getattr(small, field), getattr(large, field)
        yield Result(f"the same, {whose} memory", against, more / less, "×", f"{more:.0f} against {less:.0f} MB")


def dedup_growth() -> Iterator[Result]:
    words = next(text for text in corpora.texts(corpora.prose()) if len(text) > 2000).split()
    page, rng = " ".join(words[:80]), random.Random(0)
    chain = [" ".join(random_words(random.Random(0), 200)[start : start + 110]) for start in (0, 8, 16)]
    kinds = {
        "documents": lambda count: islice(_paragraphs(), count),
        "copies of one": lambda count: (page for _ in range(count)),
        "near copies of one": lambda count: (f"{page} no{number}".translate(_AS_LETTERS) for number in range(count)),
        "near copies of a dropped one": lambda count: (
            chain[number] if number < 2 else f"{chain[2]} {random_words(rng, 1)[0]}" for number in range(count)
        ),
        "numbered variants of one": lambda count: (f"{page} {number}" for number in range(count)),
    }
    for name, make in kinds.items():
        (small, _), (large, dataset) = (prepare(_written(make(count)), GPT2, *_FLAGS) for count in (10**5, 10**6))
        yield from _growth(f"1,000,000 {name}", "100,000", small, large, _duplicates(dataset))


def dedup_shuffle() -> Iterator[Result]:
    """Blocks of 256 KiB, so that a hundred times as many still fit the corpus."""
    first = None
    for times in (1, 10, 100):
        source = _written(islice(_paragraphs(), times * 10_000))
        counts = peer(None, "our_shuffle", source, fresh("ours"), GPT2, 256 << 10).json
        first = first or counts
        for what in ("elements", "bytes") if times > 1 else ():
            growth = counts[what] / counts["records"] / (first[what] / first["records"])
            detail = f"{counts[what]:,} from {counts['blocks']:,} blocks against {first[what]:,} from {first['blocks']}"
            work = f"{counts['records']:,} documents, shuffled {what} for each"
            yield Result(work, f"{first['records']:,}", growth, "×", detail)


@cache
def _vocabulary() -> list[str]:
    words = (word for text in islice(corpora.texts(corpora.prose()), 3000) for word in text.split())
    return sorted({word for word in words if word.isascii() and word.isalpha() and word.islower() and len(word) > 5})


def random_words(rng: random.Random, count: int) -> list[str]:
    return rng.choices(_vocabulary(), k=count)


def _document(number: int) -> str:
    return " ".join(random_words(random.Random(number), 40))


def dedup_append() -> Iterator[Result]:
    """A tenth of the appended documents are near copies of old ones, which lie evenly in all the old blocks."""
    builds, datasets, nights = [], [], []
    for old in (500_000, 5_000_000):
        built, dataset = prepare(_written(map(_document, range(old))), GPT2, *_FLAGS)
        builds.append(built)
        datasets.append(dataset.rename(fresh(f"of-{old}")))
        texts = (_document(old + n) if n % 10 else f"{_document(n * old // _APPENDED)} again" for n in range(_APPENDED))
        nights.append(_written(texts, f"night-{old}"))
    yield from _growth("5,000,000 documents of 40 words", "500,000", *builds, _duplicates(datasets[1]))

    def appended(dataset: Path, night: Path) -> tuple[float, int]:
        copy = shutil.copytree(dataset, fresh("appended"), copy_function=os.link)
        settings = ("--input", night, "--output", copy, "--tokenizer", GPT2, "--max-target-length=2048", "--append")
        return run(sys.executable, "-m", "tokenmill", "prepare", *settings, *_FLAGS).seconds, _duplicates(copy)

    def one_round() -> Result:
        (small, found), (large, also_found) = map(appended, datasets, nights)
        detail = f"{large:.1f} s against {small:.1f} s; dropped {also_found:,} and {found:,}"
        return Result("appending 100,000 to 5,000,000, time", "to 500,000", large / small, "×", detail)

    yield median_of([one_round() for _ in range(3)])
    signatures, keys = (sum(file.stat().st_size for file in datasets[1].glob(each)) for each in ("*/*.sig*", "keys/*"))
    detail = f"{signatures / 5e6:.0f} of signatures and {keys / 5e6:.0f} of keys"
    yield Result("stored for each of those documents", "", (signatures + keys) / 5e6, " bytes", detail)
    for dataset in datasets:
        shutil.rmtree(dataset)

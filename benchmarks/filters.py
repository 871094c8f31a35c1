"""A block list's memory, and the speed of scores beside the fastText library."""

import random
import string
from collections.abc import Iterator

from benchmarks import corpora
from benchmarks.measuring import Result, fresh, peer

_WORKERS = 16
_PAGES = 16_000


def _entries(count: int) -> Iterator[str]:
    """As in the UT1 lists, nearly all are domains."""
    rng = random.Random(0)
    for number in range(count):
        name = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(6, 20)))
        path = f"/users/{number}" if number % 20 == 0 else ""
        yield f"{name}.{rng.choice(['com', 'net', 'co.uk', 'blogspot.com'])}{path}\n"


def block_list(entries: int = 5_000_000) -> Iterator[Result]:
    (folder := fresh("block-list")).mkdir()
    with (path := folder / "domains").open("w") as file:
        file.writelines(_entries(entries))
    found = peer(None, "block_list", path, _WORKERS).json
    total = found["launcher_mb"] + found["workers_mb"]
    detail = (
        f"{found['launcher_mb']:.0f} MB at the launch's peak and {found['workers_mb']:.0f} MB for all the workers, "
        f"against {found['set_mb']:.0f} MB for each as a set; read in {found['seconds']:.1f} s; "
        f"{found['pages_a_second']:,.0f} pages a CPU second"
    )
    work = f"memory of a block list of {entries:,} entries, with {_WORKERS} workers"
    yield Result(work, "", total, " MB", detail)


def scores(buckets: int = 2_000_000) -> Iterator[Result]:
    (folder := fresh("scores")).mkdir()
    pages, model = folder / "pages.jsonl", folder / "model.bin"
    pages.write_bytes(b"".join(file.read_bytes() for file in sorted(corpora.web_pages(_PAGES).glob("*.jsonl"))))
    peer(None, "fasttext_scores", "train", model, pages, buckets)
    ours, theirs = (peer(None, "fasttext_scores", side, model, pages).json for side in ("ours", "library"))
    detail = (
        f"{ours['mb_a_second']:.0f} MB a CPU second against {theirs['mb_a_second']:.0f}; "
        f"a process holds {ours['own_mb']:.0f} MB of its own against {theirs['own_mb']:.0f}"
    )
    work = f"--score with a model of {model.stat().st_size / 1e9:.1f} GB"
    model.unlink()
    yield Result(work, "the fastText library", ours["mb_a_second"] / theirs["mb_a_second"], "×", detail)

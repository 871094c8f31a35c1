"""Loads a block list as our launcher and workers do, or into a Python set, as each of datatrove's workers does."""

import json
import multiprocessing
import resource
import sys
import time
from pathlib import Path

import psutil

from beam_jobs import Recipe
from beam_jobs.curation.block_urls.stage import BlockUrls
from beam_jobs.document import Document
from shard_format.rows.places import Place
from shard_format.tally import Tally

_ADDRESSES = 20_000  # enough to touch every page of the list


def _peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _work(stage: BlockUrls, assets: bytes, together, results) -> None:
    """Reports its proportional share of memory, in which a page that several have mapped counts once."""
    documents = [Document(Place(0, n), {}, {}, address=f"https://www.a{n}.example/b/{n}") for n in range(_ADDRESSES)]
    together.wait()
    before, started = psutil.Process().memory_full_info().pss, time.process_time()
    (curate := stage.load(assets, None))(documents)
    seconds = time.process_time() - started
    together.wait()
    results.put(((psutil.Process().memory_full_info().pss - before) / 1e6, seconds))
    together.wait()
    del curate


def main(path: str, workers: int) -> None:
    before, started = _peak_mb(), time.process_time()
    stage = BlockUrls(block_urls=path)
    assets = stage.assets(Recipe(output="unused", max_target_length=8), Tally()).content
    found = {"seconds": time.process_time() - started, "launcher_mb": _peak_mb() - before}
    context = multiprocessing.get_context("fork")
    together, results = context.Barrier(workers), context.Queue()
    for _ in range(workers):
        context.Process(target=_work, args=(stage, assets, together, results)).start()
    sizes, seconds = zip(*(results.get() for _ in range(workers)), strict=True)
    found |= {"workers_mb": sum(sizes), "pages_a_second": _ADDRESSES * workers / sum(seconds)}
    before = psutil.Process().memory_info().rss
    with Path(path).open() as lines:
        entries = {line.strip() for line in lines}
    print(json.dumps(found | {"set_mb": (psutil.Process().memory_info().rss - before) / 1e6, "entries": len(entries)}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

"""A progress bar for any runner: it watches the run's plan and receipts."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

from beam_jobs import runs
from beam_jobs.job import Job
from shard_format import storage


@contextmanager
def progress_bar(job: Job) -> Iterator[None]:
    """Shown only on a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(job, done), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _watch(job: Job, done: threading.Event) -> None:
    keys: set[str] = set()
    with tqdm(desc="Preparing", unit="unit", leave=False, smoothing=0) as bar:
        while not done.wait(0.5 if storage.is_local(job.root) else 15):
            with suppress(OSError):
                keys = keys or {unit.key for plan in runs.plans(job.root, job.run_id) for unit in runs.load_plan(plan)}
                blocks = [key for name in storage.listing(f"{job.root}/receipts") if (key := name[:16]) in keys]
                bar.total, bar.n = len(keys) or None, len(set(blocks))
                bar.set_postfix(shards=len(blocks))

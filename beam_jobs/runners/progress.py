"""A progress bar for any runner: it watches the run's plan and receipts."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

from beam_jobs.output.plan_files import load_plan, plans_of_run
from beam_jobs.output.receipts import unit_of
from shard_format import DataError
from shard_format.io import storage


@contextmanager
def progress_bar(root: str, run_id: str) -> Iterator[None]:
    """Shows a run's progress while the context lasts, if there is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(root, run_id, done), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _watch(root: str, run_id: str, done: threading.Event) -> None:
    seconds_between_looks = 0.5 if storage.is_local(root) else 15
    plans: set[str] = set()
    planned: set[str] = set()
    with tqdm(desc="Preparing", unit="unit", leave=False, smoothing=0) as bar:
        while not done.wait(seconds_between_looks):
            with suppress(OSError, DataError):
                for plan in set(plans_of_run(root, run_id)) - plans:  # deduplication makes a second
                    planned |= {unit.key for unit in load_plan(plan)}
                    plans.add(plan)
                receipts = [name for name in storage.sizes(f"{root}/receipts") if unit_of(name) in planned]
                bar.total = len(planned) or None
                bar.n = len(set(map(unit_of, receipts)))
                bar.set_postfix(blocks=len(receipts))

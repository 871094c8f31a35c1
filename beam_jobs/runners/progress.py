"""Shows how far a run has come, by its receipts: as a bar on a terminal, and otherwise as a line now and then."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

from beam_jobs.job import Job
from beam_jobs.output.plan_files import load_plan, plans_of_run
from beam_jobs.output.receipts import unit_of
from beam_jobs.plan.units import total_data_bytes
from shard_format import TokenmillError
from shard_format.io import storage

SECONDS_BETWEEN_LINES = 30.0
_GAP = 0.1  # of the time so far, if that is longer, so that a job of a day logs about 70 lines


@contextmanager
def showing_progress(job: Job) -> Iterator[None]:
    """A job that ends within `SECONDS_BETWEEN_LINES` logs nothing."""
    done = threading.Event()
    watcher = threading.Thread(target=_draw if sys.stderr.isatty() else _log, args=(_Progress(job), done), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


class _Progress:
    """Follows the run's latest pass. Sizes are estimates, as a compressed file's is not known before it is read."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.share = 0.0
        self._plans: set[str] = set()
        self._units: dict[str, tuple[int, int]] = {}  # the bytes of each, and of a full block of it
        self._first_look = 0.0, 0.0  # its time and share: an earlier run's work says nothing of this one's speed

    def look(self) -> str:
        """Returns a line such as `Preparing: 40% of about 1.20GB, 03:10 left`."""
        with suppress(OSError, TokenmillError):
            is_a_new_pass = self._follow_plans()
            blocks = Counter(map(unit_of, storage.sizes(f"{self.job.root}/receipts")))
            done = sum(min(size, blocks[key] * block) for key, (size, block) in self._units.items())
            self.share = done / self._total()
            if is_a_new_pass:
                self._first_look = time.monotonic(), self.share
        if not self._units:
            return "Preparing: waiting for the workers"
        label = "Finding duplicates" if self.job.recipe.dedup and len(self._plans) == 1 else "Preparing"
        line = f"{label}: {int(100 * self.share)}% of about {tqdm.format_sizeof(self._total(), 'B')}"
        since, share_then = self._first_look
        if share_then < self.share < 1:
            seconds = (time.monotonic() - since) * (1 - self.share) / (self.share - share_then)
            line += f", {tqdm.format_interval(seconds)} left"
        return line

    def _total(self) -> int:
        return max(1, sum(size for size, _ in self._units.values()))

    def _follow_plans(self) -> bool:
        """Returns whether there is a new one. Deduplication makes a second, whose units have had a first pass."""
        new = set(plans_of_run(self.job.root, self.job.run_id)) - self._plans
        if units := [unit for plan in new for unit in load_plan(plan)]:
            latest = [unit for unit in units if unit.first_pass is not None] or units
            self._units = {each.key: (total_data_bytes(list(each.pieces)), each.full_block_bytes) for each in latest}
            self._plans |= new
        return bool(units)


def _draw(progress: _Progress, done: threading.Event) -> None:
    with tqdm(desc="Preparing", total=1, bar_format="{desc} |{bar}| {elapsed}", leave=False) as bar:
        while not done.wait(0.5 if storage.is_local(progress.job.root) else 15):
            line, bar.n = progress.look(), progress.share
            bar.set_description_str(line)


def _log(progress: _Progress, done: threading.Event) -> None:
    began = time.monotonic()
    if not done.wait(SECONDS_BETWEEN_LINES / 6):
        progress.look()  # from which the first line gets a speed
    while not done.wait(max(SECONDS_BETWEEN_LINES, (time.monotonic() - began) * _GAP)):
        elapsed = tqdm.format_interval(time.monotonic() - began)
        print(f"[{elapsed}] {progress.look()}", file=sys.stderr, flush=True)

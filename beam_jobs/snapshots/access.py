"""How each command begins: it waits for its turn, and finishes what a killed one has left undone."""

from collections.abc import Iterator
from contextlib import contextmanager

from beam_jobs.snapshots.commit import is_published, publish
from beam_jobs.snapshots.locks import Lock, locked
from beam_jobs.snapshots.removal.purge import finish_purge, has_unfinished_purge
from shard_format.manifest import Operation


@contextmanager
def changing(root: str, operation: Operation, *, waits: bool = True) -> Iterator[Lock]:
    """Yields the lock that a change needs. No snapshot has a purged record by then, so none can come back."""
    while True:
        with locked(root, operation, waits=waits) as lock:
            if not has_unfinished_purge(root):
                yield lock
                return
        with locked(root, Operation.PURGE, waits=waits) as lock:
            finish_purge(lock)


def finish_killed_commands(root: str) -> None:
    """Writes nothing if there are none."""
    if has_unfinished_purge(root) or not is_published(root):
        with changing(root, Operation.APPEND):
            publish(root)

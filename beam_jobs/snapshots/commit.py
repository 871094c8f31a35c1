"""The one commit: a change to the newest snapshot becomes the next, all at once or not at all."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from beam_jobs.snapshots.emptied_rows import with_skipped_rows
from beam_jobs.snapshots.locks import Lock
from beam_jobs.snapshots.publish import publish
from shard_format.io import storage
from shard_format.manifest import FORMAT_VERSION, Manifest, Operation, snapshot_path
from shard_format.snapshot import Snapshot

# Given the newest snapshot, writes the next one's files and returns its manifest, or None if nothing is to change.
Change = Callable[[Snapshot | None], Manifest | None]


class Committed(NamedTuple):
    before: Manifest | None
    after: Manifest | None  # None if nothing changed


def commit(lock: Lock, change: Change) -> Committed:
    """The first to create a snapshot's file has made it. For any other, `change` is called again, on the winner's."""
    while True:
        base = Snapshot.newest(lock.root)
        manifest = change(base)
        if manifest is not None:
            manifest = _as_next(Snapshot(lock.root, manifest), base, lock.operation, uuid.uuid4().hex)
            lock.confirm()
            try:
                storage.create(snapshot_path(lock.root, manifest.snapshot), manifest.encode())
            except FileExistsError:
                continue
        publish(lock.root)
        return Committed(base.manifest if base else None, manifest)


def _as_next(split: Snapshot, base: Snapshot | None, operation: Operation, token: str) -> Manifest:
    held_out = split.held_out()
    return replace(
        with_skipped_rows(split, base),
        snapshot=base.manifest.snapshot + 1 if base else 1,
        operation=operation.value,
        commit=token,
        restores=split.manifest.restores if operation is Operation.UNDO else None,
        digests_before_purges={},
        format_version=FORMAT_VERSION,
        holdout=_as_next(held_out, base.held_out() if base else None, operation, token) if held_out else None,
    )

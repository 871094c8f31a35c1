"""The one commit: a change to the newest snapshot becomes the next, and is then copied to `manifest.json`."""

import json
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from beam_jobs.snapshots.emptied_rows import with_skipped_rows
from beam_jobs.snapshots.locks import Lock
from shard_format.io import storage
from shard_format.manifest import (
    FORMAT_VERSION,
    HOLDOUT,
    MANIFEST,
    Manifest,
    Operation,
    committed_snapshots,
    newest_number,
    snapshot_numbers,
    snapshot_path,
)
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


def publish(root: str) -> None:
    """Makes `manifest.json` show the newest snapshot. Any run finishes this for one that died."""
    published = None
    while True:  # a newer snapshot may be committed meanwhile
        numbers = committed_snapshots(root)
        if not numbers or numbers[-1] == published:
            return
        published = numbers[-1]
        content = storage.read(snapshot_path(root, published))
        if json.loads(content).get("holdout"):
            _publish_holdout(root, numbers)
        path = f"{root}/{MANIFEST}"
        if not storage.exists(path) or storage.read(path) != content:
            storage.write(path, content)


def is_published(root: str) -> bool:
    number, path = newest_number(root), f"{root}/{MANIFEST}"
    return not number or (storage.exists(path) and storage.read(path) == storage.read(snapshot_path(root, number)))


def write_over(root: str, manifest: Manifest) -> None:
    """Replaces a snapshot's manifest. The holdout's copy comes first, as a rerun looks only at the main one."""
    content = manifest.encode()
    if manifest.holdout:
        storage.write(snapshot_path(f"{root}/{HOLDOUT}", manifest.snapshot), _held_out(content))
    storage.write(snapshot_path(root, manifest.snapshot), content)


def _publish_holdout(root: str, numbers: list[int]) -> None:
    """Copies each snapshot's held-out manifest into the holdout's folder, so that it opens as a dataset of its own."""
    folder = f"{root}/{HOLDOUT}"
    for number in sorted(set(numbers) - set(snapshot_numbers(folder))):
        storage.write(snapshot_path(folder, number), _held_out(storage.read(snapshot_path(root, number))))
    publish(folder)


def _held_out(manifest: bytes) -> bytes:
    return json.dumps(json.loads(manifest)["holdout"], indent=1).encode()  # as JSON: it may have newer keys

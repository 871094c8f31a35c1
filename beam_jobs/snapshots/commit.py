"""The one commit: a change to the newest snapshot becomes the next, and is then copied to `manifest.json`.

`snapshots/N.json` is created only if it is absent, which on a disk needs hard links. A command that loses that race
builds on the winner's. Each manifest has a random token, so a retried create that finds its own bytes knows that its
first try was kept.
"""

import json
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from beam_jobs.corpus import data_folder
from beam_jobs.snapshots.locks import Lock
from beam_jobs.snapshots.tables import save_table
from shard_format.arithmetic import Array, as_npy, bounds_of
from shard_format.io import storage
from shard_format.manifest import (
    FORMAT_VERSION,
    HOLDOUT,
    MANIFEST,
    Manifest,
    Operation,
    committed_snapshots,
    load_manifest,
    newest_number,
    snapshot_numbers,
    snapshot_path,
)
from shard_format.reasons import StageName
from shard_format.rows import row_sets
from shard_format.rows.codec import EMPTY_ROW
from shard_format.rows.kinds import Task
from shard_format.snapshot import Snapshot
from shard_format.tally import Count

# Given the newest snapshot, writes the next one's files and returns its manifest, or None if nothing is to change.
Change = Callable[[Snapshot | None], Manifest | None]


def commit(lock: Lock, change: Change) -> Manifest | None:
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
        return manifest


def _as_next(split: Snapshot, base: Snapshot | None, operation: Operation, token: str) -> Manifest:
    held_out, skipped = split.held_out(), row_sets.joined(list(_skipped_rows(split, base)))
    return replace(
        split.manifest,
        skipped=save_table(split.root, "tables/skipped-{}.npy", as_npy(skipped)) if len(skipped) else None,
        skipped_rows=row_sets.size(skipped),
        snapshot=base.manifest.snapshot + 1 if base else 1,
        operation=operation.value,
        commit=token,
        restores=split.manifest.restores if operation is Operation.UNDO else None,
        digests_before_purges={},
        format_version=FORMAT_VERSION,
        holdout=_as_next(held_out, base.held_out() if base else None, operation, token) if held_out else None,
    )


def _skipped_rows(split: Snapshot, base: Snapshot | None) -> Iterator[Array]:
    """Yields the sets of rows that a new run passes over. Only the shards that differ from the base's are read.

    Those are the empty rows of a shard that has had a file replaced, or most of whose rows are empty. The odd row that
    a removal empties is still read, so that no other row moves, even for a run that resumes by its step alone.
    """
    if split.manifest.counts[Count.RECORDS_REMOVED] <= 0 or split.manifest.layout.is_a_corpus:
        return
    bounds = bounds_of(split.index["rows"])
    is_known = np.zeros(len(split.index), bool)
    if base and base.manifest.operation:  # before format 3, no row was passed over
        shared = min(len(base.index), len(split.index))
        is_known[:shared] = base.index["path"][:shared] == split.index["path"][:shared]
        is_known[:shared] &= bounds_of(base.index["rows"])[:shared] == bounds[:shared]
        yield row_sets.common(base.skipped, bounds[row_sets.of_flags(is_known, 0)])
    for first, lines in split.units():
        if any(StageName.REMOVED in dict(line.dropped) for line in lines):
            for shard in (shard for shard in split.shards_of(first) if not is_known[shard]):
                is_empty = np.array([row == EMPTY_ROW for row in split.read_shard(shard)])
                if is_empty.mean() > 0.5 or any(line.is_replaced for line in lines):
                    yield row_sets.of_flags(is_empty, bounds[shard])


def publish(root: str) -> None:
    """Makes `manifest.json` show the newest snapshot. Any run finishes this for one that died."""
    published = None
    while True:  # a newer snapshot may be committed meanwhile
        numbers = committed_snapshots(root)
        if not numbers or numbers[-1] == published:
            return
        published = numbers[-1]
        content = storage.read(snapshot_path(root, published))
        stored = json.loads(content)
        if stored.get("holdout"):  # it gets copies of its manifests, to open as a dataset of its own
            folder = f"{root}/{HOLDOUT}"
            for number in sorted(set(numbers) - set(snapshot_numbers(folder))):
                storage.write(snapshot_path(folder, number), _held_out(storage.read(snapshot_path(root, number))))
            publish(folder)
        if stored["layout"]["task"] == Task.CORPUS:
            data_folder.show(Snapshot.open(root, published))
        path = f"{root}/{MANIFEST}"
        if not storage.exists(path) or storage.read(path) != content:
            storage.write(path, content)


def is_published(root: str) -> bool:
    number, path = newest_number(root), f"{root}/{MANIFEST}"
    return not number or (storage.exists(path) and storage.read(path) == storage.read(snapshot_path(root, number)))


def is_in_data_folder(snapshot: Snapshot) -> bool:
    """Returns whether it is a corpus's snapshot, and the one that `data/` has, whole."""
    root, manifest = snapshot.root, snapshot.manifest
    return manifest.layout.is_a_corpus and load_manifest(root) == manifest and is_published(root)


def write_over(root: str, manifest: Manifest) -> None:
    """Replaces a snapshot's manifest. The holdout's copy comes first, as a rerun looks only at the main one."""
    content = manifest.encode()
    if manifest.holdout:
        storage.write(snapshot_path(f"{root}/{HOLDOUT}", manifest.snapshot), _held_out(content))
    storage.write(snapshot_path(root, manifest.snapshot), content)


def _held_out(manifest: bytes) -> bytes:
    return json.dumps(json.loads(manifest)["holdout"], indent=1).encode()  # as JSON: it may have newer keys

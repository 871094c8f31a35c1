"""Copies the newest snapshot's manifest to `manifest.json`, where readers look first."""

import json

from shard_format.io import storage
from shard_format.manifest import (
    HOLDOUT,
    MANIFEST,
    Manifest,
    committed_snapshots,
    newest_number,
    snapshot_numbers,
    snapshot_path,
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

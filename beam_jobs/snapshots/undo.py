"""Takes back the last change, by committing a snapshot with the rows from before it. Nothing is deleted."""

from dataclasses import replace
from typing import cast

from beam_jobs.snapshots.access import changing, finish_killed_commands
from beam_jobs.snapshots.commit import commit, is_published
from beam_jobs.snapshots.removal.removals import Removals
from shard_format import DataError, UsageError
from shard_format.manifest import Manifest, Operation, load_manifest, newest_number
from shard_format.snapshot import Snapshot


def undo(root: str) -> tuple[Manifest, Manifest]:
    """Returns the manifest of the snapshot that is undone, and the new one's. A second undo goes further back."""
    newest = load_manifest(root, newest_number(root) or None)
    if newest.split:
        raise UsageError(f"{root} is a holdout. Run `undo` on its dataset, which is the folder above.")
    if newest.operation == Operation.UNDO and not is_published(root):
        finish_killed_commands(root)
        raise DataError(f"An earlier undo of {root} was unfinished, and is now done. To go further back, run it again.")
    undone = newest.restores or newest.snapshot
    if undone == 1:
        raise UsageError(f"{root} has only the rows of its first snapshot, so there is no append to undo.")

    def change(base: Snapshot | None) -> Manifest:
        if cast(Snapshot, base).manifest.snapshot != newest.snapshot:
            raise DataError(f"Another command has just changed {root}. Nothing was undone: look at it first.")
        earlier, lost = Snapshot.open(root, undone - 1), Removals.of(base).lost_shards
        if lost and any(path.decode() in lost for split in earlier.splits() for path in split.index["path"].tolist()):
            raise DataError(f"Snapshot {undone - 1} lacks a shard that was lost before a purge. Nothing was undone.")
        return _restoring(earlier.manifest)

    with changing(root, Operation.UNDO) as lock:
        return load_manifest(root, undone), cast(Manifest, commit(lock, change))


def _restoring(manifest: Manifest) -> Manifest:
    holdout = _restoring(manifest.holdout) if manifest.holdout else None
    return replace(manifest, restores=manifest.restores or manifest.snapshot, holdout=holdout)

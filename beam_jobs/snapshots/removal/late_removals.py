"""Keeps a record that is removed while a run is under way out of that run's snapshot, and out of its files."""

from collections.abc import Callable

from beam_jobs.hashes import Hashes
from beam_jobs.job import Job
from beam_jobs.snapshots.removal.removals import JobRemovals, Removals
from beam_jobs.snapshots.search.lookup import Lookup
from shard_format import DataError
from shard_format.io import storage
from shard_format.manifest import Manifest, snapshot_path
from shard_format.reasons import Drop
from shard_format.rows.segments import Chunks
from shard_format.snapshot import Snapshot
from shard_format.tally import Group


class RemovalWatch:
    """A worker writes a shard and then looks for a purge, which commits and then looks for shards. One finds it."""

    def __init__(self, job: Job, known: Removals) -> None:
        self._job = job
        self._known = known
        self._late = Removals()
        self._seen = job.launched_on

    def check(self, path: str, hashes_of: Callable[[], Hashes | None], chunks: Chunks | None = None) -> None:
        """Deletes a file that has just been written, and raises, if it has a text that was removed since the launch."""
        job = self._job
        if storage.exists(snapshot_path(job.root, self._seen + 1)) and (newest := Snapshot.newest(job.root)):
            self._seen, self._late = newest.manifest.snapshot, Removals.of(newest) - self._known
        has_hash = self._late.texts and (hashes := hashes_of()) and hashes.places_with(self._late.texts)
        if has_hash or (chunks and self._late.with_tokens(chunks, job.layout)):
            storage.remove(path)
            raise _refusal(job, "A record of this run was removed from")


def refuse_changed_removals(job: Job, removals: JobRemovals, base: Snapshot | None, manifest: Manifest) -> None:
    """Raises if the snapshot that a run is about to commit would be another, had it known the present removals."""
    if base is None:
        return
    present = Removals.of(base)
    if late := present - removals.known:
        new = Snapshot(job.root, manifest)
        added_units = {line.unit for line in new.inputs[len(base.inputs) :]}
        if any(Lookup(new, added_units).matching(late)):
            raise _refusal(job, "A record of this run was removed from")
    if removals.known - removals.added - present and _came_again(manifest) > _came_again(base.manifest):
        raise _refusal(job, "A removal that this run has kept to was undone in")


def _came_again(manifest: Manifest) -> int:
    return sum(split.counts[Group.DROPPED.key(Drop.REMOVED_BEFORE)] for split in (manifest, manifest.holdout) if split)


def _refusal(job: Job, what: str) -> DataError:
    return DataError(f"{what} {job.root} while it ran. Nothing was harmed: run the same command again.")

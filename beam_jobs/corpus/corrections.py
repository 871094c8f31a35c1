"""Where a corrected record is found. A plain file keeps it, but a corpus empties its old file and adds another."""

from collections.abc import Iterable
from itertools import pairwise

from beam_jobs.corpus.data_folder import corpora_of, data_files, root_by_name
from shard_format.manifest import Operation, committed_snapshots, load_manifest
from shard_format.reasons import Drop
from shard_format.snapshot import Snapshot
from shard_format.tally import Group

_REPLACED = Group.DROPPED.key(Drop.REPLACED)


def id_scope(path: str) -> str:
    """Returns what holds every version of a file's records: its corpus, or else the file itself."""
    return root_by_name(path) or path


def corrections_beside(paths: Iterable[str]) -> set[str]:
    """Returns the files, in these files' corpora, that may hold a new version of another file's record."""
    return {path for root in corpora_of(paths) for path in _corrections_in(root)}


def _corrections_in(root: str) -> list[str]:
    """Those are the files that a correction added or its undo put back, and those that came in place of undone ones."""
    manifests = [load_manifest(root, number) for number in committed_snapshots(root)]
    numbers = set[int]()
    for before, after in pairwise(manifests):
        if after.counts[_REPLACED] < before.counts[_REPLACED]:
            numbers.update(range(after.shards))
        elif after.operation == Operation.REPLACE or before.operation == Operation.UNDO:
            numbers.update(range(before.shards, after.shards))
    files = data_files(Snapshot(root, manifests[-1])) if numbers else {}
    return [path for number, path in enumerate(files) if number in numbers]

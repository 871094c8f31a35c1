"""Where the records are that a dataset once had, and that its newest snapshot may lack."""

from collections.abc import Iterator
from itertools import zip_longest

from beam_jobs.snapshots.search.lookup import BlockName, Lookup, StoredBlock
from shard_format.io import storage
from shard_format.manifest import Manifest, Operation, committed_snapshots, load_manifest
from shard_format.snapshot import Snapshot
from shard_format.tally import Count


def undone_snapshots(root: str) -> list[Snapshot]:
    """Returns the snapshots that an undo followed. They may have units that the newest never had."""
    undoing = [number for number in committed_snapshots(root) if load_manifest(root, number).restores]
    return [Snapshot.open(root, number - 1) for number in undoing]


def fullest_snapshots(root: str) -> Iterator[Snapshot]:
    """Yields the snapshots that no plain append follows. Between them, they have every shard and attachment."""
    manifests = [load_manifest(root, number) for number in committed_snapshots(root)]
    for manifest, following in zip_longest(manifests, manifests[1:]):
        if following is None or not _only_adds_to(manifest, following):
            yield Snapshot(root, manifest)


def first_versions(root: str) -> Iterator[Lookup]:
    """Yields searches that cover each block once, in its fullest version whose shard is still there."""
    snapshots = list(fullest_snapshots(root))
    lost = list(lost_blocks(snapshots))
    seen: set[BlockName] = set()
    for snapshot in snapshots:
        lookup = Lookup(snapshot, but=seen | {block.name for block in lost if block.main is snapshot})
        if names := {block.name for block in lookup.blocks()}:
            seen |= names
            yield lookup


def lost_blocks(fullest: list[Snapshot]) -> Iterator[StoredBlock]:
    """Yields the older snapshots' blocks whose shards are gone. To lose one of the newest's is an error instead."""
    *older, newest = fullest
    if not older:
        return
    there = set[str]()
    for split in newest.splits():
        there.update(f"{split.root}/shards/{name}" for name in storage.sizes(f"{split.root}/shards"))
        there.update(path for shard in range(len(split.index)) for path in split.files_of(shard))
    for snapshot in older:
        for split in snapshot.splits():
            for shard in range(len(split.index)):
                if not there.issuperset(split.files_of(shard)):
                    yield StoredBlock.of_shard(snapshot, split, shard)


def _only_adds_to(earlier: Manifest, later: Manifest) -> bool:
    if later.operation:
        return later.operation == Operation.APPEND
    splits = [(earlier, later), *([(earlier.holdout, later.holdout)] if earlier.holdout and later.holdout else [])]
    has_removed = any(old.counts[Count.RECORDS_REMOVED] != new.counts[Count.RECORDS_REMOVED] for old, new in splits)
    has_read_more = later.counts[Count.RECORDS_READ] > earlier.counts[Count.RECORDS_READ]
    return later.restores is None and has_read_more and not has_removed  # before format 3, only the counts tell

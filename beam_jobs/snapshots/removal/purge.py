"""Erases records for good: from every snapshot's shards and signatures, and from what other runs have left.

A purge first stores what it will do. If it is killed after that, the next command that changes the dataset finishes it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import cast

from beam_jobs.snapshots.commit import commit, write_over
from beam_jobs.snapshots.editing import Choice, Editor, Selection
from beam_jobs.snapshots.locks import Lock
from beam_jobs.snapshots.removal.erasing import Eraser, leftovers_with_text
from beam_jobs.snapshots.removal.removals import Removals, with_removals
from beam_jobs.snapshots.removal.takedown import Takedown
from beam_jobs.snapshots.search.history import fullest_snapshots, lost_blocks
from beam_jobs.snapshots.search.lookup import Key
from beam_jobs.snapshots.search.record_tokens import content_of, text_key_in
from shard_format.arithmetic import Array
from shard_format.io import storage, stored_json
from shard_format.manifest import FORMAT_VERSION, Manifest, Operation, committed_snapshots
from shard_format.reasons import Drop
from shard_format.rows.places import Place
from shard_format.snapshot import Snapshot
from shard_format.tally import Count


@dataclass(frozen=True)
class Purge:
    records: list[tuple[str, int, int, int]]  # each one's unit, block, piece and record
    duplicates: list[tuple[str, int, int]]  # by unit and place. Their signatures are as good as the record's own.
    removals: Removals

    @classmethod
    def of(cls, takedown: Takedown) -> "Purge":
        records = [(each.block.unit, each.block.number, *each.place.packed) for each in takedown.going]
        return cls(records, [(each.block.unit, *each.place.packed) for each in takedown.duplicates], takedown.removals)


@dataclass(frozen=True)
class Erased:
    snapshots: int  # older ones that were rewritten
    files: int
    tokens: Mapping[Key, list[Array]]  # of each record that a shard lost
    lost_shards: int  # of older snapshots, which can no longer be repaired


def has_unfinished_purge(root: str) -> bool:
    return storage.exists(_path(root))


def finish_purge(lock: Lock) -> None:
    if has_unfinished_purge(lock.root):
        carry_out(lock, stored_json.decode(storage.read(_path(lock.root)), Purge))


def carry_out(lock: Lock, purge: Purge) -> Erased:
    """Commits a snapshot without the records, rewrites the older ones, and only then deletes files.

    The commit comes first, so that a run under way sees it or has its files seen. Every snapshot gets the removals, so
    that no undo lifts them.
    """
    root = lock.root
    choice: dict[str, Selection] = defaultdict(Selection)
    for unit, block, piece, record in purge.records:
        choice[unit].places.add(Place.unpacked(piece, record))
        choice[unit].blocks.add(block)
    eraser = Eraser([*((unit, piece, record) for unit, _, piece, record in purge.records), *purge.duplicates])
    lost = dict(_lost_shards(root, dict(choice), purge.removals))
    editor = Editor(dict(choice), Drop.REMOVED, eraser.attachment, lost)
    snapshots = (Snapshot.open(root, number) for number in committed_snapshots(root))
    edits = [(each.manifest, eraser.manifest(editor.edited(each), root)) for each in snapshots]
    tokens, first = editor.removed_tokens, Snapshot(root, edits[0][0])
    removals = purge.removals | Removals(
        contents=frozenset(content_of(each, first.manifest.layout) for each in tokens.values()),
        text_keys=frozenset(text_key_in(first, each) for each in tokens.values()),
        lost_shards=frozenset(lost.values()),
    )
    purged = {old.snapshot: with_removals(new, root, Removals.of(Snapshot(root, old)) | removals) for old, new in edits}

    def change(base: Snapshot | None) -> Manifest | None:
        lock.confirm()  # so that no snapshot has come since
        newest = cast(Snapshot, base).manifest
        is_done = newest.operation == Operation.PURGE and purged[newest.snapshot] == newest
        return None if is_done else purged[newest.snapshot]

    lock.confirm()
    storage.write(_path(root), stored_json.encode(replace(purge, removals=removals)))
    commit(lock, change)
    changed = [old for old, _ in edits if purged[old.snapshot] != old]
    for old in changed:
        lock.confirm()
        write_over(root, _remembering(purged[old.snapshot], old))
    files = list(leftovers_with_text(root, removals))
    lock.delete(files)
    lock.delete([_path(root)])
    return Erased(len(changed), len(files), tokens, len(lost))


def _lost_shards(root: str, choice: Choice, removals: Removals) -> Iterator[tuple[str, str]]:
    """Yields the whole path, and that in its split, of each lost shard that may have held a record."""
    fullest = list(fullest_snapshots(root))
    paths = {line.piece.path for each in fullest for line in each.inputs if line.unit in choice}
    with_same_files = {line.unit for each in fullest for line in each.inputs if line.piece.path in paths}
    for block in lost_blocks(fullest):
        is_likely = block.number in choice[block.unit].blocks if block.unit in choice else block.unit in with_same_files
        if is_likely or not block.hashes or block.load_hashes(block.hashes).among(removals.texts):
            shard = cast(int, block.shard)
            yield block.split.shard_path(shard), block.split.shard(shard).path


def _remembering(new: Manifest, old: Manifest) -> Manifest:
    """Returns the manifest with its earlier digest, by which a reader's state from before is still known."""
    holdout = _remembering(new.holdout, old.holdout) if new.holdout and old.holdout else None
    earlier = {old.digest: old.counts[Count.RECORDS_REMOVED]} if old.digest != new.digest else {}
    digests = old.digests_before_purges | earlier
    return replace(new, holdout=holdout, digests_before_purges=digests, format_version=FORMAT_VERSION)


def _path(root: str) -> str:
    return f"{root}/runs/purge.json"

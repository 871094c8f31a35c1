"""Takes records out of a dataset, by committing a snapshot whose rows lack them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from beam_jobs.snapshots.access import changing
from beam_jobs.snapshots.commit import commit
from beam_jobs.snapshots.editing import Editor, chosen_records
from beam_jobs.snapshots.removal.purge import Erased, Purge, carry_out
from beam_jobs.snapshots.removal.record_names import RecordName
from beam_jobs.snapshots.removal.removals import Removals, with_removals
from beam_jobs.snapshots.removal.takedown import Evidence, Reread, Takedown, distinct, other_versions, takedown_of
from beam_jobs.snapshots.search.history import first_versions, undone_snapshots
from beam_jobs.snapshots.search.lookup import Key, Located, Lookup, by_block
from beam_jobs.snapshots.search.record_tokens import content_of, images_among
from shard_format import UsageError
from shard_format.arithmetic import Array
from shard_format.manifest import Manifest, Operation, load_manifest
from shard_format.reasons import Drop
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Kind, attachments_of_kind


@dataclass(frozen=True)
class Removal:
    takedown: Takedown  # its records are as they were before
    before: Manifest
    after: Manifest
    tokens: Mapping[Key, list[Array]]  # of each record that a shard lost
    erased: Erased | None = None


def remove(
    root: str,
    ids: Sequence[str] = (),
    records: Sequence[RecordName | tuple[str, int]] = (),
    *,
    images: Mapping[str, str] | None = None,
    purge: bool = False,
    snapshot: int | None = None,
    reread: Reread = lambda *_: Evidence(),
) -> Removal:
    """Removes the records with these ids, and these of the input files, from 1. Raises if any matches nothing.

    Their exact copies go too. They are looked up in the newest snapshot, or in the given one: a file may have had
    another version there. `purge` also erases them, and their other versions, from every older snapshot. `images` are
    the names of files by their hashes: every record that has one goes.
    """
    if load_manifest(root).split:
        raise UsageError(f"{root} is a holdout. Run `remove` on its dataset, which is the folder above.")

    def find(base: Snapshot) -> Takedown:
        lineages = [base, *(undone_snapshots(root) if purge else ())]
        looked_in = lineages if snapshot is None else [Snapshot.open(root, snapshot)]
        by_id, old, kept_out = _by_ids(base.root, looked_in, ids), list[Located](), set(ids)
        if snapshot is None:  # an id means the record that has it now, or else those of replaced or undone files
            present = {str(each.id) for each in by_id if each.is_present_in(base)}
            old = [each for each in by_id if str(each.id) in present and not each.is_present_in(base)]
            by_id = [each for each in by_id if str(each.id) not in present or each.is_present_in(base)]
        searched = list(first_versions(root)) if purge else [Lookup(base)]
        with_images = _by_images(base.root, searched, images or {}, Removals.of(base))
        by_name = (each for name in records for each in RecordName(*name).found_in(looked_in[0]))
        named = distinct([*by_id, *by_name, *with_images])
        if snapshot is not None:  # another record of the newest snapshot may have the id, such as a corrected version
            going = {each.key for each in named}
            same_ids = Lookup(base).by_ids({str(each.id) for each in named if each.id is not None})
            kept_out -= {str(each.id) for each in same_ids if each.key not in going and not each.drop}
        versions = distinct([*old, *other_versions(named, base, searched)]) if purge and snapshot is None else []
        takedown = takedown_of(named, versions, kept_out, searched, lineages, reread)
        return replace(takedown, removals=takedown.removals | Removals(images=frozenset(images or ())))

    if not purge:
        return _remove(root, find)
    with changing(root, Operation.PURGE) as lock:
        base = cast(Snapshot, Snapshot.newest(root))
        takedown = find(base)
        duplicates = [(each.block.unit, *each.place.packed) for each in takedown.duplicates]
        erased = carry_out(lock, Purge(takedown.going, duplicates, takedown.removals))
        return Removal(takedown, base.manifest, load_manifest(root), erased.tokens, erased)


def remove_matching(root: str, removals: Removals) -> Removal:
    """Removes whatever an append would leave out for these removals, and makes them the dataset's own."""
    return _remove(root, lambda base: Takedown(distinct(Lookup(base).matching(removals)), removals))


def _remove(root: str, find: Callable[[Snapshot], Takedown]) -> Removal:
    attempts: list[Removal] = []

    def change(newest: Snapshot | None) -> Manifest | None:
        base = cast(Snapshot, newest)
        takedown = find(base)
        editor = Editor(chosen_records(takedown.going), Drop.REMOVED)
        edited = editor.edited(base)
        contents = frozenset(content_of(parts, edited.layout) for parts in editor.removed_tokens.values())
        manifest = with_removals(edited, root, Removals.of(base) | takedown.removals | Removals(contents=contents))
        attempts.append(Removal(takedown, base.manifest, base.manifest, editor.removed_tokens))
        return None if manifest == base.manifest else manifest

    with changing(root, Operation.REMOVE) as lock:
        after = commit(lock, change)
    return replace(attempts[-1], after=after) if after else attempts[-1]


def _by_ids(root: str, snapshots: list[Snapshot], ids: Sequence[str]) -> list[Located]:
    found = [each for snapshot in snapshots for each in Lookup(snapshot).by_ids(set(ids))]
    if unknown := sorted(set(ids) - {str(each.id) for each in found}):
        more = f", nor {len(unknown) - 1:,} more of the ids" if len(unknown) > 1 else ""
        has_ids = any(attachments_of_kind(line.attachments, Kind.IDS) for line in snapshots[0].inputs)
        hint = "" if has_ids else " It has no --id-column: give the --record that `tokenmill find --text` prints."
        raise UsageError(f"No record of {root} has the id {unknown[0]!r}{more}. Nothing was removed.{hint}")
    return found


def _by_images(root: str, searched: list[Lookup], images: Mapping[str, str], removed: Removals) -> list[Located]:
    found = [each for lookup in searched for each in lookup.by_images(images)]
    blocks = by_block(found)
    seen = {digest for block in blocks for _, parts in block.records() for digest in images_among(parts)}
    if unknown := sorted(images[digest] for digest in images.keys() - seen - removed.images):
        raise UsageError(
            f"No record of {root} has the image {unknown[0]}. Nothing was removed. The file must match byte for byte."
        )
    return found

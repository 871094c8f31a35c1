"""Erases records for good: from every snapshot's shards and signatures, and from what other runs have left.

A purge first stores what it will do. If it is killed after that, the next command that changes the dataset finishes
it, and until then `verify` fails. Files are deleted last, so a kill leaves every snapshot whole.

It erases the signatures and index keys of the records and of their dropped duplicates. Their ids, places and hashes
stay, to keep them out of appends. It skips a shard that only older snapshots had and that is gone. No repair then
brings that shard back, and `undo` stops short of it.

Formats 1 and 2 stored the start of each dropped record, and quoted rejected ones. A purge clears all of that too.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

import msgspec
import numpy as np

from beam_jobs.curation.dedup import key_index
from beam_jobs.curation.dedup.blocks import BlockSignatures, stored_blocks
from beam_jobs.hashes import Hashes
from beam_jobs.output.plan_files import base_of, run_of
from beam_jobs.output.receipts import Receipt
from beam_jobs.output.shard_files import rows_in
from beam_jobs.snapshots.commit import commit, write_over
from beam_jobs.snapshots.editing import Choice, Editor, chosen_records
from beam_jobs.snapshots.leftovers import Leftover, find_leftovers, planned_units
from beam_jobs.snapshots.locks import Lock
from beam_jobs.snapshots.removal.removals import Removals, places_by_unit, with_removals
from beam_jobs.snapshots.search.history import fullest_snapshots, lost_blocks
from beam_jobs.snapshots.search.lookup import Key
from beam_jobs.snapshots.search.record_tokens import content_of, text_key_in
from beam_jobs.snapshots.tables import REJECTS_NAME, save_table
from shard_format import DatasetError
from shard_format.arithmetic import Array
from shard_format.images.files import SUFFIX
from shard_format.io import storage, stored_json
from shard_format.manifest import FORMAT_VERSION, HOLDOUT, Manifest, Operation, committed_snapshots, load_manifest
from shard_format.reasons import Drop, cause_without_text
from shard_format.rows.codec import decode_chunks
from shard_format.rows.layout import Layout
from shard_format.rows.places import Place, places_in
from shard_format.snapshot import Snapshot
from shard_format.tables import attachments
from shard_format.tables.attachments import Attachment, Kind, load_array
from shard_format.tally import Count

_PENDING = "runs/purge.json"
_OF_ROWS = ("shard", "images")
# A reader or a run may still want these.
_WITH_NO_TEXT = (
    "table",
    "tokenizer",
    "plan",
    "removals",
    "versions",
    "moved",
    "inputs",
    "large",
    "units",
    "comparison",
)


@dataclass(frozen=True)
class Purge:
    records: list[tuple[str, int, int, int]]  # each one's unit, block, piece and record
    duplicates: list[tuple[str, int, int]]  # by unit and place. Their signatures are as good as the record's own.
    removals: Removals


@dataclass(frozen=True)
class Erased:
    snapshots: int  # older ones that were rewritten
    files: int
    tokens: Mapping[Key, list[Array]]  # of each record that a shard lost
    lost_shards: int  # of older snapshots, which can no longer be repaired


def has_unfinished_purge(root: str) -> bool:
    return storage.exists(f"{root}/{_PENDING}")


def finish_purge(lock: Lock) -> None:
    if has_unfinished_purge(lock.root):
        carry_out(lock, stored_json.decode(storage.read(f"{lock.root}/{_PENDING}"), Purge))


def carry_out(lock: Lock, purge: Purge) -> Erased:
    """Commits a snapshot without the records, rewrites the older ones, and only then deletes files.

    The commit comes first, so that a run under way sees it or has its files seen. Every snapshot gets the removals, so
    that no undo lifts them.
    """
    root, choice = lock.root, chosen_records(purge.records)
    places = places_by_unit([*((unit, piece, record) for unit, _, piece, record in purge.records), *purge.duplicates])
    signatures: dict[str, list[Array]] = defaultdict(list)
    erase = cache(lambda folder, unit, attachment: _erased(folder, places[unit], attachment, signatures))
    without_quotes = cache(_without_quotes)
    lost = dict(_lost_shards(root, choice, purge.removals))
    editor = Editor(choice, Drop.REMOVED, erase, lost)
    snapshots = (Snapshot.open(root, number) for number in committed_snapshots(root))
    edits = [(each.manifest, _with_rejects(editor.edited(each), root, without_quotes)) for each in snapshots]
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
    storage.write(f"{root}/{_PENDING}", stored_json.encode(replace(purge, removals=removals)))
    blocks = {block.name for snapshot in fullest_snapshots(root) for block in stored_blocks(snapshot, ())}
    lock.delete(key_index.erase(root, signatures, blocks))
    commit(lock, change)
    changed = [old for old, _ in edits if purged[old.snapshot] != old]
    for old in changed:
        lock.confirm()
        write_over(root, _remembering(purged[old.snapshot], old))
    files = list(_leftovers_with_text(root, removals))
    lock.delete(files)
    lock.delete([f"{root}/{_PENDING}"])
    return Erased(len(changed), len(files), tokens, len(lost))


def _lost_shards(root: str, choice: Choice, removals: Removals) -> Iterator[tuple[str, str]]:
    """Yields the whole path, and that in its split, of each lost shard that may have held a record."""
    fullest = list(fullest_snapshots(root))
    paths = {line.piece.path for each in fullest for line in each.inputs if line.unit in choice}
    with_same_files = {line.unit for each in fullest for line in each.inputs if line.piece.path in paths}
    for block in lost_blocks(fullest):
        is_likely = block.number in choice[block.unit].blocks if block.unit in choice else block.unit in with_same_files
        if is_likely or not block.hashes or block.load_hashes(block.hashes).among(removals.texts):
            split = block.split
            lost = (shard for shard in block.shards if not all(map(storage.exists, split.files_of(shard))))
            yield from ((split.shard_path(shard), split.shard(shard).path) for shard in lost)


def _remembering(new: Manifest, old: Manifest) -> Manifest:
    """Returns the manifest with its earlier digest, by which a reader's state from before is still known."""
    holdout = _remembering(new.holdout, old.holdout) if new.holdout and old.holdout else None
    earlier = {old.digest: old.counts[Count.RECORDS_REMOVED]} if old.digest != new.digest else {}
    digests = old.digests_before_purges | earlier
    return replace(new, holdout=holdout, digests_before_purges=digests, format_version=FORMAT_VERSION)


def _erased(root: str, places: set[Place], attachment: Attachment, signatures: dict[str, list[Array]]) -> Attachment:
    """Writes a list of drops again with no text, and signatures and surveys without these records'.

    The signatures that go are added to `signatures`, by their blocks' names.
    """
    if attachment.kind == Kind.DROPS:
        stored = attachments.load(root, attachment)
        drops = [
            (msgspec.structs.replace(drop, detail="") if drop.place in places else drop).without_text()
            for drop in attachments.decode_drops(stored)
        ]
        if attachments.encoded(drops) != stored:
            return attachments.save(root, attachment.unit, attachment.block, Kind.DROPS, drops)
    elif attachment.kind in (Kind.SIGNATURES, Kind.SURVEY) and places:
        table = load_array(root, attachment)
        stays = np.array([place not in places for place in places_in(table)], bool)
        if not stays.all():
            if attachment.kind == Kind.SIGNATURES:
                signatures[BlockSignatures(attachment).name].append(table[~stays])
            return attachments.save(root, attachment.unit, attachment.block, Kind(attachment.kind), table[stays])
    return attachment


def _with_rejects(manifest: Manifest, root: str, rewritten: Callable[[str, str], str]) -> Manifest:
    rejects = [rewritten(root, name) for name in manifest.rejects]
    holdout = _with_rejects(manifest.holdout, f"{root}/{HOLDOUT}", rewritten) if manifest.holdout else None
    return replace(manifest, rejects=rejects, holdout=holdout)


def _without_quotes(root: str, name: str) -> str:
    stored = storage.read_dataset_file(f"{root}/{name}")
    rejects = (each | {"cause": cause_without_text(each["cause"])} for each in map(json.loads, stored.splitlines()))
    content = "".join(json.dumps(each) + "\n" for each in rejects).encode()
    return name if content == stored else save_table(root, REJECTS_NAME, content).path


def _leftovers_with_text(root: str, purged: Removals) -> Iterator[str]:
    """Yields the files that no snapshot needs, and that could hold any record's text.

    Those of an append that may be under way are looked into, so that it goes on if it has nothing that was purged.
    """
    files, committed = find_leftovers(root)
    plans = {each.path: planned_units(each.path) for each in files if each.kind == "plan"}
    finished = {run_of(path) for path, units in plans.items() if base_of(path) == 0 or units <= committed}
    open_units = {unit for path, units in plans.items() if run_of(path) not in finished for unit in units - committed}
    layout = load_manifest(root).layout
    for file in files:
        if file.kind in _WITH_NO_TEXT:
            continue
        if file.unit in open_units:
            yield from _with_text(file, files, purged, layout)
        elif file.kind not in ("assets", "benchmarks") or run_of(file.path) in finished:
            yield file.path


def _with_text(file: Leftover, files: list[Leftover], purged: Removals, layout: Layout) -> list[str]:
    """Returns what must go because of what one of an unfinished run's files holds."""
    folder, _, name = file.path.rpartition(f"/{attachments.FOLDER}/")
    attachment = Attachment(file.kind, 0, f"{attachments.FOLDER}/{name}", file.size, 0)
    with suppress(FileNotFoundError, DatasetError, RuntimeError, ValueError):  # what cannot be read goes too
        if file.kind == Kind.HASHES and Hashes.load(folder, attachment).places_with(purged.texts):
            return [each.path for each in files if each.kind in _OF_ROWS and each.stem == file.stem]
        if file.kind in _OF_ROWS:  # images are judged by their shard
            shard = file.path if file.kind == "shard" else file.path.removesuffix(SUFFIX) + ".array_record"
            has_text = bool(purged.with_tokens(decode_chunks(layout, rows_in(storage.read(shard), layout)), layout))
        elif file.kind in (Kind.DROPS, Kind.VERDICTS):
            stored = attachments.load(folder, attachment)
            has_text = attachments.encoded([drop.without_text() for drop in attachments.decode_drops(stored)]) != stored
        elif file.kind == "receipt":
            rejects = stored_json.decode(storage.read(file.path), Receipt).rejects
            has_text = any(reject.without_text() != reject for reject in rejects)
        else:
            has_text = file.kind == Kind.DOCUMENTS  # a run that misses them reads its files again
        return [file.path] if has_text else []
    return [file.path]

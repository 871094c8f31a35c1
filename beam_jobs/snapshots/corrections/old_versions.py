"""What a corrected file's records were before, and the lots of the holdout that have *moved* to keep them so.

A record is known by its text, whatever its case and spacing, or else by its id. The text comes first, as ids may only
be line numbers, which shift when a line is deleted.

A lot moves when a corrected record gets it, and its old version was on the other side. It then stays moved for every
record and in every later run, so that equal texts are never parted.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from beam_jobs.job import Job
from beam_jobs.snapshots.editing import replaced_pieces
from beam_jobs.snapshots.removal.removals import Removals
from beam_jobs.snapshots.search.history import first_versions
from beam_jobs.snapshots.search.lookup import Lookup
from beam_jobs.snapshots.search.record_tokens import key_of, text_key_in
from shard_format.arithmetic import Array, as_npy, from_npy
from shard_format.io import storage
from shard_format.reasons import Drop
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Attachment, Kind, RecordId, attachments_of_kind, load_array
from shard_format.tables.inputs import Piece

_TRAINED, _HELD_OUT, _REMOVED = 1, 2, 4
_ENTRY = np.dtype([("key", "<u8"), ("sides", "u1")])

Replaced = Mapping[tuple[str, str], str]  # as `Job.replaced`


@dataclass(frozen=True)
class OldVersions:
    keys: Array  # sorted
    sides: Array  # those that each key was on, as bits

    @classmethod
    def of(cls, base: Snapshot, replaced: Replaced, removals: Removals, *, by_hashes: bool = False) -> Self:
        """Decodes the old versions' rows, unless the keys are to be all their stored hashes, and so the lots too."""
        removed = set() if by_hashes else removals.text_keys | keys_of_removed(base)
        parts = [np.array([(key, _REMOVED) for key in removed], _ENTRY)]
        old_files = _old_files(base, replaced)
        for block in Lookup(base, replaced_pieces(base, replaced)).blocks():
            ids, keys = block.ids(), []
            files = {place: base.inputs[block.first_line + place.piece].piece.key for place in block.places()}
            scopes = {at: old_files[file].id_scope(at.record) for at, file in files.items() if file in old_files}
            if by_hashes:
                found = block.load_hashes(block.hashes).all_at(scopes) if block.hashes else []
            else:
                found = list(block.text_keys(scopes).items())
            for place, key in found:
                keys += [key, _id_key(scopes[place], ids[place])] if place in ids else [key]
            side = _HELD_OUT if block.split.manifest.split else _TRAINED
            parts.append(np.array([(key, side) for key in keys], _ENTRY))
        entries = np.concatenate(parts)
        distinct, numbers = np.unique(entries["key"], return_inverse=True)
        sides = np.zeros(len(distinct), np.uint8)
        np.bitwise_or.at(sides, numbers, entries["sides"])
        return cls(distinct, sides)

    @classmethod
    def load(cls, job: Job) -> Self:
        entries = from_npy(storage.read_dataset_file(job.run_file("versions")))
        return cls(np.ascontiguousarray(entries["key"]), entries["sides"])

    def save(self, job: Job) -> None:
        storage.write(job.run_file("versions"), as_npy(np.rec.fromarrays([self.keys, self.sides], dtype=_ENTRY)))

    def stays_out(self, text_key: int, *, has_removed_id: bool) -> bool:
        """A text that an old version still had is not the removed record, whatever its id."""
        sides = self._sides_of(text_key)
        return sides == _REMOVED or (has_removed_id and not sides)

    def was_held_out(self, text_key: int, scope: str, its_id: RecordId | None) -> bool | None:
        """Returns None for a record that is new, or whose text or id was on both sides."""
        sides = self._sides_of(text_key) or (0 if its_id is None else self._sides_of(_id_key(scope, its_id)))
        return {_TRAINED: False, _HELD_OUT: True}.get(sides & ~_REMOVED)

    def _sides_of(self, key: int) -> int:
        place = int(self.keys.searchsorted(np.uint64(key)))
        return int(self.sides[place]) if place < len(self.keys) and self.keys[place] == key else 0


def corrected_files(base: Snapshot, replaced: Replaced, files: Iterable[Piece]) -> list[Piece]:
    """Returns those that may hold new versions of the replaced files' records. A corpus puts them in other files."""
    scopes = {scope for old in _old_files(base, replaced).values() for scope in old.id_scopes}
    return [file for file in files if file.id_scopes & scopes]


def _old_files(base: Snapshot, replaced: Replaced) -> dict[tuple[str, str], Piece]:
    return {line.piece.key: line.piece for line in base.inputs if line.piece.key in replaced}


def keys_of_removed(base: Snapshot) -> set[int]:
    """Returns the text keys of the removed records that older snapshots still have. A purge stores those of its own."""
    if not base.manifest.removals:
        return set()
    removed = {each.key for each in Lookup(base).removed() if each.reason == Drop.REMOVED}
    units = {unit for unit, _ in removed}
    keys = set()
    for block in (block for lookup in first_versions(base.root) for block in lookup.blocks() if block.unit in units):
        keys |= {text_key_in(base, tokens) for place, tokens in block.records() if (block.unit, place) in removed}
    return keys


def _id_key(scope: str, its_id: RecordId) -> int:
    return key_of(f"{scope} {its_id}")  # no text's key has a space


def moved_lots(snapshot: Snapshot | None) -> set[int]:
    if snapshot is None:
        return set()
    lists = (each for line in snapshot.inputs for each in attachments_of_kind(line.attachments, Kind.MOVED))
    return lots_in(snapshot.root, lists)


def lots_in(root: str, lists: Iterable[Attachment]) -> set[int]:
    return {lot for each in lists for lot in load_array(root, each).tolist()}


def save_moved_lots(job: Job, lots: set[int]) -> None:
    """Saves them for a run's workers."""
    storage.write(job.run_file("moved"), as_npy(np.array(sorted(lots), "<u8")))


def load_moved_lots(job: Job) -> set[int]:
    return set(from_npy(storage.read_dataset_file(job.run_file("moved"))).tolist()) if job.has_moved_lots else set()

"""Where a purge finds text outside the snapshots' shards.

Formats 1 and 2 stored the start of each dropped record, and quoted rejected ones. A purge clears all of that.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import msgspec
import numpy as np

from beam_jobs.hashes import Hashes
from beam_jobs.output.plan_files import base_of, run_of
from beam_jobs.output.receipts import Receipt
from beam_jobs.snapshots.leftovers import Leftover, Leftovers, planned_units
from beam_jobs.snapshots.removal.removals import Removals
from beam_jobs.snapshots.tables import REJECTS_NAME, save_table
from shard_format import DatasetError
from shard_format.io import storage, stored_json
from shard_format.io.array_records import open_extents
from shard_format.manifest import HOLDOUT, Manifest, load_manifest
from shard_format.reasons import cause_without_text
from shard_format.rows.codec import decode_chunks
from shard_format.rows.layout import Layout
from shard_format.rows.places import Place, places_in
from shard_format.tables import attachments
from shard_format.tables.attachments import Attachment, Kind, load_array


class Eraser:
    """Writes a snapshot's lists again with no text, and its signatures without these records'."""

    def __init__(self, records: Iterable[tuple[str, int, int]]) -> None:
        self._places: dict[str, set[Place]] = defaultdict(set)  # by the unit's key
        for unit, piece, record in records:
            self._places[unit].add(Place.unpacked(piece, record))
        self._attachments: dict[tuple[str, str, Attachment], Attachment] = {}
        self._rejects: dict[tuple[str, str], str] = {}

    def attachment(self, root: str, unit: str, attachment: Attachment) -> Attachment:
        if (root, unit, attachment) not in self._attachments:
            self._attachments[root, unit, attachment] = self._erased(root, self._places[unit], attachment)
        return self._attachments[root, unit, attachment]

    def manifest(self, manifest: Manifest, root: str) -> Manifest:
        """Returns it with rejects files that quote no record."""
        for name in manifest.rejects:
            if (root, name) not in self._rejects:
                self._rejects[root, name] = _without_quotes(root, name)
        holdout = self.manifest(manifest.holdout, f"{root}/{HOLDOUT}") if manifest.holdout else None
        return replace(manifest, rejects=[self._rejects[root, name] for name in manifest.rejects], holdout=holdout)

    def _erased(self, root: str, places: set[Place], attachment: Attachment) -> Attachment:
        if attachment.kind == Kind.DROPS:
            stored = attachments.load(root, attachment)
            drops = [
                (msgspec.structs.replace(drop, detail="") if drop.place in places else drop).without_text()
                for drop in attachments.decode_drops(stored)
            ]
            if attachments.encoded(drops) != stored:
                return attachments.save(root, attachment.unit, attachment.block, Kind.DROPS, drops)
        elif attachment.kind == Kind.SIGNATURES and places:
            signatures = load_array(root, attachment)
            stays = np.array([place not in places for place in places_in(signatures)], bool)
            if not stays.all():
                return attachments.save(root, attachment.unit, attachment.block, Kind.SIGNATURES, signatures[stays])
        return attachment


def _without_quotes(root: str, name: str) -> str:
    stored = storage.read_dataset_file(f"{root}/{name}")
    rejects = (each | {"cause": cause_without_text(each["cause"])} for each in map(json.loads, stored.splitlines()))
    content = "".join(json.dumps(each) + "\n" for each in rejects).encode()
    return name if content == stored else save_table(root, REJECTS_NAME, content).path


def leftovers_with_text(root: str, purged: Removals) -> Iterator[str]:
    """Yields the files that no snapshot needs, and that could hold any record's text.

    Those of an append that may be under way are looked into, so that it goes on if it has nothing that was purged.
    """
    leftovers = Leftovers(root)
    plans = {each.path: planned_units(each.path) for each in leftovers.files if each.kind == "plan"}
    finished = {run_of(path) for path, units in plans.items() if base_of(path) == 0 or units <= leftovers.committed}
    open_units = {unit for path, units in plans.items() if run_of(path) not in finished for unit in units}
    open_units -= leftovers.committed
    layout = load_manifest(root).layout
    for file in leftovers.files:
        if file.kind in ("table", "tokenizer", "plan", "removals", "versions", "moved", "inputs"):
            continue  # they hold no text, and a reader or a run may still want them
        if file.unit in open_units:
            yield from _with_text(file, leftovers.files, purged, layout)
        elif file.kind not in ("assets", "benchmarks") or run_of(file.path) in finished:
            yield file.path


def _with_text(file: Leftover, files: list[Leftover], purged: Removals, layout: Layout) -> list[str]:
    """Returns what must go because of what one of an unfinished run's files holds."""
    folder, _, name = file.path.rpartition(f"/{attachments.FOLDER}/")
    attachment = Attachment(file.kind, 0, f"{attachments.FOLDER}/{name}", file.size, 0)
    with suppress(FileNotFoundError, DatasetError, RuntimeError, ValueError):  # what cannot be read goes too
        if file.kind == Kind.HASHES and Hashes.load(folder, attachment).places_with(purged.texts):
            return [each.path for each in files if each.kind == "shard" and each.stem == file.stem]
        if file.kind == "shard":
            content = storage.read(file.path)
            with open_extents(len(content), [(0, content)]) as reader:
                has_text = bool(purged.with_tokens(decode_chunks(layout, reader.read_all()), layout))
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

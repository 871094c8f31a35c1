"""The files in a dataset's folder that tokenmill wrote, and that no snapshot needs."""

import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from beam_jobs.output.plan_files import load_plan
from beam_jobs.snapshots.search.history import fullest_snapshots
from shard_format.errors import MissingFile
from shard_format.io import storage
from shard_format.manifest import HOLDOUT, committed_snapshots, load_manifest
from shard_format.snapshot import Snapshot

_SECONDS_TO_BEGIN_A_DRAFT = 60
_BLOCK = r"(?P<stem>(?P<unit>[0-9a-f]{16})-\d+)"
# Only names that tokenmill itself writes are ever candidates. A name may tell its own kind.
_OURS = {
    "shard": re.compile(rf"shards/{_BLOCK}-[0-9a-f]{{8}}\.array_record"),
    "receipt": re.compile(rf"receipts/{_BLOCK}\.json"),
    "attachment": re.compile(rf"records/{_BLOCK}-[0-9a-f]{{16}}\.(?P<kind>[a-z]+)\.zst"),
    "table": re.compile(r"tables/[a-z]+-[0-9a-f]{16}\..*"),
    "rejects": re.compile(r"rejects-[0-9a-f]{16}\.jsonl"),
    "of a run": re.compile(r"runs/[0-9a-f-]+\.(?P<kind>[a-z]+)"),
    "draft": re.compile(rf"(.*/)?\.[0-9a-f]{{32}}{re.escape(storage.DRAFT_SUFFIX)}"),
    "tokenizer": re.compile(r"(?P<folder>tokenizer-[0-9a-f]{16})/.*"),
}


class Leftover(NamedTuple):
    path: str
    size: int
    modified: float
    kind: str
    unit: str | None
    stem: str | None  # the same for the files of one split's block


class Leftovers:
    def __init__(self, root: str) -> None:
        listing = storage.listing(root)
        self._root = root
        self._needed: set[str] = set()  # names, relative to the dataset
        self.committed: set[str] = set()  # the keys of the snapshots' units
        self._note_what_is_needed()
        self.files = [
            file for name in sorted(listing.keys() - self._needed) for file in self._ours(name, listing[name])
        ]

    def _note_what_is_needed(self) -> None:
        """Reads every manifest, but only the tables that no later snapshot goes on from."""
        for number in committed_snapshots(self._root):
            for split in Snapshot(self._root, load_manifest(self._root, number)).splits():
                self._need(split, [split.manifest.tokenizer.folder, *split.manifest.files])
        for snapshot in fullest_snapshots(self._root):
            for split in snapshot.splits():
                self._need(split, split.index["path"].astype(str).tolist())
                for line in split.read_inputs():
                    self._need(split, [each.path for each in line.attachments])
                    self.committed.add(line.unit)

    def _need(self, split: Snapshot, names: list[str]) -> None:
        prefix = "" if split.root == self._root else f"{HOLDOUT}/"
        self._needed.update(prefix + name for name in names)

    def _ours(self, name: str, found: storage.Info) -> Iterator[Leftover]:
        in_split = name.removeprefix(f"{HOLDOUT}/")
        prefix, path = name.removesuffix(in_split), f"{self._root}/{name}"
        for kind, pattern in _OURS.items():
            if match := pattern.fullmatch(in_split):
                parts = match.groupdict()
                is_needed = "folder" in parts and prefix + parts["folder"] in self._needed
                if not is_needed and not (kind == "draft" and _is_being_written(path, found)):
                    stem = prefix + parts["stem"] if "stem" in parts else None
                    yield Leftover(
                        path, found["size"], storage.modified(found), parts.get("kind", kind), parts.get("unit"), stem
                    )
                return


def planned_units(path: str) -> set[str]:
    try:
        return {unit.key for unit in load_plan(path)}
    except MissingFile:  # a `clean` has just deleted it
        return set()


def _is_being_written(path: str, found: storage.Info) -> bool:
    """A draft is created a moment before it is held."""
    is_new = found["size"] == 0 and time.time() - storage.modified(found) < _SECONDS_TO_BEGIN_A_DRAFT
    return is_new or bool(storage.is_held(path))

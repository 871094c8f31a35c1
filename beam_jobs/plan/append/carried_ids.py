"""Carries the ids that were removed from one dataset's files over to another dataset, which may know those otherwise.

A file is the same if it has the same bytes, or has grown from them. Failing that, the one at its last known path is
taken for its new version.
"""

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass

from beam_jobs.plan.append.aliases import load_aliases
from beam_jobs.plan.append.held_files import Grown, Held, SameSize, are_alike, held_files
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece


@dataclass(frozen=True)
class OurFiles:
    base: Snapshot | None
    new: Sequence[Piece]  # with their first paths

    def carried(self, ids: Set[tuple[str, str]], theirs: Snapshot) -> frozenset[tuple[str, str]]:
        """Takes ids with their `Piece.id_scope` in the other dataset, and returns them with their scopes here."""
        scopes = self._scopes({scope for scope, _ in ids}, theirs) if ids else {}
        return frozenset((ours, its_id) for scope, its_id in ids for ours in scopes.get(scope, [scope]))

    def _scopes(self, wanted: Set[str], theirs: Snapshot) -> dict[str, set[str]]:
        """Leaves out a corpus's raw files, which have the same names in every dataset."""
        sought = {
            held: paths
            for held, paths in _with_paths(theirs).items()
            if not held.file.raw_files and held.file.id_scope(0) in wanted
        }
        ours = _with_paths(self.base) if self.base else {}
        at_path = {path: held.file for held, paths in ours.items() for path in paths}
        new = {file.path: file for file in self.new}
        at_path |= new
        same, grown = self._with_the_bytes_of(list(sought), list(ours)), Grown(self.new)
        found = {}
        for held, paths in sought.items():
            files = same[held] or list(filter(None, [grown.elsewhere(held)]))
            files += _edited_copies(files, paths, new)
            at_its_paths = {at_path[path].id_scope(0) if path in at_path else path for path in paths}
            found[held.file.id_scope(0)] = {file.id_scope(0) for file in files} or at_its_paths
        return found

    def _with_the_bytes_of(self, sought: list[Held], ours: list[Held]) -> dict[Held, list[Piece]]:
        """Reads new files only to find one that has been moved or touched."""
        known = defaultdict[object, list[Piece]](list)
        for file in (*(held.file for held in ours), *self.new):
            known[file.key].append(file)
        for held in ours:
            if held.content:
                known[held.content].append(held.file)
        same = {held: [*known[held.file.key], *known[held.content]] for held in sought}
        missing, by_size = defaultdict(list), defaultdict(list)
        for held in (held for held in sought if not same[held]):
            missing[held.file.size].append(held)
        for file in (file for file in self.new if file.size in missing):
            by_size[file.size].append(file)
        for size, files in by_size.items():
            candidates = SameSize(files)
            for held in missing[size]:
                candidates.add(held, None, None)
            for file in files:
                if match := candidates.same_as(file):
                    same[match].append(file)
        return same


def _edited_copies(originals: list[Piece], paths: list[str], new: dict[str, Piece]) -> list[Piece]:
    """Returns the new files at these paths that are like a new original, which is then only their backup."""
    backup = next((file for file in originals if new.get(file.path) == file), None)
    others = (new[path] for path in paths if path in new and new[path] not in originals)
    return [file for file in others if backup and file.size and are_alike(backup, file)]


def _with_paths(dataset: Snapshot) -> dict[Held, list[str]]:
    """Returns each file with the paths at which no other has been seen since."""
    by_key = {held.file.key: held for held in held_files(dataset)}
    last = {held.file.path: held for held in by_key.values()}
    for path, alias in load_aliases(dataset.root).items():
        if alias.same_as in by_key and not (path in last and alias.is_later_than(last[path].file) is False):
            last[path] = by_key[alias.same_as]
    paths: dict[Held, list[str]] = {held: [] for held in by_key.values()}
    for path, held in last.items():
        paths[held].append(path)
    return paths

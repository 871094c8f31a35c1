"""Tells the input files that a dataset holds from those that are new. A file is known by its content.

A file is not read if it still has its path and stamp, or if no file of the dataset has its size.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from beam_jobs.plan.append.held_files import (
    Alias,
    Held,
    SameSize,
    are_alike,
    held_files,
    load_aliases,
    save_aliases,
    whole_content,
)
from beam_jobs.settings.choices import LikelyDuplicates
from beam_jobs.sources.formats import prepared
from beam_jobs.sources.io.versions import is_at_version
from shard_format import UsageError
from shard_format.io import storage
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece

_FILES_AT_ONCE = 4096


@dataclass
class InputDiff:
    """The input files, as a dataset sees them."""

    new: list[Piece]
    is_whole_input: bool = True  # whether every file of the dataset is among them
    elsewhere: list[tuple[str, str]] = field(default_factory=list)  # paths, each with the one that the dataset knows
    findings: list[Alias] = field(default_factory=list)
    changed: set[str] = field(default_factory=set)  # the new files at whose paths the dataset knew others
    replaced: dict[tuple[str, str], str] = field(default_factory=dict)  # the old versions that must go for those

    def remember(self, root: str) -> None:
        """Saves what took a read to find out."""
        if self.findings:
            save_aliases(root, self.findings, self.findings[0].snapshot)


def sort_files(dataset: Snapshot, files: list[Piece], likely_duplicates: LikelyDuplicates) -> InputDiff:
    """Finds the new files. Refuses one that may be an old one."""
    sorter = _Sorter(dataset, files, likely_duplicates)
    sorter.match_by_stamp()
    sorter.match_by_content()
    return sorter.result()


class _Sorter:
    def __init__(self, dataset: Snapshot, files: list[Piece], likely_duplicates: LikelyDuplicates) -> None:
        self._dataset = dataset
        self._likely_duplicates = likely_duplicates
        self._files = {file.path: file for file in files}
        self._unmatched = dict(self._files)
        self._aliases = load_aliases(dataset.root)
        self._sorted = InputDiff(new=[])
        # By `Held.tag`, and in arrays, as there may be millions.
        self._held = array("q")
        self._matched = array("q")
        self._in_place = array("q")  # those of the matched that are at their own paths
        self._were_added: dict[str, list[Held]] = {}  # by the paths at which they once were
        self._shards: list[Held] = []  # of other datasets
        self._elsewhere: dict[str, Held] = {}  # by an input's path, the file under another that it is
        self._moved: dict[int, Piece] = {}  # by `Held.tag`, an input that is that file under another path
        self._unhashed: dict[str, Piece] = {}  # inputs that are, by their stamps, files that were added with no hash

    def match_by_stamp(self) -> None:
        """Matches the files that are as they were when they were added, or when they were last read."""
        known_as = defaultdict(list)
        for alias in self._aliases.values():
            if alias.same_as and alias.path in self._unmatched:
                known_as[alias.same_as].append(alias)
        for held in held_files(self._dataset):
            self._held.append(held.tag)
            if held.format == prepared.FORMAT:
                self._shards.append(held)
            if file := self._files.get(held.path):
                self._settle(file, held, _has_same_stamp(file, held))
            for alias in known_as.get(held.key, ()):
                if file := self._unmatched.get(alias.path):
                    self._settle(file, held, alias.describes(file))

    def match_by_content(self) -> None:
        """Compares each remaining file with the dataset's files of its size."""
        doubtful = [file for file in self._unmatched.values() if not self._is_known_to_be_new(file)]
        if not doubtful:
            return
        sizes = defaultdict(list)
        for file in doubtful:
            sizes[file.size].append(file)
        candidates: dict[int, SameSize] = {}
        vouched = {alias.same_as: alias.content for alias in self._aliases.values() if alias.content}
        for held in held_files(self._dataset):
            if held.size in sizes:
                if held.size not in candidates:
                    candidates[held.size] = SameSize(sizes[held.size])
                candidates[held.size].add(held, self._unhashed.get(held.path), vouched.get(held.key))
        doubtful = [file for file in doubtful if file.size in candidates]
        with ThreadPoolExecutor(16) as pool:
            for start in range(0, len(doubtful), _FILES_AT_ONCE):
                some = doubtful[start : start + _FILES_AT_ONCE]
                matches = pool.map(lambda file: candidates[file.size].same_as(file), some)
                for file, same in zip(some, matches, strict=True):
                    if same:
                        self._conclude(file, same, vouched.get(same.key))
                    elif guessed := self._guess(file, candidates[file.size].looks_like(file)):
                        self._conclude(file, guessed, whole_content(file))
                    else:
                        self._conclude(file, None, None)

    def result(self) -> InputDiff:
        absent = set(np.setdiff1d(self._held, self._matched).tolist())
        if self._shards:
            self._refuse_lost_shards(absent)
        in_place = set(self._in_place) if self._were_added else set()
        for path, held in self._elsewhere.items():  # a file that has been written over with a copy of another
            if held.tag in in_place and any(old.tag in absent and old.size for old in self._were_added.get(path, ())):
                self._unmatched[path] = self._files[path]
        replaced: dict[Held, str] = {}
        for file in self._unmatched.values():
            for held in self._were_added.get(file.path, ()):
                own = self._files.get(held.path) if held.tag in in_place and held.path not in self._unmatched else None
                if self._is_an_old_version(held, file, own):
                    self._sorted.changed.add(file.path)
                    replaced |= {} if own else {held: file.path}  # an edited copy takes nothing from its original
        self._take_copies_for_new(replaced)
        return replace(
            self._sorted,
            new=[file for path, file in self._files.items() if path in self._unmatched],
            is_whole_input=not absent,
            elsewhere=[(path, held.path) for path, held in self._elsewhere.items() if self._is_news(path)],
            replaced={held.key: path for held, path in replaced.items()},
        )

    def _is_an_old_version(self, held: Held, file: Piece, own: Piece | None) -> bool:
        """Another file may take an old one's name, as in log rotation, if the old one is still among the inputs."""
        old = self._moved.get(held.tag) or own
        return held.size > 0 and (old is None or are_alike(old, file))

    def _take_copies_for_new(self, replaced: Iterable[Held]) -> None:
        """An input that is a copy of a replaced version is no longer in the dataset, unless that has it twice."""
        going = Counter(held.tag for held in replaced)
        gone = {tag for tag, count in Counter(filter(going.get, self._held)).items() if count == going[tag]}
        self._unmatched |= {path: self._files[path] for path, held in self._elsewhere.items() if held.tag in gone}

    def _is_news(self, path: str) -> bool:
        return path not in self._unmatched and path not in self._were_added

    def _refuse_lost_shards(self, absent: set[int]) -> None:
        roots = {prepared.root_of(file) for file in self._files.values() if file.format == prepared.FORMAT}
        for held in self._shards:
            if held.tag in absent and (root := held.path.rpartition("/shards/")[0]) in roots:
                raise UsageError(
                    f"{root} no longer has all the rows that went into {self._dataset.root}, so some could be "
                    "added twice. After an undo there, undo here too. After a removal, choose another --output."
                )

    def _settle(self, file: Piece, held: Held, is_same: bool) -> None:
        if not is_same:
            self._were_added.setdefault(file.path, []).append(held)
            return
        self._match(file, held)
        if held.content is None:
            self._unhashed[held.path] = file

    def _match(self, file: Piece, held: Held) -> None:
        if file.selection != held.selection:
            raise UsageError(
                f"{file.path} has changed since it went into {self._dataset.root} (records {held.selection}, now "
                f"{file.selection}). Give the same --split, or choose another --output."
            )
        if file.settings != held.settings:
            raise UsageError(
                f"{file.path} went into {self._dataset.root} with {held.settings or 'no settings of its own'}, and now "
                f"has {file.settings or 'none'}. Give it the same ones, or choose another --output."
            )
        self._unmatched.pop(file.path, None)
        self._matched.append(held.tag)
        if file.path == held.path:
            self._in_place.append(held.tag)
            self._elsewhere.pop(file.path, None)
        else:
            self._moved[held.tag] = file
            self._elsewhere[file.path] = held

    def _is_known_to_be_new(self, file: Piece) -> bool:
        alias = self._aliases.get(file.path)
        if alias is None or alias.same_as:
            return False
        return alias.describes(file) and alias.snapshot == self._dataset.manifest.snapshot

    def _guess(self, file: Piece, likely: Held | None) -> Held | None:
        """Returns what a file is taken to be, where nothing can tell and the user must."""
        if likely is None or self._likely_duplicates is LikelyDuplicates.SKIP:
            return likely
        if file.path in self._were_added:
            raise UsageError(
                f"{file.path} has been touched or changed since it went into {self._dataset.root}, which has no hash "
                "of it to tell by. If it is the same, run once with --likely-duplicates skip; if not, leave it out."
            )
        if self._likely_duplicates is LikelyDuplicates.ADD:
            return None
        raise UsageError(
            f"{file.path} looks like {likely.path} as it went into {self._dataset.root}, moved or copied: it "
            "has the same size, and no checksum shows that it differs. The dataset has no hash of that file. If such "
            "files are the same, run once with --likely-duplicates skip; if they are new, with --likely-duplicates add."
        )

    def _conclude(self, file: Piece, same: Held | None, content: str | None) -> None:
        snapshot = self._dataset.manifest.snapshot
        self._sorted.findings.append(
            Alias(file.path, file.version, file.changed_at, same.key if same else None, snapshot, content)
        )
        if same:
            self._match(file, same)


def _has_same_stamp(file: Piece, held: Held) -> bool:
    if file.version == held.version:
        return held.changed_at in (None, file.changed_at)
    return not storage.is_local(file.url) and file.format != prepared.FORMAT and is_at_version(file.url, held.version)

"""Tells the input files that a dataset holds from those that are new. A file is known by its content.

A file is not read if it still has its path and stamp, or if no file of the dataset has its size. Any other is
compared by its hash. A Megatron pair counts as one file. `copies.py` says which copies are files in their own right.

A corpus's files are known by their names too. Two may have the same bytes, such as when both were emptied. Each has
its corpus's id, so that one which has changed is still known after the corpus has moved.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from os.path import basename

import msgspec
import numpy as np

from beam_jobs.corpus.data_folder import corpora_of, data_files, root_by_name
from beam_jobs.plan.append.aliases import Alias, load_aliases
from beam_jobs.plan.append.copies import way_of_reading
from beam_jobs.plan.append.held_files import Grown, Held, SameSize, are_alike, content_hash, has_same_index, held_files
from beam_jobs.settings.choices import LikelyDuplicates
from beam_jobs.sources.formats import megatron, prepared
from beam_jobs.sources.io.versions import is_at_version
from shard_format import UsageError
from shard_format.io import storage
from shard_format.manifest import load_manifest
from shard_format.reasons import Rejection
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece
from shard_format.tally import Group

_FILES_AT_ONCE = 4096


def with_its_index(file: Piece) -> str:
    """Names a file in a message that says that it has changed."""
    return f"{file.path} or its index" if file.index_version else file.path


def with_corpus_ids(files: list[Piece]) -> list[Piece]:
    ids: dict[str | None, str] = {root: load_manifest(root, 1).id for root in corpora_of(file.path for file in files)}
    if not ids:
        return files
    return [replace(file, corpus=ids.get(root_by_name(file.path), msgspec.UNSET)) for file in files]


@dataclass
class InputDiff:
    """The input files, as a dataset sees them."""

    new: list[Piece]
    is_whole_input: bool = True  # whether every file of the dataset is among them
    elsewhere: list[tuple[str, str]] = field(default_factory=list)  # paths, each with the one that the dataset knows
    findings: list[Alias] = field(default_factory=list)
    changed: set[str] = field(default_factory=set)  # the new files at whose paths the dataset knew others
    replaced: dict[tuple[str, str], str] = field(default_factory=dict)  # the old versions that must go for those


class InputMatcher:
    def __init__(
        self,
        dataset: Snapshot,
        files: list[Piece],
        likely_duplicates: LikelyDuplicates,
        has_same_images: Callable[[Piece], bool],
        is_a_document: Callable[[Piece], bool],
        *,
        are_new: bool = False,
    ) -> None:
        """`are_new` says that the launch has found that of all these files, so none is a document that has moved."""
        self._is_a_document, self._are_new = is_a_document, are_new
        self._has_same_images = has_same_images
        self._dataset = dataset
        self._likely_duplicates = likely_duplicates
        self._files = {file.path: file for file in files}
        self._unmatched = dict(self._files)
        self._aliases = load_aliases(dataset.root)
        self._findings: list[Alias] = []
        # By `Held.tag`, and in arrays, as there may be millions.
        self._held = array("q")
        self._matched = array("q")
        self._in_place = array("q")  # those of the matched that are at their own paths
        self._were_added: dict[str, list[Held]] = {}  # by the paths that they were the last to have
        self._shards: list[Held] = []  # of other datasets
        self._elsewhere: dict[str, Held] = {}  # by an input's path, the file under another that it is
        self._moved: dict[int, Piece] = {}  # by `Held.tag`, an input that is that file under another path
        self._unhashed: dict[str, Piece] = {}  # inputs that are, by their stamps, files that were added with no hash

    @cached_property
    def _corpora(self) -> dict[str, str]:
        """The ids of the inputs' corpora, by their folders."""
        files = self._files.values()
        return {str(root_by_name(file.path)): file.corpus for file in files if file.corpus is not msgspec.UNSET}

    @cached_property
    def _lacks_images(self) -> bool:
        rejected = self._dataset.manifest.counts.group(Group.REJECTED)
        return Rejection.IMAGE_MISSING in rejected or Rejection.IMAGE_OUTSIDE in rejected

    def _name_in_a_corpus(self, file: Piece) -> str | None:
        return None if file.corpus is msgspec.UNSET else basename(file.path)

    def _present_path(self, file: Piece) -> str:
        """Returns where one of the dataset's files is now: in its own place, unless its corpus has moved."""
        if file.corpus is not msgspec.UNSET and (root := str(root_by_name(file.path))) not in self._corpora:
            for folder, its_id in self._corpora.items():
                if its_id == file.corpus:
                    return folder + file.path.removeprefix(root)
        return file.path

    def _match_by_stamp(self) -> None:
        """Matches the files that are as they were when they were added, or when they were last read."""
        known_as = defaultdict(list)
        for alias in self._aliases.values():
            if alias.same_as and alias.path in self._unmatched:
                known_as[alias.same_as].append(alias)
        outdated: dict[Alias, Held] = {}
        for held in held_files(self._dataset):
            self._held.append(held.tag)
            if held.file.format == prepared.FORMAT:
                self._shards.append(held)
            if file := self._files.get(held.file.path):
                if _has_same_stamp(file, held.file):
                    self._settle(file, held)
                else:
                    self._were_added[file.path] = [held]
            for alias in known_as.get(held.file.key, ()):
                if (file := self._unmatched.get(alias.path)) and alias.describes(file):
                    self._settle(file, held)
                elif file:
                    outdated[alias] = held
        for alias, held in outdated.items():
            own = self._were_added.get(alias.path, [])
            is_later = alias.is_later_than(own[0].file) if own else True
            if is_later is None:
                own.append(held)
            elif is_later:
                self._were_added[alias.path] = [held]

    def _match_by_content(self) -> None:
        """Compares each remaining file with the dataset's files of its size."""
        doubtful = [file for file in self._unmatched.values() if not self._is_known_to_be_new(file)]
        if not doubtful:
            return

        def kind(file: Piece) -> tuple[int, str | None]:
            return file.size, self._name_in_a_corpus(file)

        kinds = defaultdict(list)
        for file in doubtful:
            kinds[kind(file)].append(file)
        candidates: dict[tuple[int, str | None], SameSize] = {}
        vouched = {alias.same_as: alias.content for alias in self._aliases.values() if alias.content}
        for held in held_files(self._dataset):
            for its_kind in filter(kinds.get, [(held.file.size, None), (held.file.size, basename(held.file.path))]):
                if its_kind not in candidates:
                    candidates[its_kind] = SameSize(kinds[its_kind])
                candidates[its_kind].add(held, self._unhashed.get(held.file.path), vouched.get(held.file.key))
        doubtful = [file for file in doubtful if kind(file) in candidates]
        with ThreadPoolExecutor(16) as pool:
            for start in range(0, len(doubtful), _FILES_AT_ONCE):
                some = doubtful[start : start + _FILES_AT_ONCE]
                matches = pool.map(lambda file: candidates[kind(file)].same_as(file), some)
                for file, same in zip(some, matches, strict=True):
                    if same and self._gives_other_records(file, same.file):
                        self._conclude(file, None, None)
                    elif same and has_same_index(file, same.file) is None:
                        self._conclude(file, self._guess(file, same), None)
                    elif same:
                        self._conclude(file, same, vouched.get(same.file.key))
                    elif guessed := self._guess(file, candidates[kind(file)].looks_like(file)):
                        self._conclude(file, guessed, content_hash(file))
                    else:
                        self._conclude(file, None, None)

    def _gives_other_records(self, file: Piece, held: Piece) -> bool:
        """Takes two files with the same bytes. One with other settings is new only beside the other."""
        is_beside_it = file.path != held.path and held.path in self._files
        if is_beside_it and way_of_reading(file) != way_of_reading(held):
            return True
        return has_same_index(file, held) is False or not self._has_same_images(file)

    def _take_copied_documents_as_new(self) -> None:
        """Each of the dataset's documents stands for one input at most."""
        documents = [path for path in self._elsewhere if self._is_a_document(self._files[path])]
        if not documents:
            return
        unclaimed = Counter[int]() if self._are_new else Counter(self._held) - Counter(self._in_place)
        for path in documents:
            self._moved.pop(self._elsewhere[path].tag, None)
        for path in sorted(documents):
            tag = self._elsewhere[path].tag
            unclaimed[tag] -= 1
            if unclaimed[tag] >= 0:
                self._moved[tag] = self._files[path]
            else:
                self._unmatched[path] = self._files[path]
                del self._elsewhere[path]

    def diff(self) -> InputDiff:
        """Finds the new files. Refuses one that may be an old one."""
        self._match_by_stamp()
        self._match_by_content()
        self._take_copied_documents_as_new()
        absent = set(np.setdiff1d(self._held, self._matched).tolist())
        if self._shards:
            self._refuse_lost_shards(absent)
        undone = self._follow_corpora(absent)
        in_place = set(self._in_place) if self._were_added else set()
        overwritten = []  # with a copy of another file: their old records go, and they bring none
        for path, held in self._elsewhere.items():
            earlier = self._were_added.get(path, ())
            if held.tag in in_place and any(old.tag in absent and old.file.size for old in earlier):
                overwritten.append(self._files[path])
        replaced = self._grown_elsewhere(absent)
        grown = set(replaced.values())
        changed = set(grown)
        for file in (*self._unmatched.values(), *overwritten):
            for held in self._were_added.get(file.path, ()):
                if file.path in grown or replaced.get(held) in grown:
                    continue
                is_in_place = held.tag in in_place and held.file.path not in self._unmatched
                own = self._files.get(held.file.path) if is_in_place else None
                # Another file may take an old one's name, as in log rotation, if the old one is still among the inputs.
                original = own if self._name_in_a_corpus(file) else self._moved.get(held.tag) or own
                if held.file.size > 0 and (original is None or are_alike(original, file)):
                    changed.add(file.path)
                    replaced |= {} if own else {held: file.path}  # an edited copy takes nothing from its original
        changed.update(undone.values())
        replaced = undone | replaced
        if replaced and not self._unmatched:  # a run commits only with some file, so one is read again
            file = min(self._files.values(), key=lambda each: each.size)
            known_as = self._elsewhere[file.path].file.path if file.path in self._elsewhere else file.path
            replaced |= {held: file.path for held in held_files(self._dataset) if held.file.path == known_as}
            self._unmatched[file.path] = file
        # An input that is a copy of a replaced version is no longer in the dataset, unless that has it twice.
        going = Counter(held.tag for held in replaced)
        gone = {tag for tag, count in Counter(filter(going.get, self._held)).items() if count == going[tag]}
        self._unmatched |= {path: self._files[path] for path, held in self._elsewhere.items() if held.tag in gone}
        moved = (path for path in self._elsewhere if path not in self._unmatched and path not in self._were_added)
        return InputDiff(
            new=[file for path, file in self._files.items() if path in self._unmatched],
            is_whole_input=not absent,
            elsewhere=[(path, self._elsewhere[path].file.path) for path in moved],
            findings=self._findings,
            changed=changed,
            replaced={held.file.key: path for held, path in replaced.items()},
        )

    def _grown_elsewhere(self, absent: set[int]) -> dict[Held, str]:
        """Returns the files whose paths others have taken, each with the path of its longer version."""
        displaced = [held for own in self._were_added.values() for held in own if held.tag in absent]
        grown = Grown(self._unmatched.values() if displaced else ())
        return {held: file.path for held in displaced if (file := grown.elsewhere(held))}

    def _follow_corpora(self, absent: set[int]) -> dict[Held, str]:
        """Pairs the files of a corpus that has moved with their new versions, and returns those that it has lost.

        Any other input may lose files that the dataset keeps. A corpus loses one only by an undo.
        """
        if not absent or not self._corpora:
            return {}
        corpora = {root: data_files(Snapshot.open(root)) for root in self._corpora}
        undone = {}
        for held in held_files(self._dataset):
            path = self._present_path(held.file)
            files = corpora.get(root_by_name(path) or "")
            if files is None or held.tag not in absent:
                continue
            if path not in files:
                undone[held] = path
            elif path != held.file.path and path in self._unmatched:
                self._were_added.setdefault(path, []).append(held)
        return undone

    def _refuse_lost_shards(self, absent: set[int]) -> None:
        roots = {prepared.root_of(file) for file in self._files.values() if file.format == prepared.FORMAT}
        for held in self._shards:
            if held.tag in absent and (root := held.file.path.rpartition("/shards/")[0]) in roots:
                raise UsageError(
                    f"{root} no longer has all the rows that went into {self._dataset.root}, so some could be "
                    "added twice. After an undo there, undo here too. After a removal, choose another --output."
                )

    def _settle(self, file: Piece, held: Held) -> None:
        self._match(file, held)
        if held.content is None:
            self._unhashed[held.file.path] = file

    def _match(self, file: Piece, held: Held) -> None:
        old = held.file
        if file.selection != old.selection:
            raise UsageError(
                f"{file.path} has changed since it went into {self._dataset.root} (records {old.selection}, now "
                f"{file.selection}). Give the same --split, or choose another --output."
            )
        if file.settings != old.settings:
            raise UsageError(
                f"{file.path} went into {self._dataset.root} with {old.settings or 'no settings of its own'}, and now "
                f"has {file.settings or 'none'}. Give it the same ones, or choose another --output."
            )
        if file.image_root != old.image_root and self._lacks_images:
            raise UsageError(
                f"{file.path} went into {self._dataset.root} with another --image-root, under which some images were "
                "not found. It is not read again: choose another --output, or leave it out of --input."
            )
        self._unmatched.pop(file.path, None)
        self._matched.append(held.tag)
        if file.path == old.path:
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
                f"{with_its_index(file)} has been touched or changed since it went into {self._dataset.root}, which "
                "has no hash of it to tell by. If it is the same, run once with --likely-duplicates skip; if not, "
                "leave it out."
            )
        if self._likely_duplicates is LikelyDuplicates.ADD:
            return None
        raise UsageError(
            f"{file.path} looks like {likely.file.path} as it went into {self._dataset.root}, moved or copied: it "
            "has the same size, and no checksum shows that it differs. The dataset has no hash of that file. If such "
            "files are the same, run once with --likely-duplicates skip; if they are new, with --likely-duplicates add."
        )

    def _conclude(self, file: Piece, same: Held | None, content: str | None) -> None:
        same_as, snapshot = same.file.key if same else None, self._dataset.manifest.snapshot
        self._findings.append(Alias.of(file, same_as, snapshot, content))
        if same:
            self._match(file, same)


def _has_same_stamp(file: Piece, held: Piece) -> bool:
    if held.index_version and file.index_version != held.index_version:
        if storage.is_local(file.url) or not is_at_version(megatron.index_of(file.url), held.index_version):
            return False
    elif held.index_content and file.index_changed_at != held.index_changed_at:
        return False
    if file.version == held.version:
        return held.changed_at in (None, file.changed_at)
    return not storage.is_local(file.url) and file.format != prepared.FORMAT and is_at_version(file.url, held.version)

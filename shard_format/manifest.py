"""The manifest: the small JSON description of one snapshot."""

import builtins
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from shard_format.errors import DatasetError
from shard_format.io import storage, stored_json
from shard_format.reasons import funnel_with
from shard_format.rows.layout import Layout
from shard_format.rules import Rules
from shard_format.tally import Count, Tally

FORMAT_VERSION = 3  # every commit writes this one, and older ones can be read
MANIFEST = "manifest.json"
HOLDOUT = "holdout"

# Relative, with no `..` and nothing that would make it a URL.
_PATH_INSIDE = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", re.ASCII)


class Operation(StrEnum):
    """A way to change a dataset. All but the last two commit a snapshot, which records it."""

    APPEND = "append"
    REPLACE = "replace"  # an append that also takes a file's old version out, or brings back what that had displaced
    REMOVE = "remove"
    UNDO = "undo"
    PURGE = "purge"
    CLEAN = "clean"
    REPAIR = "repair"


@dataclass(frozen=True)
class TokenizerInfo:
    """The tokenizer that was saved with a dataset."""

    kind: str  # huggingface, sentencepiece or tiktoken
    folder: str  # relative to the dataset, and named after the checksum of its files
    digest: str  # of the model alone: datasets with the same one can be mixed, whatever their chat templates
    checksums: dict[str, str]  # of the files that decide tokens
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    pad_id: int
    unk_id: int | None
    adds_bos: bool  # whether it starts a text with BOS by default
    named_tokens: dict[str, str]  # bos_token and the like, for chat templates

    def without_edges(self, ids: list[int]) -> list[int]:
        """Returns a document's ids with no BOS before them and no EOS after."""
        start = 1 if ids[:1] == [self.bos_id] else 0
        return ids[start:-1] if ids[-1:] == [self.eos_id] else ids[start:]


@dataclass(frozen=True)
class Table:
    """A file that a manifest points to."""

    path: str
    crc32: int


@dataclass(frozen=True)
class Manifest:
    id: str
    snapshot: int
    digest: str  # of the shards' checksums, in order
    fingerprint: str  # of `identity`
    identity: dict[str, Any]  # all that decides the rows
    recipe: dict[str, Any]  # of the run that committed this snapshot
    layout: Layout
    tokenizer: TokenizerInfo
    shards: int
    bytes: int
    tally: dict[str, int]  # over all snapshots so far; read it through `counts`
    seconds: float  # of all runs so far, from launch to commit
    index: Table  # or its last part
    inputs: Table
    rejects: list[str]
    split: str = ""  # or HOLDOUT
    holdout: "Manifest | None" = None  # the held-out split's manifest, so that one commit decides both
    format_version: int = 1
    formatter_dependencies: dict[str, str] = field(default_factory=dict)  # a hash or a version for each
    remarks: dict[str, int] = field(default_factory=dict)  # on the files and flags of this snapshot's run, as a tally
    # Since version 2.
    earlier_index: tuple[Table, ...] = ()  # the parts of each table before its last
    earlier_inputs: tuple[Table, ...] = ()
    restores: int | None = None  # for an undo, the snapshot whose rows it has
    removals: Table | None = None  # what must not be added again. Only the main split has it.
    digests_before_purges: dict[str, int] = field(default_factory=dict)  # each with the records removed until then
    # Since version 3.
    operation: str = ""  # the `Operation` that committed it
    commit: str = ""  # random, so that no two commits have the same bytes
    skipped: Table | None = None  # the emptied rows that a new run passes over
    skipped_rows: int = 0  # how many those are
    other_datasets: dict[str, str] = field(default_factory=dict)  # the folders and ids of --dedup-against
    orphans: tuple[str, ...] | None = None  # units with duplicates of a replaced file that are still to come back
    funnel: tuple[str, ...] = funnel_with(("sample", "quality", "contaminated"))  # what could drop a record, in order

    @property
    def index_parts(self) -> tuple[Table, ...]:
        return (*self.earlier_index, self.index)

    @property
    def inputs_parts(self) -> tuple[Table, ...]:
        return (*self.earlier_inputs, self.inputs)

    @property
    def files(self) -> list[str]:
        """The paths of the tables, the rejects files and the tokenizer's model and templates."""
        tables = [table.path for table in (*self.index_parts, *self.inputs_parts, self.removals, self.skipped) if table]
        return [*tables, *self.rejects, *(f"{self.tokenizer.folder}/{name}" for name in self.tokenizer.checksums)]

    @property
    def rules(self) -> Rules:
        return Rules.of(self.identity)

    @property
    def counts(self) -> Tally:
        return Tally(self.tally)

    @property
    def usage(self) -> Tally:
        """The counts together with the remarks."""
        return Tally(self.counts + Tally(self.remarks))

    @property
    def rows(self) -> int:
        return self.counts[Count.ROWS]

    @property
    def rows_to_read(self) -> int:
        """The rows in one epoch of a new run."""
        return self.rows - self.skipped_rows

    @property
    def tokens(self) -> int:
        return self.counts[Count.TOKENS]

    def row_setting(self, name: str) -> Any:
        """Returns a setting of the recipe that decided the rows, or None if it was at its default."""
        return self.identity["settings"].get(name)

    def encode(self) -> builtins.bytes:
        return stored_json.encode(self, indent=1, sort_keys=True)


def snapshot_path(root: str, snapshot: int) -> str:
    return f"{root}/snapshots/{snapshot:06d}.json"


def snapshot_numbers(root: str) -> list[int]:
    """Returns the numbers of the snapshot files that are present, in order."""
    stems = (name.removesuffix(".json") for name in storage.listing(f"{root}/snapshots"))
    return sorted(int(stem) for stem in stems if stem.isdigit())


def committed_snapshots(root: str) -> list[int]:
    """Returns the number of every snapshot, and refuses a partial copy that lacks one.

    Whatever changes a dataset must use this: building on a partial copy would lose the missing snapshots' rows.
    """
    published = load_manifest(root).snapshot if storage.exists(f"{root}/{MANIFEST}") else 0
    present = snapshot_numbers(root)
    newest = max([published, *present])
    absent = set(range(1, newest + 1)) - set(present)
    if absent:
        raise DatasetError(f"{snapshot_path(root, min(absent))} is missing. Copy the dataset's whole folder.")
    return present


def newest_number(root: str) -> int:
    """Returns the newest snapshot's number, or 0. Its run may have died before it updated `manifest.json`."""
    return max(committed_snapshots(root), default=0)


def load_manifest(root: str, snapshot: int | None = None) -> Manifest:
    """Reads a snapshot's manifest, the newest by default. Raises `DatasetError` if it is absent, damaged or too new."""
    path = f"{root}/{MANIFEST}" if snapshot is None else snapshot_path(root, snapshot)
    try:
        content = storage.read(path)
    except (FileNotFoundError, NotADirectoryError):
        raise DatasetError(_why_absent(root, snapshot)) from None
    try:
        plain = json.loads(content)
        version = plain["format_version"]
        manifest = stored_json.from_plain(plain, Manifest) if version <= FORMAT_VERSION else None
    except (ValueError, KeyError, TypeError) as error:
        raise DatasetError(f"{path} is damaged, or is not a tokenmill manifest: {error!r}") from error
    if manifest is None:
        raise DatasetError(
            f"{root} has format version {version}, newer than the version {FORMAT_VERSION} "
            "that this tokenmill reads. Upgrade tokenmill."
        )
    for split in filter(None, (manifest, manifest.holdout)):
        check_paths([split.tokenizer.folder, *split.files], named_in=path)
    return manifest


def check_paths(paths: Iterable[str], named_in: str) -> None:
    """Refuses a path that could lead out of the dataset's folder."""
    for path in paths:
        if not _PATH_INSIDE.fullmatch(path):
            raise DatasetError(f"{named_in} is damaged or forged: {path!r} is not a path inside the dataset.")


def _why_absent(root: str, snapshot: int | None) -> str:
    if snapshot is not None and (numbers := snapshot_numbers(root)):
        return f"{root} has no snapshot {snapshot}. Its newest is {numbers[-1]}."
    if storage.exists(root):
        return (
            f"{root} has no {MANIFEST}: it is unfinished, or is not a tokenmill dataset. "
            "To finish it, run the same `tokenmill prepare` or `curate` command again."
        )
    return f"There is no dataset at {root}: the path does not exist."

"""The manifest: the small JSON description of one snapshot."""

import builtins
import json
from dataclasses import asdict, dataclass, fields
from typing import Any

from shard_format import storage
from shard_format.errors import DatasetError
from shard_format.rows import Layout

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
HOLDOUT = "holdout"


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
    tally: dict[str, int]  # counts over all snapshots so far, as `name` or `group/name`
    seconds: float  # of all runs so far, from launch to commit
    index: Table
    inputs: Table
    rejects: list[str]
    split: str = ""  # or HOLDOUT
    holdout: dict[str, Any] | None = None  # the held-out split's manifest, so that one commit decides both
    format_version: int = FORMAT_VERSION

    @property
    def rows(self) -> int:
        return self.tally.get("rows", 0)

    @property
    def tokens(self) -> int:
        return self.tally.get("tokens", 0)

    def group(self, name: str) -> dict[str, int]:
        return tally_group(self.tally, name)

    def encode(self) -> builtins.bytes:
        return json.dumps(asdict(self), indent=1, sort_keys=True).encode()


def tally_group(tally: dict[str, int], name: str) -> dict[str, int]:
    prefix = f"{name}/"
    return {key.removeprefix(prefix): count for key, count in tally.items() if key.startswith(prefix) and count}


def snapshot_path(root: str, snapshot: int) -> str:
    return f"{root}/snapshots/{snapshot:06d}.json"


def snapshot_numbers(root: str) -> list[int]:
    stems = (name.removesuffix(".json") for name in storage.listing(f"{root}/snapshots"))
    return sorted(int(stem) for stem in stems if stem.isdigit())


def committed_snapshots(root: str) -> list[int]:
    """For whatever changes a dataset: in a partial copy, the snapshots that are there do not tell the whole."""
    shown = load_manifest(root).snapshot if storage.exists(f"{root}/{MANIFEST}") else 0
    numbers = snapshot_numbers(root)
    if absent := sorted(set(range(1, max([shown, *numbers]) + 1)) - set(numbers)):
        raise DatasetError(f"{snapshot_path(root, absent[0])} is missing. Copy the dataset's whole folder.")
    return numbers


def load_manifest(root: str, snapshot: int | None = None) -> Manifest:
    path = f"{root}/{MANIFEST}" if snapshot is None else snapshot_path(root, snapshot)
    try:
        stored = json.loads(storage.read(path))
        if stored["format_version"] > FORMAT_VERSION:
            raise DatasetError(
                f"{root} has format version {stored['format_version']}, newer than the version {FORMAT_VERSION} "
                "that this tokenmill reads. Upgrade tokenmill."
            )
        return manifest_from_json(stored)
    except (FileNotFoundError, NotADirectoryError):
        raise DatasetError(_why_absent(root, snapshot)) from None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise DatasetError(f"{path} is damaged, or is not a tokenmill manifest: {error!r}") from error


def manifest_from_json(stored: dict[str, Any]) -> Manifest:
    parts = {
        "layout": Layout.from_json(stored["layout"]),
        "tokenizer": known_fields(TokenizerInfo, stored["tokenizer"]),
        "index": known_fields(Table, stored["index"]),
        "inputs": known_fields(Table, stored["inputs"]),
    }
    manifest: Manifest = known_fields(Manifest, stored | parts)
    return manifest


def known_fields(cls: Any, stored: dict[str, Any]) -> Any:
    """Builds a dataclass from JSON. Keys that a later release added are passed over."""
    return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})


def _why_absent(root: str, snapshot: int | None) -> str:
    if snapshot is not None and (numbers := snapshot_numbers(root)):
        return f"{root} has no snapshot {snapshot}. Its newest is {numbers[-1]}."
    if storage.exists(root):
        return (
            f"{root} has no {MANIFEST}: it is unfinished, or is not a tokenmill dataset. "
            "To finish it, run the same `tokenmill prepare` command again."
        )
    return f"There is no dataset at {root}: the path does not exist."

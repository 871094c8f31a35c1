"""Writes ArrayRecord shards, and the index that lists them.

The index names a shard's unit, and its rows do not. So a shard is valid in any plan that has its unit, such as that of
a rerun after more files arrived.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter

from shard_format.arithmetic import Array, from_npy
from shard_format.io import storage
from shard_format.io.array_records import local_mark

_WRITER_OPTIONS = "group_size:1,snappy"  # one row a read; snappy nearly halves the size and costs little

INDEX = np.dtype(
    [
        ("path", "S64"),  # relative to the dataset
        ("rows", "<u8"),
        ("bytes", "<u8"),
        ("sha256", "V32"),
        ("first_piece", "<u8"),  # the line of the inputs table at which this shard's work unit starts
        ("block", "<u4"),  # which block of that unit
        ("mark", "<u4"),  # see `riegeli.mark`; 0 for a shard from before format 3
    ]
)


@dataclass(frozen=True)
class Shard:
    path: str
    rows: int
    bytes: int
    sha256: str
    mark: int = field(default=0, compare=False)

    @property
    def stem(self) -> str:
        """`UNIT-BLOCK`, which stays when records are removed from it."""
        return self.path.removeprefix("shards/").rpartition("-")[0]


def write_array_record(local: Path, records: Iterable[bytes]) -> int:
    """Writes the records to a local file, and returns how many there were."""
    writer = ArrayRecordWriter(str(local), _WRITER_OPTIONS)
    count = 0
    try:
        for record in records:
            writer.write(record)
            count += 1
        writer.close()
    except RuntimeError as error:  # how ArrayRecord reports a full disk
        raise OSError(f"cannot write {local}: {error}") from error
    return count


def write_shard(root: str, stem: str, records: Iterable[bytes], only_as: Shard | None = None) -> Shard:
    """Writes a shard, whole or not at all. With `only_as`, one that comes out otherwise is described but not kept.

    Its name ends in its checksum, so two writers of one block never replace each other's bytes.
    """
    with storage.draft(f"{root}/shards/{stem}") as local:
        rows = write_array_record(local, records)
        with local.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        name = f"shards/{stem}-{sha256[:8]}.array_record"
        shard = Shard(name, rows, local.stat().st_size, sha256, local_mark(str(local)))
        if only_as in (None, shard):
            storage.publish(local, f"{root}/{shard.path}")
    return shard


def index_entry(shard: Shard, first_piece: int, block: int) -> tuple[object, ...]:
    """Returns a shard's line of the index, with the fields of `INDEX` in order."""
    return shard.path, shard.rows, shard.bytes, bytes.fromhex(shard.sha256), first_piece, block, shard.mark


def indexed_shard(entry: Any) -> Shard:
    sha256 = bytes(entry["sha256"]).hex()
    return Shard(entry["path"].decode(), int(entry["rows"]), int(entry["bytes"]), sha256, int(entry["mark"]))


def decode_index(content: bytes) -> Array:
    stored = from_npy(content)
    names = (stored.dtype.names or ()) if isinstance(stored, np.ndarray) and stored.ndim == 1 else ()
    if set(INDEX.names or ()) - set(names) - {"mark"}:
        raise ValueError("it has other fields")
    index = np.zeros(len(stored), INDEX)
    for name in set(INDEX.names or ()) & set(names):
        index[name] = stored[name]
    return index


def index_digest(index: Array) -> str:
    """Returns a hash of the shards' checksums, in order."""
    return hashlib.sha256(index["sha256"].tobytes()).hexdigest()[:16]

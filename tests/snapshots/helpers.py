"""Plain ways to see what a dataset's files hold, which use none of its tables."""

import gzip
import struct
from itertools import groupby
from pathlib import Path

import cramjam
import numpy as np
from array_record.python.array_record_module import ArrayRecordReader

from beam_jobs.maintain.verify import verify
from reader import GrainPipelineBuilder
from shard_format.manifest import committed_snapshots
from shard_format.snapshot import Snapshot

_UNPACK = {".zst": lambda data: bytes(cramjam.zstd.decompress(data)), ".gz": gzip.decompress}


def files_with(folder, words, oracle):
    """Returns the files that hold these words, once they are decompressed and any rows' tokens are decoded."""
    found = []
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        data = path.read_bytes()
        if path.suffix == ".array_record" or (
            data[24:32] and path.suffix == ".draft" and ArrayRecordReader(str(path)).ok()
        ):
            rows = ArrayRecordReader(str(path)).read_all()
            data = b"".join(rows) + "".join(oracle.decode(_tokens_of(row)) for row in rows).encode()
        if words.encode() in _UNPACK.get(path.suffix, bytes)(data):
            found.append(str(path.relative_to(folder)))
    return found


def _tokens_of(row):
    segments, tokens = struct.unpack_from("<II", row)
    return np.frombuffer(row, "<u2", tokens, 8 + 32 * segments).tolist()


def documents_in(dataset, oracle, snapshot=None):
    """Returns what a new run reads of each split, as sorted texts."""
    found = []
    for split in Snapshot.open(dataset, snapshot).splits():
        segments = []
        if split.manifest.tokens:
            segments = GrainPipelineBuilder(split.root, split.manifest.snapshot).batch(10**4, False).trace(0)
        segments.sort(key=lambda each: (each.file, each.record, each.part, each.offset))
        runs = groupby(segments, key=lambda each: (each.file, each.record, each.part))
        found.append(sorted(oracle.decode(np.concatenate([each.tokens for each in run])[:-1]) for _, run in runs))
    return found


def assert_valid(dataset, snapshot=None, **settings):
    for split in Snapshot.open(dataset, snapshot).splits():
        assert verify(split, **settings).problems == []


def assert_all_valid(dataset):
    for number in committed_snapshots(str(dataset)):
        assert_valid(dataset, number)

"""Estimates what a dataset's records take once they are decompressed, before any shard has been downloaded.

Completions and kept values are measured on a sample: about 8 MiB, from up to 16 shards.
"""

from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from reader.io.concurrency import Threads, with_retries
from reader.settings import ReadLimits
from shard_format import DatasetError
from shard_format.arithmetic import Array
from shard_format.io import riegeli, storage
from shard_format.io.array_records import RemoteArrayRecord
from shard_format.io.native_calls import native_call
from shard_format.io.shard_readers import whole_shard
from shard_format.rows.codec import EMPTY_ROW
from shard_format.rows.payloads.table import payloads_of
from shard_format.rows.segments import SEGMENT
from shard_format.snapshot import Snapshot
from shard_format.tally import Count

_MOST_SHARDS = 16
_SAMPLE_BYTES = 8 << 20  # as stored, over all of those
_RUNS_A_SHARD = 4
_ROWS_AT_ONCE = 256


def record_bytes(snapshot: Snapshot, limits: ReadLimits) -> int:
    """The manifest counts tokens and segments, but not payloads. With those, a sample scales the stored bytes."""
    manifest = snapshot.manifest
    counted = manifest.tokens * sum(column.width for column in manifest.layout.columns)
    counted += manifest.counts[Count.SEGMENTS] * SEGMENT.itemsize + manifest.rows * len(EMPTY_ROW)
    if not payloads_of(manifest.layout):
        return counted
    stored = snapshot.index["bytes"].astype(np.int64)
    shards, weights = _sample_of(stored)
    measure = partial(_measured, snapshot, _SAMPLE_BYTES // len(shards), limits)
    with closing(Threads(len(shards))) as threads:
        sizes = np.array(threads.map(measure, [(shard,) for shard in shards.tolist()]))
    if not (is_known := ~np.isnan(sizes)).any():
        return counted + manifest.bytes
    return max(counted, round(stored.sum() * np.average((sizes / stored[shards])[is_known], weights=weights[is_known])))


def _sample_of(stored: Array) -> tuple[Array, Array]:
    """Chooses shards at even steps through the stored bytes. Returns them, and how much of those each stands for."""
    if len(stored) <= _MOST_SHARDS:
        return np.arange(len(stored)), stored
    ends = np.cumsum(stored)
    points = (np.arange(_MOST_SHARDS) + 0.5) / _MOST_SHARDS * ends[-1]
    return np.unique(np.searchsorted(ends, points), return_counts=True)


def _measured(snapshot: Snapshot, most_bytes: int, limits: ReadLimits, number: int) -> float:
    """Returns NaN if the shard cannot be read. The error waits until a row needs it."""
    try:
        return with_retries(limits.attempts, partial(_shard_record_bytes, snapshot, number, most_bytes, limits.timeout))
    except (DatasetError, OSError, RuntimeError, riegeli.FormatError):
        return np.nan


def _shard_record_bytes(snapshot: Snapshot, number: int, most_bytes: int, timeout: float) -> float:
    """Reads a small shard whole, and of a large one a few runs of rows, at even steps through its stored bytes."""
    shard, path = snapshot.shard(number), snapshot.shard_path(number)
    if shard.bytes <= most_bytes:
        with whole_shard(path, shard.bytes, shard.sha256, timeout) as reader:
            return _bytes_of(reader, range(shard.rows))
    read_range = partial(storage.read_range, path, timeout=timeout)
    footer_start = riegeli.footer_offset(read_range(shard.bytes - riegeli.BLOCK, shard.bytes))
    footer = riegeli.read_footer(read_range(footer_start, shard.bytes), footer_start)
    file, bounds = RemoteArrayRecord(shard.bytes, read_range, shard.rows), footer.chunk_bounds.astype(np.int64)
    stored, ratios = int(bounds[-1] - bounds[0]), []
    reach = min(most_bytes, stored) / _RUNS_A_SHARD / 2
    for middle in bounds[0] + (np.arange(_RUNS_A_SHARD) + 0.5) / _RUNS_A_SHARD * stored:
        first, stop = np.searchsorted(bounds[:-1], [middle - reach, middle + reach], side="right").tolist()
        first = max(0, first - 1)
        rows = range(first * footer.records_a_chunk, min(shard.rows, stop * footer.records_a_chunk))
        with file.open(rows.start, rows.stop) as reader:
            ratios.append(_bytes_of(reader, rows) / (bounds[stop] - bounds[first]))
    return stored * float(np.mean(ratios))


def _bytes_of(reader: Any, rows: range) -> int:
    total = 0
    for first in rows[::_ROWS_AT_ONCE]:
        with native_call():
            total += sum(map(len, reader.read(first, min(first + _ROWS_AT_ONCE, rows.stop))))
    return total

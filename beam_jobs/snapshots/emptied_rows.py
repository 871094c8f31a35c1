"""Decides which rows a new run passes over.

Those are the empty rows of a shard that has had a file replaced, or most of whose rows are empty. The odd row that a
removal empties is still read, so that no other row moves, even for a run that resumes by its step alone.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from beam_jobs.snapshots.tables import SKIPPED_NAME, save_table
from shard_format.arithmetic import Array, as_npy, bounds_of
from shard_format.manifest import Manifest
from shard_format.reasons import StageName
from shard_format.rows import row_sets
from shard_format.rows.codec import EMPTY_ROW
from shard_format.snapshot import Snapshot
from shard_format.tally import Count


def with_skipped_rows(split: Snapshot, base: Snapshot | None) -> Manifest:
    """Returns a split's manifest with its table. Only the shards that differ from the base's are read."""
    has_lost_records = split.manifest.counts[Count.RECORDS_REMOVED] > 0
    known = base if base and base.manifest.operation else None  # before format 3, no row was passed over
    rows = row_sets.joined(list(_of_each_shard(split, known)) if has_lost_records else [])
    table = save_table(split.root, SKIPPED_NAME, as_npy(rows)) if len(rows) else None
    return replace(split.manifest, skipped=table, skipped_rows=row_sets.size(rows))


def _of_each_shard(split: Snapshot, known: Snapshot | None) -> Iterator[Array]:
    bounds = bounds_of(split.index["rows"])
    is_known = np.zeros(len(split.index), bool)
    if known:
        shared = min(len(known.index), len(split.index))
        is_known[:shared] = known.index["path"][:shared] == split.index["path"][:shared]
        is_known[:shared] &= bounds_of(known.index["rows"])[:shared] == bounds[:shared]
        yield row_sets.common(known.skipped, bounds[row_sets.of_flags(is_known, 0)])
    for first, lines in split.units():
        if any(StageName.REMOVED in dict(line.dropped) for line in lines):
            for shard in (shard for shard in split.shards_of(first) if not is_known[shard]):
                is_empty = np.array([row == EMPTY_ROW for row in split.read_shard(shard)])
                if is_empty.mean() > 0.5 or any(line.is_replaced for line in lines):
                    yield row_sets.of_flags(is_empty, bounds[shard])

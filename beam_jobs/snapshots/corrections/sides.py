"""The lots of the holdout that have *moved*: their records are on the other side than their hash says.

A lot moves when a corrected record gets it, and its old version was on the other side. It then stays moved for every
record and in every later run, so that equal texts are never parted.
"""

from collections.abc import Iterable

import numpy as np

from beam_jobs.job import Job
from shard_format.arithmetic import as_npy, from_npy
from shard_format.io import storage
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Attachment, Kind, attachments_of_kind, load_array


def moved_lots(snapshot: Snapshot | None) -> set[int]:
    if snapshot is None:
        return set()
    return lots_in(
        snapshot.root, (each for line in snapshot.inputs for each in attachments_of_kind(line.attachments, Kind.MOVED))
    )


def lots_in(root: str, lists: Iterable[Attachment]) -> set[int]:
    return {lot for each in lists for lot in load_array(root, each).tolist()}


def save_moved_lots(job: Job, lots: set[int]) -> None:
    """Saves them for a run's workers."""
    storage.write(job.run_file("moved"), as_npy(np.array(sorted(lots), "<u8")))


def load_moved_lots(job: Job) -> set[int]:
    return set(from_npy(storage.read_dataset_file(job.run_file("moved"))).tolist()) if job.has_moved_lots else set()

"""Deletes the files that dead runs left in a dataset's folder."""

import time

from beam_jobs.snapshots.access import changing
from beam_jobs.snapshots.leftovers import find_leftovers, planned_units
from shard_format import DatasetError
from shard_format.io import storage
from shard_format.manifest import HOLDOUT, Operation


def clean(root: str, grace_seconds: float) -> dict[str, int]:
    """Returns the size of each file that it deleted. It waits for nobody: beside another command it raises `Busy`."""
    with changing(_dataset_of(root), Operation.CLEAN, waits=False) as lock:
        sizes = old_leftovers(root, grace_seconds)
        lock.delete(sizes)
    return sizes


def old_leftovers(root: str, grace_seconds: float) -> dict[str, int]:
    """Returns the size of each file that no snapshot needs and that is older than the grace period, by its path.

    A run that started within the period may be alive, and may be reusing older files: what it planned is spared.
    """
    cutoff = time.time() - grace_seconds
    files, committed = find_leftovers(_dataset_of(root))
    live_plans = [file.path for file in files if file.kind == "plan" and file.modified > cutoff]
    live_units = set().union(*map(planned_units, live_plans))
    has_live_stages = any(file.kind == "assets" and file.modified > cutoff for file in files)
    sizes = {}
    for file in files:
        is_in_use = file.unit in live_units or (file.kind == "tokenizer" and live_plans)
        is_in_use = is_in_use or (file.kind == "large" and has_live_stages)
        is_a_committed_receipt = file.kind == "receipt" and file.unit in committed  # it serves after an undo
        is_old = file.modified <= cutoff
        if file.path.startswith(f"{root}/") and is_old and not is_in_use and not is_a_committed_receipt:
            sizes[file.path] = file.size
    return sizes


def _dataset_of(root: str) -> str:
    """Returns the folder that a held-out split is committed in, or else the folder itself."""
    has_our_folders = any(storage.is_folder(f"{root}/{name}") for name in ("snapshots", "runs"))
    if not has_our_folders and not any(name.startswith("tokenizer-") for name in storage.listing(root)):
        raise DatasetError(f"{root} is not a tokenmill dataset, finished or not.")
    above = root.removesuffix(f"/{HOLDOUT}")
    return above if any(storage.is_folder(f"{above}/{name}") for name in ("snapshots", "runs")) else root

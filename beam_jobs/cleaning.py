"""Finds the files that dead runs left in a dataset's folder."""

import re
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from beam_jobs import runs
from shard_format import DatasetError, storage
from shard_format.manifest import HOLDOUT, committed_snapshots
from shard_format.snapshot import Snapshot

# Only names that tokenmill itself writes are ever candidates.
_OURS = re.compile(
    rf"(shards|receipts)/(?P<unit>[0-9a-f]{{16}})-\d+(-[0-9a-f]{{8}}\.array_record|\.json)"
    rf"|tables/(index|inputs)-[0-9a-f]{{16}}\..*|rejects-[0-9a-f]{{16}}\.jsonl|runs/[0-9a-f-]+\.(plan|failure)"
    rf"|(?P<tokenizer>tokenizer-[0-9a-f]{{16}})/.*|(.*/)?\.[0-9a-f]{{32}}\{storage.DRAFT_SUFFIX}"
)


def leftovers(root: str, grace_seconds: float) -> Iterator[tuple[str, int]]:
    """Paths and sizes of the files that no snapshot needs and that are older than the grace period.

    A run that started within the period may be alive, and may be reusing older files: what it planned is spared.
    """
    files = storage.listing(root)
    if not any(name.startswith(("snapshots/", "runs/", "tokenizer-")) for name in files):
        raise DatasetError(f"{root} is not a tokenmill dataset, finished or not.")
    cutoff = time.time() - grace_seconds
    plans = [name for name in files if re.fullmatch(r"runs/.*\.plan", name) and _modified(files[name]) > cutoff]
    live = {unit.key for name in plans for unit in runs.load_plan(f"{root}/{name}")}
    needed, units = set(), set()
    for number in committed_snapshots(root):
        main = Snapshot.open(root, number)
        parts = {"": main} | ({f"{HOLDOUT}/": main.held_out()} if main.manifest.holdout else {})
        for prefix, snapshot in parts.items():
            manifest = snapshot.manifest
            names = [manifest.index.path, manifest.inputs.path, manifest.tokenizer.folder, *manifest.rejects]
            needed |= {prefix + name for name in (*names, *snapshot.index["path"].astype(str).tolist())}
        units |= {row.unit for row in main.inputs}
    for name, info in sorted(files.items()):
        inner = name.removeprefix(f"{HOLDOUT}/")
        match = _OURS.fullmatch(inner)
        if not match or name in needed or match["unit"] in live or _modified(info) > cutoff:
            continue
        if match["tokenizer"] and (plans or name.removesuffix(inner) + match["tokenizer"] in needed):
            continue
        if not (inner.startswith("receipts/") and match["unit"] in units):
            yield f"{root}/{name}", info["size"]


def _modified(info: dict[str, Any]) -> float:
    """A file whose store gives no time is taken to be new."""
    stamp = info.get("mtime") or info.get("LastModified") or info.get("created") or time.time()
    return stamp.timestamp() if isinstance(stamp, datetime) else float(stamp)

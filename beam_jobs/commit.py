"""The commit: receipts become a snapshot, all at once or not at all."""

import hashlib
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from beam_jobs.job import MAIN, Job, digest
from beam_jobs.planning import Unit, new_files, newest_snapshot
from beam_jobs.receipts import Receipt, has_shard, is_whole, shard_sizes
from beam_jobs.rejects import Describer, over_budget
from beam_jobs.sources import is_byte_range
from shard_format import DataError, storage
from shard_format.inputs import Consumed, encode_inputs
from shard_format.manifest import (
    HOLDOUT,
    MANIFEST,
    Manifest,
    Table,
    committed_snapshots,
    snapshot_numbers,
    snapshot_path,
    tally_group,
)
from shard_format.shards import Shard, encode_index, index_entries
from shard_format.snapshot import Snapshot, table_for

_Blocks = dict[tuple[str, str], dict[int, Receipt]]  # by split and unit, then by block number


@dataclass
class _Addition:
    """What a run adds to one split."""

    inputs: list[Consumed]
    shards: list[tuple[Shard, int, int]] = field(default_factory=list)
    tally: Counter[str] = field(default_factory=Counter)
    rejects: list[dict[str, Any]] = field(default_factory=list)


def commit(job: Job, units: list[Unit], receipts: Iterable[Receipt]) -> None:
    """Safe to run twice, and beside another run's commit: the first to create a snapshot's file has made it."""
    blocks: _Blocks = defaultdict(dict)
    sizes = shard_sizes(job)
    for receipt in receipts:
        if has_shard(receipt, sizes):
            blocks[receipt.split, receipt.unit][receipt.block] = receipt
    while True:
        base = newest_snapshot(job.root)
        units = _not_yet_in(job, base, units)
        if base and not units:
            break
        manifest = _next_manifest(job, MAIN, base, units, blocks)
        if HOLDOUT in job.splits:
            held_out = base and base.held_out()
            manifest = replace(manifest, holdout=asdict(_next_manifest(job, HOLDOUT, held_out, units, blocks)))
        try:
            storage.create(snapshot_path(job.root, manifest.snapshot), manifest.encode())
            break
        except FileExistsError:
            continue
    publish(job.root)


def publish(root: str) -> None:
    """Makes `manifest.json` show the newest snapshot. Any run finishes this for one that died."""
    shown = None
    while (numbers := committed_snapshots(root)) and numbers[-1] != shown:  # a newer one may have come meanwhile
        shown = numbers[-1]
        content = storage.read(snapshot_path(root, shown))
        if json.loads(content).get("holdout"):
            folder = f"{root}/{HOLDOUT}"
            for number in sorted(set(numbers) - set(snapshot_numbers(folder))):
                held_out = json.loads(storage.read(snapshot_path(root, number)))["holdout"]
                storage.write(snapshot_path(folder, number), json.dumps(held_out, indent=1).encode())
            publish(folder)
        path = f"{root}/{MANIFEST}"
        if not storage.exists(path) or storage.read(path) != content:
            storage.write(path, content)


def _not_yet_in(job: Job, base: Snapshot | None, units: list[Unit]) -> list[Unit]:
    if not units or base is None:
        return units
    new = {file.path for file in new_files(job, base, [piece for unit in units for piece in unit.pieces])}
    kept = [unit for unit in units if any(piece.path in new for piece in unit.pieces)]
    if any(piece.path not in new for unit in kept for piece in unit.pieces):
        raise DataError(
            f"Another run added some of the same files to {job.root} first. Nothing was harmed: "
            "run the same command again to add the rest."
        )
    return kept


def _add_up(job: Job, split: str, inputs: list[Consumed], units: list[Unit], blocks: _Blocks) -> _Addition:
    added, describe, lines = _Addition(list(inputs)), Describer(job), 0
    for unit in units:
        receipts = [receipt for _, receipt in sorted(blocks[split, unit.key].items())]
        if not is_whole(receipts):
            raise DataError(f"A shard of {unit.pieces[0].path} is missing. Run the same command again to redo it.")
        first_piece = len(added.inputs)
        totals = np.zeros((len(unit.pieces), 3), np.int64)
        for piece_number, *counts in (entry for receipt in receipts for entry in receipt.pieces):
            totals[piece_number] += counts
        for piece, (positions, kept, tokens) in zip(unit.pieces, totals.tolist(), strict=True):
            lines = lines if is_byte_range(piece) else 0
            added.inputs.append(Consumed(piece, unit.key, unit.cutting, lines, kept, tokens))
            lines += positions
        for receipt in receipts:
            added.tally.update(receipt.tally)
            added.shards += [(receipt.shard, first_piece, receipt.block)] if receipt.shard else []
            for reject in receipt.rejects:
                source = added.inputs[first_piece + reject.piece]
                added.rejects.append(describe(reject, source.piece, source.first_record))
    return added


def _check(job: Job, added: _Addition, must_have_rows: bool) -> None:
    if len(added.rejects) > job.recipe.max_bad_records:
        raise over_budget(job, added.rejects[0])
    tally = added.tally
    lost = tally_group(tally, "dropped") | tally_group(tally, "rejected")
    if tally["records_read"] != tally["records_kept"] + sum(lost.values()):
        raise AssertionError(f"The records read are not those kept, dropped and rejected: {dict(tally)}")
    if must_have_rows and not added.shards:
        reasons = "".join(f"\n  {count:,}: {reason}" for reason, count in lost.items())
        raise DataError(
            f"None of the {tally['records_read']:,} records read was kept, so there is no dataset.{reasons}"
        )


def _next_manifest(job: Job, split: str, base: Snapshot | None, units: list[Unit], blocks: _Blocks) -> Manifest:
    """Writes the tables of the next snapshot, under names that no other content can have."""
    folder, old = job.folder(split), base.manifest if base else None
    added = _add_up(job, split, base.inputs if base else [], units, blocks)
    _check(job, added, must_have_rows=split == MAIN and base is None)

    def save(name: str, content: bytes) -> Table:
        name = name.format(hashlib.sha256(content).hexdigest()[:16])
        storage.write(f"{folder}/{name}", content)
        return table_for(name, content)

    index = np.concatenate([*([base.index] if base else []), index_entries(added.shards)])
    content_digest = hashlib.sha256(index["sha256"].tobytes()).hexdigest()[:16]
    rejects = "".join(json.dumps(reject) + "\n" for reject in added.rejects).encode()
    return Manifest(
        id=old.id if old else digest([job.fingerprint, split, content_digest], 32),
        snapshot=old.snapshot + 1 if old else 1,
        digest=content_digest,
        split=split,
        fingerprint=job.fingerprint,
        identity=job.identity,
        recipe=job.recipe.model_dump(mode="json", exclude_defaults=True),
        layout=job.layout,
        tokenizer=job.tokenizer,
        shards=len(index),
        bytes=int(index["bytes"].sum()),
        tally=dict(added.tally + Counter(old.tally if old else {})),
        seconds=round(time.time() - job.started + (old.seconds if old else 0), 2),
        index=save("tables/index-{}.npy", encode_index(index)),
        inputs=save("tables/inputs-{}.json.gz", encode_inputs(added.inputs)),
        rejects=[*(old.rejects if old else []), *([save("rejects-{}.jsonl", rejects).path] if rejects else [])],
    )

"""Receipts: the proof that a block is finished. A rerun does only the blocks that have none."""

import json
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Self

from beam_jobs.block import Reject
from beam_jobs.job import Job
from beam_jobs.planning import Unit
from shard_format import storage
from shard_format.shards import Shard


@dataclass(frozen=True)
class Receipt:
    unit: str
    block: int
    split: str
    is_last: bool
    shard: Shard | None  # None if the block has no rows
    tally: dict[str, int]  # the engine and its version are among its keys
    pieces: list[list[int]]  # piece, positions, records kept, tokens
    rejects: list[Reject]

    def save(self, folder: str) -> None:
        storage.write(f"{folder}/receipts/{self.unit}-{self.block:05d}.json", self.encode())

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, content: bytes) -> Self:
        stored = json.loads(content)
        shard, rejects = stored["shard"] and Shard(**stored["shard"]), [Reject(**r) for r in stored["rejects"]]
        return cls(**stored | {"shard": shard, "rejects": rejects})


def shard_sizes(job: Job) -> dict[tuple[str, str], int]:
    return {
        (split, f"shards/{name}"): info["size"]
        for split in job.splits
        for name, info in storage.listing(f"{job.folder(split)}/shards").items()
    }


def has_shard(receipt: Receipt, sizes: dict[tuple[str, str], int]) -> bool:
    return receipt.shard is None or sizes.get((receipt.split, receipt.shard.path)) == receipt.shard.bytes


def resume(job: Job, units: list[Unit]) -> tuple[list[Unit], list[Receipt]]:
    """The units that still have work, and the receipts of the blocks that are finished in every split."""
    keys = {unit.key for unit in units}
    folders = [f"{job.folder(split)}/receipts" for split in job.splits]
    paths = [f"{f}/{name}" for f in folders for name in storage.listing(f) if name.partition("-")[0] in keys]
    if not paths:
        return units, []
    sizes = shard_sizes(job)
    found: dict[str, dict[int, list[Receipt]]] = defaultdict(lambda: defaultdict(list))
    for receipt in _load(paths):
        if has_shard(receipt, sizes):
            found[receipt.unit][receipt.block].append(receipt)
    to_do, finished = [], []
    for unit in units:
        blocks = {number: group for number, group in found[unit.key].items() if len(group) == len(job.splits)}
        finished += [receipt for group in blocks.values() for receipt in group]
        if not is_whole([group[0] for _, group in sorted(blocks.items())]):
            to_do.append(replace(unit, finished_blocks=frozenset(blocks)))
    return to_do, finished


def is_whole(receipts: list[Receipt]) -> bool:
    """Whether these, in order and from one split, are all the blocks of a unit."""
    return bool(receipts) and receipts[-1].is_last and receipts[-1].block == len(receipts) - 1


def _load(paths: list[str]) -> Iterable[Receipt]:
    def load(path: str) -> Receipt | None:
        try:
            return Receipt.decode(storage.read(path))
        except (FileNotFoundError, ValueError, KeyError, TypeError):  # as good as none: the block is redone
            return None

    with ThreadPoolExecutor(32) as pool:
        return list(filter(None, pool.map(load, paths)))

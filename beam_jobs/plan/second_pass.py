"""Between the two passes of deduplication: what the first has found, and the units that the second must read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec
import numpy as np

from beam_jobs.block import Unit
from beam_jobs.curation.dedup.blocks import BlockSignatures, all_blocks
from beam_jobs.curation.dedup.buckets import KEYS_IN_A_PARTITION, PAIR
from beam_jobs.curation.dedup.choice import Chooser
from beam_jobs.curation.dedup.signatures import DuplicateRule
from beam_jobs.job import MAIN, Job
from beam_jobs.output.receipts import FinishedBlocks
from beam_jobs.plan.other_datasets import other_blocks
from beam_jobs.plan.work import UnitsToCommit
from shard_format import DataError
from shard_format.arithmetic import ceil_div
from shard_format.io.stored_json import digest
from shard_format.snapshot import Snapshot
from shard_format.tables import attachments
from shard_format.tables.attachments import Attachment, Kind, attachments_of_kind, load_array


@dataclass(frozen=True)
class FirstPass:
    """A finished first pass."""

    units: list[tuple[Unit, list[Attachment]]]
    blocks: list[BlockSignatures]

    @classmethod
    def load(cls, job: Job, planned: UnitsToCommit) -> "FirstPass":
        units = []
        for unit, finished in FinishedBlocks({MAIN: job.root}).of(planned):
            receipts = finished.whole(MAIN)
            if receipts is None:
                raise DataError(f"The signatures of {unit.pieces[0].path} are missing. Run the same command again.")
            units.append((unit, [each for receipt in receipts for each in receipt.attachments]))
        new = (each for _, found in units for each in attachments_of_kind(found, Kind.SIGNATURES))
        base = Snapshot.open(job.root, planned.base) if planned.base else None
        return cls(units, all_blocks(other_blocks(job), base, new, job.replaced))

    def partitions(self, rule: DuplicateRule) -> int:
        """How many ways to split the keys, so that a worker holds few at once. The result does not depend on it."""
        keys = sum(block.signatures.entries for block in self.blocks) * rule.keys_for_each
        return max(1, ceil_div(keys, KEYS_IN_A_PARTITION))

    def second_pass(self, job: Job, pairs: Mapping[int, Attachment]) -> Iterator[tuple[str, Unit]]:
        """Yields each unit's key, and the unit with its verdicts. `pairs` are the checked ones, by block.

        The new key hashes the verdicts, so no block that was written under other ones is ever reused.
        """
        rule = DuplicateRule.of(job)
        chooser = Chooser(self.blocks, rule)
        new_blocks = (block for block in self.blocks if block.is_new)
        for unit, found in self.units:
            duplicates = []
            for _ in attachments_of_kind(found, Kind.SIGNATURES):
                block = next(new_blocks)
                own_pairs = load_array(job.root, pairs[block.number]) if block.number in pairs else np.empty(0, PAIR)
                if drops := chooser.duplicates(block, block.load(job.root, rule), own_pairs):
                    number = block.signatures.block
                    duplicates.append(attachments.save(job.root, unit.key, number, Kind.VERDICTS, drops))
            first_pass = (*found, *duplicates)
            key = digest([unit.key, [each.path for each in first_pass]])
            yield unit.key, msgspec.structs.replace(unit, key=key, first_pass=first_pass)

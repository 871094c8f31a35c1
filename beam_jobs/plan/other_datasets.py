"""--dedup-against: other datasets' records come before a run's own, as signatures that nothing can drop.

A dataset gives its stored signatures, if it has any, and each block's essences. Those *bar* any new record
with the text of one of its documents, or with the opening question of a chat that it holds out.

Only shards with no stored essences are decoded: those of 0.2, and those made from token ids. The other datasets' keys
join this one's index, so that an append does not shuffle them again.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from beam_jobs.curation.dedup.blocks import BlockSignatures
from beam_jobs.curation.dedup.signatures import DuplicateRule
from beam_jobs.hashes import UNKNOWN
from beam_jobs.job import Job
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import Dedup
from beam_jobs.snapshots.search.essences import essences_of, is_of_0_2
from beam_jobs.snapshots.search.lookup import Lookup, StoredBlock
from shard_format import DatasetError, UsageError
from shard_format.arithmetic import Array
from shard_format.io import storage
from shard_format.io.stored_json import digest
from shard_format.rows.places import Place, packed, places_in
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Attachment, Elsewhere, Kind, load_array
from shard_format.tables.drop_lists import InputRecord
from shard_format.tally import Count, Group, Tally


def open_others(recipe: BaseRecipe, remarks: Tally) -> list[Snapshot]:
    """Returns the newest snapshot of each, or raises `UsageError` for one that cannot be compared."""
    others = []
    for path in recipe.dedup_against:
        try:
            other = Snapshot.open(path)
        except DatasetError as error:
            raise UsageError(f"--dedup-against: {error}") from None
        if other.main_root == storage.locate(recipe.output):
            raise UsageError(
                f"--dedup-against {path} is the output itself. Use --dedup, which compares new records with it."
            )
        layout, mode = other.manifest.layout, other.manifest.row_setting("dedup")
        if layout.row_kind.holds_documents != recipe.task.row_kind.holds_documents:
            raise UsageError(
                f"--dedup-against {path}: its task is {layout.task}, and this job's is {recipe.task}. Documents can "
                "be compared only with documents, and chats only with chats. Leave this dataset out."
            )
        if not layout.row_kind.holds_documents and not mode and any(map(is_of_0_2, Lookup(other).blocks())):
            raise UsageError(
                f"--dedup-against {path}: an earlier release made it without --dedup, so it has no hashes to compare. "
                "Prepare it again."
            )
        has_same_answers = layout.row_kind.answers == recipe.task.row_kind.answers
        are_near = mode == Dedup.NEAR and recipe.dedup is not Dedup.EXACT and has_same_answers
        records = sum(split.manifest.counts[Count.RECORDS_KEPT] for split in other.splits())
        remarks.add(Group.OTHER_DATASET, f"{other.root} ({'near' if are_near else 'only exact'} copies)", records)
        others.append(other)
    return others


def with_implied_dedup(recipe: BaseRecipe, others: list[Snapshot], existing: Snapshot | None) -> BaseRecipe:
    """Without --dedup, a job deduplicates as its dataset does, or else as closely as any of the others was."""
    if recipe.dedup or not others:
        return recipe
    if existing and not existing.manifest.row_setting("dedup"):
        raise UsageError(f"{existing.root} was made without --dedup, so --dedup-against needs another --output.")
    modes = [each.manifest.row_setting("dedup") for each in ([existing] if existing else others)]
    return recipe.model_copy(update={"dedup": Dedup.NEAR if Dedup.NEAR in modes else Dedup.EXACT})


def other_blocks(job: Job) -> Iterator["OtherSignatures"]:
    for root, (_, snapshot) in job.other_datasets.items():
        for block in Lookup(_opened(root, snapshot)).blocks():
            is_held_out = block.split is not block.main
            where = (root, snapshot, is_held_out, block.first_line, block.number)
            stored = [] if is_held_out or block.signatures is None else [block.signatures]
            if block.shards:
                to_decode = Attachment(Kind.HASHES, block.number, "", 0, block.split.shard(block.shards[0]).rows)
                stored.append(next(iter(block.attached(Kind.HASHES)), to_decode))
            drops = [each.path for own in block.in_each_split() for each in own.attached(Kind.DROPS)]
            unit = digest([root, is_held_out, block.unit, block.number, drops])
            yield from (OtherSignatures(attachment, unit, where=where) for attachment in stored)


class OtherSignatures(BlockSignatures, frozen=True, kw_only=True):
    """It has only the records that the dataset has kept. Its `unit` hashes what has been dropped and removed there."""

    where: tuple[str, int, bool, int, int]  # a snapshot, whether in its holdout, a unit's first line and a block

    @property
    def name(self) -> str:
        """It has none, as no purge of this dataset concerns it."""
        return ""

    def load(self, root: str, rule: DuplicateRule) -> Array:
        if self.signatures.kind == Kind.HASHES:
            return _from_hashes(self._block, rule)
        signatures = rule.widened(load_array(self._block.main.root, self.signatures))
        gone = {drop.place for block in self._block.in_each_split() for drop in block.drops()}
        kept: Array = signatures[np.array([place not in gone for place in places_in(signatures)], bool)]
        kept["essence"] = UNKNOWN
        return kept

    def rows_to_compare(self, root: str, signatures: Array) -> Array:
        return np.arange(len(signatures))

    def elsewhere(self, place: Place, similarity: float) -> Elsewhere:
        block = self._block
        source = InputRecord.at(block.split, block.first_line, place, _ids(self).get(place)).source
        return Elsewhere(block.main.root, *source, similarity)

    @property
    def _block(self) -> StoredBlock:
        root, snapshot, is_in_holdout, first_line, number = self.where
        main = _opened(root, snapshot)
        return StoredBlock(main, main.splits()[is_in_holdout], first_line, number)


def _from_hashes(block: StoredBlock, rule: DuplicateRule) -> Array:
    """Exact hashes stand in for signatures that the dataset lacks, or that are of records which it only holds out."""
    essences = essences_of(block)
    signatures = rule.blank(len(essences))
    if not essences:
        return signatures
    signatures["piece"], signatures["record"] = packed(essences).T
    if block.main.manifest.layout.row_kind.holds_documents or block.split.manifest.split:
        signatures["barred"] = list(essences.values())
    elif block.signatures is None and block.hashes:
        exact = block.load_hashes(block.hashes).at(essences)
        signatures["hash"][:, 0] = [exact[place] for place in essences]
    return signatures


@lru_cache(maxsize=64)
def _ids(other: OtherSignatures) -> dict[Place, str | int]:
    return {place: its_id for block in other._block.in_each_split() for place, its_id in block.ids().items()}


@lru_cache(maxsize=16)
def _opened(root: str, snapshot: int) -> Snapshot:
    return Snapshot.open(root, snapshot)

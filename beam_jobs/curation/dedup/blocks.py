"""The blocks whose signatures one run compares: other datasets', its dataset's, and its own in the plan's order."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from beam_jobs.curation.dedup.signatures import DuplicateRule, first_copies
from shard_format.arithmetic import Array
from shard_format.reasons import Drop
from shard_format.rows.places import Place, places_in
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Attachment, Elsewhere, Kind, attachments_of_kind, load_array, load_drops

_Numbers = TypeVar("_Numbers", int, Array)
ROW_BITS = 32  # a record's number is its block's number and then its row, so an earlier record has a lower one


@dataclass(frozen=True)
class BlockSignatures:
    number: int
    signatures: Attachment
    is_new: bool
    drops: tuple[Attachment, ...] = ()  # of an old block's block
    replaced_pieces: frozenset[int] = frozenset()  # by an earlier run, or by this one

    def load(self, root: str, rule: DuplicateRule) -> Array:
        return rule.widened(load_array(root, self.signatures))

    def elsewhere(self, place: Place, similarity: float) -> Elsewhere | None:
        """Returns where a record is, if that is in another dataset."""
        return None

    def rows_to_compare(self, root: str, signatures: Array) -> Array:
        """Returns a new block's first copies, whose fate the others share, or an old one's kept rows.

        A record that was removed on request counts as kept, so that its duplicates stay out whenever they come.
        """
        if self.is_new:
            return np.unique(first_copies(signatures))
        dropped = {drop.place for drop in load_drops(root, self.drops) if drop.reason != Drop.REMOVED}
        are_kept = [place not in dropped and place.piece not in self.replaced_pieces for place in places_in(signatures)]
        return np.flatnonzero(are_kept)


def all_blocks(
    others: Iterable[BlockSignatures],
    base: Snapshot | None,
    new: Iterable[Attachment],
    replaced: Container[tuple[str, str]],
) -> list[BlockSignatures]:
    blocks = list(others)
    stored_units = base.units() if base else ()
    for _, lines in stored_units:
        pieces = frozenset(n for n, line in enumerate(lines) if line.is_replaced or line.piece.key in replaced)
        for signatures in attachments_of_kind(lines[0].attachments, Kind.SIGNATURES):
            drops = tuple(attachments_of_kind(lines[0].attachments, Kind.DROPS, signatures.block))
            blocks.append(BlockSignatures(len(blocks), signatures, False, drops, pieces))
    return blocks + [BlockSignatures(number, signatures, True) for number, signatures in enumerate(new, len(blocks))]


def block_of(numbers: _Numbers) -> _Numbers:
    return numbers >> ROW_BITS


def row_of(numbers: _Numbers) -> _Numbers:
    return numbers & ((1 << ROW_BITS) - 1)

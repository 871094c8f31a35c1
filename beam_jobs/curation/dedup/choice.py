"""The five rounds that decide: a record is dropped if it has a checked pair with an earlier one that is kept.

A *root* is a record that has no such pair with any earlier one, so it is surely kept, as every old one is. Each block
drops its roots' duplicates by itself, which are nearly all. The other records that have pairs are *undecided*. If A is
like B and B like C, but A is not like C, then B goes and C stays: so those must be taken in order, with their like.
They are divided into groups by the earliest record that is near them, and `groups.py` decides each group.

Exact connected groups would need a number of shuffles that depends on the data, which a Beam graph cannot have, or one
step that sees every pair. So a record's group follows from the earliest record within two buckets of it, and there is a
group for each 4 million new records. One with over 2 million is sliced by their exact hashes. Exact copies always share
a group. Near ones that do not both stay, so an error only ever keeps a record. To drop all but one of a connected group
would be simpler, but would lose records that are unlike the one that stays.
"""

from collections.abc import Iterator

import numpy as np

from beam_jobs.curation.characters import mixed
from beam_jobs.curation.dedup import groups
from beam_jobs.curation.dedup.blocks import block_of, row_of
from beam_jobs.curation.dedup.buckets import PAIR, PAIRED, distinct, is_among, keys_by_partition
from beam_jobs.curation.dedup.comparison import Comparison
from beam_jobs.curation.dedup.routing import Inbox, Mail
from beam_jobs.curation.dedup.signatures import first_copies
from shard_format.arithmetic import Array, ceil_div, starts_a_run
from shard_format.reasons import Drop
from shard_format.rows.places import Place, places_in
from shard_format.tables import attachments
from shard_format.tables.attachments import DroppedRecord, Kind, Match

_NEIGHBOUR_BITS = 12  # labels that differ in no higher bit share a group, as a page's versions often follow each other
_MOST_IN_A_GROUP = 1 << 21
_BYTES_AT_ONCE = 1 << 24

_NO_ROOT = np.dtype([("number", "<i8"), ("label", "<i8")])
VERDICTS = np.dtype([("block", "<u4"), ("path", "S72"), ("bytes", "<u8"), ("entries", "<u8")])


def tell(_: Comparison, block: int, inbox: Inbox) -> Iterator[Mail]:
    """Tells the blocks that have duplicates of a block's records which of those are no roots."""
    pairs = inbox.take(PAIR)
    own = _no_roots(pairs)
    yield Mail(pairs, block)
    for paired in inbox.in_parts(PAIRED, _BYTES_AT_ONCE):  # a popular record is paired with every block
        paired = distinct(paired[is_among(paired["number"], own["number"])], "number", "block")
        yield Mail(own[own["number"].searchsorted(paired["number"])], paired["block"])


def settle(comparison: Comparison, block: int, inbox: Inbox) -> Iterator[Mail]:
    """Matches the roots' duplicates, and saves the undecided records for their groups."""
    pairs = distinct(inbox.take(PAIR), "later", "earlier")
    no_roots = distinct(np.concatenate([_no_roots(pairs), inbox.take(_NO_ROOT)]), "number")
    matches = distinct(pairs[~is_among(pairs["earlier"], no_roots["number"])], "later")
    yield Mail(matches, block)
    pairs = pairs[~is_among(pairs["later"], matches["later"])]
    if len(pairs):
        # Only a bucket's first record counts, as that is the same for all exact copies, and these must stay together.
        theirs = no_roots["label"][no_roots["number"].searchsorted(pairs["earlier"])]
        labels = np.minimum(pairs["label"], np.where(pairs["is_first"], theirs, pairs["label"]))
        _, starts, counts = np.unique(pairs["later"], return_index=True, return_counts=True)
        labels = np.repeat(np.minimum.reduceat(labels, starts), counts).astype(np.uint64)
        numbers = mixed(labels >> np.uint64(_NEIGHBOUR_BITS)) % np.uint64(comparison.groups)
        shares = groups.save_shares(comparison, block, pairs, numbers)
        yield Mail(shares, comparison.first_new + shares["group"])


def divide(comparison: Comparison, block: int, inbox: Inbox) -> Iterator[Mail]:
    """Each group is handled in the name of a new block. A huge one, such as one site's pages, goes to several."""
    yield Mail(inbox.take(PAIR), block)
    shares = inbox.take(groups.SHARE).copy()
    shares["slices"] = slices = ceil_div(int(shares["records"].sum()), _MOST_IN_A_GROUP)
    for number in range(slices):
        shares["slice"] = number
        place = (block - comparison.first_new + number * comparison.groups) % len(comparison.new_blocks)
        yield Mail(shares, comparison.first_new + place)


def choose(comparison: Comparison, block: int, inbox: Inbox) -> Iterator[Mail]:
    yield Mail(inbox.take(PAIR), block)
    shares = distinct(inbox.take(groups.SHARE), "group", "slice", "block")
    for own in np.split(shares, np.flatnonzero(starts_a_run(shares["group"], shares["slice"])))[1:]:
        for matches in groups.decide(comparison, own):
            yield Mail(matches, block_of(matches["later"]))


def conclude(comparison: Comparison, block: int, inbox: Inbox) -> Iterator[Mail]:
    """Saves a new block's drops, and sends the keys of any block's kept records to the index."""
    signatures, stored, matches = comparison.signatures(block), comparison.blocks[block], inbox.take(PAIR)
    if block >= comparison.first_new and (drops := _drops(comparison, block, signatures, matches)):
        saved = attachments.save(comparison.root, stored.signatures.unit, stored.signatures.block, Kind.VERDICTS, drops)
        verdicts = np.array([(block, saved.path, saved.bytes, saved.entries)], VERDICTS)
        yield Mail(verdicts, block % (1 << comparison.tier_bits))
    kept = np.setdiff1d(stored.rows_to_compare(comparison.root, signatures), row_of(matches["later"]))
    signatures["essence"] = 0  # only a new record's is looked up
    yield keys_by_partition(comparison, block, signatures, kept, comparison.tier_bits)


def _no_roots(pairs: Array) -> Array:
    no_roots = np.empty(len(pairs), _NO_ROOT)
    no_roots["number"], no_roots["label"] = pairs["later"], pairs["label"]
    return distinct(no_roots, "number")


def _drops(comparison: Comparison, block: int, signatures: Array, matches: Array) -> list[DroppedRecord]:
    """An exact copy goes for the record that its first copy went for, or else for that first copy."""
    firsts, own = first_copies(signatures), comparison.blocks[block].signatures
    found = matches[["earlier", "piece", "record", "similarity", "is_exact"]].tolist()
    by_row = dict(zip(row_of(matches["later"]).tolist(), found, strict=True))
    rows = np.flatnonzero((firsts != np.arange(len(firsts))) | np.isin(firsts, list(by_row)))
    places, first_places, drops = places_in(signatures[rows]), places_in(signatures[firsts[rows]]), []
    for place, first, first_place in zip(places, firsts[rows].tolist(), first_places, strict=True):
        if first in by_row:
            drops.append(_drop(comparison, place, *by_row[first]))
        else:
            match = Match(own.unit, own.block, *first_place.packed, 1.0)
            drops.append(DroppedRecord(*place.packed, Drop.EXACT_DUPLICATE.value, match=match))
    return drops


def _drop(
    comparison: Comparison, place: Place, earlier: int, piece: int, record: int, similarity: float, is_exact: bool
) -> DroppedRecord:
    theirs, similarity = comparison.blocks[block_of(earlier)], round(similarity, 3)
    if elsewhere := theirs.elsewhere(Place.unpacked(piece, record), similarity):
        return DroppedRecord(*place.packed, Drop.IN_OTHER_DATASET.value, elsewhere=elsewhere)
    match = Match(theirs.signatures.unit, theirs.signatures.block, piece, record, similarity)
    reason = Drop.EXACT_DUPLICATE if is_exact else Drop.NEAR_DUPLICATE
    return DroppedRecord(*place.packed, reason.value, match=match)

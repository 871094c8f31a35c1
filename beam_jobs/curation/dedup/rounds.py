"""Deduplication as a fixed list of rounds. In each, a receiver works on its own mail, and writes to the next round's.

A *key* is a hash that similar records are likely to share, and the records that share one are a *bucket*.

    Round           One receiver for each           What it does
    scatter         block that is not in the index  Sends each bucket's first and last record to the key's partition
    link            partition of the keys           Searches the index, and tells each new block how its buckets began
    propose         new block                       Pairs each record with its buckets' first and previous ones
    check           block with mail, new or old     Compares the proposed signatures with its own, which never move
    tell, settle    new block                       Drops the duplicates of the records that are surely kept
    divide, choose  group                           Takes the undecided records in order
    conclude        block that is not in the index  Saves its verdicts, and sends its kept records' keys
    store           file of the index               Writes it

No receiver holds more than about a block's records or a partition's keys, however many there are.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from beam_jobs.curation.dedup import buckets, choice
from beam_jobs.curation.dedup.comparison import Comparison
from beam_jobs.curation.dedup.routing import Address, Inbox, Mail, Parcel, Relay, posted
from shard_format.arithmetic import Array
from shard_format.tables.attachments import Attachment, Kind

_CALL = np.dtype([("call", "u1")])


class Round(NamedTuple):
    work: Callable[[Comparison, int, Inbox], Iterable[Mail]]
    everyone: Callable[[Comparison], Array]  # the receivers that must work even if they have no mail, in order
    may_divide: bool = False  # whether a receiver's mail may go to several workers


def store(comparison: Comparison, partition: int, inbox: Inbox) -> Iterator[Mail]:
    """Writes one file of the index, and passes on where the verdicts are."""
    buckets.write_tier_file(comparison, partition, inbox)
    yield Mail(inbox.take(choice.VERDICTS), 0)


ROUNDS = (
    Round(buckets.scatter, lambda comparison: comparison.unindexed),
    Round(buckets.link, lambda comparison: np.arange(1 << comparison.bits)),
    Round(buckets.propose, lambda comparison: comparison.new_blocks),
    Round(buckets.check, lambda comparison: comparison.new_blocks, may_divide=True),
    Round(choice.tell, lambda comparison: comparison.new_blocks),
    Round(choice.settle, lambda comparison: comparison.new_blocks),
    Round(choice.divide, lambda comparison: comparison.new_blocks),
    Round(choice.choose, lambda comparison: comparison.new_blocks),
    Round(choice.conclude, lambda comparison: comparison.unindexed),
    Round(store, lambda comparison: np.arange(1 << comparison.tier_bits)),
)


def first_addresses(comparison: Comparison) -> list[Address]:
    return [(receiver, 0) for receiver in ROUNDS[0].everyone(comparison).tolist() if len(comparison.new_blocks)]


def play(
    number: int, comparison: Comparison, address: Address, parcels: Iterable[Parcel]
) -> Iterator[tuple[Relay, Parcel]]:
    """Does one receiver's work of a round. It also calls on its share of the next round's, which may have no mail."""
    (receiver, part), this = address, ROUNDS[number]
    following = ROUNDS[number + 1] if number + 1 < len(ROUNDS) else None
    may_divide = bool(following and following.may_divide)
    for mail in this.work(comparison, receiver, Inbox(parcels)):
        yield from posted(mail, receiver, comparison.width, may_divide=may_divide)
    everyone = this.everyone(comparison)
    place = int(everyone.searchsorted(receiver))
    if following and not part and receiver in everyone[place : place + 1]:
        called = following.everyone(comparison)[place :: len(everyone)]
        yield from posted(Mail(np.zeros(len(called), _CALL), called), receiver, comparison.width, may_divide=False)


def verdicts_in(comparison: Comparison, parcels: Iterable[Parcel]) -> dict[int, Attachment]:
    """Takes all that the last round has sent, and returns the drops of each block that has any."""
    return {
        block: Attachment(Kind.VERDICTS.value, comparison.blocks[block].signatures.block, path.decode(), size, entries)
        for block, path, size, entries in Inbox(parcels).take(choice.VERDICTS).tolist()
    }

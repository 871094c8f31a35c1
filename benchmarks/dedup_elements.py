"""The time and memory of deduplication's largest elements, each at the size that it has for ten billion documents."""

import random
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from beam_jobs.curation.dedup import choice, groups, key_index, rounds
from beam_jobs.curation.dedup import comparison as comparison_module
from beam_jobs.curation.dedup.blocks import BlockSignatures
from beam_jobs.curation.dedup.comparison import Comparison
from beam_jobs.curation.dedup.key_index import ENTRY, KeyIndex
from beam_jobs.curation.dedup.routing import Mail, posted, relayed
from beam_jobs.curation.dedup.signatures import DuplicateRule
from beam_jobs.document import Document, Text
from beam_jobs.settings.choices import Dedup
from benchmarks.deduplicating import random_words
from benchmarks.measuring import Result, fresh
from shard_format.io import stored_json
from shard_format.rows.places import Place
from shard_format.tables.attachments import Attachment, Kind, save
from tests.curation.helpers import edited, near_duplicates

RULE = DuplicateRule(Dedup.NEAR, 0.8, answers=0, has_other_datasets=False)
IN_A_BLOCK, BLOCKS, PLAYED_BLOCKS = 60_000, 166_667, 12
_MOST_SECONDS = 900

Cost = tuple[float, float]  # seconds and megabytes


def _cost(work: Callable[[], Iterable[Any]]) -> tuple[list[Any], Cost]:
    """Does it twice, as tracing slows it. The memory includes all that it gives, and not what it is given."""
    start = time.perf_counter()
    given = list(work())
    seconds = time.perf_counter() - start
    tracemalloc.start()
    list(work())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return given, (seconds, peak / 1e6)


def _row(work: str, cost: Cost, more: str = "") -> Result:
    return Result(work, "", cost[0], " s", f"{cost[1]:,.0f} MB{more}")


def _blocks(root: str) -> list[BlockSignatures]:
    """Three documents in ten are an earlier one with up to two words changed, which may itself be such a copy."""
    rng, texts, blocks = random.Random(0), list[str](), []
    for number in range(PLAYED_BLOCKS):
        for _ in range(IN_A_BLOCK):
            words = rng.choice(texts).split() if texts and rng.random() < 0.3 else random_words(rng, 150)
            for word in random_words(rng, rng.randrange(3)):
                words[rng.randrange(len(words))] = word
            texts.append(" ".join(words))
        documents = [Document(Place(0, n), {}, {}, example=Text(each)) for n, each in enumerate(texts[-IN_A_BLOCK:])]
        blocks.append(BlockSignatures(save(root, "0" * 16, number, Kind.SIGNATURES, RULE.sign(documents))))
    return blocks


def _played(root: str) -> Iterator[Result]:
    comparison = Comparison(root, RULE, _blocks(root), 0, KeyIndex([], []))
    inboxes: dict[Any, list[Any]] = {address: [] for address in rounds.first_addresses(comparison)}
    records, costs, size = PLAYED_BLOCKS * IN_A_BLOCK, defaultdict(list), 0
    for number, each in enumerate(rounds.ROUNDS):
        relays = defaultdict(list)
        for address, parcels in inboxes.items():
            sent, cost = _cost(partial(rounds.play, number, comparison, address, parcels))
            costs[each.work.__name__].append(cost)
            for relay, parcel in sent:
                relays[relay].append(parcel)
                size += len(parcel[1]) + 2 * len(parcel[2])
        if each.work.__name__ == "divide":
            shares = [rows for own in relays.values() for *_, rows in own if b"undecided" in rows]
        inboxes, may_divide = defaultdict(list), each is not rounds.ROUNDS[-1] and rounds.ROUNDS[number + 1].may_divide
        for relay, parcels in relays.items():
            for address, parcel in relayed(relay, parcels, may_divide=may_divide):
                inboxes[address].append(parcel)
    ((group, _), *_), dropped = sorted(costs.pop("choose"), reverse=True), rounds.verdicts_in(comparison, inboxes[0, 0])
    every = [cost for own in costs.values() for cost in own]
    seconds = sum(cost[0] for cost in every) + group
    more = f"; {seconds / records * 1e6:.0f} µs and {size / records:,.0f} shuffled bytes a document"
    more += f", of which {sum(each.entries for each in dropped.values()) / records:.0%} were dropped"
    yield _row("a block or a partition, in its costliest round", tuple(map(max, zip(*every, strict=True))), more)
    places = np.sort(np.frombuffer(b"".join(shares), groups.SHARE), order="block")
    undecided = sum(len(signatures) for _, signatures in groups.loaded(comparison, places))
    _, (group, memory) = _cost(lambda: map(len, groups.decide(comparison, places)))
    scaled = group * (1 << 22) / records
    more = f"; {undecided / records:.1%} are undecided, and each takes {group / undecided * 1e6:.0f} µs"
    yield _row("a group, scaled from 720,000 documents to 4,194,304", (scaled, memory), more)


def _divided(_: str) -> Iterator[Result]:
    """Families of pages that were edited again and again, in no order: the hardest case for groups."""
    rng, texts = random.Random(0), []
    for _ in range(500):
        family = [random_words(rng, 300)]
        for _ in range(min(2000, int(5 * rng.paretovariate(1)))):
            family.append(edited(rng, rng.choice(family), rng.choice([1, 1, 2, 4])))
        texts += map(" ".join, family)
    rng.shuffle(texts)
    whole = len(near_duplicates(texts, len(texts) // 100))
    with (
        mock.patch.object(comparison_module, "_RECORDS_FOR_A_GROUP", 1),
        mock.patch.object(choice, "_NEIGHBOUR_BITS", 0),
    ):
        divided = len(near_duplicates(texts, len(texts) // 100))
    detail = f"{divided:,} against {whole:,} of {len(texts):,} pages, which were edited again and again"
    yield Result("dropped in 100 groups", "in one", 100 * divided / whole, "%", detail)


def _at_full_size(root: str) -> Iterator[Result]:
    name = "records/{0:016x}-00000-{0:016x}.signatures.zst".format
    old = [BlockSignatures(Attachment("signatures", 0, name(n), 0, IN_A_BLOCK), f"{n:016x}") for n in range(BLOCKS)]
    first = Comparison(root, RULE, old, 0, KeyIndex([], []))
    keys = IN_A_BLOCK * RULE.keys_for_each // first.width
    rng, parcels = np.random.default_rng(0), []
    for _ in range(BLOCKS // first.width):
        partitions = rng.integers((1 << first.bits) // first.width, size=keys) * first.width
        parcels += [
            parcel for _, parcel in posted(Mail(np.zeros(keys, ENTRY), partitions), 0, first.width, may_divide=False)
        ]
    _, cost = _cost(partial(relayed, (0, 0), parcels, may_divide=False))
    yield _row("a relay of keys", cost, f"; the grid is {first.width} wide, for {1 << first.bits:,} partitions")

    tier = first.tier(old, 0)
    key_index.write_tier(root, first.id, tier)
    for file in range(1 << tier.bits):
        open(f"{root}/keys/{first.id}-{file:06d}.keys", "w").close()

    def next_night() -> Iterator[Comparison]:
        index = KeyIndex.open(root, RULE, old, 10**7)
        blocks = stored_json.decode(stored_json.encode(old + old[:167]), list[BlockSignatures])
        night = Comparison(root, RULE, blocks, BLOCKS, index)
        assert night.id != first.id and len(night.unindexed) == 167
        yield night

    (night,), cost = _cost(next_night)
    yield _row("listing those blocks and their index for an append, and loading that", cost)

    files = 1 << tier.bits - night.bits
    in_a_file = BLOCKS * IN_A_BLOCK * RULE.keys_for_each >> tier.bits
    for file in range(files):
        own = np.sort(rng.integers(1 << 64 - tier.bits, size=in_a_file, dtype=np.uint64)) + (file << 64 - tier.bits)
        key_index.write_partition(root, first.id, file, own, np.zeros(in_a_file, np.int64))
    entries = np.zeros(10**7 * RULE.keys_for_each >> night.bits, ENTRY)
    entries["key"], entries["number"] = rng.integers(1 << 64 - night.bits, size=len(entries)), BLOCKS << 32
    mail = [parcel for _, parcel in posted(Mail(entries, 0), 0, 1, may_divide=False)]
    _, cost = _cost(partial(rounds.play, 1, night, (0, 0), mail))
    more = f"; one of {1 << night.bits:,}, which reads {files * in_a_file * 16 / 1e6:,.0f} MB"
    yield _row("a partition of an append of 10,000,000", cost, more)


def dedup_elements() -> Iterator[Result]:
    for measure in (_played, _divided, _at_full_size):
        yield from measure(str(fresh("elements")))
    fresh("elements")

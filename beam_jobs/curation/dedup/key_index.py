"""The stored keys of a dataset's kept records, which an append searches where they lie.

Each run that compares records writes a *tier*: their keys in order, in a file for each range of keys. It takes in the
earlier tiers that are at most twice as large. So there are few, and a key is written again only for a much larger tier.

The index is a cache of what the signatures say, so no snapshot names it. A tier lists its blocks, each with its
version. The entries of a block that has changed since, or was never committed, are passed over. A block that no tier
has goes into the next one. That one rule serves an earlier release's dataset, an undo, a replacement, a purge, a lost
file and another dataset.
"""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import xxhash

from beam_jobs.curation.dedup.blocks import BlockSignatures, block_of, number_of, row_of
from beam_jobs.curation.dedup.signatures import DuplicateRule
from shard_format.arithmetic import Array, by_group, ceil_div, joined_ranges
from shard_format.errors import UnreadableError
from shard_format.io import storage, stored_json

FOLDER = "keys"
FILE = re.compile(r"(?P<tier>[0-9a-f]{16})(-\d+\.keys|\.json)")
KEYS_VERSION = 1  # raise it when `DuplicateRule.keys` changes, and the next append makes each index anew
KEYS_IN_A_PARTITION = 1 << 20
_CHECKSUM_BYTES = 8
_FILES_AT_ONCE = 16

ENTRY = np.dtype([("key", "<u8"), ("number", "<i8")])


class _Unusable(UnreadableError):
    """A file of the index is missing or damaged."""


class Tier(msgspec.Struct, frozen=True):
    """What is written once all its files are."""

    version: int
    rule: DuplicateRule
    base: int  # the snapshot that its run adds to
    bits: int  # the high bits of a key that choose its file
    records: int
    blocks: list[tuple[str, str]]  # each one's name and version. An entry counts its block among these.
    replaces: list[str]  # the tiers that its run's commit deletes


class TierInUse(msgspec.Struct, frozen=True):
    id: str
    bits: int
    numbers: list[int]  # that the run has for the tier's blocks, or -1
    is_merged: bool  # into the run's own

    def entries(self, root: str, partition: int, bits: int) -> Iterator[Array]:
        """Yields the live entries of a partition of `bits` bits."""
        for file in self._files_of(partition, bits):
            keys, numbers = _read_or_discard(root, self.id, file)
            own = _inside(keys, partition, bits)
            yield self._live(keys[own], numbers[own])

    def entries_with(self, root: str, partition: int, bits: int, wanted: Array) -> Iterator[Array]:
        """Yields the live entries that have some of a partition's keys, which are given in order."""
        for file in self._files_of(partition, bits):
            if len(own := wanted[_inside(wanted, file, self.bits)]):
                keys, numbers = _read_or_discard(root, self.id, file)
                starts = keys.searchsorted(own)
                counts = keys.searchsorted(own, side="right") - starts
                found = joined_ranges(starts, counts)
                yield self._live(keys[found], numbers[found])

    def _files_of(self, partition: int, bits: int) -> range:
        return range(partition << self.bits >> bits, ceil_div(partition + 1 << self.bits, 1 << bits))

    def _live(self, keys: Array, numbers: Array) -> Array:
        blocks, which = np.unique(block_of(numbers), return_inverse=True)
        ours = np.array([self.numbers[block] for block in blocks.tolist()], np.int64)[which]
        return as_entries(keys, number_of(ours, row_of(numbers)))[ours >= 0]


class KeyIndex(msgspec.Struct, frozen=True):
    """The tiers as one run finds them."""

    tiers: list[TierInUse]
    unused: list[str]

    @classmethod
    def open(cls, root: str, rule: DuplicateRule, old: Sequence[BlockSignatures], new_records: int) -> "KeyIndex":
        """Takes the run's old blocks, in the order of their numbers."""
        stored = _stored_tiers(root, _files_by_tier(root))
        left = {block.version: number for number, block in enumerate(old)}
        usable = {name: tier for name, tier in stored.items() if tier and tier.rule == as_stored(rule)}

        def live_records(name: str) -> int:
            return sum(old[left[version]].signatures.entries for _, version in usable[name].blocks if version in left)

        found = []
        for name in sorted(usable, key=lambda name: (-live_records(name), usable[name].records, name)):
            if records := live_records(name):
                found.append((records, name, [left.pop(version, -1) for _, version in usable[name].blocks]))
        size, tiers = new_records + sum(old[number].signatures.entries for number in left.values()), []
        for records, name, numbers in sorted(found):
            is_merged = records <= 2 * size or records < usable[name].records / 2
            size += records if is_merged else 0
            tiers.append(TierInUse(name, usable[name].bits, numbers, is_merged))
        return cls(tiers, sorted(stored.keys() - {tier.id for tier in tiers}))

    @property
    def replaced(self) -> list[str]:
        return [*self.unused, *(tier.id for tier in self.tiers if tier.is_merged)]


def as_stored(rule: DuplicateRule) -> DuplicateRule:
    """An append may add --dedup-against, which changes no key of the records that are there."""
    return replace(rule, has_other_datasets=False)


def as_entries(keys: Array, numbers: Array) -> Array:
    entries = np.empty(len(keys), ENTRY)
    entries["key"], entries["number"] = keys, numbers
    return entries


def bits_for(keys: int) -> int:
    """Returns how many high bits divide that many keys into partitions."""
    return (max(0, keys - 1) // KEYS_IN_A_PARTITION).bit_length()


def partition_of(keys: Array, bits: int) -> Array:
    return (keys >> np.uint64(32) >> np.uint64(32 - bits)).astype(np.uint32)


def write_partition(root: str, tier: str, file: int, keys: Array, numbers: Array) -> None:
    """Takes entries in order. A file has all the keys, then all the numbers, and then their checksum."""
    content = keys.tobytes() + numbers.tobytes()
    storage.write(_path(root, tier, file), content + xxhash.xxh3_64_digest(content))


def write_tier(root: str, name: str, tier: Tier) -> None:
    storage.write(_path(root, name), stored_json.encode(tier))


def obsolete_files(root: str, base: int, *, has_been_purged: bool) -> list[str]:
    """Returns what the commit of a run that began on a snapshot deletes: the tiers that its own replaces.

    After a purge that is its own tier, which may have taken in keys before they were erased.
    """
    files = _files_by_tier(root)
    tiers = {name: tier for name, tier in _stored_tiers(root, files).items() if tier and tier.base == base}
    of_failed_runs = {name for tier in tiers.values() for name in tier.replaces}
    replaced = {each for name in tiers.keys() - of_failed_runs for each in tiers[name].replaces}
    return _paths(root, files, tiers if has_been_purged else replaced)


def finished_files(root: str) -> list[str]:
    files = _files_by_tier(root)
    return _paths(root, files, (name for name in files if f"{name}.json" in files[name]))


def erase(root: str, signatures: Mapping[str, Sequence[Array]], committed: Container[str]) -> list[str]:
    """Takes some records' keys out of the tiers. Their blocks, given by their names, must be getting new versions.

    Returns the files of the tiers that must go whole, as they have blocks of which nothing is known.
    """
    files, unknown = _files_by_tier(root), []
    for name, tier in _stored_tiers(root, files).items():
        if tier is None or any(block and block not in committed for block, _ in tier.blocks):
            unknown.append(name)
            continue
        gone = [as_entries(np.empty(0), np.empty(0))]
        for block, (block_name, _) in enumerate(tier.blocks):
            for some in signatures.get(block_name, ()):
                keys = tier.rule.keys(tier.rule.widened(some)).ravel()
                gone.append(as_entries(keys, np.full(len(keys), block)))
        entries = np.concatenate(gone)
        by_file = {file: entries[own] for file, own in by_group(partition_of(entries["key"], tier.bits))}
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            list(pool.map(partial(_erase_in, root, name), by_file, by_file.values()))
    return _paths(root, files, unknown)


def _erase_in(root: str, tier: str, file: int, keys_and_blocks: Array) -> None:
    with suppress(_Unusable):  # then the file is gone
        keys, numbers = _read_or_discard(root, tier, file)
        goes, gone = np.isin(keys, keys_and_blocks["key"]), set(keys_and_blocks.tolist())
        goes[goes] = [each in gone for each in zip(keys[goes].tolist(), block_of(numbers[goes]).tolist(), strict=True)]
        write_partition(root, tier, file, keys[~goes], numbers[~goes])


def _paths(root: str, files: Mapping[str, list[str]], tiers: Iterable[str]) -> list[str]:
    return [f"{root}/{FOLDER}/{file}" for name in tiers for file in files.get(name, ())]


def _read_or_discard(root: str, tier: str, file: int) -> tuple[Array, Array]:
    """A damaged file is deleted, which puts its tier out of use."""
    path = _path(root, tier, file)
    with suppress(FileNotFoundError):
        content = memoryview(storage.read(path))
        if xxhash.xxh3_64_digest(content[:-_CHECKSUM_BYTES]) == content[-_CHECKSUM_BYTES:]:
            keys, numbers = np.frombuffer(content[:-_CHECKSUM_BYTES], "<u8").reshape(2, -1)
            return keys, numbers.view("<i8")
    storage.remove(path)
    raise _Unusable(
        f"{path} has been replaced by another run, or is damaged. It is only a cache, so no data was lost: run the "
        "same command again."
    )


def _stored_tiers(root: str, files: Mapping[str, list[str]]) -> dict[str, Tier | None]:
    """Returns each tier that was finished. It is None if it lacks a file now, or is not of this version."""
    tiers: dict[str, Tier | None] = {}
    for name, own in files.items():
        if f"{name}.json" in own:
            tiers[name] = None
            with suppress(FileNotFoundError, ValueError):
                tier = stored_json.decode(storage.read(_path(root, name)), Tier)
                if tier.version == KEYS_VERSION and len(own) == 1 + (1 << tier.bits):
                    tiers[name] = tier
    return tiers


def _files_by_tier(root: str) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {}
    for match in filter(None, map(FILE.fullmatch, storage.sizes(f"{root}/{FOLDER}"))):
        files.setdefault(match["tier"], []).append(match[0])
    return files


def _path(root: str, tier: str, file: int | None = None) -> str:
    return f"{root}/{FOLDER}/{tier}.json" if file is None else f"{root}/{FOLDER}/{tier}-{file:06d}.keys"


def _inside(keys: Array, partition: int, bits: int) -> slice:
    """Returns those of some sorted keys that are in a partition."""
    low, high = np.uint64(partition << 64 - bits), np.uint64((partition + 1 << 64 - bits) - 1)
    return slice(keys.searchsorted(low), keys.searchsorted(high, side="right"))

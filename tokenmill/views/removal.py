"""What a removal did, and the near copies that it leaves to the user."""

from collections.abc import Iterable, Iterator
from itertools import chain

from beam_jobs.maintain.near_copies import NearCopy, holders_of, matches_of
from beam_jobs.settings.choices import Dedup
from beam_jobs.snapshots.removal.remove import Removal
from beam_jobs.snapshots.search.history import first_versions
from beam_jobs.snapshots.search.lookup import Key, Located, Lookup, StoredBlock
from beam_jobs.snapshots.search.record_tokens import images_among
from shard_format.snapshot import Snapshot
from tokenmill.terminal import counted, in_bytes
from tokenmill.views.drops import record_name
from tokenmill.views.summary import records_kept

_SHOWN = 20
_BYTES_SEARCHED_AT_ONCE = 32 << 20  # of shards, which take about half a second


def removal_lines(done: Removal, snapshot: Snapshot) -> Iterator[str]:
    takedown = done.takedown
    yield from _first_few(f"{_name(each)}: {_fate(each, done)}" for each in takedown.named)
    yield from _first_few(f"{_name(each, snapshot)}: erased, as another version" for each in takedown.versions)
    yield from _first_few(f"{_name(each, snapshot)}: removed, as an exact copy" for each in takedown.copies)
    yield from _first_few(f"{_name(each)}: stays out, as its {each.reason}" for each in takedown.duplicates)
    yield from _first_few(
        f"{record_name(*record.source)}: its copies could not be searched for, as {cause}. `find --text` finds them."
        for record, cause in takedown.evidence.failures
    )
    if count := records_kept(done.before) - records_kept(done.after):
        then = "To pass that on to a run under way, call move_to_snapshot()"
        if done.after.layout.is_a_corpus:
            then = "To pass that on to a dataset, run `prepare --append --replace-changed`"
        yield f"Snapshot {done.after.snapshot} has {counted(count, 'record')} fewer. {then}."
    if done.erased is None:
        yield "Older snapshots still hold the text. --purge erases it."
    else:
        yield f"Rewrote {counted(done.erased.snapshots, 'snapshot')}, and deleted {counted(done.erased.files, 'file')}."
        if lost := done.erased.lost_shards:
            yield f"Older snapshots lack {counted(lost, 'shard')} that may have held it. No repair will restore those."


def near_copy_lines(done: Removal, snapshot: Snapshot) -> Iterator[str]:
    """A large dataset is read only for a purge, and not if deduplication has already compared its records."""
    removed = [*done.tokens.values(), *done.takedown.evidence.tokens]
    size = sum(split.manifest.bytes for split in snapshot.splits())
    is_small = size <= _BYTES_SEARCHED_AT_ONCE
    if is_small or done.erased:  # a chat with images is known by those, and not by its words
        yield from _lines_on_images({image for each in removed for image in images_among(each)}, snapshot)
    found: Iterable[NearCopy] = matches_of(done.takedown.named, snapshot)
    holders = holders_of([each for each in removed if not images_among(each)], _searched(snapshot, done))
    if is_small:
        found = chain(found, holders)
    elif done.after.row_setting("dedup") != Dedup.NEAR:
        if done.erased:
            yield f"The purge is complete. Reading {in_bytes(size)} of shards for near copies; Ctrl-C skips that."
            found = chain(found, holders)
        else:
            yield "Near copies were not searched for, as that reads every shard. --purge searches for them."
    first_found: dict[Key, NearCopy] = {}
    for each in found:
        first_found.setdefault(each.record.key, each)
    nearest = sorted(first_found.values(), key=lambda each: -each.share)
    yield from _first_few(
        f"{_name(record, snapshot)}: a near copy, with about {share:.0%} of the text, which stays"
        for record, share in nearest
    )
    if nearest:
        is_old = not all(record.is_present_in(snapshot) for record, _ in nearest)
        yield f"To remove a near copy too, give its --id or --record{', and its --snapshot' if is_old else ''}."


def _lines_on_images(images: set[str], snapshot: Snapshot) -> Iterator[str]:
    if sharing := list(Lookup(snapshot).by_images(images)):
        yield from _first_few(f"{_name(record)}: has one of its images too, and stays" for record in sharing)
        yield "To remove every record that has an image, give its file as --image."


def _searched(newest: Snapshot, done: Removal) -> Iterator[StoredBlock]:
    """After a purge, the versions of files that only older snapshots have come too."""
    yield from Lookup(newest).blocks()
    if done.erased:
        whole = {lines[0].unit for _, lines in newest.units() if not any(line.is_replaced for line in lines)}
        yield from (block for each in first_versions(newest.root) for block in each.blocks() if block.unit not in whole)


def _fate(record: Located, done: Removal) -> str:
    if record.reason:
        return f"was already left out ({record.reason})"
    return "removed" if done.erased or record.key in done.tokens else "is only in older snapshots"


def _name(record: Located, newest: Snapshot | None = None) -> str:
    """Given the newest snapshot, also says which older one has the record."""
    name = record_name(*record.source) + (" (held out)" if record.is_held_out else "")
    is_old = newest and not record.is_present_in(newest)
    return f"{name}, in snapshot {record.block.main.manifest.snapshot}" if is_old else name


def _first_few(lines: Iterable[str]) -> list[str]:
    every = list(lines)
    return every[:_SHOWN] + ([f"and {len(every) - _SHOWN:,} more"] if len(every) > _SHOWN else [])

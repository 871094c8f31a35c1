"""What a removal did, and the near copies that it leaves to the user."""

from collections.abc import Iterable, Iterator
from itertools import chain

from beam_jobs.maintain.near_copies import NearCopy, holders_of, matches_of
from beam_jobs.recipe_choices import Dedup
from beam_jobs.snapshots.lookup import Located
from beam_jobs.snapshots.remove import Removal
from shard_format.snapshot import Snapshot
from tokenmill.drops_view import record_name
from tokenmill.summary import records_kept
from tokenmill.terminal import counted

_SHOWN = 20
_BYTES_SEARCHED_AT_ONCE = 32 << 20  # of shards, which take about half a second


def removal_lines(done: Removal) -> Iterator[str]:
    takedown = done.takedown
    named = (
        f"{_name(each)}: {f'was out already ({each.reason})' if each.reason else 'removed'}" for each in takedown.named
    )
    yield from _first_few(named)
    yield from _first_few(f"{_name(each)}: removed, as an exact copy" for each in takedown.copies)
    yield from _first_few(f"{_name(each)}: its {each.reason}, which stays out" for each in takedown.duplicates)
    if count := records_kept(done.before) - records_kept(done.after):
        yield f"Snapshot {done.after.snapshot} has {counted(count, 'record')} fewer. Runs need move_to_snapshot()."
    if done.erased is None:
        yield "Older snapshots still hold the text. --purge erases it."
    else:
        yield f"Rewrote {counted(done.erased.snapshots, 'snapshot')}, and deleted {counted(done.erased.files, 'file')}."


def near_copy_lines(done: Removal, root: str) -> Iterator[str]:
    """A large dataset is read only for a purge, and not if deduplication has already compared its records."""
    snapshot = Snapshot(root, done.after)
    found: Iterable[NearCopy] = matches_of(done.takedown.named, snapshot)
    size = sum(split.manifest.bytes for split in snapshot.splits())
    if size <= _BYTES_SEARCHED_AT_ONCE:
        found = chain(found, holders_of(done.tokens, snapshot))
    elif done.after.row_setting("dedup") != Dedup.NEAR and not done.erased:
        yield "Near copies were not searched for, as that reads every shard. --purge does."
    elif done.after.row_setting("dedup") != Dedup.NEAR:
        yield f"The purge is complete. Reading {size / 1e9:,.1f} GB of shards for near copies; Ctrl-C skips that."
        found = chain(found, holders_of(done.tokens, snapshot))
    nearest = sorted({each.record.key: each for each in found}.values(), key=lambda each: -each.share)
    yield from _first_few(
        f"{_name(record)}: a near copy, with about {share:.0%} of the text, which stays" for record, share in nearest
    )
    if nearest:
        yield "To remove a near copy too, give its --id or --record."


def _name(record: Located) -> str:
    return record_name(*record.source) + (" (held out)" if record.is_held_out else "")


def _first_few(lines: Iterable[str]) -> list[str]:
    every = list(lines)
    return every[:_SHOWN] + ([f"and {len(every) - _SHOWN:,} more"] if len(every) > _SHOWN else [])

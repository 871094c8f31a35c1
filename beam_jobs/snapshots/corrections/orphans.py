"""An *orphan* is a duplicate that was dropped for a record of a file that has since been replaced. It must come back.

The run that replaces the file reads the orphans again, in units of their own, and deduplicates them with its new
records. Its commit then closes their old entries, so that each record is counted once.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cache

import msgspec

from beam_jobs.block import Unit
from beam_jobs.snapshots.removal.removals import Removals
from beam_jobs.snapshots.search.lookup import Located, Lookup, StoredBlock, texts_of
from beam_jobs.snapshots.tables import with_tables
from shard_format.manifest import Manifest
from shard_format.reasons import Drop, StageName
from shard_format.rows.places import Place
from shard_format.snapshot import Snapshot
from shard_format.tables import attachments
from shard_format.tables.attachments import Attachment, Kind, attachments_of_kind, load_drops, load_places
from shard_format.tables.drop_lists import DropLists
from shard_format.tables.inputs import InputEntry
from shard_format.tally import Count, Tally

Files = Container[tuple[str, str]]  # each by its path and version


@dataclass(frozen=True)
class Orphans:
    records: list[Located]
    kept_out: Removals  # the replaced files' own duplicates of records that were removed on request

    @classmethod
    def of(cls, base: Snapshot | None, replaced: Files) -> "Orphans":
        """Finds those of the files that a run is about to replace, and those that earlier runs have left."""
        if base is None or not base.manifest.row_setting("dedup") or (not replaced and base.manifest.orphans == ()):
            return cls([], Removals())

        def is_gone(line: InputEntry) -> bool:
            return line.is_replaced or line.piece.key in replaced

        @cache
        def removed_from(first_line: int, block: int) -> set[Place]:
            blocks = StoredBlock(base, base, first_line, block).in_each_split()
            return {drop.place for each in blocks for drop in each.drops() if drop.reason == Drop.REMOVED}

        lists, orphans, followers = DropLists(base), [], []
        lookup = Lookup(base, None if replaced else base.manifest.orphans)
        for each in lookup.duplicates_of(_with_losses(base, replaced)):
            if match := each.drop and each.drop.match:
                first, own = lists.first_line_of(match.unit), each.record.line
                if match.place in removed_from(first, match.block):
                    followers += [each] if is_gone(own) and not own.is_replaced else []
                elif is_gone(base.inputs[first + match.place.piece]) and not is_gone(own):
                    orphans.append(each)
        texts = texts_of(followers)
        erased = (each for each in followers if each.reason == Drop.NEAR_DUPLICATE and each.key not in texts)
        known = Removals.of(base).records  # only a purge of format 2 has left nothing but their ids
        unknown = (each for each in erased if (each.block.unit, *each.place.packed) not in known)
        ids = frozenset(each.record.id_in_file for each in unknown if each.id is not None)
        return cls(orphans, Removals(texts=frozenset(texts.values()), ids_in_files=ids))

    @property
    def units(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.block.unit for each in self.records))


def _with_losses(base: Snapshot, replaced: Files) -> set[str]:
    """Returns the first pass's keys of the units that have lost records, or are about to."""
    keys = set()
    for first, lines in base.units():
        in_both_splits = [line for split in base.splits() for line in split.inputs[first : first + len(lines)]]
        if any(line.piece.key in replaced or StageName.REMOVED in dict(line.dropped) for line in in_both_splits):
            keys |= {each.unit for each in attachments_of_kind(lines[0].attachments, Kind.SIGNATURES)}
    return keys


def without_revived(base: Snapshot, units: Iterable[Unit]) -> Manifest:
    """Returns the manifest with the orphans that these units have read again no longer counted or shown."""
    revived: dict[int, set[Place]] = defaultdict(set)  # by their old unit's first line
    for revival in (unit.revival for unit in units if unit.revival):
        for place in load_places(base.root, [revival.places]):
            revived[revival.first_line].add(msgspec.structs.replace(place, piece=revival.pieces[place.piece]))
    if not revived:
        return base.manifest
    lines, tally = list(base.inputs), base.manifest.counts
    for first, places in revived.items():
        attached = tuple(_closed(base.root, each, places, tally) for each in lines[first].attachments)
        lines[first] = msgspec.structs.replace(lines[first], attachments=attached)
        for piece, count in Counter(place.piece for place in places).items():
            dropped = Counter(dict(lines[first + piece].dropped)) - Counter({StageName.DUPLICATE.value: count})
            lines[first + piece] = msgspec.structs.replace(lines[first + piece], dropped=tuple(sorted(dropped.items())))
    return with_tables(base, base.index, lines, tally)


def _closed(root: str, attachment: Attachment, places: set[Place], tally: Tally) -> Attachment:
    """The entries stay, as they say which of a block's signatures and records are not in its shard."""
    drops = load_drops(root, [attachment]) if attachment.kind == Kind.DROPS else []
    if not any(drop.place in places for drop in drops):
        return attachment
    for number, drop in enumerate(drops):
        if drop.place in places:
            tally.drop(drop.reason, -1)
            tally[Count.RECORDS_READ] -= 1
            drops[number] = msgspec.structs.replace(drop, reason=Drop.READ_AGAIN.value, match=None)
    entries = [drop.without_text() for drop in drops]
    return attachments.save(root, attachment.unit, attachment.block, Kind.DROPS, entries)

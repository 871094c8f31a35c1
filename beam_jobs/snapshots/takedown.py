"""All that goes with the records that a user names: their exact copies, and the duplicates dropped for them."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from beam_jobs.snapshots.lookup import Key, Located, Lookup, StoredBlock, by_block, texts_of
from beam_jobs.snapshots.record_tokens import Content, content_of, tokens_by_record
from beam_jobs.snapshots.removals import Removals
from shard_format.attachments import Place
from shard_format.drop_lists import InputRecord
from shard_format.snapshot import Snapshot

# Returns the hashes of records that the dataset has none of, as far as their input files can still be read.
Reread = Callable[[Snapshot, list[InputRecord]], Removals]


@dataclass(frozen=True)
class Takedown:
    named: list[Located]
    copies: list[Located]  # the same text, kept under another id or in another place
    duplicates: list[Located]  # they were dropped for one of those, and must not come back in its place
    removals: Removals

    @property
    def going(self) -> list[Located]:
        return [*self.named, *self.copies]


def takedown_of(
    named: list[Located], ids: Iterable[str], searched: Sequence[Lookup], lineages: Sequence[Snapshot], reread: Reread
) -> Takedown:
    """`searched` is where rows are looked through, and `lineages`, the newest first, where the lists of drops are."""
    keys = _keys_of(named, searched, reread)
    known = {record.key for record in named}
    is_all_hashed = not keys.contents or len(texts_of(named)) == len(named)
    copies = [
        each for lookup in searched for each in lookup.copies(keys, always_by_tokens=not is_all_hashed, but=known)
    ]
    going = [*named, *copies]
    duplicates = [each for each in distinct(_dropped_for(going, lineages)) if each.key not in known]
    waiting = [each for each in duplicates if not each.record.line.is_replaced]
    out = [*going, *waiting]
    removals = Removals(
        ids=frozenset(ids),
        texts=frozenset(texts_of([*copies, *waiting]).values()),
        ids_in_files=ids_in_files(out, lineages[0]),
        records=frozenset((record.block.unit, *record.place) for record in out),
    )
    return Takedown(named, copies, duplicates, removals | keys)


def distinct(records: Iterable[Located]) -> list[Located]:
    first_of: dict[object, Located] = {}
    for record in records:
        first_of.setdefault(record.key, record)
    return list(first_of.values())


def ids_in_files(records: list[Located], base: Snapshot) -> frozenset[tuple[str, str]]:
    """Leaves out an id that a record which stays in that file has too, such as a removed one's corrected version."""
    going = {record.key for record in records}
    found = {(record.record.line.piece.path, str(record.id)) for record in records if record.id is not None}
    return frozenset(found - kept_ids_in_files(found, base, going))


def kept_ids_in_files(
    wanted: Collection[tuple[str, str]], base: Snapshot, going: Container[Key]
) -> set[tuple[str, str]]:
    paths, ids = {path for path, _ in wanted}, {its_id for _, its_id in wanted}
    same_ids = Lookup(base, {line.unit for line in base.inputs if line.piece.path in paths}).by_ids(ids)
    return {(each.record.line.piece.path, str(each.id)) for each in same_ids if not each.drop and each.key not in going}


def _keys_of(named: list[Located], searched: Sequence[Lookup], reread: Reread) -> Removals:
    """Returns what the records' copies can be known by. Tokens stand in wherever either side has no hash."""
    texts = texts_of(named)
    blocks = [block for lookup in searched for block in lookup.blocks()]
    has_old_shards = any(not block.hashes and block.split.shards_of(block.first_line, block.number) for block in blocks)
    doubtful = [record for record in named if has_old_shards or record.key not in texts]
    contents = dict(_contents(doubtful, blocks))
    keys = Removals(contents=frozenset(contents.values()), texts=frozenset(texts.values()))
    for block, records in by_block(record for record in doubtful if record.key not in contents).items():
        keys |= reread(block.main, [record.record for record in records])
    return keys


def _contents(records: list[Located], blocks: list[StoredBlock]) -> Iterator[tuple[Key, Content]]:
    places = {(block.unit, block.number): set[Place]() for block in by_block(records)}
    for record in records:
        places[record.block.unit, record.block.number].add(record.place)
    for block in blocks:
        if (block.unit, block.number) in places and (chunks := block.chunks()):
            for place, parts in tokens_by_record(chunks, places[block.unit, block.number]):
                yield (block.unit, place), content_of(parts, block.split.manifest.layout)


def _dropped_for(records: list[Located], lineages: Sequence[Snapshot]) -> Iterator[Located]:
    """A duplicate names its match by the unit's key in the first pass."""
    matches = {(signed.unit, record.place) for record in records if (signed := record.block.signatures)}
    for snapshot in lineages:
        for each in Lookup(snapshot).duplicates_of({unit for unit, _ in matches}):
            if each.drop and each.drop.match and (each.drop.match.unit, each.drop.match.place) in matches:
                yield each

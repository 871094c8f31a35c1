"""All that goes with the records that a user names: their copies, their other versions and their duplicates.

Exact copies are found by 8 bytes of hash for each record, as reading the shards would make a removal grow with the
dataset. A record that never reached the tokenizer has no hash, and is read from its file instead. No formatter or stage
is run for that, so its copies are the records that were the same before those, but for their ids and the scores and
labels that --where tests.

A dropped duplicate stays out for good. Near duplicates that come later are dropped by the removed record's signature,
until a purge erases that.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field

from beam_jobs.snapshots.removal.removals import Removals
from beam_jobs.snapshots.search.lookup import Key, Located, Lookup, StoredBlock, by_block, present_pieces, texts_of
from beam_jobs.snapshots.search.record_tokens import content_of, text_key_in
from shard_format.arithmetic import Array
from shard_format.reasons import Drop
from shard_format.snapshot import Snapshot
from shard_format.tables.drop_lists import InputRecord


@dataclass(frozen=True)
class Evidence:
    """What the input files still tell of records that the dataset has no hash of."""

    keys: Removals = Removals()
    tokens: list[list[Array]] = field(default_factory=list)
    failures: list[tuple[InputRecord, str]] = field(default_factory=list)  # each with its cause

    def __or__(self, other: "Evidence") -> "Evidence":
        return Evidence(self.keys | other.keys, self.tokens + other.tokens, self.failures + other.failures)


Reread = Callable[[Snapshot, list[InputRecord]], Evidence]


@dataclass(frozen=True)
class Takedown:
    named: list[Located]
    removals: Removals
    versions: Sequence[Located] = ()  # of the named ones, in other versions of their files
    copies: Sequence[Located] = ()  # the same text, kept under another id or in another place
    duplicates: Sequence[Located] = ()  # they were dropped for one of those, and must not come back in its place
    evidence: Evidence = Evidence()

    @property
    def going(self) -> list[tuple[str, int, int, int]]:
        """Each one's unit, block, piece and record."""
        records = (*self.named, *self.versions, *self.copies)
        return [(each.block.unit, each.block.number, *each.place.packed) for each in records]


def takedown_of(
    named: list[Located],
    versions: list[Located],
    ids: Iterable[str],
    searched: Sequence[Lookup],
    lineages: Sequence[Snapshot],
    reread: Reread,
) -> Takedown:
    """`searched` is where rows are looked through, and `lineages`, the newest first, where the lists of drops are."""
    base = lineages[0]
    versions = _no_longer_trained(versions, searched, base)
    own = [*named, *versions]
    evidence = _keys_of(named, searched, reread)
    keys = evidence.keys | _keys_of(versions, searched, lambda *_: Evidence()).keys
    known = {record.key for record in own}
    lacks_hashes = bool(keys.contents) and len(texts_of(own)) != len(own)
    copies = [each for lookup in searched for each in lookup.copies(keys, always_by_tokens=lacks_hashes, but=known)]
    duplicates = [each for each in distinct(dropped_for([*own, *copies], lineages)) if each.key not in known]
    waiting = [each for each in duplicates if not each.record.line.is_replaced]
    near = by_block(each for each in waiting if each.reason == Drop.NEAR_DUPLICATE)
    near_tokens = (reread(block.main, [each.record for each in records]).tokens for block, records in near.items())
    out = [*own, *copies, *waiting]
    named_ids = {each.record.id_in_file for each in named if each.id is not None}
    removals = Removals(
        ids=frozenset(ids),
        texts=frozenset(texts_of([*copies, *waiting]).values()),
        text_keys=frozenset(text_key_in(base, parts) for tokens in near_tokens for parts in tokens),
        ids_in_files=unused_ids(named_ids, base, {record.key for record in out}),
        records=frozenset((record.block.unit, *record.place.packed) for record in out),
    )
    return Takedown(named, removals | keys, versions, copies, duplicates, evidence)


def _no_longer_trained(versions: list[Located], searched: Sequence[Lookup], base: Snapshot) -> list[Located]:
    """Leaves out those whose text a record of the newest snapshot has, as after a correction of ids."""
    if not versions:
        return []
    layout, blocks = base.manifest.layout, (block for lookup in searched for block in lookup.blocks())
    texts, contents = texts_of(versions), {key: content_of(parts, layout) for key, parts in tokens_of(versions, blocks)}
    keys = Removals(texts=frozenset(texts.values()), contents=frozenset(contents.values()))
    kept = list(Lookup(base).copies(keys, always_by_tokens=not contents.keys() <= texts.keys()))
    in_use = {*texts_of(kept).values(), *(content_of(parts, layout) for _, parts in tokens_of(kept, by_block(kept)))}
    return [each for each in versions if texts.get(each.key) not in in_use and contents.get(each.key) not in in_use]


def distinct(records: Iterable[Located]) -> list[Located]:
    first_of: dict[Key, Located] = {}
    for record in records:
        first_of.setdefault(record.key, record)
    return list(first_of.values())


def unused_ids(wanted: Set[tuple[str, str]], base: Snapshot, going: Container[Key] = ()) -> frozenset[tuple[str, str]]:
    """Leaves out each file and id that a record which stays has too, such as a removed one's corrected version."""
    scopes, ids = {scope for scope, _ in wanted}, {its_id for _, its_id in wanted}
    same_ids = Lookup(base, {line.unit for line in base.inputs if line.piece.id_scopes & scopes}).by_ids(ids)
    in_use = {each.record.id_in_file for each in same_ids if not each.drop and each.key not in going}
    return frozenset(wanted - in_use)


def _keys_of(named: list[Located], searched: Sequence[Lookup], reread: Reread) -> Evidence:
    """Returns what the records' copies can be known by. Tokens stand in wherever either side has no hash."""
    if not named:
        return Evidence()
    texts = texts_of(named)
    blocks = [block for lookup in searched for block in lookup.blocks()]
    has_old_shards = any(not block.hashes and block.shards for block in blocks)
    doubtful = [record for record in named if has_old_shards or record.key not in texts]
    contents = {key: content_of(parts, blocks[0].main.manifest.layout) for key, parts in tokens_of(doubtful, blocks)}
    evidence = Evidence(Removals(contents=frozenset(contents.values()), texts=frozenset(texts.values())))
    for block, records in by_block(record for record in doubtful if record.key not in contents).items():
        evidence |= reread(block.main, [record.record for record in records])
    return evidence


def tokens_of(records: list[Located], blocks: Iterable[StoredBlock]) -> Iterator[tuple[Key, list[Array]]]:
    """Yields those of the records that these blocks' shards have."""
    places = defaultdict(set)
    for record in records:
        places[record.block.unit, record.block.number].add(record.place)
    for block in blocks:
        if wanted := places.get((block.unit, block.number)):
            yield from (((block.unit, place), parts) for place, parts in block.records(wanted))


def dropped_for(records: list[Located], lineages: Sequence[Snapshot]) -> Iterator[Located]:
    """A duplicate names its match by the unit's key in the first pass."""
    matches = {(signed.unit, record.place) for record in records if (signed := record.block.signatures)}
    for snapshot in lineages:
        for each in Lookup(snapshot).duplicates_of({unit for unit, _ in matches}):
            if each.drop and each.drop.match and (each.drop.match.unit, each.drop.match.place) in matches:
                yield each


def other_versions(named: list[Located], base: Snapshot, searched: Sequence[Lookup]) -> Iterator[Located]:
    """They have its text, whatever the case and spacing, or else its id and a text that the file no longer has."""
    scopes = {each.id_scope for each in named}
    lines = [line for lookup in searched for line in lookup.snapshot.inputs if line.piece.id_scopes & scopes]
    if all((line.unit, line.piece.key) in present_pieces(base) for line in lines):
        return
    units = {line.unit for line in lines}
    blocks = [block for lookup in searched for block in lookup.blocks() if block.unit in units]
    texts = {text_key_in(base, parts) for _, parts in tokens_of(named, blocks)}
    ids = {(each.id_scope, each.id) for each in named if each.id is not None}
    going, staying, found = {each.key for each in named}, set(), []
    for block in blocks:
        own_ids = block.ids()
        for place, parts in block.records():
            record = Located(block, place, own_ids.get(place))
            if record.id_scope in scopes and record.key not in going:
                text = text_key_in(block.main, parts)
                if record.is_present_in(base):
                    staying.add(text)
                elif text in texts or (record.id_scope, record.id) in ids:
                    found.append((record, text))
    yield from (record for record, text in found if text not in staying)

"""Finds a dataset's records by their ids, their places in the input files, their hashes, their tokens or a phrase."""

import json
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from beam_jobs.hashes import Hashes
from beam_jobs.output.shard_files import read_rows
from beam_jobs.snapshots.removal.removals import Removals
from beam_jobs.snapshots.search.record_tokens import decoded, shard_contents, text_key_in, tokens_by_record
from shard_format.arithmetic import Array, bounds_of
from shard_format.io import storage
from shard_format.reasons import Drop, StageName
from shard_format.rows.codec import decode_segments
from shard_format.rows.places import Place, places_in
from shard_format.rows.segments import Chunks
from shard_format.snapshot import Snapshot
from shard_format.tables import attachments
from shard_format.tables.attachments import Attachment, DroppedRecord, Kind, RecordId, attachments_of_kind
from shard_format.tables.drop_lists import InputRecord, SourceRecord
from shard_format.tables.inputs import ORIGIN_BITS

_FIELDS = ["length", "piece", "record", "offset"]
_FILES_AT_ONCE = 8

Key = tuple[str, Place]  # a unit's key and a place, by which a record is known in every snapshot
BlockName = tuple[str, str, int]  # a split, a unit's key and a number, likewise


class StoredBlock(NamedTuple):
    """One split's share of a block."""

    main: Snapshot
    split: Snapshot
    first_line: int  # of its unit, in the inputs table
    number: int

    @classmethod
    def of_shard(cls, main: Snapshot, split: Snapshot, shard: int) -> "StoredBlock":
        return cls(main, split, int(split.index["first_piece"][shard]), int(split.index["block"][shard]))

    @property
    def unit(self) -> str:
        return self.split.inputs[self.first_line].unit

    @property
    def signatures(self) -> Attachment | None:
        """The main split lists those of both."""
        return next(iter(self._replace(split=self.main).attached(Kind.SIGNATURES)), None)

    @property
    def hashes(self) -> Attachment | None:
        """Before format 3, only a block that was deduplicated has any."""
        return next(iter(self.attached(Kind.HASHES)), self.signatures)

    @property
    def name(self) -> BlockName:
        return self.split.manifest.split, self.unit, self.number

    @property
    def shards(self) -> list[int]:
        """One at most, but in a corpus with partitions."""
        return self.split.shards_of(self.first_line, self.number)

    def in_each_split(self) -> list["StoredBlock"]:
        return [self._replace(split=split) for split in self.main.splits()]

    def attached(self, kind: Kind) -> list[Attachment]:
        return attachments_of_kind(self.split.inputs[self.first_line].attachments, kind, self.number)

    def load_hashes(self, attachment: Attachment) -> Hashes:
        return Hashes.load((self.split if attachment.kind == Kind.HASHES else self.main).root, attachment)

    def ids(self) -> dict[Place, RecordId]:
        return attachments.load_ids(self.split.root, self.attached(Kind.IDS))

    def drops(self) -> list[DroppedRecord]:
        return attachments.load_drops(self.split.root, self.attached(Kind.DROPS))

    def chunks(self) -> Chunks | None:
        """Reads its shard, if it has one."""
        return shard_contents(self.split, *self.shards)[1] if self.shards else None

    def places(self) -> set[Place]:
        """Those of its kept records."""
        return set(places_in(chunks.segments)) if (chunks := self.chunks()) else set()

    def records(self, among: Container[Place] | None = None) -> Iterator[tuple[Place, list[Array]]]:
        """Reads its shard, and yields each kept record with its segments' tokens."""
        if chunks := self.chunks():
            yield from tokens_by_record(chunks, among)

    def text_keys(self, among: Container[Place] | None = None) -> dict[Place, int]:
        return {place: text_key_in(self.main, parts) for place, parts in self.records(among)}

    def kept(self, places: Collection[Place]) -> list["Located"]:
        """Returns those of these records that its shard has."""
        found = sorted(self.places().intersection(places)) if places else []
        ids = self.ids() if found else {}
        return [Located(self, place, ids.get(place)) for place in found]

    def listed(self) -> Iterator["Located"]:
        """Yields its dropped records, and its kept ones that have ids. A removed one is in both lists."""
        drops = {drop.place: drop for drop in self.drops()}
        yield from (Located(self, place, its_id) for place, its_id in self.ids().items() if place not in drops)
        dropped = (drop for drop in drops.values() if drop.reason != Drop.READ_AGAIN)
        yield from (Located(self, drop.place, drop.id, drop) for drop in dropped)


class Located(NamedTuple):
    """A record, kept or not, in one split."""

    block: StoredBlock
    place: Place
    id: RecordId | None
    drop: DroppedRecord | None = None  # if it was dropped or removed

    @property
    def reason(self) -> str | None:
        return self.drop.reason if self.drop else None

    @property
    def is_held_out(self) -> bool:
        return bool(self.block.split.manifest.split)

    @property
    def record(self) -> InputRecord:
        return InputRecord.at(self.block.split, self.block.first_line, self.place, self.id)

    @property
    def path(self) -> str:
        return self.record.line.piece.path

    @property
    def id_scope(self) -> str:
        return self.record.line.piece.id_scope(self.place.record)

    @property
    def source(self) -> SourceRecord:
        return self.record.source

    @property
    def key(self) -> Key:
        return self.block.unit, self.place

    def is_present_in(self, snapshot: Snapshot) -> bool:
        """Returns whether the snapshot has this version of its file, which has been neither replaced nor undone."""
        return (self.block.unit, self.record.line.piece.key) in present_pieces(snapshot)


class InRow(NamedTuple):
    row: int
    start: int
    length: int


@dataclass(frozen=True)
class Lookup:
    snapshot: Snapshot
    units: Container[str] | None = None  # if only some are searched
    but: Container[BlockName] = ()

    def blocks(self) -> Iterator[StoredBlock]:
        for split in self.snapshot.splits():
            for first, lines in split.units():
                if self.units is None or lines[0].unit in self.units:
                    numbers = {each.block for each in lines[0].attachments}
                    numbers.update(split.index["block"][split.shards_of(first)].tolist())
                    blocks = (StoredBlock(self.snapshot, split, first, number) for number in sorted(numbers))
                    yield from (block for block in blocks if block.name not in self.but)

    def by_ids(self, ids: Collection[str]) -> Iterator[Located]:
        """Reads every list of ids and of drops, but no shard."""
        if not ids:
            return
        for block in self.blocks():
            yield from (each for each in block.listed() if each.id is not None and str(each.id) in ids)

    def by_record(self, file: str, number: int) -> Iterator[Located]:
        """`number` counts from 1. It reads the lists and shards of only the units that could hold the record."""
        by_line = self._places_named(file, number)
        for block in self.blocks():
            if wanted := by_line[block.first_line]:
                dropped = (drop for drop in block.drops() if drop.reason != Drop.READ_AGAIN)
                yield from (Located(block, d.place, d.id, d) for d in dropped if d.place.in_file in wanted)
                yield from block.kept({each for each in block.places() if each.in_file in wanted})

    def rejected(self, file: str, number: int) -> Iterator[Located]:
        """Like `by_record`, for one that is in a rejects file."""
        for split in self.snapshot.splits():
            files = (storage.read(f"{split.root}/{name}") for name in split.manifest.rejects)
            for reject in (json.loads(line) for content in files for line in content.splitlines()):
                if (reject["file"], reject.get("line", reject.get("record"))) == (file, number):
                    for first, places in self._that_may_be_rejected(file, number).items():
                        block = StoredBlock(self.snapshot, split, first, 0)
                        drops = (DroppedRecord(*place.packed, f"rejected: {reject['cause']}") for place in places)
                        yield from (Located(block, drop.place, None, drop) for drop in drops)

    def removed(self) -> Iterator[Located]:
        """Yields the records that were removed on request, or that came again afterwards."""
        lines = (line for split in self.snapshot.splits() for line in split.inputs)
        units = {line.unit for line in lines if StageName.REMOVED in dict(line.dropped)}
        for block in Lookup(self.snapshot, units).blocks():
            drops = (drop for drop in block.drops() if drop.reason in (Drop.REMOVED, Drop.REMOVED_BEFORE))
            yield from (Located(block, drop.place, drop.id, drop) for drop in drops)

    def by_text(self, phrase: str) -> Iterator[Located]:
        """Decodes every shard. Letter case and the kind of white space do not matter."""
        model, has_more_bos = self.snapshot.model, self.snapshot.manifest.row_setting("bos_every_chunk")
        wanted = _plain(phrase)
        for block in self.blocks():
            texts = ((place, decoded(parts, model, bos_every_chunk=has_more_bos)) for place, parts in block.records())
            yield from block.kept([place for place, text in texts if wanted in _plain(text)])

    def by_images(self, digests: Collection[str]) -> Iterator[Located]:
        """Reads every shard, but no image."""
        wanted, layout = Removals(images=frozenset(digests)), self.snapshot.manifest.layout
        if not digests or not layout.images:
            return
        for block in self.blocks():
            if chunks := block.chunks():
                yield from block.kept(wanted.with_tokens(chunks, layout))

    def copies(self, removals: Removals, *, always_by_tokens: bool, but: Container[Key] = ()) -> Iterator[Located]:
        """Yields the kept records that have a removed text. Tokens are compared where a block has no hashes."""

        def by_hashes(block: StoredBlock) -> set[Place]:
            hashes = block.hashes if removals.texts else None
            return block.load_hashes(hashes).places_with(removals.texts) if hashes else set()

        blocks = list(self.blocks())
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            for block, places in zip(blocks, pool.map(by_hashes, blocks), strict=True):
                compares_tokens = removals.images or (removals.contents and (always_by_tokens or not block.hashes))
                if compares_tokens and (chunks := block.chunks()):
                    places |= removals.with_tokens(chunks, self.snapshot.manifest.layout)
                yield from block.kept([place for place in places if (block.unit, place) not in but])

    def matching(self, removals: Removals) -> Iterator[Located]:
        """Yields the kept records that an append would leave out. One may come twice."""
        yield from self.copies(removals, always_by_tokens=True)
        if not removals.ids and not removals.ids_in_files:
            return
        pieces = {first: [line.piece for line in lines] for first, lines in self.snapshot.units()}
        for block in self.blocks():
            ids = block.ids()
            yield from block.kept(removals.with_ids(ids) | removals.with_ids_in(pieces[block.first_line], ids))

    def duplicates_of(self, first_pass_units: Collection[str]) -> Iterator[Located]:
        """Yields the records that were dropped for one of these units'. Only the lists that name one are parsed."""
        if not first_pass_units:
            return
        for first, lines in self.snapshot.units():
            is_searched = self.units is None or lines[0].unit in self.units
            if is_searched and any(StageName.DUPLICATE in dict(line.dropped) for line in lines):
                for listed in attachments_of_kind(lines[0].attachments, Kind.DROPS):
                    content = attachments.load(self.snapshot.root, listed)
                    if len(first_pass_units) > 8 or any(unit.encode() in content for unit in first_pass_units):
                        block = StoredBlock(self.snapshot, self.snapshot, first, listed.block)
                        for drop in attachments.decode_drops(content):
                            if drop.match and drop.match.unit in first_pass_units and drop.reason != Drop.READ_AGAIN:
                                yield Located(block, drop.place, drop.id, drop)

    def _that_may_be_rejected(self, file: str, number: int) -> dict[int, set[Place]]:
        """Another file that has had the path may have rejected nothing. Lines from 0.2 do not say."""
        named, lines = self._places_named(file, number), self.snapshot.inputs
        counted = {first: {at for at in own if lines[first + at.piece].rejected} for first, own in named.items()}
        return counted if any(counted.values()) else named

    def _places_named(self, file: str, number: int) -> dict[int, set[Place]]:
        """Returns the place that a file's record would have in each unit, by its first line. It undoes `origin`."""
        starts: list[tuple[int, int, Place, tuple[str, str]]] = []
        for first, lines in self.snapshot.units():
            for piece, line in enumerate(lines):
                for origin, (path, start) in enumerate(line.first_sources):
                    if path == file and start < number and not line.is_replaced:
                        place = Place(piece, (origin << ORIGIN_BITS) + number - 1 - start)
                        starts.append((start, first, place, line.piece.key))
        last = {key: start for start, _, _, key in sorted(starts)}  # of a file's ranges, only the last can have it
        found = defaultdict(set)
        for start, first, place, key in starts:
            if start == last[key]:
                found[first].add(place)
        return found


@lru_cache(maxsize=1)
def present_pieces(snapshot: Snapshot) -> set[tuple[str, tuple[str, str]]]:
    """Returns each one's unit, and its file's path and version."""
    return {(line.unit, line.piece.key) for line in snapshot.inputs if not line.is_replaced}


def by_block(records: Iterable[Located]) -> dict[StoredBlock, list[Located]]:
    grouped = defaultdict(list)
    for record in records:
        grouped[record.block].append(record)
    return grouped


def texts_of(records: Iterable[Located]) -> dict[Key, int]:
    """Returns the hash of each record that has one. A duplicate's is in its signature."""
    found: dict[Key, int] = {}
    for block, own in by_block(records).items():
        places = {record.place for record in own}
        for attachment in dict.fromkeys([block.hashes, block.signatures]):
            if attachment and places:
                hashes = block.load_hashes(attachment).at(places)
                found |= {(block.unit, place): value for place, value in hashes.items()}
                places -= hashes.keys()
    return found


def rows_of(block: StoredBlock, place: Place) -> list[InRow]:
    """Returns where a kept record's segments are, in the order of its tokens."""
    split = block.split
    found = []
    for shard in block.shards:
        first_row = int(split.index["rows"][:shard].sum())
        for row, segments in enumerate(map(decode_segments, read_rows(split, shard)), first_row):
            starts = bounds_of(segments["length"]).tolist()
            for start, (length, piece, number, offset) in zip(starts, segments[_FIELDS].tolist(), strict=False):
                if (piece, number) == place.packed:
                    found.append((offset, InRow(row, start, length)))
    return [in_row for _, in_row in sorted(found)]


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())

"""Makes a snapshot's manifest again without some records. Every row keeps its number.

Only the shards, lists and parts of tables that hold such a record are written again, each under a new name.

A replaced file is edited out in the same way. The files that shared its shards are not redone, as a run would then read
them twice, and they may be gone. But packing depends on every record of a block, and can no longer be replayed. So the
edit stores an *arrangement*, which says which segment is in which row, and a repair goes by that.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from beam_jobs.corpus.partitions import Folders
from beam_jobs.output.shard_files import image_counts, write_rows
from beam_jobs.packing import cut, whole_documents
from beam_jobs.settings.choices import Packing
from beam_jobs.snapshots.search.record_tokens import shard_contents, tokens_by_record
from beam_jobs.snapshots.tables import with_tables
from shard_format import DataError
from shard_format.arithmetic import Array
from shard_format.images.files import images_in, read_image
from shard_format.manifest import Manifest
from shard_format.reasons import Drop, StageName
from shard_format.rows.codec import decode_chunks, segment_counts, without_segments
from shard_format.rows.layout import Layout
from shard_format.rows.payloads.images import IMAGES, StoredImage, digests_in
from shard_format.rows.places import Place, pieces_in, places_in
from shard_format.rows.segments import TOKENS, Chunks
from shard_format.snapshot import Snapshot
from shard_format.tables import attachments
from shard_format.tables.attachments import Attachment, DroppedRecord, Kind, attachments_of_kind, load_ids
from shard_format.tables.inputs import InputEntry
from shard_format.tables.shards import Shard, index_entry
from shard_format.tally import Count, Group, Tally

# A chat's examples have one record and offset, so their tokens' checksums tell them apart.
_KEY = [("piece", "<u4"), ("record", "<u8"), ("offset", "<u8"), ("length", "<u4"), ("crc32", "<u4")]


@dataclass
class Selection:
    """The records of one work unit that are to go."""

    places: set[Place] = field(default_factory=set)  # on request
    blocks: set[int] = field(default_factory=set)  # that hold those
    pieces: set[int] = field(default_factory=set)  # whole, as their files are replaced

    def __contains__(self, place: Any) -> bool:
        return place in self.places or place.piece in self.pieces


Choice = Mapping[str, Selection]  # by the unit's key
AttachmentEditor = Callable[[str, str, Attachment], Attachment]  # given a split's folder and a unit's key


class _EditedShard(NamedTuple):
    shard: Shard
    tokens_by_place: dict[Place, int]  # of the records that are gone
    change: Tally  # to the split's counts


class Editor:
    """It can edit several snapshots, and then writes what they share only once."""

    def __init__(
        self, choice: Choice, reason: Drop, edit_attachment: AttachmentEditor | None = None, lost: Iterable[str] = ()
    ) -> None:
        """The shards at the paths in `lost` are left as they are."""
        self._choice = choice
        self._reason = reason
        self._edit_attachment = edit_attachment
        self._shards: dict[str, _EditedShard | None] = dict.fromkeys(lost)
        self.removed_tokens: dict[tuple[str, Place], list[Array]] = {}  # of each record that went on request

    def edited(self, snapshot: Snapshot) -> Manifest:
        """Returns the manifest, which is the snapshot's own if nothing had to change."""
        main, *held_out = map(self._edited_split, snapshot.splits())
        return replace(main, holdout=held_out[0] if held_out else None)

    def _edited_split(self, split: Snapshot) -> Manifest:
        index = split.index.copy()
        lines = list(split.inputs)
        tally = split.manifest.counts
        for first, own_lines in split.units():
            edits, arrangements = defaultdict[int, dict[Place, int]](dict), []
            records = self._choice.get(own_lines[0].unit)
            if not records and not self._edit_attachment:
                continue
            for number in split.shards_of(first):
                block, path = int(split.index["block"][number]), split.shard_path(number)
                if not records or not (records.pieces or block in records.blocks):
                    continue
                arrangements += self._arrangement(split, number, own_lines)
                if path not in self._shards:
                    self._shards[path] = self._written_again(split, number, own_lines[0].unit)
                if edit := self._shards[path]:
                    edits[block] |= edit.tokens_by_place
                    index[number] = index_entry(edit.shard, first, block)
                    tally.update(edit.change)
            lines[first : first + len(own_lines)] = self._edited_lines(split.root, own_lines, edits, arrangements)
        return split.manifest if lines == split.inputs else with_tables(split, index, lines, tally)

    def _arrangement(self, split: Snapshot, number: int, lines: list[InputEntry]) -> list[Attachment]:
        """Saves a shard's arrangement when its unit first loses a file, if another file of the unit stays."""
        unit, block = lines[0].unit, int(split.index["block"][number])
        going = self._choice[unit].pieces
        stays = any(not line.is_replaced and piece not in going for piece, line in enumerate(lines))
        if not going or not stays or attachments_of_kind(lines[0].attachments, Kind.ARRANGEMENT, block):
            return []
        arrangement = arrangement_of(split.manifest.layout, shard_contents(split, number)[0])
        staying = arrangement[~np.isin(pieces_in(arrangement), list(going))]
        return [attachments.save(split.root, unit, block, Kind.ARRANGEMENT, staying)]

    def _written_again(self, split: Snapshot, number: int, unit: str) -> _EditedShard | None:
        layout, records = split.manifest.layout, self._choice[unit]
        rows, chunks = shard_contents(split, number)
        gone = np.flatnonzero([place in records for place in places_in(chunks.segments)])
        if len(gone) == 0:
            return None
        tokens_by_place = {}
        for place, parts in tokens_by_record(chunks.take(gone)):
            tokens_by_place[place] = sum(map(len, parts))
            if place in records.places:
                self.removed_tokens[unit, place] = parts.apart()
        shorter = list(rows)
        for row in set(np.repeat(np.arange(len(rows)), segment_counts(rows))[gone].tolist()):
            shorter[row] = without_segments(layout, rows[row], records)
        stored = {image.digest: image for image in images_in(layout, rows)} if layout.images else {}

        def old_image(image: StoredImage) -> bytes:
            return read_image(split.shard_path(number), stored[image.digest])

        shard = write_rows(split.root, split.shard(number).stem, shorter, layout, split.manifest.rules, old_image)
        change = _change_without(chunks.take(gone), len(tokens_by_place), layout, self._reason)
        change.update(image_counts(layout, shorter))
        change.subtract(image_counts(layout, rows))
        if folder := Folders(split.manifest).of(shard.stem):
            change[Group.PARTITION.key(folder)] -= len(tokens_by_place)
        return _EditedShard(shard, tokens_by_place, change)

    def _edited_lines(
        self, root: str, lines: list[InputEntry], edits: dict[int, dict[Place, int]], arrangements: list[Attachment]
    ) -> list[InputEntry]:
        unit, attached = lines[0].unit, lines[0].attachments
        if self._edit_attachment:
            attached = tuple(self._edit_attachment(root, unit, each) for each in attached)
        tokens_by_piece = defaultdict(list)
        for block, tokens_by_place in edits.items():
            ids, drops = load_ids(root, attachments_of_kind(lines[0].attachments, Kind.IDS, block)), []
            for place, tokens in sorted(tokens_by_place.items()):
                tokens_by_piece[place.piece].append(tokens)
                drops.append(DroppedRecord(*place.packed, self._reason.value, ids.get(place)))
            attached += (attachments.save(root, unit, block, Kind.DROPS, drops),)
        edited = [_without(line, tokens_by_piece[number]) for number, line in enumerate(lines)]
        for piece in self._choice.get(unit, Selection()).pieces:
            edited[piece] = msgspec.structs.replace(edited[piece], is_replaced=True)
        return [msgspec.structs.replace(edited[0], attachments=(*attached, *arrangements)), *edited[1:]]


def chosen_records(records: Iterable[tuple[str, int, int, int]]) -> Choice:
    """Chooses these records, each given by its unit, block, piece and record."""
    choice: dict[str, Selection] = defaultdict(Selection)
    for unit, block, piece, record in records:
        choice[unit].places.add(Place.unpacked(piece, record))
        choice[unit].blocks.add(block)
    return dict(choice)


def replaced_pieces(snapshot: Snapshot, files: Container[tuple[str, str]]) -> Choice:
    """Chooses all the records of these files, each given by its path and version."""
    choice = {}
    for _, lines in snapshot.units():
        if pieces := {piece for piece, line in enumerate(lines) if line.piece.key in files and not line.is_replaced}:
            choice[lines[0].unit] = Selection(pieces=pieces)
    return choice


def _change_without(chunks: Chunks, records: int, layout: Layout, reason: Drop) -> Tally:
    change, segments, tokens = Tally(), len(chunks.segments), int(chunks.segments["length"].astype(np.int64).sum())
    change.subtract({Count.RECORDS_KEPT: records, Count.SEGMENTS: segments, Count.TOKENS: tokens})
    change[Count.TOKENS_TRAINED] -= layout.row_kind.count_trained(chunks)
    change.drop(reason, records)
    change.update({Count.RECORDS_REMOVED: records, Count.SEGMENTS_REMOVED: segments, Count.TOKENS_REMOVED: tokens})
    return change


def _without(line: InputEntry, tokens_of_records: list[int]) -> InputEntry:
    if not tokens_of_records:
        return line
    dropped = Counter(dict(line.dropped)) + Counter({StageName.REMOVED.value: len(tokens_of_records)})
    return msgspec.structs.replace(
        line,
        records_kept=line.records_kept - len(tokens_of_records),
        tokens=line.tokens - sum(tokens_of_records),
        dropped=tuple(sorted(dropped.items())),
    )


def arrangement_of(layout: Layout, rows: Sequence[bytes]) -> Array:
    keys = _segment_keys(decode_chunks(layout, rows))
    row_numbers = np.repeat(np.arange(len(rows)), segment_counts(rows)).tolist()
    return np.array([(*key, row) for key, row in zip(keys, row_numbers, strict=True)], [*_KEY, ("row", "<u4")])


def arranged(chunks: Chunks, arrangement: Array, rows: int, packing: Packing) -> tuple[Chunks, Array]:
    """Returns what a packer does, but by an arrangement. Raises `DataError` if the chunks lack one of its segments."""
    try:
        if packing is Packing.CONCAT:
            documents = whole_documents(chunks)
            numbers = _numbers(places_in(documents.segments), places_in(arrangement))
            chunks = cut(documents, numbers, *(arrangement[name].astype(np.int64) for name in ("offset", "length")))
        else:
            chunks = chunks.take(_numbers(_segment_keys(chunks), [each[:-1] for each in arrangement.tolist()]))
    except LookupError:
        raise DataError("its sources now give other tokens") from None
    return chunks, np.searchsorted(arrangement["row"], np.arange(rows + 1))


def _numbers(keys: Sequence[object], wanted: Sequence[object]) -> Array:
    numbers = {key: number for number, key in enumerate(keys)}
    return np.array([numbers[key] for key in wanted], np.int64)


def _segment_keys(chunks: Chunks) -> list[tuple[int, ...]]:
    """Returns what an arrangement says of each segment, but for its row."""
    tokens = chunks.values[TOKENS].astype("<u4")
    described = chunks.segments[["piece", "record", "offset", "length"]].tolist()
    starts = chunks.starts.tolist()
    images = [zlib.crc32("".join(digests_in(part)).encode()) for part in chunks.parts.get(IMAGES, [b""] * len(starts))]
    segments = zip(described, starts, images, strict=True)
    return [(*each, zlib.crc32(tokens[at : at + each[-1]].data, own)) for each, at, own in segments]

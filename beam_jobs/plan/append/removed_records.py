"""Where a dataset's removed records are in the input files, so that they can be read again for another recipe."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from beam_jobs.plan.append.stored_sources import StoredSources
from beam_jobs.snapshots.removal.removals import Removals
from beam_jobs.snapshots.removal.takedown import distinct, dropped_for
from beam_jobs.snapshots.search.history import undone_snapshots
from beam_jobs.snapshots.search.lookup import Located, Lookup, StoredBlock
from beam_jobs.sources.formats import prepared
from shard_format import DataError, DatasetError
from shard_format.io import stored_json
from shard_format.rows.places import Place
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import RecordId
from shard_format.tables.drop_lists import InputRecord
from shard_format.tables.inputs import InputEntry, Piece


class _OfOnePiece(NamedTuple):
    line: InputEntry
    places: list[tuple[int, int, RecordId | None]]  # the rest of each `InputRecord`


def removed_records(dataset: Snapshot, removals: Removals) -> list[Located]:
    """Returns those that went on request, those that came again, and the duplicates that were dropped for them."""
    found = list(Lookup(dataset).removed())  # format 2 has no other trace of their places
    found += list(dropped_for(found, [dataset]))
    places = defaultdict(set)
    for unit, piece, record in removals.records:
        places[unit].add(Place.unpacked(piece, record))
    for snapshot in (dataset, *undone_snapshots(dataset.root)):
        listed = (each for block in Lookup(snapshot, places).blocks() for each in block.listed())
        found += (each for each in listed if each.place in places[each.block.unit])
        for first, lines in snapshot.units():  # a rejected one is in no list
            block = StoredBlock(snapshot, snapshot, first, 0)
            found += (Located(block, place, None) for place in sorted(places.get(lines[0].unit, ())))
    return distinct(found)


def encoded(records: Iterable[InputRecord]) -> frozenset[str]:
    """Returns them as `Removals.excluded_records` has them."""
    by_line = defaultdict(list)
    for line, *place in records:
        by_line[line].append(place)
    pieces = ((msgspec.structs.replace(line, attachments=()), places) for line, places in by_line.items())
    return frozenset(stored_json.encode(each).decode() for each in pieces)


def decoded(pieces: Iterable[str]) -> Iterator[InputRecord]:
    for each in sorted(pieces):
        line, places = stored_json.decode(each.encode(), _OfOnePiece)
        yield from (InputRecord(line, *place) for place in places)


def read_again(
    dataset: Snapshot, records: Iterable[InputRecord], files: Sequence[Piece], *, as_first_read: bool
) -> Iterator[tuple[InputRecord, Any]]:
    """Like `StoredSources.read`. `as_first_read` follows a re-chunked record back through its source dataset."""
    by_source = defaultdict(list)
    for record in records:
        is_followed = as_first_read and record.line.piece.format == prepared.FORMAT
        by_source[prepared.root_of(record.line.piece) if is_followed else None].append(record)
    yield from StoredSources(dataset, others=files).read(by_source.pop(None, []))
    for root, own in by_source.items():
        try:
            source = Snapshot.open(str(root)).main()
            found = {record: list(Lookup(source).by_record(*record.source[:2])) for record in own}
        except DatasetError:
            yield from ((record, DataError(f"its source dataset {root} is gone or damaged")) for record in own)
            continue
        yield from ((record, DataError(f"{root} no longer has it")) for record in own if not found[record])
        earlier = (each.record for located in found.values() for each in located)
        yield from read_again(source, earlier, files, as_first_read=True)

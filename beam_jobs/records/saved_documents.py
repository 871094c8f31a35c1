"""Keeps a block between the two passes of deduplication, so that a formatter or a stage runs once for a record.

It is stored as plain data, and never pickled: a dataset's folder must not be able to run code. These files
alone hold text, so the commit and any purge delete them. A pass that misses them reads the inputs again.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from beam_jobs.block import DocumentBlock, Reject
from beam_jobs.document import Document, Example
from shard_format.arithmetic import Array
from shard_format.io import stored_json
from shard_format.rows.places import Place
from shard_format.tables.attachments import DroppedRecord, RecordId
from shard_format.tally import Tally


class _Document(msgspec.Struct, array_like=True, gc=False):
    place: tuple[int, int]
    id: RecordId | None
    example: bytes | None
    is_held_out: bool
    lot: int | None
    known_essence: int
    other_hashes: tuple[int, ...]
    as_read_by_0_2: bytes | None
    payloads: tuple[tuple[str, bytes], ...]
    text_bytes: int | None = None


class _Counts(NamedTuple):
    """These are JSON, which alone can hold the bad bytes of a name."""

    is_last: bool
    positions: list[tuple[int, int]]
    contents: list[tuple[int, str]]
    tally: dict[str, int]
    rejects: list[Reject]
    drops: list[DroppedRecord]


def as_saved(block: DocumentBlock) -> Array:
    """Returns nothing if a document cannot be saved exactly."""
    counts = _Counts(
        block.is_last,
        list(block.positions.items()),
        list(block.contents.items()),
        block.tally.stored(),
        [reject.without_text() for reject in block.rejects],
        [drop.without_text() for drop in block.drops],
    )
    documents = [
        _Document(
            each.place.packed,
            each.id,
            each.example.saved(),
            each.is_held_out,
            each.lot,
            each.known_essence,
            each.other_hashes,
            each.as_read_by_0_2.saved() if each.as_read_by_0_2 else None,
            each.payloads,
            each.text_bytes,
        )
        for each in block.documents
    ]
    if any(each.example is None for each in documents):
        return np.empty(0, np.uint8)
    return np.frombuffer(msgspec.msgpack.encode((stored_json.encode(counts), documents)), np.uint8)


def from_saved(saved: Array, empty: DocumentBlock, restored: Callable[[bytes], Example]) -> DocumentBlock:
    content, documents = msgspec.msgpack.decode(saved.data, type=tuple[bytes, list[_Document]])
    counts = stored_json.decode(content, _Counts)
    block = replace(empty, is_curated=True, is_last=counts.is_last, rejects=counts.rejects, drops=counts.drops)
    block.positions, block.contents, block.tally = dict(counts.positions), dict(counts.contents), Tally(counts.tally)
    for each in documents:
        fields = msgspec.structs.asdict(each)
        fields["place"], fields["example"] = Place.unpacked(*each.place), restored(each.example or b"")
        fields["as_read_by_0_2"] = each.as_read_by_0_2 and restored(each.as_read_by_0_2)
        block.documents.append(Document(columns={}, raw={}, **fields))
    return block

"""Writes what a pass makes of one block, and then its receipt."""

from typing import Any

import numpy as np

from beam_jobs.block import Block, Reject, RowBlock
from beam_jobs.job import ROWS_VERSION
from beam_jobs.output.receipts import NewReceipt, Receipt, load_receipt, save_receipt
from beam_jobs.output.statistics import count_block, count_drops, count_pieces
from shard_format.manifest import TokenizerInfo
from shard_format.rows.layout import Layout
from shard_format.rows.places import places_in
from shard_format.tables import attachments
from shard_format.tables.attachments import Attachment, Kind, attachments_of_kind
from shard_format.tables.shards import write_shard


def write_block(block: RowBlock, rows: list[bytes], folder: str, layout: Layout, info: TokenizerInfo) -> NewReceipt:
    """Writes the rows as a shard, and only then the receipt that says so. A finished block keeps what it has."""
    if block.is_finished and (stored := load_receipt(folder, block.unit, block.number)):
        return NewReceipt(**vars(stored), origin=block.origin)
    attached = _attach(block, folder, _lists_of(block))  # first, so that a purge can judge any shard by its hashes
    shard = write_shard(folder, f"{block.unit}-{block.number:05d}", rows) if rows else None
    receipt = Receipt(
        unit=block.unit,
        block=block.number,
        split=block.split,
        is_last=block.is_last,
        shard=shard,
        tally=count_block(block, layout, info).bounded().stored(),
        pieces=count_pieces(block),
        rejects=sorted(map(Reject.without_text, block.rejects), key=lambda reject: reject.place),
        contents=sorted(block.contents.items()),
        algorithms=ROWS_VERSION,
        dropped=count_drops(block),
        attachments=[*attachments_of_kind(block.first_pass or (), Kind.SIGNATURES), *attached],
    )
    save_receipt(folder, receipt)
    return NewReceipt(**vars(receipt), origin=block.origin)


def write_scan(block: Block, root: str, found: dict[Kind, Any]) -> list[Attachment]:
    """Saves the first pass's findings. Their receipt has no shard and no counts, as the second pass makes those."""
    saved = _attach(block, root, found)
    receipt = Receipt(block.unit, block.number, block.split, block.is_last, None, {}, [], [], attachments=saved)
    save_receipt(root, receipt)
    return saved


def _lists_of(block: RowBlock) -> dict[Kind, Any]:
    kept = set(places_in(block.chunks.segments)) if block.ids else set()
    drops = (drop.without_text() for drop in block.drops)
    return {
        Kind.IDS: [(*place.packed, its_id) for place, its_id in block.ids.items() if place in kept],
        Kind.DROPS: sorted(drops, key=lambda drop: drop.place),
        Kind.HASHES: block.hashes.stored() if block.hashes else (),
        Kind.MOVED: np.array(sorted(block.moved), "<u8"),
    }


def _attach(block: Block, folder: str, contents: dict[Kind, Any]) -> list[Attachment]:
    with_entries = {kind: entries for kind, entries in contents.items() if len(entries)}
    return [attachments.save(folder, block.unit, block.number, kind, entries) for kind, entries in with_entries.items()]

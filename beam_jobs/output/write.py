"""Writes what a pass makes of one block, and then its receipt, with the counts that the summary and the report need.

Rows do not name their unit: the index does. So a shard is valid in any plan that has its unit, such as that of a rerun
after more files have arrived.
"""

from collections import Counter
from typing import Any

import numpy as np

from beam_jobs.block import Block, Reject, RowBlock
from beam_jobs.corpus import survey
from beam_jobs.job import ROWS_VERSION, Job
from beam_jobs.output.receipts import NewReceipt, PieceCounts, Receipt, load_receipt, receipt_path
from beam_jobs.output.shard_files import divided, image_counts, write_rows
from shard_format.io import storage, stored_json
from shard_format.manifest import TokenizerInfo
from shard_format.reasons import stage_of
from shard_format.rows.layout import Layout
from shard_format.rows.places import pieces_in, pieces_of_records, places_in
from shard_format.rows.segments import TOKENS
from shard_format.tables import attachments
from shard_format.tables.attachments import Attachment, Kind
from shard_format.tally import Count, Tally


def write_block(block: RowBlock, rows: list[bytes], job: Job) -> NewReceipt:
    """Writes the rows as a shard, and only then the receipt that says so. A finished block keeps what it has."""
    folder = job.folder(block.split)
    path = receipt_path(folder, block.unit, block.number)
    if block.is_finished and (stored := load_receipt(path)):
        return NewReceipt(**vars(stored), origin=block.origin)
    attached = _attach(block, folder, _lists_of(block, job))  # first, so that a purge can judge any shard by its hashes
    tally = _count_block(block, job.layout, job.tokenizer)
    by_stem = divided(block.unit, block.number, rows, job.layout, tally)
    shards = [
        write_rows(folder, stem, own, job.layout, job.rules, block.image_content) for stem, own in by_stem.items()
    ]
    tally.update(image_counts(job.layout, rows))
    of_the_first_pass = [each for each in block.first_pass or () if each.kind in (Kind.SIGNATURES, Kind.SURVEY)]
    receipt = Receipt(
        unit=block.unit,
        block=block.number,
        split=block.split,
        is_last=block.is_last,
        shard=next(iter(shards), None),
        more_shards=shards[1:],
        image_bytes=tally[Count.IMAGE_BYTES] if job.layout.images else None,
        tally=tally.bounded().stored(),
        pieces=_count_pieces(block),
        rejects=sorted(map(Reject.without_text, block.rejects), key=lambda reject: reject.place),
        contents=sorted(block.contents.items()),
        algorithms=ROWS_VERSION,
        dropped=_count_drops(block),
        attachments=[*of_the_first_pass, *attached],
    )
    storage.write(path, stored_json.encode(receipt))
    return NewReceipt(**vars(receipt), origin=block.origin)


def write_scan(block: Block, root: str, found: dict[Kind, Any]) -> list[Attachment]:
    """Saves the first pass's findings. Their receipt has no shard and no counts, as the second pass makes those."""
    saved = _attach(block, root, found)
    receipt = Receipt(block.unit, block.number, block.split, block.is_last, None, {}, [], [], attachments=saved)
    storage.write(receipt_path(root, block.unit, block.number), stored_json.encode(receipt))
    return saved


def _lists_of(block: RowBlock, job: Job) -> dict[Kind, Any]:
    kept = set(places_in(block.chunks.segments)) if block.ids else set()
    drops = (drop.without_text() for drop in block.drops)
    return {
        Kind.IDS: [(*place.packed, its_id) for place, its_id in block.ids.items() if place in kept],
        Kind.DROPS: sorted(drops, key=lambda drop: drop.place),
        Kind.HASHES: block.hashes.stored() if block.hashes else (),
        Kind.MOVED: np.array(sorted(block.moved), "<u8"),
        Kind.SURVEY: survey.as_table(block.surveyed, job.rules) if block.first_pass is None else (),
    }


def _attach(block: Block, folder: str, contents: dict[Kind, Any]) -> list[Attachment]:
    with_entries = {kind: entries for kind, entries in contents.items() if len(entries)}
    return [attachments.save(folder, block.unit, block.number, kind, entries) for kind, entries in with_entries.items()]


def _count_block(block: RowBlock, layout: Layout, info: TokenizerInfo) -> Tally:
    """Returns the block's tally, with the counts of its rows added."""
    chunks = block.chunks
    tokens = chunks.values[TOKENS]
    lengths = chunks.segments["length"].astype(np.int64)
    tally = block.tally.copy()
    tally[Count.ROWS] = len(block.bounds) - 1
    tally[Count.SEGMENTS] = len(lengths)
    tally[Count.TOKENS] = int(lengths.sum())
    # Counted from the segments, not from what the stages said: the commit checks one against the other.
    tally[Count.RECORDS_KEPT] = len(pieces_of_records(chunks.segments))
    tally[Count.TOKENS_TRAINED] = layout.row_kind.count_trained(chunks)
    if info.unk_id not in (None, info.eos_id, info.bos_id):
        tally[Count.TOKENS_UNKNOWN] = chunks.count(tokens == info.unk_id)
    if info.bos_id is not None:
        starts = chunks.starts[(chunks.segments["offset"] == 0) & (lengths > 1)]
        has_two_bos = (tokens[starts] == info.bos_id) & (tokens[starts + 1] == info.bos_id)
        tally[Count.EXAMPLES_WITH_TWO_BOS] = int(has_two_bos.sum())
    tally[Count.EXAMPLES_WITHOUT_EOS] = layout.row_kind.count_unended(chunks, info.eos_id)
    return tally


def _count_pieces(block: RowBlock) -> list[PieceCounts]:
    """Returns the counts of each piece that ends in the block, or has a record in it."""
    segments = block.chunks.segments
    kept = np.bincount(pieces_of_records(segments), minlength=len(block.pieces))
    tokens = np.bincount(pieces_in(segments), weights=segments["length"], minlength=len(block.pieces))
    touched = sorted({*block.positions, *np.flatnonzero(kept).tolist()})
    return [PieceCounts(each, block.positions.get(each, 0), int(kept[each]), int(tokens[each])) for each in touched]


def _count_drops(block: RowBlock) -> list[tuple[int, str, int]]:
    """Returns how many of each piece's records each stage dropped."""
    counts: Counter[tuple[int, str]] = Counter()
    for (piece, reason), count in Counter((drop.place.piece, drop.reason) for drop in block.drops).items():
        counts[piece, stage_of(reason)] += count
    return sorted((piece, stage, count) for (piece, stage), count in counts.items())

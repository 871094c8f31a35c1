"""Counts what a packed block holds, so that the summary and the report never have to read the shards."""

from collections import Counter

import numpy as np

from beam_jobs.block import RowBlock
from beam_jobs.output.receipts import PieceCounts
from shard_format.manifest import TokenizerInfo
from shard_format.reasons import stage_of
from shard_format.rows.layout import Layout
from shard_format.rows.places import pieces_in, pieces_of_records
from shard_format.rows.segments import TOKENS
from shard_format.tally import Count, Tally


def count_block(block: RowBlock, layout: Layout, info: TokenizerInfo) -> Tally:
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


def count_pieces(block: RowBlock) -> list[PieceCounts]:
    """Returns the counts of each piece that ends in the block, or has a record in it."""
    segments = block.chunks.segments
    records_kept = np.bincount(pieces_of_records(segments), minlength=len(block.pieces))
    tokens = np.bincount(pieces_in(segments), weights=segments["length"], minlength=len(block.pieces))
    touched = sorted({*block.positions, *np.flatnonzero(records_kept).tolist()})
    return [
        PieceCounts(piece, block.positions.get(piece, 0), int(records_kept[piece]), int(tokens[piece]))
        for piece in touched
    ]


def count_drops(block: RowBlock) -> list[tuple[int, str, int]]:
    """Returns how many of each piece's records each stage dropped."""
    counts: Counter[tuple[int, str]] = Counter()
    for (piece, reason), count in Counter((drop.place.piece, drop.reason) for drop in block.drops).items():
        counts[piece, stage_of(reason)] += count
    return sorted((piece, stage, count) for (piece, stage), count in counts.items())

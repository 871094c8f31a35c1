"""Counts what a packed block holds, so that the summary and the report never have to read the shards."""

from collections import Counter

import numpy as np

from beam_jobs.block import RowBlock
from beam_jobs.output.receipts import PieceCounts
from shard_format.arithmetic import Array
from shard_format.manifest import TokenizerInfo
from shard_format.reasons import Stage
from shard_format.rows.layout import NO_TOKEN, PARTS, TOKENS, TRAINED, Chunks, Layout, pieces_of_records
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
    tally[Count.TOKENS_TRAINED] = count_trained(chunks, lengths, layout)
    if info.unk_id not in (None, info.eos_id, info.bos_id):
        tally[Count.TOKENS_UNKNOWN] = _count_within(tokens == info.unk_id, chunks.starts, lengths)
    if info.bos_id is not None:
        starts = chunks.starts[(chunks.segments["offset"] == 0) & (lengths > 1)]
        has_two_bos = (tokens[starts] == info.bos_id) & (tokens[starts + 1] == info.bos_id)
        tally[Count.EXAMPLES_WITH_TWO_BOS] = int(has_two_bos.sum())
    if layout.row_kind.holds_documents:
        document_ends = (chunks.starts + lengths - 1)[chunks.segments["next"] == NO_TOKEN]
        if layout.has_loss_mask:  # then a document may go on with a token that is no target
            document_ends = np.setdiff1d(document_ends, chunks.starts[chunks.segments["offset"] > 0] - 1)
        tally[Count.EXAMPLES_WITHOUT_EOS] = int((tokens[document_ends] != info.eos_id).sum())
    return tally


def count_pieces(block: RowBlock) -> list[PieceCounts]:
    """Returns the counts of each piece that ends in the block, or has a record in it."""
    segments = block.chunks.segments
    records_kept = np.bincount(pieces_of_records(segments), minlength=len(block.pieces))
    tokens = np.bincount(segments["piece"] % PARTS, weights=segments["length"], minlength=len(block.pieces))
    touched = sorted({*block.positions, *np.flatnonzero(records_kept).tolist()})
    return [
        PieceCounts(piece, block.positions.get(piece, 0), int(records_kept[piece]), int(tokens[piece]))
        for piece in touched
    ]


def count_drops(block: RowBlock) -> list[tuple[int, str, int]]:
    """Returns how many of each piece's records each stage dropped."""
    counts: Counter[tuple[int, str]] = Counter()
    for (piece, reason), count in Counter((drop.piece % PARTS, drop.reason) for drop in block.drops).items():
        counts[piece, Stage.of(reason).value] += count
    return sorted((piece, stage, count) for (piece, stage), count in counts.items())


def count_trained(chunks: Chunks, lengths: Array, layout: Layout) -> int:
    """Counts the targets of a shifted batch, or in rows with roles, the answers' tokens."""
    if layout.row_kind.roles and layout.has_loss_mask:
        return _count_within(chunks.values[TRAINED], chunks.starts, lengths)
    if roles := layout.row_kind.roles:
        is_answer = [not role.is_prompt for role in roles]
        return int(lengths.reshape(-1, len(roles))[:, is_answer].sum())
    next_tokens = int((chunks.segments["next"] != NO_TOKEN).sum())
    if layout.has_loss_mask:
        return next_tokens + _count_within(chunks.values[TRAINED], chunks.starts + 1, lengths - 1)
    return next_tokens + int((lengths - 1).sum())


def _count_within(flags: Array, starts: Array, lengths: Array) -> int:
    """Counts the flags that are set inside these windows, which do not overlap."""
    is_filled = lengths > 0
    first = starts[is_filled]
    edges = np.sort(np.concatenate([first, first + lengths[is_filled]]))
    stretches = np.diff(edges, prepend=0, append=len(flags))  # outside a window and inside one, by turns
    is_inside = (np.arange(len(stretches)) % 2 == 1).repeat(stretches)
    return int(np.count_nonzero(np.logical_and(flags, is_inside)))

"""Cuts documents into chunks that each fit a row."""

from dataclasses import dataclass

import numpy as np

from beam_jobs.block import DocumentBlock
from beam_jobs.tasks.pretraining.joining import Joined
from shard_format.arithmetic import ceil_div, places_in_runs, starts_of
from shard_format.rows.layout import LOSS_MASK
from shard_format.rows.segments import NO_TOKEN, TOKENS, TRAINED, Chunks
from shard_format.tally import Count


@dataclass(frozen=True)
class Chunking:
    max_target_length: int
    use_truncation: bool
    bos_every_chunk: bool

    def cut(self, documents: Joined, block: DocumentBlock, bos_id: int | None) -> Chunks:
        """With a row of 4, cuts `a b c d e f` into `a b c d` (whose next token is e) and `e f`.

        With BOS in every chunk the second is `B e f`, and with truncation there is none.
        """
        if self.bos_every_chunk:
            documents.values[TRAINED] = np.ones(len(documents.values[TOKENS]), LOSS_MASK.dtype)
        if self.use_truncation:
            return _truncate(documents, block, self.max_target_length)
        if self.bos_every_chunk:
            chunks = _chunk(documents, block, self.max_target_length, self.max_target_length - 1)
            chunks = _start_with_bos(chunks, bos_id or 0)
        else:
            chunks = _chunk(documents, block, self.max_target_length, self.max_target_length)
        _count_offsets_through_pieces(chunks, documents)
        return chunks


def without_masked_next_tokens(chunks: Chunks) -> Chunks:
    """A chunk's next token is always a target, so one that has no loss is forgotten."""
    segments = chunks.segments.copy()
    going_on = np.flatnonzero(segments["next"] != NO_TOKEN)
    is_masked = chunks.values[TRAINED][(chunks.starts + segments["length"])[going_on]] == 0
    segments["next"][going_on[is_masked]] = NO_TOKEN
    return Chunks(chunks.values, chunks.starts, segments)


def _truncate(documents: Joined, block: DocumentBlock, length: int) -> Chunks:
    """Keeps the start of each document, and counts the rest as cut."""
    firsts = documents.firsts
    kept = np.minimum(documents.lengths[firsts], length)
    block.tally[Count.TOKENS_CUT] += int(documents.lengths.sum() - kept.sum())
    segments = block.segments(documents.owners[firsts], kept)
    return Chunks(documents.values, starts_of(documents.lengths)[firsts], segments)


def _count_offsets_through_pieces(chunks: Chunks, documents: Joined) -> None:
    """Each piece has been cut as a document of its own."""
    starts = starts_of(documents.lengths)
    piece_offsets = starts - starts[np.searchsorted(documents.owners, documents.owners)]
    offsets = chunks.segments["offset"]
    offsets += piece_offsets[np.cumsum(offsets == 0) - 1].astype(offsets.dtype)


def _chunk(documents: Joined, block: DocumentBlock, first_length: int, later_length: int) -> Chunks:
    """Cuts each document into a first chunk and as many later ones as it needs."""
    past_first_chunk = np.maximum(documents.lengths - first_length, 0)
    chunk_counts = 1 + ceil_div(past_first_chunk, later_length)
    # From here on, each array has an entry for each chunk.
    owners = np.repeat(np.arange(len(chunk_counts)), chunk_counts)
    numbers = places_in_runs(chunk_counts)
    document_starts = starts_of(documents.lengths)[owners]
    document_lengths = documents.lengths[owners]
    full_stops = first_length + numbers * later_length
    offsets = np.where(numbers == 0, 0, full_stops - later_length)
    stops = np.minimum(full_stops, document_lengths)

    segments = block.segments(documents.owners[owners], stops - offsets)
    segments["offset"] = offsets
    goes_on = stops < document_lengths
    segments["next"][goes_on] = documents.values[TOKENS][(document_starts + stops)[goes_on]]
    return Chunks(documents.values, document_starts + offsets, segments)


def _start_with_bos(chunks: Chunks, bos_id: int) -> Chunks:
    """Puts BOS before each later chunk, as context only: the token after it is the target of the chunk before."""
    is_later = chunks.segments["offset"] > 0
    places = chunks.starts[is_later]
    chunks.values[TRAINED][places] = 0
    values = {}
    for name, column in chunks.values.items():
        values[name] = np.insert(column, places, bos_id if name == TOKENS else 0, axis=0)
    chunks.segments["length"][is_later] += 1
    inserted_before = starts_of(is_later.astype(np.int64))
    return Chunks(values, chunks.starts + inserted_before, chunks.segments)

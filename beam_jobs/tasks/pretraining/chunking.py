"""Lays a block's documents end to end, each with its BOS and EOS, and cuts them into chunks that each fit a row."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from beam_jobs.block import DocumentBlock
from beam_jobs.job import Job
from shard_format.arithmetic import Array, ceil_div, places_in_runs, starts_of
from shard_format.rows.layout import LOSS_MASK, Column
from shard_format.rows.segments import NO_TOKEN, TOKENS, TRAINED, Chunks
from shard_format.tally import Count


@dataclass(frozen=True)
class Joined:
    """The documents of a block that are not empty. One that infilling has divided is here as its pieces."""

    values: dict[str, Array]  # by column, end to end
    lengths: Array
    owners: Array  # the number of each one's document in the block

    @property
    def firsts(self) -> Array:
        """The numbers of those that are not a later piece."""
        return np.flatnonzero(np.diff(self.owners, prepend=-1))


def join_documents(values: dict[str, list[Array]], columns: tuple[Column, ...], job: Job) -> Joined:
    """Joins the examples that have tokens. In a user's column, an added BOS or EOS has the value 0."""
    lengths = np.fromiter(map(len, values[TOKENS]), np.int64, len(values[TOKENS]))
    examples = np.flatnonzero(lengths)
    kept = {name: [arrays[example] for example in examples.tolist()] for name, arrays in values.items()}
    may_be_present = job.rules.reads_ids or bool(job.recipe.trust_tokens)  # other text cannot spell BOS or EOS
    needs_bos = _lacking(kept[TOKENS], job.bos_id, 0, may_be_present)
    needs_eos = _lacking(kept[TOKENS], job.eos_id, -1, may_be_present)

    joined = {}
    for column in columns:
        at_edges = {TOKENS: (job.bos_id, job.eos_id), TRAINED: (1, 1)}.get(column.name, (0, 0))
        bos, eos = (np.full((1, *column.shape), value or 0, column.dtype) for value in at_edges)
        parts = [np.empty((0, *column.shape), column.dtype)]
        for document, adds_bos, adds_eos in zip(kept[column.name], needs_bos, needs_eos, strict=True):
            if adds_bos:
                parts.append(bos)
            parts.append(document)
            if adds_eos:
                parts.append(eos)
        joined[column.name] = np.concatenate(parts, dtype=column.dtype, casting="unsafe")
    added = np.array(needs_bos, np.int64) + np.array(needs_eos, np.int64)
    return Joined(joined, lengths[examples] + added, examples)


def join_pieces(
    tokens: list[Array], piece_lengths: dict[int, list[int]], columns: tuple[Column, ...], job: Job
) -> Joined:
    """Gives each piece its own BOS and EOS, as the EOS is what ends its middle."""
    in_pieces = [[own] for own in tokens]
    for number, lengths in piece_lengths.items():
        in_pieces[number] = [tokens[number][start:stop] for start, stop in pairwise([0, *accumulate(lengths)])]
    pieces = join_documents({TOKENS: [piece for own in in_pieces for piece in own]}, columns, job)
    owners = np.repeat(np.arange(len(tokens)), list(map(len, in_pieces)))
    return replace(pieces, owners=owners[pieces.owners])


def _lacking(documents: list[Array], token_id: int | None, place: int, may_be_present: bool) -> list[bool]:
    """Returns, for each document, whether the token must be added at that place."""
    if token_id is None or not may_be_present:
        return [token_id is not None] * len(documents)
    return [document[place] != token_id for document in documents]


def cut_into_chunks(documents: Joined, block: DocumentBlock, job: Job) -> Chunks:
    """With a row of 4, cuts `a b c d e f` into `a b c d` (whose next token is e) and `e f`.

    With BOS in every chunk the second is `B e f`, and with truncation there is none.
    """
    length, repeats_bos = job.recipe.max_target_length, job.recipe.bos_every_chunk
    if repeats_bos:
        documents.values[TRAINED] = np.ones(len(documents.values[TOKENS]), LOSS_MASK.dtype)
    if job.recipe.use_truncation:
        return _truncate(documents, block, length)
    chunks = _chunk(documents, block, length, length - 1 if repeats_bos else length)
    if repeats_bos:
        chunks = _start_with_bos(chunks, job.bos_id or 0)
    _count_offsets_through_pieces(chunks, documents)
    return chunks


def without_masked_next_tokens(chunks: Chunks) -> Chunks:
    """A chunk's next token is always a target, so one that has no loss is forgotten."""
    segments = chunks.segments.copy()
    going_on = np.flatnonzero(segments["next"] != NO_TOKEN)
    is_masked = chunks.values[TRAINED][(chunks.starts + segments["length"])[going_on]] == 0
    segments["next"][going_on[is_masked]] = NO_TOKEN
    return replace(chunks, segments=segments)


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

"""Lays a block's documents end to end, each with its BOS and EOS."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from shard_format.arithmetic import Array
from shard_format.rows.layout import Column
from shard_format.rows.segments import TOKENS, TRAINED


@dataclass(frozen=True)
class Edges:
    """The tokens that go around a document. None adds nothing."""

    bos_id: int | None
    eos_id: int | None
    may_be_present: bool  # ids may have them already; text cannot spell them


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


def join_documents(values: dict[str, list[Array]], columns: tuple[Column, ...], edges: Edges) -> Joined:
    """Joins the examples that have tokens. In a user's column, an added BOS or EOS has the value 0."""
    lengths = np.fromiter(map(len, values[TOKENS]), np.int64, len(values[TOKENS]))
    examples = np.flatnonzero(lengths)
    kept = {name: [arrays[example] for example in examples.tolist()] for name, arrays in values.items()}
    needs_bos = _lacking(kept[TOKENS], edges.bos_id, 0, edges.may_be_present)
    needs_eos = _lacking(kept[TOKENS], edges.eos_id, -1, edges.may_be_present)

    joined = {}
    for column in columns:
        bos = _edge_value(column, edges.bos_id)
        eos = _edge_value(column, edges.eos_id)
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
    tokens: list[Array], piece_lengths: dict[int, list[int]], columns: tuple[Column, ...], edges: Edges
) -> Joined:
    """Gives each piece its own BOS and EOS, as the EOS is what ends its middle."""
    in_pieces = [[own] for own in tokens]
    for number, lengths in piece_lengths.items():
        in_pieces[number] = [tokens[number][start:stop] for start, stop in pairwise([0, *accumulate(lengths)])]
    pieces = join_documents({TOKENS: [piece for own in in_pieces for piece in own]}, columns, edges)
    owners = np.repeat(np.arange(len(tokens)), list(map(len, in_pieces)))
    return replace(pieces, owners=owners[pieces.owners])


def _lacking(documents: list[Array], token_id: int | None, place: int, may_be_present: bool) -> list[bool]:
    """Returns, for each document, whether the token must be added at that place."""
    if token_id is None:
        return [False] * len(documents)
    if not may_be_present:
        return [True] * len(documents)
    return [document[place] != token_id for document in documents]


def _edge_value(column: Column, token_id: int | None) -> Array:
    """Returns what a column holds for one added token."""
    value = {TOKENS: token_id or 0, TRAINED: 1}.get(column.name, 0)
    return np.full((1, *column.shape), value, column.dtype)

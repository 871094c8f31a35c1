"""The element that flows through the pipeline: a block of many records, on its way to becoming a shard."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from beam_jobs.sources.reading import BadRecord
from shard_format.inputs import Piece
from shard_format.rows import NO_TOKEN, SEGMENT, Array, Chunks


@dataclass(frozen=True)
class Reject:
    piece: int
    record: int
    cause: str
    remedy: str


@dataclass
class Block:
    """Each stage returns a copy with more filled in: `examples`, then `chunks`, then `bounds`."""

    unit: str
    number: int
    split: str
    pieces: tuple[Piece, ...]
    is_last: bool = False
    examples: list[Any] = field(default_factory=list)
    example_pieces: list[int] = field(default_factory=list)
    example_records: list[int] = field(default_factory=list)
    positions: dict[int, int] = field(default_factory=dict)  # lines or records in each piece that ends here
    tally: Counter[str] = field(default_factory=Counter)
    rejects: list[Reject] = field(default_factory=list)
    chunks: Chunks | None = None
    bounds: Array | None = None

    def reject(self, piece: int, record: int, bad: BadRecord) -> None:
        self.tally[f"rejected/{bad.reason}"] += 1
        self.rejects.append(Reject(piece, record, bad.cause, bad.remedy))

    def reject_example(self, example: int, bad: BadRecord) -> None:
        self.reject(self.example_pieces[example], self.example_records[example], bad)

    def drop(self, reason: str, count: int = 1) -> None:
        self.tally[f"dropped/{reason}"] += count

    def note(self, what: str, count: int = 1) -> None:
        self.tally[f"noted/{what}"] += count

    def note_lengths(self, lengths: Array, row_length: int) -> None:
        """A histogram, by the power of two that each length reaches, and what does not fit a row."""
        exponents = np.frexp(np.maximum(lengths, 1) - 1)[1]
        self.tally.update({f"lengths/{1 << e}": int(n) for e, n in enumerate(np.bincount(exponents)) if n})
        self.tally["examples_over_length"] += int(np.count_nonzero(lengths > row_length))
        self.tally["tokens_over_length"] += int(np.maximum(lengths - row_length, 0).sum())

    def segments(self, examples: Array, lengths: Array) -> Array:
        """Segments from these examples, with their provenance and no next token."""
        segments = np.zeros(len(examples), SEGMENT)
        segments["length"], segments["next"] = lengths, NO_TOKEN
        segments["piece"] = np.array(self.example_pieces, np.int64)[examples]
        segments["record"] = np.array(self.example_records, np.int64)[examples]
        return segments

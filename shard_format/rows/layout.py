"""What a row is: its layout, its segments, and the forms that rows take in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shard_format.arithmetic import Array, starts_of
from shard_format.errors import DatasetError
from shard_format.rows.kinds import Role, RowKind, Task

TOKENS = "tokens"
TRAINED = "trained"  # 1 where a token is a training target. A layout without this column trains them all.
NO_TOKEN = 0xFFFFFFFF
NO_LOSS = -100  # as a label of transformers
PARTS = 1 << 16  # where a formatter gave several records for one, `piece` is the piece + PARTS * which of them
SEGMENT = np.dtype(
    [
        ("length", "<u4"),
        ("next", "<u4"),  # the token that follows in the same document, or NO_TOKEN
        ("completion", "<u4"),  # tokens of a reference completion, stored after the columns
        ("piece", "<u4"),  # which piece of its work unit the segment came from (see PARTS),
        ("record", "<u8"),  # which record of that piece,
        ("offset", "<u8"),  # and which token of that record
    ]
)


@dataclass(frozen=True)
class Column:
    """A value that each token has."""

    name: str
    dtype: str
    shape: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        """The bytes that one token's value takes."""
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)


LOSS_MASK = Column(TRAINED, "|u1")


@dataclass(frozen=True)
class KeptColumn:
    """A value that each example has. It is stored as JSON, and a number also reaches the batch."""

    name: str
    is_number: bool


def token_column(vocab_size: int) -> Column:
    """Returns the column of token ids, in the narrowest type that holds the vocabulary."""
    return Column(TOKENS, "<u2" if vocab_size <= 1 << 16 else "<u4")


@dataclass(frozen=True)
class Layout:
    """What the rows of a dataset hold. The first column is the tokens."""

    task: str
    length: int
    prompt_length: int | None  # None in pairs whose prompt may take whatever its answers leave
    vocab_size: int
    pad_id: int
    columns: tuple[Column, ...]
    kept_columns: tuple[KeptColumn, ...] = ()
    keeps_messages: bool = False  # whether a prompt's messages and tools follow its kept values

    @property
    def row_kind(self) -> RowKind:
        try:
            return Task(self.task).row_kind
        except ValueError:
            raise DatasetError(f"This tokenmill does not know the task {self.task!r}. Upgrade tokenmill.") from None

    @property
    def capacity(self) -> int:
        """The most tokens in a stored row."""
        return self.row_kind.capacity(self.length, self.prompt_length)

    @property
    def role_widths(self) -> dict[Role, int]:
        """The most tokens in each segment of a row with fixed roles. Empty for packed rows."""
        return self.row_kind.role_widths(self.length, self.prompt_length)

    @property
    def has_loss_mask(self) -> bool:
        return LOSS_MASK in self.columns

    @property
    def has_kept_values(self) -> bool:
        return bool(self.kept_columns) or self.keeps_messages

    @property
    def extra_columns(self) -> tuple[Column, ...]:
        """The user's own per-token columns."""
        return tuple(column for column in self.columns if column.name not in (TOKENS, TRAINED))

    @property
    def kept_numbers(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.kept_columns if column.is_number)


@dataclass(frozen=True)
class Chunks:
    """Segments before they are stored, as windows on flat columns.

    Segment i is `values[name][starts[i]:][:length]`, and its completion is the tokens right after it.
    """

    values: dict[str, Array]
    starts: Array
    segments: Array

    def take(self, indices: Array) -> "Chunks":
        """Returns these segments in this order. The columns are shared, not copied."""
        return Chunks(self.values, self.starts[indices], self.segments[indices])


@dataclass(frozen=True)
class Rows:
    """Decoded rows. `values` are `[rows, capacity, ...]`, padded; `segments` run through the rows in order."""

    values: dict[str, Array]
    lengths: Array
    segment_counts: Array
    segments: Array
    completions: list[bytes]
    kept: Sequence[bytes] = ()  # each row's lines of kept values

    def segment_rows(self) -> Array:
        """Returns the row that each segment is in."""
        return np.repeat(np.arange(len(self.lengths)), self.segment_counts)

    def segment_starts(self) -> Array:
        """Returns where each segment starts in its row."""
        starts_overall = starts_of(self.segments["length"])
        row_starts = np.repeat(starts_of(self.lengths), self.segment_counts)
        starts: Array = starts_overall - row_starts
        return starts


def pieces_of_records(segments: Array) -> Array:
    """Returns the piece of each distinct record that the segments came from. Its length is the number of records."""
    pieces = segments["piece"].astype(np.int64)
    order = np.lexsort((segments["record"], pieces))
    pieces, records = pieces[order], segments["record"][order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (pieces[1:] != pieces[:-1]) | (records[1:] != records[:-1])
    distinct: Array = pieces[is_first] % PARTS
    return distinct

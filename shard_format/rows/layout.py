"""What the rows of a dataset hold."""

import math
from dataclasses import dataclass

import numpy as np

from shard_format.errors import DatasetError
from shard_format.images.policy import ImagePolicy
from shard_format.rows.kinds import Role, RowKind, Task
from shard_format.rows.segments import TOKENS, TRAINED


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


LOSS_MASK = Column(TRAINED, "|u1")  # Snappy shrinks it to almost nothing, and packers need not know of it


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
    length: int  # 0 in a corpus, whose rows have any length
    prompt_length: int | None  # None in pairs whose prompt may take whatever its answers leave
    vocab_size: int
    pad_id: int
    columns: tuple[Column, ...]
    kept_columns: tuple[KeptColumn, ...] = ()
    keeps_messages: bool = False  # whether a prompt's messages and tools follow its kept values
    payloads: tuple[str, ...] = ()  # the names of any that are made of a record's column
    images: ImagePolicy | None = None

    @property
    def row_kind(self) -> RowKind:
        try:
            return Task(self.task).row_kind
        except ValueError:
            raise DatasetError(f"This tokenmill does not know the task {self.task!r}. Upgrade tokenmill.") from None

    @property
    def is_a_corpus(self) -> bool:
        return not self.row_kind.is_tokenized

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

"""The tasks, and the kind of row that each one writes.

This is all that packing, verifying and reading know about a task. How a task makes its rows is in `beam_jobs.tasks`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

import numpy as np

from shard_format.arithmetic import Array
from shard_format.rows.places import sort_keys
from shard_format.rows.segments import NO_TOKEN, TOKENS, TRAINED, Chunks, Rows


@dataclass(frozen=True)
class Role:
    """What a segment is for, in a row whose segments have fixed places."""

    name: str
    is_prompt: bool = False  # a prompt has no loss, and a batch pads it on the left


class RowKind:
    """By default a row is any number of segments, packed end to end, and every token has a loss."""

    holds_documents = False  # segments are chunks of documents, so they may be cut anywhere and joined again
    is_tokenized = True
    stores_loss_mask = False
    has_loss = True
    answers = 1  # that a record has
    roles: tuple[Role, ...] = ()  # if there are any, a row has one segment for each, and is not packed

    def default_prompt_length(self, length: int) -> int | None:
        """Returns the prompt's limit when the recipe gives none, or None if prompts have no limit of their own."""
        return None

    def longest_prompt(self, length: int) -> int:
        """Returns the largest limit that a recipe may give."""
        return length

    def capacity(self, length: int, prompt_length: int | None) -> int:
        """Returns the most tokens that a stored row holds."""
        return length

    def role_widths(self, length: int, prompt_length: int | None) -> dict[Role, int]:
        """Returns the width of each role's array. A prompt and any one answer fit `length` together."""
        if prompt_length is None:
            return dict.fromkeys(self.roles, length)
        return {role: prompt_length if role.is_prompt else length - prompt_length for role in self.roles}

    def texts_in(self, segments: list[Array]) -> list[list[Array]]:
        """Groups the tokens of a record's segments, in the order of their offsets, into whole texts."""
        return [[tokens] for tokens in segments]

    def in_input_order(self, segments: Array) -> Array:
        """Returns the order in which the segments were made. Those of one record keep theirs."""
        return np.lexsort(sort_keys(segments))

    def examples_in(self, records: int, segments: int) -> int:
        """A chat may give one for each turn."""
        return segments

    def count_trained(self, chunks: Chunks) -> int:
        """Counts the targets of a shifted batch."""
        next_tokens = int((chunks.segments["next"] != NO_TOKEN).sum())
        if TRAINED in chunks.values:
            return next_tokens + chunks.count(chunks.values[TRAINED], first=1)
        return next_tokens + int(chunks.segments["length"].sum()) - len(chunks.segments)

    def count_unended(self, chunks: Chunks, eos_id: int | None) -> int:
        """Counts the documents that have no EOS."""
        return 0

    def broken_rules(self, rows: Rows) -> Iterator[tuple[str, Any]]:
        """Yields each way in which such a row can be wrong, with a flag for each row that is."""
        yield from ()


class Texts(RowKind):
    """A record is one text."""

    holds_documents = True
    answers = 0

    def texts_in(self, segments: list[Array]) -> list[list[Array]]:
        return [segments]

    def in_input_order(self, segments: Array) -> Array:
        return np.lexsort((segments["offset"], *sort_keys(segments)))

    def examples_in(self, records: int, segments: int) -> int:
        return records


class Corpus(Texts):
    """A whole document, whose tokens are its bytes in UTF-8. It is stored as Parquet, and no trainer reads it."""

    is_tokenized = False


class Documents(Texts):
    """Chunks of documents."""

    def count_unended(self, chunks: Chunks, eos_id: int | None) -> int:
        segments = chunks.segments
        ends = (chunks.starts + segments["length"] - 1)[segments["next"] == NO_TOKEN]
        if TRAINED in chunks.values:  # then a document may go on with a token that is no target
            ends = np.setdiff1d(ends, chunks.starts[segments["offset"] > 0] - 1)
        return int((chunks.values[TOKENS][ends] != eos_id).sum())


class Chats(RowKind):
    """Whole chats, with a mask that marks the trained tokens."""

    stores_loss_mask = True

    def broken_rules(self, rows: Rows) -> Iterator[tuple[str, Any]]:
        yield "nothing in it is trained", ~rows.values[TRAINED].any(axis=1)


class Prompts(RowKind):
    """Prompts to sample from. Each may have a reference completion stored beside the row."""

    stores_loss_mask = True
    has_loss = False

    def default_prompt_length(self, length: int) -> int:
        return length - 1


class Pairs(RowKind):
    """One preference pair: the prompt, stored once, and both answers."""

    answers = 2
    roles = (Role("prompt", is_prompt=True), Role("chosen"), Role("rejected"))

    def longest_prompt(self, length: int) -> int:
        return length - 1

    def capacity(self, length: int, prompt_length: int | None) -> int:
        return 2 * length - (prompt_length or 0)

    def examples_in(self, records: int, segments: int) -> int:
        return records

    def count_trained(self, chunks: Chunks) -> int:
        """Counts the answers' tokens."""
        if TRAINED in chunks.values:
            return chunks.count(chunks.values[TRAINED])
        return int(chunks.segments["length"].reshape(-1, len(self.roles))[:, 1:].sum())

    def broken_rules(self, rows: Rows) -> Iterator[tuple[str, Any]]:
        yield "it is not a prompt and two answers", rows.segment_counts != len(self.roles)


class Task(StrEnum):
    """Each task's stored name, and its kind of row."""

    row_kind: RowKind

    PRETRAIN = "pretrain", Documents
    SFT = "sft", Chats
    DPO = "dpo", Pairs
    PROMPTS = "prompts", Prompts
    CORPUS = "corpus", Corpus

    def __new__(cls, name: str, row_kind: type[RowKind] = RowKind) -> Self:
        task = str.__new__(cls, name)
        task._value_ = name
        task.row_kind = row_kind()
        return task

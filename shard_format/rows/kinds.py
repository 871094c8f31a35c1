"""The tasks, and the kind of row that each one writes.

This is all that packing, verifying and reading know about a task. How a task makes its rows is in `beam_jobs.tasks`.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self


@dataclass(frozen=True)
class Role:
    """What a segment is for, in a row whose segments have fixed places."""

    name: str
    is_prompt: bool = False  # a prompt has no loss, and a batch pads it on the left


class RowKind:
    """By default a row is any number of segments, packed end to end, and every token has a loss."""

    description = "packed segments"
    holds_documents = False  # segments are chunks of documents, so they may be cut anywhere and joined again
    stores_loss_mask = False
    has_loss = True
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


class Documents(RowKind):
    """Chunks of documents."""

    holds_documents = True


class Chats(RowKind):
    """Whole chats, with a mask that marks the trained tokens."""

    stores_loss_mask = True


class Prompts(RowKind):
    """Prompts to sample from. Each may have a reference completion stored beside the row."""

    stores_loss_mask = True
    has_loss = False

    def default_prompt_length(self, length: int) -> int:
        return length - 1


class Pairs(RowKind):
    """One preference pair: the prompt, stored once, and both answers."""

    description = "a prompt and two answers"
    roles = (Role("prompt", is_prompt=True), Role("chosen"), Role("rejected"))

    def longest_prompt(self, length: int) -> int:
        return length - 1

    def capacity(self, length: int, prompt_length: int | None) -> int:
        return 2 * length - (prompt_length or 0)


class Task(StrEnum):
    """Each task's stored name, and its kind of row."""

    row_kind: RowKind

    PRETRAIN = "pretrain", Documents
    SFT = "sft", Chats
    DPO = "dpo", Pairs
    PROMPTS = "prompts", Prompts

    def __new__(cls, name: str, row_kind: type[RowKind] = RowKind) -> Self:
        task = str.__new__(cls, name)
        task._value_ = name
        task.row_kind = row_kind()
        return task

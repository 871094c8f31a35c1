"""What a chat task makes of one record: its segments, and what it found on the way."""

import math
from dataclasses import dataclass, field

import numpy as np

from beam_jobs.bad_records import Dropped
from beam_jobs.block import DocumentBlock
from beam_jobs.chat.templates.formatting import Formatted
from shard_format.arithmetic import Array, starts_of
from shard_format.reasons import Drop, LeftOut, Note
from shard_format.rows.layout import LOSS_MASK, Layout
from shard_format.rows.payloads.completions import Completions
from shard_format.rows.segments import TOKENS, TRAINED, Chunks
from shard_format.tally import Group

_NO_TOKENS = np.empty(0, np.uint32)
_OF_AN_ANSWER = (LeftOut.REASONING, LeftOut.ASSISTANT_TEXT, LeftOut.WORDS_BESIDE_CALL)


@dataclass(frozen=True)
class ChatSegment:
    """One segment."""

    ids: Array
    trained: Array | None = None  # None if nothing in it is, or if the rows have no mask
    completion: Array = field(default_factory=lambda: _NO_TOKENS)  # a prompt's reference, which is not in the row
    offset: int = 0


@dataclass
class ChatNotes:
    """What a task has to say of one record. All but `lengths` is counted only if the record is kept."""

    lengths: list[int]  # of the whole block's examples, before any cut
    notes: set[Note | LeftOut] = field(default_factory=set)
    unused: set[tuple[Group, str]] = field(default_factory=set)
    tokens_cut: int = 0
    far_turns: list[int] = field(default_factory=list)  # trained answers that are in no text, as they cannot fit
    turns_left_out: int = 0
    is_strict: bool = True  # 0.2 only noted what a template left out of the prompt

    def checked(self, formatted: Formatted) -> Formatted:
        """Drops a record of which the template leaves out a call, or anything that the model was shown."""
        if formatted.left_out:
            last_answer = max(formatted.trained or formatted.turns, default=math.inf)
            if LeftOut.TOOL_CALL in formatted.left_out.values():  # the turn would teach an empty answer
                raise Dropped(Drop.TOOL_CALL_LEFT_OUT)
            if self.is_strict and any(
                at < last_answer and what not in _OF_AN_ANSWER for at, what in formatted.left_out.items()
            ):
                raise Dropped(Drop.PROMPT_LEFT_OUT)
            self.notes.update(formatted.left_out.values())
        self.unused |= formatted.unused
        return formatted


def as_chunks(block: DocumentBlock, kept: list[tuple[int, ChatSegment]], layout: Layout) -> Chunks:
    """Lays the parts end to end. `kept` holds each with the number of its example."""
    examples = np.array([number for number, _ in kept], np.int64)
    parts = [part for _, part in kept]
    sizes = np.array([len(part.ids) for part in parts], np.int64)
    segments = block.segments(examples, sizes)
    if (completions := Completions(layout)).is_stored:
        segments["completion"] = [len(part.completion) for part in parts]
        by_place = {block.documents[number].place: completions.part_of(part.completion) for number, part in kept}
        block.payloads = block.payloads | {completions.name: by_place}
    segments["offset"] = [part.offset for part in parts]
    values = {TOKENS: np.concatenate([_NO_TOKENS, *(part.ids for part in parts)])}
    if layout.has_loss_mask:
        masks = [np.zeros(len(part.ids), LOSS_MASK.dtype) if part.trained is None else part.trained for part in parts]
        values[TRAINED] = np.concatenate([np.empty(0, LOSS_MASK.dtype), *masks])
    return Chunks(values, starts_of(sizes), segments)

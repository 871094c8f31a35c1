"""What the chat tasks share: each record gives some texts, and their tokens give the record's segments."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_jobs.block import Block
from beam_jobs.chat.encoding import Tokenized
from beam_jobs.chat.formatting import LEFT_OUT_CALLS, Formatted
from beam_jobs.sources.reading import BadRecord
from beam_jobs.tasks.tools import Tools
from shard_format.rows import TOKENS, TRAINED, Array, Chunks

_CHARACTERS_AT_ONCE = 1 << 22


class Dropped(Exception):
    """A sound record that gives nothing to keep."""


@dataclass(frozen=True)
class Part:
    """One segment."""

    ids: Array
    trained: Array | None = None
    completion: int = 0  # how many of `ids`, at the end, are a reference completion and not in the row
    offset: int = 0


@dataclass
class Findings:
    """What a task has to say of one record. All but `lengths` is counted only if the record is kept."""

    notes: set[str]
    lengths: list[int]
    tokens_cut: int = 0


Texts = Callable[[Any, Tools, Findings], list[Formatted]]
Parts = Callable[[Any, list[Tokenized], Tools, Findings], list[Part]]


def note_left_out(formatted: Formatted, findings: Findings) -> Formatted:
    if LEFT_OUT_CALLS in formatted.left_out.values():  # the turn would teach the model to answer with nothing
        raise Dropped(f"{LEFT_OUT_CALLS}; give a --chat-template that shows tools")
    findings.notes.update(formatted.left_out.values())
    return formatted


def tokenize_with(texts_of: Texts, parts_of: Parts, block: Block, tools: Tools) -> Chunks:
    kept: list[tuple[int, Part]] = []
    lengths: list[int] = []
    notes: Counter[str] = Counter()
    waiting: list[tuple[int, list[Formatted], Findings]] = []
    size = 0

    def set_aside(number: int, problem: Exception) -> None:
        block.reject_example(number, problem) if isinstance(problem, BadRecord) else block.drop(str(problem))

    for number, example in enumerate(block.examples):
        findings = Findings(set(), lengths)
        try:
            texts = texts_of(example, tools, findings)
            waiting.append((number, texts, findings))
            size += sum(len(text.text) for text in texts)
        except (BadRecord, Dropped) as problem:
            set_aside(number, problem)
        if size < _CHARACTERS_AT_ONCE and number + 1 < len(block.examples):
            continue
        encoded = iter(tools.encoder.encode([text for _, texts, _ in waiting for text in texts], block.tally))
        for waited, texts, findings in waiting:
            try:
                results = _all_good([next(encoded) for _ in texts])
                kept += [(waited, part) for part in parts_of(block.examples[waited], results, tools, findings)]
                notes.update(findings.notes)
                block.tally["tokens_cut"] += findings.tokens_cut
            except (BadRecord, Dropped) as problem:
                set_aside(waited, problem)
        waiting, size = [], 0
    for note, count in sorted(notes.items()):
        block.note(note, count)
    block.note_lengths(np.array(lengths, np.int64), tools.job.layout.length)
    return _chunks(block, kept, tools)


def _all_good(results: Sequence[Tokenized | BadRecord]) -> list[Tokenized]:
    for result in results:
        if isinstance(result, BadRecord):
            raise result
    return list(results)  # type: ignore[arg-type]


def _chunks(block: Block, kept: list[tuple[int, Part]], tools: Tools) -> Chunks:
    parts = [part for _, part in kept]
    sizes = np.array([len(part.ids) for part in parts], np.int64)
    completions = np.array([part.completion for part in parts], np.int64)
    segments = block.segments(np.array([number for number, _ in kept], np.int64), sizes - completions)
    segments["completion"], segments["offset"] = completions, [part.offset for part in parts]
    values = {TOKENS: np.concatenate([np.empty(0, np.uint32), *(part.ids for part in parts)])}
    if any(column.name == TRAINED for column in tools.job.layout.columns):
        masks = (np.zeros(len(part.ids), np.uint8) if part.trained is None else part.trained for part in parts)
        values[TRAINED] = np.concatenate([np.empty(0, np.uint8), *masks])
    return Chunks(values, np.cumsum(sizes) - sizes, segments)

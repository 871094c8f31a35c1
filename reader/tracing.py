"""What was in a batch or a row: each segment, with the file and record that it came from."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np

from reader.decoding import decode_runs, decoder_for
from reader.schedule import Schedule, source_at
from reader.settings import Ending
from reader.sources import Source
from shard_format import UsageError
from shard_format.rows import TOKENS, TRAINED, Array, decode_rows
from shard_format.snapshot import Snapshot


@dataclass(frozen=True)
class Segment:
    batch_row: int
    start: int  # in the row
    length: int
    dataset: str
    row: int  # in the dataset
    file: str
    record: int  # the line or record number in the file, from 1
    offset: int  # of the segment's first token in its document
    tokens: Array = field(repr=False, compare=False)
    trained: Array = field(repr=False, compare=False)
    completion: Array = field(repr=False, compare=False)  # a prompt's reference completion
    role: str  # segment, or for DPO: prompt, chosen or rejected
    completion_budget: int  # its length, or the room that the prompt leaves in max_target_length if that is less
    _stored: Snapshot = field(repr=False, compare=False)

    @property
    def text(self) -> str:
        return decoder_for(self._stored)(self.tokens.tolist())

    @property
    def runs(self) -> list[tuple[str, bool]]:
        """The text in stretches, each with whether it is trained."""
        return decode_runs(decoder_for(self._stored), self.tokens, self.trained)

    @property
    def completion_text(self) -> str:
        return decoder_for(self._stored)(self.completion.tolist())


def trace_step(schedule: Schedule, sources: Mapping[str, Source], step: int, ending: Ending) -> list[Segment]:
    """Empty after the last step."""
    if step < 0:
        raise UsageError(f"Steps count from 0, so there is no step {step}.")
    if (end := schedule.end(ending)) is not None and step >= end:
        return []
    segments = [
        segment
        for source, slots, rows in schedule.batch_rows(step, sources)
        for slot, row in zip(slots.tolist(), rows.tolist(), strict=True)
        for segment in row_segments(source, row, slot)
    ]
    return sorted(segments, key=lambda segment: (segment.batch_row, segment.start))


def row_segments(source: Source, row: int, batch_row: int = 0) -> Iterator[Segment]:
    stored, layout = source.stored, source.layout
    if stored is None:
        raise UsageError("Synthetic rows have no source to trace.")
    if not 0 <= row < source.rows:
        raise UsageError(f"{source.name} has rows 0 to {source.rows - 1}, so there is no row {row}.")
    shard, offset = (int(found[0]) for found in source.locate(np.array([row])))
    rows = decode_rows(layout, [source.open_shard(shard).read(offset)])
    tokens = rows.values[TOKENS][0].astype(np.int32)
    trained = rows.values[TRAINED][0] > 0 if TRAINED in rows.values else np.ones(len(tokens), bool)
    if layout.task == "dpo":
        trained[: rows.segments["length"][0]] = False
    tails = np.frombuffer(rows.completions[0], layout.columns[0].dtype).astype(np.int32)
    completions = np.split(tails, np.cumsum(rows.segments["completion"]))
    roles = ("prompt", "chosen", "rejected") if layout.task == "dpo" else repeat("segment")
    for entry, start, completion, role in zip(
        rows.segments, rows.segment_starts().tolist(), completions, roles, strict=False
    ):
        length = int(entry["length"])
        file, record = stored.origin(shard, int(entry["piece"]), int(entry["record"]))
        place = (batch_row, start, length, source.name, row, file, record, int(entry["offset"]))
        window, budget = slice(start, start + length), max(0, min(len(completion), layout.length - length))
        yield Segment(*place, tokens[window], trained[window], completion, role, budget, stored)


def trace_state(state: Mapping[str, Any], paths: Iterable[str | os.PathLike[str]], step: int) -> list[Segment]:
    """A step of the run that saved this state. `paths` say where its datasets are now, in any order."""
    schedule, _ = Schedule.from_state(state)
    cursors, sources = schedule.phase_at(max(0, step)).cursors, {}
    for source in map(Source.open, paths):
        if cursor := cursors.get(source.id):
            sources[source.id] = source_at(source, cursor)
    return trace_step(schedule, sources, step, Ending.FILL_LAST)  # a state does not say how the run ends

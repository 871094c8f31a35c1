"""The steps at which a run reads some tokens of a stored row. It undoes the permutation, and bisects the steps."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial

from reader.ordering.cursor import Cursor
from reader.ordering.order import EpochPart
from reader.ordering.schedule import Schedule
from reader.settings import Ending
from reader.sources import Source

_PAST_ANY_RUN = 1 << 48  # steps

_Place = tuple[int, int, float]  # an epoch, the rows that it has begun, and the tokens that are read of the last


def steps_of(schedule: Schedule, now: int, source: Source, row: int, tokens: range) -> list[int]:
    """Returns every step before `now` that had any of these tokens of a stored row, and those that next will.

    Only the phases in this snapshot of the source count. A reading that was skipped has no step.
    """
    number = source.numbering.number_of(row)
    if number is None:
        return []
    found: set[int] = set()
    end = schedule.end(Ending.FILL_LAST)
    stops = [*(phase.step for phase in schedule.phases[1:]), _PAST_ANY_RUN if end is None else end]
    by_epoch = schedule.laned_run.steps_by_epoch if schedule.order.lanes else partial(_steps_by_epoch, schedule)
    for phase_number, (phase, stop) in enumerate(zip(schedule.phases, stops, strict=True)):
        cursor = phase.cursors[source.id] if source.id in phase.shares else None
        if cursor and cursor.snapshot == source.snapshot and number < cursor.rows:
            for steps in by_epoch(phase_number, range(phase.step, stop), source, number, tokens):
                found.update(steps)
                if steps and steps[0] >= now:
                    return sorted(found)
    return sorted(found)


def _steps_by_epoch(
    schedule: Schedule, phase_number: int, steps: range, source: Source, row: int, tokens: range
) -> Iterator[list[int]]:
    """Yields the phase's steps that have the tokens, for each of its epochs."""
    phase = schedule.phases[phase_number]

    def reached(step: int) -> _Place:
        return _place(phase.cursors_at(step)[source.id])

    def step_with(place: _Place) -> int:
        return steps.start + bisect_left(steps, True, key=lambda step: reached(step + 1) > place)

    start = phase.cursors[source.id]
    last_epoch, _, _ = reached(steps.stop)
    for epoch in range(start.epoch, last_epoch + 1):
        part = EpochPart.holding(row, source, epoch, start.parts if epoch == start.epoch else (start.rows,))
        begun = part.first + schedule.order.position_of(part, row) + 1
        first, last = max((epoch, begun, tokens[0]), _place(start)), (epoch, begun, tokens[-1])
        found = []
        while first <= last and (step := step_with(first)) < steps.stop:
            found.append(step)
            first = reached(step + 1)
        yield found


def _place(cursor: Cursor) -> _Place:
    return cursor.epoch, cursor.position, cursor.resume_at or math.inf

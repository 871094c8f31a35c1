"""Which rows make up the batch at each step.

A run is a short list of phases. A new one starts at a stage of a mixture or of the batch size, at a skip, and wherever
a run resumed with other settings.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from reader.ordering.cursor import WHOLE_ROWS, Cursor, Cut
from reader.ordering.interleave import SHARE_BITS, Stretch, stretches
from reader.ordering.order import Order, next_rows
from reader.settings import Ending, Moment, Settings, WeightsBy
from reader.sources import Source
from shard_format import UsageError
from shard_format.arithmetic import Array, ceil_div


class Steering(msgspec.Struct, frozen=True, rename={"interleaved": "mixed", "cuts": "splits"}):
    """What only some phases have. `rename` gives the keys that a state has."""

    interleaved: int = 0  # how far the interleave had gone, if it goes on from the phase before
    caps: dict[str, int] = {}  # on a source's stored rows, over the whole run
    cuts: dict[str, Cut] = {}


@dataclass(frozen=True)
class Phase:
    """A run of steps in which nothing changes, so that any of them is a little arithmetic away."""

    step: int
    batch_size: int
    epochs: int | None
    shares: dict[str, int]  # of the rows that are delivered, for the sources that are being read
    cursors: dict[str, Cursor]  # at `step`, for every source that the run has known
    steering: Steering = Steering()

    @property
    def rows(self) -> int | None:
        """How many rows are left to deliver at the start of the phase, or None if they never end."""
        return self._stretches[-1].stop if self._stretches else 0

    def cut_of(self, source: str) -> Cut:
        return self.steering.cuts.get(source, WHOLE_ROWS)

    def draws(self, step: int, count: int) -> Iterator[tuple[str, Cursor, Array]]:
        """Yields each source, its cursor at `step`, and its slots in the next `count` rows."""
        start = self._rows_before(step)
        slots_of = defaultdict(list)
        for stretch in self._stretches:
            first = max(start, stretch.start)
            stop = start + count if stretch.stop is None else min(start + count, stretch.stop)
            if first < stop:
                for source, slots in stretch.slots(first, stop - first):
                    slots_of[source].append(slots + (first - start))
        cursors = self.cursors_at(step)
        for source, slots_by_stretch in slots_of.items():
            yield source, cursors[source], np.concatenate(slots_by_stretch)

    def cursors_at(self, step: int) -> dict[str, Cursor]:
        """Returns where every source stands at the start of a step."""
        row = self._rows_before(step)
        stretch = self._stretch_at(row)
        given = stretch.given_before(row) if stretch else {}
        return self.cursors | {key: self.cut_of(key).advanced(self.cursors[key], count) for key, count in given.items()}

    def going_on(self, step: int, skipped_steps: int = 0) -> "Phase":
        """Returns a phase from `step` on, with the batches that this one has from `step + skipped_steps` on."""
        row = self._rows_before(step + skipped_steps)
        stretch = self._stretch_at(row)
        interleaved = stretch.place(row) if stretch and len(stretch.shares) > 1 else 0
        cursors = self.cursors_at(step + skipped_steps)
        steering = msgspec.structs.replace(self.steering, interleaved=interleaved)
        return replace(self, step=step, cursors=cursors, steering=steering)

    @cached_property
    def _stretches(self) -> list[Stretch]:
        limits = {source: limit for source in self.shares if (limit := self._rows_left(source)) is not None}
        return stretches(self.shares, limits, self.steering.interleaved)

    def _rows_left(self, source: str) -> int | None:
        cursor = self.cursors[source]
        end = min(self.steering.caps.get(source, math.inf), (self.epochs or math.inf) * cursor.rows)
        if end == math.inf:
            return None
        stored_rows = int(end) - cursor.epoch * cursor.rows - cursor.position
        cut = self.cut_of(source)
        return stored_rows * cut.fragments_of_a_row + cut.fragments_left(cursor) if stored_rows >= 0 else 0

    def _rows_before(self, step: int) -> int:
        rows = (step - self.step) * self.batch_size
        return rows if self.rows is None else min(rows, self.rows)

    def _stretch_at(self, row: int) -> Stretch | None:
        return next((stretch for stretch in reversed(self._stretches) if stretch.start <= row), None)


class SourceRows(NamedTuple):
    """A source's part of a global batch."""

    source: Source
    slots: Array
    rows: Array  # the stored row for each slot
    starts: Array | None  # the token of that row at which each starts, if rows are cut


@dataclass(frozen=True)
class Schedule:
    order: Order
    phases: tuple[Phase, ...]

    @classmethod
    def begin(cls, settings: Settings) -> "Schedule":
        return cls(settings.order, ()).continued(0, settings)

    def continued(self, step: int, settings: Settings) -> "Schedule":
        """Keeps what came before `step`, and goes on from there with these settings and their snapshots."""
        phases = [phase for phase in self.phases if phase.step <= step]
        step_of = partial(step_at, phases, settings)
        while True:
            weights, batch_size = settings.weights.at(step, step_of), settings.batch_sizes.at(step, step_of)
            if new_phase := _phase_for(step, weights, batch_size, settings, phases):
                phases[:] = [*(phase for phase in phases if phase.step < step), new_phase]
            schedule = Schedule(self.order, tuple(phases))
            changes = settings.weights.changes_after(step, step_of) + settings.batch_sizes.changes_after(step, step_of)
            end = schedule.end(settings.ending)
            if not changes or (end is not None and end < min(changes)):
                return schedule
            step = min(changes)

    def skipping(self, step: int, count: int, settings: Settings) -> "Schedule":
        """Gives `step` the batch that would have come `count` later, were nothing to change meanwhile."""
        earlier = [phase for phase in self.phases if phase.step < step]
        return Schedule(self.order, (*earlier, self.phase_at(step).going_on(step, count))).continued(step, settings)

    def phase_at(self, step: int) -> Phase:
        return self.phases[bisect_right(self.phases, step, key=lambda phase: phase.step) - 1]

    def end(self, ending: Ending) -> int | None:
        """Returns the step after the last, or None if the run never ends."""
        phase = self.phases[-1]
        if phase.rows is None or ending is Ending.PAD_FOREVER:
            return None
        if ending is Ending.DROP_REMAINDER:
            return phase.step + phase.rows // phase.batch_size
        return phase.step + ceil_div(phase.rows, phase.batch_size)

    def step_leaving(self, rows: float, since: int) -> int:
        """In a run that ends, returns the first step at which no more than so many rows are left."""
        phases = self.phases[self.phases.index(self.phase_at(since)) :]
        for phase, next_step in zip(phases, [*(phase.step for phase in phases[1:]), math.inf], strict=True):
            step = phase.step + math.ceil(max(0, (phase.rows or 0) - rows) / phase.batch_size)
            if step <= next_step:
                break
        return step

    def batch_rows(self, step: int, sources: Mapping[str, Source]) -> Iterator[SourceRows]:
        """Yields each source in a step's global batch, with the rows that it gives."""
        phase = self.phase_at(step)
        for key, cursor, slots in phase.draws(step, phase.batch_size):
            if not len(slots):
                continue
            if key not in sources or sources[key].snapshot < cursor.snapshot:
                wanted = f"snapshot {cursor.snapshot} of the dataset with id {key}"
                raise UsageError(f"Step {step} read {wanted}, which is not among the sources given.")
            if key in phase.steering.cuts:
                cursor, which, starts = phase.cut_of(key).next_fragments(cursor, len(slots))
                rows = next_rows(sources[key], cursor, int(which[-1]) + 1, self.order)[which]
            else:
                rows, starts = next_rows(sources[key], cursor, len(slots), self.order), None
            yield SourceRows(sources[key], slots, rows, starts)

    def coming(self, step: int, steps: int) -> Iterator[tuple[str, Cursor, int, int | None]]:
        """For the next few steps, yields each source, its cursor, the stored rows that it will give, and its epochs."""
        last_step = step + steps
        for phase in (self.phase_at(step), *(phase for phase in self.phases if step < phase.step < last_step)):
            first_step = max(step, phase.step)
            for key, cursor, slots in phase.draws(first_step, (last_step - first_step) * phase.batch_size):
                rows = ceil_div(len(slots), phase.cut_of(key).fragments_of_a_row)
                yield key, cursor.before_unfinished_row(), rows, phase.epochs


def tokens_a_step(phase: Phase, settings: Settings) -> int:
    """Counts as a trainer does: the batch size times the length, with padding."""
    lengths = [cut.length for cut in phase.steering.cuts.values()]
    lengths += [settings.sources[key].layout.length for key in phase.shares if key in settings.sources]
    return phase.batch_size * (lengths[0] if lengths else settings.layout.length)


def step_at(phases: Sequence[Phase], settings: Settings, moment: Moment) -> int:
    """Returns the first step from a moment on, if the last phase were to go on for ever."""
    if not moment.is_in_tokens or not phases:
        return moment.amount
    tokens = moment.amount
    for phase, following in pairwise(phases):
        in_phase = (following.step - phase.step) * tokens_a_step(phase, settings)
        if tokens <= in_phase:
            break
        tokens -= in_phase
    else:
        phase = phases[-1]
    return phase.step + ceil_div(tokens, tokens_a_step(phase, settings))


def _phase_for(
    step: int, weights: dict[str, float], size: int, settings: Settings, earlier: list[Phase]
) -> Phase | None:
    """Returns the phase that starts at a step, or None if the last one can simply go on."""
    last = earlier[-1] if earlier else None
    reached = last.cursors_at(step) if last else {}
    cursors = dict(reached)
    for key, source in settings.sources.items():
        if key not in cursors:
            cursors[key] = Cursor.at_start(source)
        elif cursors[key].snapshot != source.snapshot:
            cursors[key] = cursors[key].moved_to(source)
    cuts = _cuts(settings, cursors)
    caps = {}
    for key, cap in sorted(settings.caps.items()):
        history = [*(phase.cursors[key] for phase in earlier if key in phase.cursors), cursors[key]]
        caps[key] = cap.rows(settings.sources[key], _rows_never_read(history))
    shares = _row_shares(weights, cuts, settings)
    phase = Phase(step, size, settings.epochs, shares, dict(sorted(cursors.items())), Steering(0, caps, cuts))
    if last is None or _settings_of(phase) != _settings_of(last):
        return phase
    if cursors == reached:
        return None
    has_the_same_rows = all(key in reached and reached[key].rows == cursor.rows for key, cursor in cursors.items())
    return replace(last.going_on(step), cursors=phase.cursors) if has_the_same_rows else phase  # as after a removal


def _rows_never_read(history: list[Cursor]) -> int:
    """A cursor stands at `epoch * rows + position`, but the epochs before an append had fewer rows."""
    return sum(later.epoch * (later.rows - cursor.rows) for cursor, later in pairwise(history))


def _settings_of(phase: Phase) -> tuple[object, ...]:
    """A cut into whole rows serves only to finish a row, so it changes nothing once that is done."""
    cuts = {key: cut for key, cut in phase.steering.cuts.items() if cut.fragments_of_a_row > 1}
    return phase.batch_size, phase.epochs, phase.shares, phase.steering.caps, cuts


def _cuts(settings: Settings, cursors: Mapping[str, Cursor]) -> dict[str, Cut]:
    length = settings.layout.length
    return {
        key: Cut(source.layout.length, length)
        for key, source in sorted(settings.sources.items())
        if source.layout.length > length or cursors[key].resume_at
    }


def _row_shares(weights: dict[str, float], cuts: dict[str, Cut], settings: Settings) -> dict[str, int]:
    """Turns shares of tokens or examples into shares of rows: a source with emptier rows needs more of them."""
    rates = {}
    for key, weight in sorted(weights.items()):
        source = settings.sources[key]
        if weight:
            amount = source.tokens if settings.weights_by is WeightsBy.TOKENS else source.examples
            rates[key] = weight * (source.rows * cuts.get(key, WHOLE_ROWS).fragments_of_a_row) / amount
    total = math.fsum(rates.values())  # `sum` rounds differently from Python 3.12 on
    return {key: max(1, round(rate / total * (1 << SHARE_BITS))) for key, rate in rates.items()}

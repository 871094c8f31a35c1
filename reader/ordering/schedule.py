"""Which rows make up the batch at each step.

A run is a short list of phases. A new one starts at a stage of a mixture or of the batch size, at a skip, and wherever
a run resumed with other settings. After a skip or a removal, it carries on the interleave of the one before,
so no other row changes its place.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise, starmap

import msgspec

from reader.ordering.cursor import WHOLE_ROWS, Cursor, Cut
from reader.ordering.interleave import SHARE_BITS
from reader.ordering.lanes.run import LanedRun
from reader.ordering.order import Order, SourceRows, Window, next_rows, windows_ahead
from reader.ordering.phase import LaneShape, Phase, Steering
from reader.settings import Ending, Moment, Settings, WeightsBy
from reader.sources import Source
from shard_format import UsageError
from shard_format.arithmetic import Array, ceil_div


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
        if self.order.lanes and _has_changed_only_settings_at(step, phases):
            phases.pop()  # so that, if they change back, the strands go on as they were
        step_of = partial(step_at, phases, settings)
        while True:
            weights, batch_size = settings.weights.at(step, step_of), settings.batch_sizes.at(step, step_of)
            if new_phase := _phase_for(step, weights, batch_size, settings, phases):
                phases[:] = [*self._kept_before(step, phases), new_phase]
            schedule = Schedule(self.order, tuple(phases))
            changes = settings.weights.changes_after(step, step_of) + settings.batch_sizes.changes_after(step, step_of)
            end = schedule.end(settings.ending)
            if not changes or (end is not None and end < min(changes)):
                return schedule
            step = min(changes)

    def skipping(self, step: int, count: int, settings: Settings) -> "Schedule":
        """Gives `step` the batch that would have come `count` later, were nothing to change meanwhile."""
        earlier = self._kept_before(step, self.phases)
        return Schedule(self.order, (*earlier, self.phase_at(step).going_on(step, count))).continued(step, settings)

    def _kept_before(self, step: int, phases: Sequence[Phase]) -> list[Phase]:
        """Returns those before a new phase. Lanes need one that has had no step too, as rows were skipped in it."""
        return [phase for phase in phases if phase.step < step or (self.order.lanes and phase.step == step)]

    @cached_property
    def laned_run(self) -> LanedRun:
        return LanedRun(self.order, self.phases)

    def __getstate__(self) -> dict[str, object]:
        """Leaves out `laned_run`, which is large and can be worked out again."""
        return {"order": self.order, "phases": self.phases}

    def phase_at(self, step: int) -> Phase:
        return self.phases[self._number_at(step)]

    def by_phase(self, steps: range) -> Iterator[range]:
        """Cuts the steps wherever a phase begins."""
        between = self.phases[self._number_at(steps.start) + 1 : self._number_at(steps[-1]) + 1]
        return starmap(range, pairwise([steps.start, *sorted({phase.step for phase in between}), steps.stop]))

    def _number_at(self, step: int) -> int:
        return bisect_right(self.phases, step, key=lambda phase: phase.step) - 1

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
        phases = self.phases[self._number_at(since) :]
        for phase, next_step in zip(phases, [*(phase.step for phase in phases[1:]), math.inf], strict=True):
            step = phase.step + math.ceil(max(0, (phase.rows or 0) - rows) / phase.batch_size)
            if step <= next_step:
                break
        return step

    def batch_rows(self, step: int, sources: Mapping[str, Source], count: int = 1) -> Iterator[SourceRows]:
        """Yields each source's rows in the global batches of `count` steps of one phase. Slots count through them."""
        number = self._number_at(step)
        phase = self.phases[number]

        def source_of(key: str) -> Source:
            if key not in sources or sources[key].snapshot < phase.cursors[key].snapshot:
                wanted = f"snapshot {phase.cursors[key].snapshot} of the dataset with id {key}"
                raise UsageError(f"Step {step} read {wanted}, which is not among the sources given.")
            return sources[key]

        if self.order.lanes:
            for later in range(count):
                for drawn in self.laned_run.batch_rows(number, step + later, source_of):
                    yield drawn._replace(slots=drawn.slots + later * phase.batch_size)
            return
        for key, cursor, slots in phase.draws(step, count * phase.batch_size):
            if not len(slots):
                continue
            source = source_of(key)
            if cut := phase.steering.cuts.get(key):
                cursor, which, starts = cut.next_fragments(cursor, len(slots))
                rows = next_rows(source, cursor, int(which[-1]) + 1, self.order)[which]
                yield SourceRows(source, slots, rows, (starts, starts + cut.length))
            else:
                yield SourceRows(source, slots, next_rows(source, cursor, len(slots), self.order), None)

    def coming(
        self, steps: range, sources: Mapping[str, Source], own_strands: Mapping[int, Array]
    ) -> Iterator[list[Window]]:
        """Yields each of these sources' windows for some steps, and a little more.

        With lanes, they have only the shards of `own_strands`, which are given for each batch size.
        """
        for number in sorted({self._number_at(step) for step in steps}):
            phase = self.phases[number]
            own = range(max(steps.start, phase.step), steps.stop)
            if self.order.lanes:
                yield from self.laned_run.windows(number, own, sources.values(), own_strands[phase.batch_size])
                continue
            for key, cursor, slots in phase.draws(own.start, len(own) * phase.batch_size):
                if key in sources:
                    rows = ceil_div(len(slots), phase.cut_of(key).fragments_of_a_row)
                    start = cursor.before_unfinished_row()
                    yield list(windows_ahead(sources[key], start, rows, self.order, phase.epochs))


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
    order = settings.order
    shape = LaneShape(order.strands, settings.microbatches or 1) if order.lanes else msgspec.UNSET
    phase = Phase(step, size, settings.epochs, shares, dict(sorted(cursors.items())), Steering(0, caps, cuts, shape))
    if last is None:
        return phase
    has_the_same_rows = all(key in reached and reached[key].rows == cursor.rows for key, cursor in cursors.items())
    if _settings_of(phase) != _settings_of(last) or not has_the_same_rows:
        if not order.lanes:
            return phase
        if _interleave_of(phase) == _interleave_of(last):  # only the end has moved, so the strands go on
            interleaved = last.going_on(step).steering.interleaved
            return replace(phase, steering=msgspec.structs.replace(phase.steering, interleaved=interleaved))
        run = LanedRun(order, [*earlier, phase])
        recounted = {key: run.cursor_at_a_new_length(settings.sources[key]) for key in shares}
        return replace(phase, cursors=phase.cursors | recounted)
    if cursors == reached and shape == last.steering.lane_shape:
        return None
    going_on = last.going_on(step)  # as after a removal
    return replace(
        going_on, cursors=phase.cursors, steering=msgspec.structs.replace(going_on.steering, lane_shape=shape)
    )


def _rows_never_read(history: list[Cursor]) -> int:
    """A cursor stands at `epoch * rows + position`, but the epochs before an append had fewer rows."""
    return sum(later.epoch * (later.rows - cursor.rows) for cursor, later in pairwise(history))


def _has_changed_only_settings_at(step: int, phases: Sequence[Phase]) -> bool:
    """Returns whether the last phase starts at this step, with no skip and no move to a snapshot."""
    return len(phases) > 1 and phases[-1].step == step and phases[-1].cursors == phases[-2].cursors_at(step)


def _settings_of(phase: Phase) -> tuple[object, ...]:
    return *_interleave_of(phase), phase.epochs, phase.steering.caps


def _interleave_of(phase: Phase) -> tuple[object, ...]:
    """A cut into whole rows serves only to finish a row, so it changes nothing once that is done."""
    cuts = {key: cut for key, cut in phase.steering.cuts.items() if cut.fragments_of_a_row > 1}
    return phase.batch_size, phase.shares, cuts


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

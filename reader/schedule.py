"""Which rows make up the batch at each step, and the state that records it.

A run is a short list of phases. Within one, nothing changes, so any step is a little arithmetic away. A new phase
starts at a stage of a mixture, and wherever a run resumed with other settings.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from reader.interleave import SHARE_BITS, interleave
from reader.order import Cursor, Shuffle, next_rows
from reader.permutation import ORDER_VERSION
from reader.settings import Ending, Settings, Stage
from reader.sources import Source
from shard_format import UsageError
from shard_format.rows import Array

STATE_VERSION = 1


@dataclass(frozen=True)
class Phase:
    step: int
    batch_size: int
    epochs: int | None
    shares: dict[str, int]  # of rows, for the sources that are being read
    cursors: dict[str, Cursor]  # at `step`, for every source that the run has known

    @property
    def rows(self) -> int | None:
        """How many are left to read at the start of the phase."""
        if self.epochs is None:
            return None
        (cursor,) = (self.cursors[source] for source in self.shares)
        return max(0, (self.epochs - cursor.epoch) * cursor.rows - cursor.position)

    def draws(self, step: int, count: int) -> Iterator[tuple[str, int, Array]]:
        """Each source, the rows that it gave in this phase before `step`, and its slots among the next `count`."""
        start, left = (step - self.step) * self.batch_size, self.rows
        if left is not None:
            start, count = min(start, left), max(0, min(count, left - start))
        ids = sorted(self.shares)
        for number, before, slots in interleave([self.shares[source] for source in ids], start, count):
            yield ids[number], before, slots

    def cursors_at(self, step: int) -> dict[str, Cursor]:
        return self.cursors | {source: self.cursors[source].advanced(n) for source, n, _ in self.draws(step, 0)}


@dataclass(frozen=True)
class Schedule:
    shuffle: Shuffle | None
    phases: tuple[Phase, ...]

    @classmethod
    def begin(cls, settings: Settings) -> "Schedule":
        return cls(settings.shuffle, ()).continued(0, settings)

    def continued(self, step: int, settings: Settings) -> "Schedule":
        """Keeps what came before `step`, and goes on from there with these settings and their snapshots."""
        phases = [phase for phase in self.phases if phase.step <= step]
        current = max((stage for stage in settings.stages if stage.step <= step), key=lambda stage: stage.step)
        for stage in (replace(current, step=step), *(stage for stage in settings.stages if stage.step > step)):
            last = phases[-1] if phases else None
            cursors = last.cursors_at(stage.step) if last else {}
            moved = {
                key: cursors[key].moved_to(source) if key in cursors else Cursor.at_start(source)
                for key, source in settings.sources.items()
                if key not in cursors or cursors[key].snapshot != source.snapshot
            }
            terms = (settings.batch_size, settings.epochs, _row_shares(stage, settings.sources))
            if moved or last is None or terms != (last.batch_size, last.epochs, last.shares):
                phases = [phase for phase in phases if phase.step < stage.step]
                phases.append(Phase(stage.step, *terms, dict(sorted((cursors | moved).items()))))
        return Schedule(self.shuffle, tuple(phases))

    def phase_at(self, step: int) -> Phase:
        return self.phases[bisect_right(self.phases, step, key=lambda phase: phase.step) - 1]

    def end(self, ending: Ending) -> int | None:
        """The step after the last."""
        phase = self.phases[-1]
        if phase.rows is None or ending is Ending.PAD_FOREVER:
            return None
        return phase.step + (phase.rows + (phase.batch_size - 1) * (ending is Ending.FILL_LAST)) // phase.batch_size

    def batch_rows(self, step: int, sources: Mapping[str, Source]) -> Iterator[tuple[Source, Array, Array]]:
        """For each source in the global batch: its slots there, and the rows that fill them."""
        phase = self.phase_at(step)
        for key, before, slots in phase.draws(step, phase.batch_size):
            if not len(slots):
                continue
            if key not in sources or sources[key].snapshot < phase.cursors[key].snapshot:
                wanted = f"snapshot {phase.cursors[key].snapshot} of the dataset with id {key}"
                raise UsageError(f"Step {step} read {wanted}, which is not among the sources given.")
            cursor = phase.cursors[key].advanced(before)
            yield sources[key], slots, next_rows(sources[key], cursor, len(slots), self.shuffle)

    def state(self, step: int) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "order": ORDER_VERSION,
            "step": step,
            "shuffle": self.shuffle and asdict(self.shuffle),
            "phases": [
                vars(phase)
                | {"shares": dict(phase.shares)}
                | {"cursors": {key: vars(c) | {"parts": list(c.parts)} for key, c in phase.cursors.items()}}
                for phase in self.phases
            ],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> tuple[Self, int]:
        try:
            if state["version"] > STATE_VERSION or state["order"] > ORDER_VERSION:
                raise UsageError("The reader state is from a newer version of tokenmill. Upgrade tokenmill.")
            phases = []
            for phase in state["phases"]:
                cursors = {key: Cursor(**c | {"parts": tuple(c["parts"])}) for key, c in phase["cursors"].items()}
                phases.append(Phase(**phase | {"cursors": cursors}))
            if not phases or state["step"] < 0:
                raise KeyError("phases")
            return cls(state["shuffle"] and Shuffle(**state["shuffle"]), tuple(phases)), int(state["step"])
        except (KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"This is not a state from a tokenmill reader's get_state(): {error!r}") from None


def restore(state: Mapping[str, Any], settings: Settings) -> tuple[Schedule, int, Settings]:
    """The schedule and step to go on with, and the settings with each source at the state's snapshot."""
    schedule, step = Schedule.from_state(state)
    if schedule.shuffle != settings.shuffle:
        found, wanted = (_describe(shuffle) for shuffle in (schedule.shuffle, settings.shuffle))
        raise UsageError(f"The state is from a reader with {found}, but this one has {wanted}.")
    cursors = schedule.phase_at(step).cursors
    if cursors.keys().isdisjoint(settings.sources):
        ours = ", ".join(f"{source.name} has id {key}" for key, source in settings.sources.items())
        raise UsageError(f"The state is from another dataset: it has id {', '.join(cursors)}, but {ours}.")
    sources = dict(settings.sources)
    for key in cursors.keys() & sources.keys():
        cursor, name = cursors[key], sources[key].name
        if settings.is_pinned and cursor.snapshot != sources[key].snapshot:
            raise UsageError(
                f"The state is at snapshot {cursor.snapshot} of {name}, but snapshot={sources[key].snapshot} was asked "
                "for. Leave `snapshot` out, restore, and then call move_to_snapshot()."
            )
        sources[key] = source_at(sources[key], cursor)
    settings = replace(settings, sources=sources)
    return schedule.continued(step, settings), step, settings


def source_at(source: Source, cursor: Cursor) -> Source:
    source = source.at(cursor.snapshot)
    if source.digest != cursor.digest:
        raise UsageError(f"Snapshot {cursor.snapshot} of {source.name} has other rows than the one in the state had.")
    return source


def _describe(shuffle: Shuffle | None) -> str:
    return f"shuffle seed {shuffle.seed} and window {shuffle.window}" if shuffle else "no shuffle (and so no seed)"


def _row_shares(stage: Stage, sources: Mapping[str, Source]) -> dict[str, int]:
    """A source with emptier rows needs more of them for the same share of tokens."""
    rates = {key: w * sources[key].rows / sources[key].tokens for key, w in sorted(stage.weights.items()) if w}
    total = math.fsum(rates.values())  # `sum` rounds differently from Python 3.12 on
    return {key: max(1, round(rate / total * (1 << SHARE_BITS))) for key, rate in rates.items()}

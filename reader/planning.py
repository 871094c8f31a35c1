"""What a run will read of each source in each of its stages."""

from dataclasses import dataclass

from reader.ordering.schedule import Schedule, step_at, tokens_a_step
from reader.settings import Moment, Settings
from shard_format import UsageError


@dataclass(frozen=True)
class SourceUse:
    tokens: int  # without padding, at the source's mean fill
    epochs: float


@dataclass(frozen=True)
class PlannedStage:
    first_step: int
    steps: int
    batch_size: int
    tokens: int  # with padding
    sources: dict[str, SourceUse]  # by name


@dataclass(frozen=True)
class Plan:
    stages: list[PlannedStage]
    ends_early: bool  # the data runs out before the tokens that were asked for

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    @property
    def tokens(self) -> int:
        return sum(stage.tokens for stage in self.stages)

    @property
    def totals(self) -> dict[str, SourceUse]:
        totals: dict[str, SourceUse] = {}
        for stage in self.stages:
            for name, use in stage.sources.items():
                so_far = totals.get(name, SourceUse(0, 0))
                totals[name] = SourceUse(so_far.tokens + use.tokens, so_far.epochs + use.epochs)
        return totals


def plan_run(settings: Settings, tokens: int | None) -> Plan:
    schedule = Schedule.begin(settings)
    end = schedule.end(settings.ending)
    wanted = None if tokens is None else step_at(schedule.phases, settings, Moment(tokens, is_in_tokens=True))
    if end is None and wanted is None:
        raise UsageError("This run repeats for ever. Give its length in tokens, such as 20B.")
    last = min(step for step in (end, wanted) if step is not None)
    phases = [phase for phase in schedule.phases if phase.step < last]
    stages = []
    for phase, stop in zip(phases, [*(phase.step for phase in phases[1:]), last], strict=False):
        reached = phase.cursors_at(stop)
        uses = {}
        for key, source in settings.sources.items():
            before, after = phase.cursors[key], reached[key]
            epochs = after.epoch - before.epoch + (after.position - before.position) / source.rows
            uses[source.name] = SourceUse(round(epochs * source.tokens), epochs)
        steps = stop - phase.step
        stages.append(PlannedStage(phase.step, steps, phase.batch_size, steps * tokens_a_step(phase, settings), uses))
    return Plan(stages, ends_early=wanted is not None and last < wanted)

"""A reader's place in its run, and the ways to save, restore and change it. It needs neither Grain nor JAX."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from reader.arguments import whole
from reader.ordering.schedule import Schedule
from reader.ordering.state import restore, state_of
from reader.settings import Settings
from reader.tracing import Segment, trace_step
from shard_format import UsageError
from shard_format.io.stored_json import digest


class Progress:
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._schedule = Schedule.begin(settings)
        self._step = settings.first_step

    @property
    def step(self) -> int:
        """The number of the next batch, from 0."""
        return self._step

    def get_state(self) -> dict[str, Any]:
        """Returns the place in the run. It is small, plain JSON, and the same on every host."""
        return state_of(self._schedule, self._step, self._settings)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes to a state's place, without reading the batches before it.

        The time grows with the run's changes of settings and with the sources that have run out, not with the step.

        Args:
            state: From `get_state`. The batch size, hosts, epochs and mixture may have changed since.
        """
        self._schedule, self._step, self._settings = restore(state, self._settings)
        self._moved()

    def skip(self, count: int) -> None:
        """Passes over batches without reading them, as quickly for many as for one. Call it on every host.

        Args:
            count: How many. The step's number stays, as it counts a trainer's steps.
        """
        step = self.step
        if whole("the number of batches to skip", count, 0):
            self._schedule = self._schedule.skipping(step, int(count), self._settings)
            self._moved()

    def move_to_snapshot(self, snapshot: int | None = None) -> None:
        """Goes on in a newer snapshot: the rest of this epoch's rows, then the added ones. Call it on every host.

        Records that were removed meanwhile are left out from here on, and no other row moves. It cannot move past an
        `undo` of rows that its own snapshot has.

        Args:
            snapshot: By default the newest, which a mixture's sources always take.
        """
        step, old = self.step, self._settings.sources
        if snapshot is not None and len(old) > 1:
            raise UsageError("A mixture's sources move to their newest snapshots: give no number.")
        sources = {key: source.moved_to(snapshot) for key, source in old.items()}
        self._settings = replace(self._settings, sources=sources, is_pinned=False)
        self._schedule = self._schedule.continued(step, self._settings)
        self._moved()

    def trace(self, step: int | None = None) -> list[Segment]:
        """Returns every segment of a global batch, with its source.

        Args:
            step: By default that of the last batch given.
        """
        step = self.step - 1 if step is None else step
        return trace_step(self._schedule, self._settings.sources, step, self._settings.ending)

    def _moved(self) -> None:
        """Is called when the batches from here on are others than before."""

    def _is_at_the_end(self) -> bool:
        end = self._schedule.end(self._settings.ending)
        return end is not None and self._step >= end

    def _lead_shape(self) -> tuple[int, ...]:
        return self._settings.lead_shape(self._schedule.phase_at(self._step).batch_size)

    def _shared_by_all_hosts(self) -> dict[str, object]:
        settings, state = self._settings, self.get_state()
        return {
            "datasets": sorted(settings.sources),
            "snapshots": [source.snapshot for _, source in sorted(settings.sources.items())],
            "shuffle seed": state["shuffle"],
            "step": self._step,
            "batch size": [settings.batch_sizes.values, *self._lead_shape()],
            "options": [settings.epochs, settings.ending.name, settings.shift, settings.merge_segments],
            "sampling": settings.for_sampling,
            "source ids": settings.with_source_ids and list(settings.sources),
            "weights or history": digest(state["history"], 12),
        }

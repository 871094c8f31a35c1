"""The reader's state: a schedule and a step as plain JSON, and how a reader goes on from one.

A state knows datasets by id, so their folders may move, and names the snapshots that decided how its rows are numbered.
Restoring one reads no row. It takes milliseconds, or with lanes a few seconds once hundreds of sources have run out.
"""

import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import takewhile
from typing import Any, NamedTuple

from reader.ordering.cursor import Cursor
from reader.ordering.order import Order
from reader.ordering.permutation import ORDER_VERSION
from reader.ordering.phase import Phase, Steering
from reader.ordering.schedule import Schedule
from reader.settings import Settings
from reader.sources import Source
from shard_format import UsageError
from shard_format.io import stored_json
from shard_format.tally import Count

STATE_VERSION = 4  # older ones can be read too
_VERSION_WITHOUT_LANES = 3  # which earlier releases can still read


class RemovalWarning(UserWarning):
    """Records have been removed from a dataset since a state was saved."""


class _Move(NamedTuple):
    """A source's new snapshot. Its epoch and position follow from the phase before."""

    snapshot: int
    digest: str
    parts_kept: int
    parts_added: tuple[int, ...]


class _Change(NamedTuple):
    step: int
    batch_size: int
    epochs: int | None
    shares: tuple[int, ...]  # for each source; 0 if it is not being read
    moves: tuple[_Move | None, ...]
    steering: Steering | None = None
    cursors: dict[str, Cursor] | None = None  # those that do not follow from the phase before, as after a skip


@dataclass(frozen=True)
class _StoredPhases:
    """Each phase as what changed since the one before. Version 1 gave every cursor, and grew with the moves squared."""

    sources: tuple[str, ...]
    changes: tuple[_Change, ...]

    @classmethod
    def of(cls, phases: tuple[Phase, ...]) -> "_StoredPhases":
        sources = tuple(phases[-1].cursors)
        changes = []
        for last, phase in zip((None, *phases), phases, strict=False):
            before = last.cursors if last else {}
            shares = tuple(phase.shares.get(key, 0) for key in sources)
            moves = tuple(_move(before.get(key), phase.cursors.get(key)) for key in sources)
            steering = None if phase.steering == Steering() else phase.steering
            change = _Change(phase.step, phase.batch_size, phase.epochs, shares, moves, steering)
            expected = _phase_after(last, change, sources).cursors
            others = {key: cursor for key, cursor in phase.cursors.items() if cursor != expected.get(key)}
            changes.append(change._replace(cursors=others or None))
        return cls(sources, tuple(changes))

    def phases(self) -> tuple[Phase, ...]:
        phases: list[Phase] = []
        for change in self.changes:
            phases.append(_phase_after(phases[-1] if phases else None, change, self.sources))
        return tuple(phases)


def _phase_after(last: Phase | None, change: _Change, sources: tuple[str, ...]) -> Phase:
    cursors = last.cursors_at(change.step) if last else {}
    for key, move in zip(sources, change.moves, strict=True):
        if move:
            cursors[key] = _moved(cursors.get(key), last.cursors.get(key) if last else None, move)
    cursors = dict(sorted((cursors | (change.cursors or {})).items()))
    shares = {key: share for key, share in zip(sources, change.shares, strict=True) if share}
    return Phase(change.step, change.batch_size, change.epochs, shares, cursors, change.steering or Steering())


def _move(before: Cursor | None, cursor: Cursor | None) -> _Move | None:
    if cursor is None or (before and before.snapshot == cursor.snapshot):
        return None
    pairs = zip(before.parts if before else (), cursor.parts, strict=False)
    kept = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return _Move(cursor.snapshot, cursor.digest, kept, cursor.parts[kept:])


def _moved(reached: Cursor | None, before: Cursor | None, move: _Move) -> Cursor:
    """Applies a move. `before` is the cursor at the start of the phase before, and `reached` at its end."""
    if reached is None or before is None:
        return Cursor(move.snapshot, move.digest, move.parts_added)
    parts = before.parts[: move.parts_kept] + move.parts_added
    return replace(reached, snapshot=move.snapshot, digest=move.digest, parts=parts)


@dataclass(frozen=True)
class _Versions:
    version: int
    order: int


@dataclass(frozen=True)
class _State(_Versions):
    step: int
    shuffle: Order | None  # None if unshuffled
    phases: tuple[Phase, ...] = ()  # in version 1
    history: _StoredPhases | None = None  # from version 2 on
    paths: dict[str, str] = field(default_factory=dict)  # where a mixture's sources were, by id


def state_of(schedule: Schedule, step: int, settings: Settings) -> dict[str, Any]:
    """Returns the state of a run that is about to give this step."""
    order = schedule.order
    version = STATE_VERSION if order.lanes else _VERSION_WITHOUT_LANES
    state: dict[str, Any] = {"version": version, "order": ORDER_VERSION, "step": step}
    shuffle = {"seed": order.seed, "window": order.window} | ({"lanes": order.lanes} if order.lanes else {})
    state["shuffle"] = shuffle if order.is_shuffled else None
    state["history"] = _StoredPhases.of(schedule.phases)
    if settings.is_mixture:
        state["paths"] = {key: source.snapshot_on_disk().root for key, source in sorted(settings.sources.items())}
    return dict(json.loads(stored_json.encode(state)))


def parse_state(given: Mapping[str, Any]) -> tuple[Schedule, int]:
    """Returns a state's schedule and step. Raises `UsageError` for anything else, and for a state that is too new."""
    schedule, state = _parse(given)
    return schedule, state.step


def _parse(given: Mapping[str, Any]) -> tuple[Schedule, _State]:
    try:
        ours = {each.name: given[each.name] for each in fields(_State) if each.name in given}
        plain = json.loads(json.dumps(ours, default=_as_json), parse_float=_as_whole_number)
        versions = stored_json.from_plain(plain, _Versions)
        if versions.version <= STATE_VERSION and versions.order <= ORDER_VERSION:
            state = stored_json.from_plain(plain, _State)
            phases = state.history.phases() if state.history else state.phases
            if not phases or state.step < 0:
                raise ValueError("it has no phases, or a step below 0")
            return Schedule(Order.of(**asdict(state.shuffle)) if state.shuffle else Order(), phases), state
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise UsageError(f"This is not a state from a tokenmill reader's get_state(): {error!r}") from None
    raise UsageError("The reader state is from a newer version of tokenmill. Upgrade tokenmill.")


def _as_json(value: Any) -> Any:
    """Converts what a checkpoint library may have made of a state's values: its own mappings, and arrays."""
    return dict(value) if isinstance(value, Mapping) else value.tolist()


def _as_whole_number(text: str) -> int | float:
    """Reads `2.0` as 2: a state has only whole numbers, but some stores keep them as floats."""
    number = float(text)
    return int(number) if number.is_integer() else number


def restore(state: Mapping[str, Any], settings: Settings) -> tuple[Schedule, int, Settings]:
    """Returns the schedule and step to go on with, and the settings with each source at the state's snapshot."""
    schedule, parsed = _parse(state)
    step = parsed.step
    if schedule.order != settings.order:
        raise UsageError(
            f"The state is from a reader with {schedule.order}, but this one has {settings.order}. "
            "Resume with the order that the run began with."
        )
    cursors = schedule.phase_at(step).cursors
    if cursors.keys().isdisjoint(settings.sources) and not (settings.is_mixture and settings.rebuilt):
        ours = ", ".join(f"{source.name} has id {key}" for key, source in settings.sources.items())
        raise UsageError(f"The state is from another dataset: it has id {', '.join(cursors)}, but {ours}.")
    _check_for_rebuilt_sources(schedule.phase_at(step), parsed.paths, settings)
    sources = dict(settings.sources)
    for key in cursors.keys() & sources.keys():
        cursor, source = cursors[key], sources[key]
        if settings.is_pinned and cursor.snapshot != source.snapshot:
            raise UsageError(
                f"The state is at snapshot {cursor.snapshot} of {source.name}, but snapshot={source.snapshot} was "
                "asked for. Leave `snapshot` out, restore, and then call move_to_snapshot()."
            )
        sources[key] = source_at(source, cursor)
        _warn_of_removals(sources[key], cursor, newest=source)
    settings = replace(settings, sources=sources)
    return schedule.continued(step, settings), step, settings


def _check_for_rebuilt_sources(phase: Phase, paths: dict[str, str], settings: Settings) -> None:
    """Refuses a source that stands where another stood: it would start again from its first row."""
    gone = phase.shares.keys() - settings.sources.keys()
    for key, source in settings.sources.items():
        if key in phase.cursors or source.stored is None or source.stored.root in settings.rebuilt:
            continue
        remedy = f"To accept that, call allow_rebuilt({source.name!r}), or give MaxText's adapter --allow-rebuilt."
        if os.path.realpath(source.stored.root) in map(os.path.realpath, paths.values()):
            raise UsageError(
                f"{source.name} has been rebuilt since the state was saved, so it would start again from its first "
                f"row. {remedy} Otherwise, put the old dataset back."
            )
        if gone - paths.keys():  # an older state, with no paths
            message = f"A source of the state is gone, and {source.name} is new, so it starts from its first row."
            warnings.warn(f"{message} {remedy}", stacklevel=4)


def source_at(source: Source, cursor: Cursor) -> Source:
    """Opens the snapshot that a cursor is in, as its run sees it, and checks that it still has the same rows."""
    source = source.at(cursor.snapshot)
    before_purges = source.stored.manifest.digests_before_purges if source.stored else {}
    if cursor.digest not in (source.digest, *before_purges):
        raise UsageError(
            f"Snapshot {cursor.snapshot} of {source.name} has other rows than when the state was saved. "
            "Read the copy of the dataset that the run began on."
        )
    return source if source.view == cursor.view else replace(source, view=cursor.view)


def purged_since(source: Source, cursor: Cursor) -> int:
    """Counts the records that have been purged from a cursor's snapshot, which the source is at."""
    removed = source.manifest.counts[Count.RECORDS_REMOVED]
    return removed - source.manifest.digests_before_purges.get(cursor.digest, removed)


def _warn_of_removals(source: Source, cursor: Cursor, newest: Source) -> None:
    if source.stored is None or newest.stored is None:
        return
    removed = source.stored.manifest.counts[Count.RECORDS_REMOVED]
    if cursor.digest != source.digest:
        purged = purged_since(source, cursor)
        message = f"Records have been purged from {source.name} since the state was saved: {purged:,} in its snapshot."
        warnings.warn(f"{message} Their rows are shorter, and no other row changes.", RemovalWarning, stacklevel=4)
    if (still_there := newest.stored.manifest.counts[Count.RECORDS_REMOVED] - removed) > 0:
        message = f"Records were removed from {source.name} after the state's snapshot: {still_there:,}."
        remedy = "Call move_to_snapshot() to go on without them, or give MaxText's adapter --newest-snapshots."
        warnings.warn(f"{message} {remedy}", RemovalWarning, stacklevel=4)

"""A run's phases as its state has them: each as what changed since the one before.

Version 1 of the state gave every cursor in full in every phase, which grows with the square of the moves.
"""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from reader.ordering.cursor import Cursor
from reader.ordering.phase import Phase, Steering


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
class History:
    sources: tuple[str, ...]
    changes: tuple[_Change, ...]

    @classmethod
    def of(cls, phases: tuple[Phase, ...]) -> "History":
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

"""Lets workers that share a unit pass over each other's blocks without parsing them.

A compressed file can only be inflated from its start, and where a block ends depends on its records. So each worker
leaves a note of where its own blocks end. None waits for a note: without one it reads the block, to the same end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from shard_format.io import storage
from shard_format.rows.places import Place


class BlockEnds:
    """The notes of one unit. Only the worker that `owns` a block writes its note, and deletes it at the end."""

    def __init__(self, path_of: Callable[[int], str], owns: Callable[[int], bool]) -> None:
        self._path_of, self._owns = path_of, owns
        self._written: list[str] = []
        self.resumes_at = Place(0, 0)  # no record before it is needed any more

    def note(self, block: int, end: Place) -> None:
        """`end` is the place of the next block's first record."""
        if self._owns(block):
            self._written.append(self._path_of(block))
            storage.write(self._written[-1], msgspec.json.encode(end))

    def pass_over(self, block: int) -> Place | None:
        """Returns the end of another worker's block, if that worker has got so far."""
        if self._owns(block):
            return None
        try:
            self.resumes_at = msgspec.json.decode(storage.read(self._path_of(block)), type=Place)
        except FileNotFoundError:
            return None
        return self.resumes_at

    def delete(self) -> None:
        for path in self._written:
            storage.remove(path)


@dataclass(frozen=True)
class NeededPositions:
    """The positions of a piece that are not being passed over."""

    ends: BlockEnds
    piece: int

    def __contains__(self, position: Any) -> bool:
        return (self.piece, position) >= (self.ends.resumes_at.piece, self.ends.resumes_at.record)

"""Hashes a piece's share of its file, from the bytes that are read in any case."""

from dataclasses import dataclass, field, fields

import xxhash

from shard_format.tables.inputs import Piece
from shard_format.tally import Tally


class ShareHash:
    """Takes bytes as they pass, in any order and any number of times, and keeps those that it needs next."""

    def __init__(self, start: int, stop: int) -> None:
        self.unseen = range(start, stop)
        self._hash = xxhash.xxh3_128()

    def see(self, offset: int, data: bytes | memoryview) -> None:
        if self.unseen and offset <= self.unseen.start < offset + len(data):
            part = memoryview(data)[self.unseen.start - offset : self.unseen.stop - offset]
            self._hash.update(part)
            self.unseen = self.unseen[len(part) :]

    def digest(self) -> str | None:
        """Returns the hash, or None if some of the share has not been seen."""
        return None if self.unseen else self._hash.hexdigest()


@dataclass(frozen=True, slots=True)
class HashedPiece(Piece):
    """A piece whose bytes are shown to its hash, whichever format opens it."""

    hash: ShareHash = field(kw_only=True, compare=False)
    remarks: Tally = field(kw_only=True, compare=False)  # its format notes here what it passes over


def hashed(piece: Piece, remarks: Tally | None = None) -> HashedPiece:
    values = {each.name: getattr(piece, each.name) for each in fields(Piece)}
    return HashedPiece(**values, hash=ShareHash(*piece.hashed_bytes), remarks=Tally() if remarks is None else remarks)


def remarks_of(piece: Piece) -> Tally:
    return piece.remarks if isinstance(piece, HashedPiece) else Tally()

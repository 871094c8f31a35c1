"""The inputs table: which parts of which files a snapshot has consumed. Training never loads it."""

import gzip
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shard_format.manifest import known_fields


@dataclass(frozen=True, slots=True)
class Piece:
    """A file or a range of one. A work unit is a run of pieces."""

    path: str
    format: str
    size: int
    version: str  # changes when the file does
    start: int = 0  # the range, in the format's own measure: bytes, row groups or records
    stop: int | None = None
    address: str | None = None  # where to read it, if `path` leaves out a revision
    selection: tuple[int, int] | None = None  # the records of the file that a split slice asks for

    @property
    def url(self) -> str:
        return self.address or self.path


@dataclass(frozen=True, slots=True)
class Consumed:
    piece: Piece
    unit: str
    cutting: dict[str, int]  # the run's block_bytes and record limits, which decide where the unit's blocks end
    first_record: int  # lines or records of the file that come before this piece
    records_kept: int
    tokens: int


def as_json(row: Piece | Consumed) -> dict[str, object]:
    values = {name: getattr(row, name) for name in row.__slots__}
    return values | {"piece": as_json(row.piece)} if isinstance(row, Consumed) else values


def encode_inputs(table: Iterable[Consumed]) -> bytes:
    return gzip.compress(json.dumps([as_json(row) for row in table]).encode(), compresslevel=1, mtime=0)


def piece_from_json(stored: dict[str, Any]) -> Piece:
    piece: Piece = known_fields(Piece, stored | {"selection": stored["selection"] and tuple(stored["selection"])})
    return piece


def decode_inputs(content: bytes) -> list[Consumed]:
    table = json.loads(gzip.decompress(content))
    return [known_fields(Consumed, row | {"piece": piece_from_json(row["piece"])}) for row in table]

"""The inputs table: which parts of which files a snapshot has consumed. Training never loads it."""

import gzip
import io
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple, TypeVar

import msgspec

from shard_format.io import stored_json
from shard_format.tables.attachments import Attachment

Line = TypeVar("Line")

OWN_RECORDS = "pcollection"  # the format of a piece that came from a user's own pipeline, and not from a file
ORIGIN_BITS = 32  # see `InputEntry.origins`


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
    changed_at: int | None = None  # a local file's ctime, which no copy or edit can put back as it can `version`
    share: tuple[int, int] | None = None  # the bytes of the file that this range hashes; None is all
    split: str = ""  # HOLDOUT for a held-out shard of a dataset that is read again
    settings: str = ""  # as JSON, those that its input has in place of the recipe's
    index_version: str | None = None  # of the second file, in a format that has two
    name: str = ""  # a text file's path below its input's folder, which its records have as a column
    has_siblings: bool = False  # an archive that is only a part of its input, and whose name gives no split
    image_root: tuple[str, ...] = ()  # the folders of its images, if they were given
    corpus: str | msgspec.UnsetType = msgspec.UNSET  # only for a corpus's file: that one's id, which outlasts a move
    # Also only for a corpus's file: the first row and a name of each raw file that its rows came from.
    raw_files: tuple[tuple[int, str], ...] | msgspec.UnsetType = msgspec.UNSET
    first_path: str | msgspec.UnsetType = msgspec.UNSET  # if its ids do not count under `path`: see `raw_files.py`
    is_among_others: bool | msgspec.UnsetType = msgspec.UNSET  # an archive that is a whole input, beside other data
    index_changed_at: int | msgspec.UnsetType = msgspec.UNSET  # the ctime of a local second file
    index_content: str | msgspec.UnsetType = msgspec.UNSET  # its XXH3-128, unless `index_version` is a checksum

    @property
    def hashed_bytes(self) -> tuple[int, int]:
        return self.share or (0, self.size)

    @property
    def key(self) -> tuple[str, str]:
        """What a dataset knows its file by."""
        return self.path, self.version

    @property
    def url(self) -> str:
        return self.address or self.path

    @property
    def made_by(self) -> str:
        """For another dataset's shard, the key of the unit that made it, with which its name starts."""
        return self.path.rpartition("/shards/")[2].partition("-")[0]

    @property
    def id_scopes(self) -> set[str]:
        return {name for _, name in self.raw_files} if self.raw_files else {self.first_path or self.path}

    def id_scope(self, position: int) -> str:
        """Returns the file in which a record's id counts: this one, or for a corpus's row its raw file."""
        if not self.raw_files:
            return self.first_path or self.path
        return self.raw_files[bisect_right(self.raw_files, position, key=itemgetter(0)) - 1][1]


class BlockLimits(msgspec.Struct, frozen=True, omit_defaults=True):
    """What decides where a unit's blocks end. It may differ between the runs that make one dataset.

    Records from a user's own pipeline are never read again, so their record limits are not stored.
    """

    block_bytes: int
    max_record_bytes: int | None = None
    max_nesting: int | None = None


class FirstSource(NamedTuple):
    """Where records first came from: a file, and how many of its lines or records come before them."""

    path: str
    first_record: int


class InputEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of the table. The fields with defaults are absent from the lines that the first release wrote."""

    piece: Piece
    unit: str
    limits: BlockLimits = msgspec.field(name="cutting")  # its stored name
    first_record: int  # lines or records of the file that come before this piece
    records_kept: int
    tokens: int
    content: str | None = None  # XXH3-128 of the piece's `hashed_bytes`
    algorithms: int = 1  # the version that made its rows
    origins: tuple[FirstSource, ...] = ()  # for a shard that was read again: a record's high bits choose among these
    dropped: tuple[tuple[str, int], ...] = ()  # records, by the stage's name
    rejected: int = 0
    is_replaced: bool = False  # by a corrected version of its file, so it has no records left
    is_second_reading: bool = False  # of an earlier line's piece, for the duplicates of a replaced file alone
    attachments: tuple[Attachment, ...] = ()  # those of the whole unit, on its first line

    @property
    def first_sources(self) -> tuple[FirstSource, ...]:
        """The raw files behind its records: its own, unless it is a shard that was read again."""
        return self.origins or (FirstSource(self.piece.path, self.first_record),)

    def origin(self, record: int) -> tuple[str, int]:
        """Returns the file that one of the piece's records first came from, and its number there, from 1."""
        if not self.origins:
            return self.piece.path, self.first_record + record + 1
        return origin_of(record, self.origins)


def origin_of(record: int, origins: tuple[FirstSource, ...]) -> tuple[str, int]:
    """Returns the first file, and the number there from 1, of a record of a shard that was read again."""
    number, record = divmod(record, 1 << ORIGIN_BITS)
    return origins[number].path, origins[number].first_record + record + 1


class InputsWriter:
    """Makes a table's file, a line at a time."""

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        self._file = gzip.GzipFile(fileobj=self._buffer, mode="wb", compresslevel=1, mtime=0)
        self._array = stored_json.ArrayWriter(self._file)
        weakref.finalize(self, self._file.close)  # the collector could close the buffer first, and print a traceback

    def add(self, line: object) -> None:
        self._array.add(line)

    def finish(self) -> bytes:
        self._array.finish()
        self._file.close()
        return self._buffer.getvalue()


def as_table(lines: Iterable[object]) -> bytes:
    writer = InputsWriter()
    for line in lines:
        writer.add(line)
    return writer.finish()


def from_table(content: bytes, kind: type[Line]) -> Iterator[Line]:
    return stored_json.decode_items(gzip.GzipFile(fileobj=io.BytesIO(content)), kind)

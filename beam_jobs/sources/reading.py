"""What the source formats share: their settings, and what they give."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from beam_jobs.bad_records import Dropped
from beam_jobs.settings.choices import Format, PageExtractor, TextUnit, TokenDtype
from shard_format.arithmetic import ceil_div
from shard_format.manifest import TokenizerInfo
from shard_format.rows.kinds import Task
from shard_format.tables.inputs import Piece

DEFAULT_TEXT_COLUMN = "text"

# (position, record). The position is the line or record number from 0. A blank line's record is None, and a record
# that cannot be parsed is a `BadRecord`.
Records = Iterator[tuple[int, Any]]


class DroppedBySource(dict[str, Any]):
    """A record that its format has found no text in, with the columns that can still name it."""

    def __init__(self, columns: dict[str, Any], why: Dropped) -> None:
        super().__init__(columns)
        self.why = Dropped(why.reason, why.detail)  # the one that was raised would keep the page alive


@dataclass(frozen=True)
class Reading:
    """How to turn a file into records."""

    task: Task
    encoding: str
    text_unit: TextUnit
    header: tuple[str, ...]
    csv_quotes: bool
    csv_backslashes: bool
    records_key: str | None
    token_dtype: TokenDtype
    format: Format | None  # as the user gave it, which an archive passes on to its members
    max_record_bytes: int
    columns: tuple[str, ...]  # those that the user named
    wanted_columns: tuple[str, ...]  # those that the task may look for
    reads_only_wanted: bool  # whether a columnar file's other columns can stay unread
    optional_columns: tuple[str, ...] = ()  # those that are read too, if they are there
    tokenizer: TokenizerInfo | None = None  # its EOS ends each document of a token file
    add_eos: bool | None = None  # if given, a token file with no EOS is one document
    trusts_quotes: bool = False  # whether the user has said that quotes enclose cells
    extractor: PageExtractor = PageExtractor.RESILIPARSE
    image_policy: str | None = None
    positions: Container[int] | None = None  # if given, a format may give any other record as a blank line

    def needs(self, position: int) -> bool:
        return self.positions is None or position in self.positions

    @property
    def text_column(self) -> str:
        """The column that a text file's document goes into."""
        return self.columns[0] if self.columns else DEFAULT_TEXT_COLUMN

    def may_use(self, name: str) -> bool:
        """Returns whether the task, a setting or a formatter may look at a column."""
        named = (*self.wanted_columns, *self.optional_columns)
        return not self.reads_only_wanted or name in map(str.casefold, named)

    def wanted(self, names: Iterable[str]) -> list[str]:
        """Returns those of a file's top-level columns that the task may look for, or look inside."""
        outermost = [column.partition(".")[0] for column in self.wanted_columns]
        folded = {column.casefold() for column in (*self.wanted_columns, *outermost)}
        return [name for name in names if name.strip().casefold() in folded]


ReadingOf = Callable[[Piece], Reading]


class Range(NamedTuple):
    """A part of a file that a worker can read by itself, in the format's own measure."""

    start: int
    stop: int
    data_bytes: int  # roughly
    share: tuple[int, int] | None = None  # the bytes of the file that it covers, if the format knows them


def even_ranges(count: int, data_bytes: int, target: int, first: int = 0) -> list[Range]:
    """Cuts `count` things, numbered from `first`, into equal ranges of at most about `target` bytes."""
    parts = max(1, min(count, ceil_div(data_bytes, target)))
    edges = [first + count * part // parts for part in range(parts + 1)]
    return [Range(start, stop, data_bytes // parts) for start, stop in pairwise(edges)]

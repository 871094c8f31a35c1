"""A record as it is being read: which of its columns have been taken, and what was left inside them.

`records/usage.py` counts records by the keys that they had and those that were used, so nothing is ignored in silence.
A dataset that began with 0.2 also reads each new chat as 0.2 did, as its holdout and its removals go by that form.
"""

from copy import copy
from functools import lru_cache
from typing import Any

from beam_jobs.columns import Record, find, require
from beam_jobs.input_images import ImageFolders
from beam_jobs.records.usage import Usage
from shard_format.reasons import Note
from shard_format.tally import Group


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


class TrackedRecord:
    """With `as_by_0_2`, what 0.2 could read gives the same example: its datasets know a record by that."""

    def __init__(self, record: Record, *, as_by_0_2: bool = False, image_folders: ImageFolders | None = None) -> None:
        self.image_folders = image_folders  # None in a job that takes no images
        self.as_by_0_2 = as_by_0_2
        # pandas writes NaN for an empty cell.
        self.columns = {name: "" if isinstance(cell, float) and cell != cell else cell for name, cell in record.items()}
        self.layout = ""
        self.notes: set[Note] = set()
        self._taken: dict[str, None] = {}
        self._left: set[tuple[Group, str]] = set()

    def fork(self) -> "TrackedRecord":
        """Returns a copy from which the same columns can be taken again, as for a pair's other side."""
        other = copy(self)
        other._taken = dict(self._taken)
        return other

    def peek(self, name: str) -> Any:
        """Returns a column's value, or None, without counting it as used."""
        return find(self.columns, name)

    def first(self, names: tuple[str, ...]) -> str | None:
        """Returns the first of these columns that is not empty."""
        for name in _that_may_be_among(tuple(self.columns), names):
            if not is_empty(self.peek(name)):
                return name
        return None

    def has_any(self, names: tuple[str, ...]) -> bool:
        """A quick test, which only a record that has none of these columns fails."""
        return bool(_that_may_be_among(tuple(self.columns), names))

    def untaken_text(self, names: tuple[str, ...]) -> str | None:
        """Returns the first of these columns that holds words, and that nothing has used."""
        texts = (name for name in names if isinstance(value := self.peek(name), str) and value.strip())
        return next((name for name in texts if not _that_may_be_among(tuple(self._taken), (name,))), None)

    def take(self, *names: str) -> Any:
        """Returns the first of these columns' values that is not empty, or None."""
        name = self.first(names)
        return self.require(name) if name else None

    def require(self, name: str) -> Any:
        """Returns a column's value, or raises `BadRecord` if it is missing or null."""
        value = require(self.columns, name)
        self._taken[name] = None
        return value

    def leave(self, group: Group, name: str) -> None:
        """Notes a key inside a column that was not read."""
        self._left.add((group, name))

    def report_to(self, usage: Usage) -> None:
        filled = tuple([name for name, value in self.columns.items() if not is_empty(value)])
        usage.note_record(self.layout, tuple(self._taken), filled)
        for group, name in self._left:
            usage.tally.add(group, name)
        for note in self.notes:
            usage.tally.note(note)


@lru_cache(maxsize=4096)
def _that_may_be_among(keys: tuple[Any, ...], names: tuple[str, ...]) -> list[str]:
    plain = {str(key).strip().casefold() for key in keys}
    return [name for name in names if not plain.isdisjoint((name.casefold(), name.partition(".")[0].casefold()))]

"""Notes what each record offered and what was used, so that nothing is ignored in silence."""

from collections import Counter
from typing import Any

from shard_format.tally import Group, Tally


class Usage:
    """Gathers one block's notes. Records that are alike cost one count, and are looked into only at the end."""

    def __init__(self, always_used: tuple[str, ...] = ()) -> None:
        self._always_used = always_used
        self.tally = Tally()
        self._records: Counter[tuple[str, tuple[str, ...], tuple[Any, ...]]] = Counter()

    def note_record(self, layout: str, used: tuple[str, ...], offered: tuple[Any, ...]) -> None:
        """`used` are columns as they were asked for, and `offered` are the record's own keys."""
        self._records[layout, used, offered] += 1

    def take(self) -> Tally:
        """Returns what has been noted, and starts afresh."""
        tally, self.tally = self.tally, Tally()
        for (layout, used, offered), count in self._records.items():
            tally.add(Group.SHAPE, f"{layout} ({', '.join(used)})", count)
            columns = used + self._always_used
            known = {name.casefold() for column in columns for name in (column, column.partition(".")[0])}
            for key in offered:
                if str(key).strip().casefold() not in known:
                    tally.add(Group.UNREAD_COLUMN, key, count)
        self._records.clear()
        return tally

"""Which side of the holdout a record falls on. What is hashed here is part of the format.

A record's *lot* is that hash, as a number below 2**64. The lowest lots are held out.
"""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.job import FIRST_RULE, NEWEST_RULE
from beam_jobs.sources.columns import Record, find, require, spelled, strings_in, unwrapped

_TWO_WORDS = re.compile(r"[^\W\d][.,:;!?]?\s+\w")
_ASCII = bytes(range(128))
_SPACES = bytes(each for each in _ASCII if chr(each).isspace())
_LOWER_CASE = bytes(range(256)).lower()


@dataclass(frozen=True)
class Holdout:
    holdout_fraction: float
    holdout_key: str | None
    formatter: str | None
    rule: int
    extract: Callable[[Record], tuple[Any, str | bytes, int]]  # as the task takes an example and its content
    essence: Callable[[Any, str | bytes], str | bytes]  # of an example and its content, whatever their layout

    def holds(self, lot: int) -> bool:
        return lot < int(self.holdout_fraction * 2**64)

    def before_formatting(self, record: Any) -> int | None:
        """Returns a raw record's lot, or None if that is left to `after_formatting`."""
        if not self.formatter or not isinstance(record, dict):
            return None
        if self.holdout_key:
            key = self.key_of(record)  # or else the formatter may add it
            return None if key is None else _lot_of(key)
        if self.rule == FIRST_RULE:
            return None
        with suppress(BadRecord, Dropped):  # if a run with no formatter could read it, the side is that run's
            example, content, _ = self.extract(record)
            if essence := self.essence(example, content):
                return self._lot_of_text(essence)
        return self._lot_of_text(_prose_of(record))

    def after_formatting(self, record: Record, example: Any, content: str | bytes) -> int:
        """Returns a record's lot. Raises `BadRecord` if it lacks the key."""
        if self.holdout_key:
            return _lot_of(_key_text(require(record, self.holdout_key)))
        return self._lot_of_text(content if self.rule == FIRST_RULE else self.essence(example, content))

    def key_of(self, record: Any) -> str | bytes | None:
        """Returns a record's key, if it has one and there is a formatter that could change it."""
        key = find(record, self.holdout_key) if self.holdout_key and self.formatter else None
        return None if key is None else _key_text(key)

    def _lot_of_text(self, text: str | bytes) -> int:
        return _lot_of(_folded(text) if self.rule >= NEWEST_RULE and isinstance(text, str) else text)


def _folded(text: str) -> str | bytes:
    """Returns it in lower case and with no white space. Bytes are quicker, where only ASCII has to change."""
    data = text.encode(errors="surrogatepass")
    beyond_ascii = "" if text.isascii() else data.translate(None, _ASCII).decode(errors="surrogatepass")
    if "".join(beyond_ascii.casefold().split()) == beyond_ascii:
        return data.translate(_LOWER_CASE, _SPACES)
    return "".join(text.casefold().split())


def _lot_of(content: str | bytes) -> int:
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def _prose_of(record: Record) -> str | bytes:
    """Returns a record's longest string and all that have words, so that an id, a URL or a date parts no copies."""
    strings = list(strings_in(record))
    if not strings:
        return _key_text({name: value for name, value in record.items() if value is not None})
    longest = max(strings, key=lambda text: (len(text), text))
    return "\n".join(sorted({longest, *filter(_TWO_WORDS.search, strings)}))


def _key_text(value: Any) -> str | bytes:
    """Spells a value in one way, whichever format it came from: 12, 12.0, "12" and [12] are one key."""
    value = unwrapped(value)
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return spelled(value)

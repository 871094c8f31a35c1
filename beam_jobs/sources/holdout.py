"""Which side of the holdout a record falls on. What is hashed here is part of the format."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import orjson

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.sources.columns import Record, find, require, strings_in, unwrapped

FIRST_RULE = 1  # the example as the formatter and the record's layout left it; a source dataset's holdout is left out
SECOND_RULE = 2  # the record before the formatter, and a chat's words; a source dataset's holdout is kept
NEWEST_RULE = 3  # as the second, whatever the case and spacing

_TWO_WORDS = re.compile(r"[^\W\d][.,:;!?]?\s+\w")


@dataclass(frozen=True)
class Holdout:
    holdout_fraction: float
    holdout_key: str | None
    formatter: str | None
    rule: int
    extract: Callable[[Record], tuple[Any, str | bytes, int]]  # as the task takes an example and its content
    essence: Callable[[Any, str | bytes], str | bytes]  # of an example and its content, whatever their layout

    def before_formatting(self, record: Any) -> bool | None:
        """Returns whether a raw record is held out, or None if that is left to `after_formatting`."""
        if not self.holdout_fraction or not self.formatter or not isinstance(record, dict):
            return None
        if self.holdout_key:
            key = self.key_of(record)  # or else the formatter may add it
            return None if key is None else self._holds(key)
        if self.rule == FIRST_RULE:
            return None
        with suppress(
            BadRecord, Dropped
        ):  # where a run with no formatter could read the record, the side is that run's
            example, content, _ = self.extract(record)
            if essence := self.essence(example, content):
                return self._holds_text(essence)
        return self._holds_text(_prose_of(record))

    def after_formatting(self, record: Record, example: Any, content: str | bytes) -> bool:
        """Returns whether a record is held out. Raises `BadRecord` if it lacks the key."""
        if not self.holdout_fraction:
            return False
        if self.holdout_key:
            return self._holds(_key_text(require(record, self.holdout_key)))
        return self._holds_text(content if self.rule == FIRST_RULE else self.essence(example, content))

    def key_of(self, record: Any) -> str | bytes | None:
        """Returns a record's key, if it has one and there is a formatter that could change it."""
        key = find(record, self.holdout_key) if self.holdout_key and self.formatter else None
        return None if key is None else _key_text(key)

    def _holds_text(self, text: str | bytes) -> bool:
        is_folded = self.rule >= NEWEST_RULE and isinstance(text, str)
        return self._holds("".join(cast(str, text).casefold().split()) if is_folded else text)

    def _holds(self, content: str | bytes) -> bool:
        data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
        return int.from_bytes(hashlib.sha256(data).digest()[:8]) < int(self.holdout_fraction * 2**64)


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
    try:
        return orjson.dumps(value, default=str, option=orjson.OPT_SORT_KEYS | orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:  # a lone surrogate, or a number past 64 bits
        return ascii(value)

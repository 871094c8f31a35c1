"""Which side of the holdout a record falls on. What is hashed here is part of the format.

A record's *lot* is that hash, as a number below 2**64. The lowest lots are held out. In a new dataset the lot is the
record's essence (see `hashes.py`), or the hash of its --holdout-key. The rest is for the earlier rules.
The share that is held out is checked at the commit, as sorted input would mislead a look at the first records.
"""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.columns import Record, find, require, spelled, strings_in, unwrapped
from beam_jobs.document import Document, Example, Extractor
from shard_format.rules import FIRST_RULE, NEWEST_RULE

_TWO_WORDS = re.compile(r"[^\W\d][.,:;!?]?\s+\w")


@dataclass(frozen=True)
class Holdout:
    holdout_fraction: float
    holdout_key: str | None
    rule: int
    extractor: Extractor

    @cached_property
    def is_by_earlier_rule(self) -> bool:
        return self.rule < NEWEST_RULE and self.holdout_fraction > 0 and not self.holdout_key

    def holds(self, lot: int) -> bool:
        return lot < int(self.holdout_fraction * 2**64)

    def before_formatting(self, record: Record) -> int | None:
        """Returns the lot of a record that a formatter is about to see, if it has one yet."""
        if self.holdout_key:
            key = find(record, self.holdout_key)  # or else the formatter may add it
            return None if key is None else _lot_of(_key_text(key))
        if not self.is_by_earlier_rule or self.rule == FIRST_RULE:
            return None
        with suppress(BadRecord, Dropped):  # if a run with no formatter could read it, the side is that run's
            example, measured, _ = self.extractor(record)
            if text := example.second_rule_text(measured):
                return _lot_of(text)
        return _lot_of(_prose_of(record))

    def by_earlier_rule(self, example: Example, measured: str | bytes) -> int:
        return _lot_of(measured if self.rule == FIRST_RULE else example.second_rule_text(measured))

    def lot_of(self, document: Document) -> int:
        """Returns a finished document's lot. Raises `BadRecord` if it lacks the key."""
        key, earlier = self.holdout_key, document.lot
        if not key:
            return document.essence() if earlier is None else earlier
        if earlier is not None and (self.rule < NEWEST_RULE or find(document.columns, key) is None):
            return earlier
        return _lot_of(_key_text(require(document.columns, key)))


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

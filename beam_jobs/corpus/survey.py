"""What a corpus's report is drawn from: the numbers of every document, kept or not, and none of its text."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from beam_jobs.columns import Record, address_of, find, has_plainly, spelled_number
from beam_jobs.corpus.columns import number_columns
from beam_jobs.document import LANGUAGE, Document
from shard_format.arithmetic import Array
from shard_format.rows.places import Place, packed
from shard_format.rules import Rules

DOMAIN = "domain"
_MOST_NUMBERS = 64
_NUMBERS: Any = (float, int, np.integer, np.floating)
_LONGEST_NUMBER = 24
_LARGEST = 1e38
_ABOUT = [("piece", "<u4"), ("record", "<u8"), ("is_kept", "?"), ("bytes", "<u4"), (LANGUAGE, "S16"), (DOMAIN, "S64")]


class Surveyed(NamedTuple):
    is_kept: bool  # by every stage. Deduplication comes later.
    text_bytes: int
    measures: dict[str, Any]


def start_survey(document: Document, text_columns: Sequence[str]) -> None:
    """Notes the size and the site of a record that no stage has seen yet."""
    texts = (find(document.columns, name) for name in text_columns if has_plainly(document.columns, name))
    document.text_bytes = sum(len(text.encode(errors="replace")) for text in texts if isinstance(text, str))
    with suppress(ValueError):
        if host := urlsplit(address_of(document.columns) or "").hostname:
            is_a_number = ":" in host or host.rpartition(".")[2].isdigit()  # which --mask-pii would not reach here
            document.measure({DOMAIN: "an IP address" if is_a_number else host.removeprefix("www.")})


def numbers_in(record: Record, prefix: str = "") -> dict[str, Any]:
    """Returns its columns that are or spell numbers, such as a score of the user's own, and those one level down."""
    found = {}
    for name, value in record.items():
        if type(value) is str and len(value) <= _LONGEST_NUMBER:
            value = spelled_number(value)
        if isinstance(value, _NUMBERS):
            found[f"{prefix}{name}"] = value
        elif isinstance(value, dict) and not prefix:
            found |= numbers_in(value, f"{name}.")
    return found


def as_table(surveyed: Mapping[Place, Surveyed], rules: Rules) -> Array:
    """It has the corpus's columns of numbers. One that a document lacks is NaN."""
    places = sorted(surveyed)
    lines = [surveyed[place] for place in places]
    names = list(dict.fromkeys(number_columns(rules.corpus_columns)))[-_MOST_NUMBERS:]
    table = np.zeros(len(lines), [*_ABOUT, ("numbers", [(name, "<f4") for name in names if name])])
    table["piece"], table["record"] = packed(places).T
    table["is_kept"], table["bytes"] = [line.is_kept for line in lines], [line.text_bytes for line in lines]
    for name in (LANGUAGE, DOMAIN):
        table[name] = [str(line.measures.get(name) or "").encode(errors="replace") for line in lines]
    for name in filter(None, names):
        values = [line.measures.get(name) for line in lines]
        if not set(map(type, values)) <= {float, type(None)}:
            values = [each if isinstance(each, _NUMBERS) and abs(each) < _LARGEST else None for each in values]
        with np.errstate(over="ignore"):
            table["numbers"][name] = np.array(values, np.float64)
    return table

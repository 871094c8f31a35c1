"""Decides at launch which of the kept columns are numbers."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.records.tracked_record import is_empty
from beam_jobs.recipe.choices import Format
from beam_jobs.records.kept_columns import JSON, NUMBER, TRUTH, as_number, kept_value, name_and_type
from beam_jobs.sources.columns import Record, missing
from shard_format import UsageError
from shard_format.rows.kept_values import VERDICTS
from shard_format.rows.layout import KeptColumn, Layout

_VOTES = 200
_LARGEST_EXACT = 1 << 53  # a float would round a larger whole number, such as a hash
_SPELL_THEIR_NUMBERS = (Format.CSV, Format.TSV)
_HAVE_ONLY_LISTS = (Format.TFRECORD, Format.ARRAY_RECORD)
_BATCH_KEYS = {
    *("tokens", "trained", "source_ids", "prompts"),
    *(side + kind for side in ("inputs", "targets") for kind in ("", "_segmentation", "_position")),
    *(role + kind for role in ("prompt", "chosen", "rejected") for kind in ("_ids", "_mask", "_loss_mask")),
}


class EarlyRecord(NamedTuple):
    format: str
    raw: Record
    formatted: Record


def kept_column(entry: str, records: Iterable[EarlyRecord]) -> KeptColumn:
    """A column is of numbers if most of its first values are. Raises `UsageError` if no early record has one."""
    name, kind = name_and_type(entry)
    first = None
    votes = []
    for record in records:
        first = first or record
        with suppress(BadRecord):
            value = kept_value(name, record.raw, record.formatted)
            if not is_empty(value):
                votes.append(_is_a_verdict(name, value) or _is_a_number(value, record.format))
        if len(votes) == _VOTES:
            break
    if first and not votes and kind is None and ":" in name:
        column = name.rpartition(":")[0]
        raise UsageError(
            f"--keep-columns {name}: no early record has it. For a type, give {column}:{NUMBER} or {column}:{JSON}."
        )
    if first and not votes and kind != JSON:
        cause = missing(f"no value of `{name}` in the first records", first.raw | first.formatted).cause
        raise UsageError(f"--keep-columns: {cause}. If only later records have one, give {name}:{JSON}.")
    if not votes and kind is None:
        raise UsageError(f"--keep-columns: with no record to look at, give {name}:{NUMBER} or {name}:{JSON}.")
    return KeptColumn(name, is_number=kind == NUMBER if kind else sum(votes) > len(votes) / 2)


def check_kept_names(layout: Layout) -> None:
    names = [column.name for column in layout.kept_columns]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"`{name}` is kept twice, by --keep-columns or --keep-answers. Name it once.")
        if name in _BATCH_KEYS or any(column.name == name for column in layout.columns):
            raise UsageError(f"The kept column `{name}` would clash with a key of the batch. Rename it in a formatter.")


def _is_a_number(value: Any, file_format: str) -> bool:
    if isinstance(value, str) and file_format not in _SPELL_THEIR_NUMBERS:
        return False
    if isinstance(value, list | np.ndarray) and file_format not in _HAVE_ONLY_LISTS:
        return False
    number = as_number(value)
    is_an_id = number is not None and abs(number) > _LARGEST_EXACT and str(value).removeprefix("-").isdigit()
    return number is not None and not is_an_id


def _is_a_verdict(name: str, value: Any) -> bool:
    """Answers that it calls bad are kept only for this label, so it must reach the batch however it is spelled."""
    return name.casefold() in VERDICTS and str(value).lower() in TRUTH

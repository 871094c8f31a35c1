"""Lends documents to a stage that may change them, and takes back what it has done.

A stage may set the text or the turns, or edit the columns that they were read from, as a formatter would.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.columns import Record, find, has, put, spelled
from beam_jobs.document import Document, Example, Text
from beam_jobs.hashes import UNKNOWN
from beam_jobs.records.extraction import Extraction
from shard_format import UsageError
from shard_format.reasons import Rejection


class _Columns(dict[str, Any]):
    """Notes which are set, even to the values that they had: others would have changed."""

    __slots__ = ("written",)
    written: set[str]

    def __setitem__(self, name: str, value: Any) -> None:
        self.written.add(str(name).casefold())
        super().__setitem__(name, value)


def lend(document: Document) -> Document:
    """Gives a document its own copy of all that a stage may edit. Returns it as it was."""
    before = document.copy()
    document.example, document.columns = document.example.editable(), _Columns(_copied(document.columns))
    document.columns.written = set()
    return before


def take_back(document: Document, before: Document, extraction: Extraction, tested: Sequence[str]) -> set[str]:
    """Checks what a stage has done, and returns which of the `tested` columns it has set."""
    columns, written = document.columns, getattr(document.columns, "written", ())
    if not isinstance(columns, dict) or document.id is not before.id:
        raise UsageError("A stage's `document.columns` must stay a dict, and `document.id` changes only by its column.")
    document.columns = dict(columns)
    extraction.take_id(document)
    try:
        changed = {name for name in tested if name.casefold() in written or _differ(name, columns, before.columns)}
        if document.problem is None:
            _take_example(document, before, extraction)
    except BadRecord as bad:
        document.problem = BadRecord(Rejection.BAD_EDIT, bad.cause, "Fix the stage")
        return set()
    except Dropped as dropped:
        document.problem = dropped.with_traceback(None)
    return changed


def _take_example(document: Document, before: Document, extraction: Extraction) -> None:
    example = document.example.edited(before.example, extraction.max_record_bytes)
    if _has_changed(document.columns, before.columns) and (new := _read(document.columns, extraction)):
        old = new if new.content() == example.content() else _read(before.columns, extraction) or new
        if new.content() != old.content():
            if example.content() != old.content():
                raise BadRecord(Rejection.EDITED_TWICE)
            example = new.edited(new, extraction.max_record_bytes)
    document.example, document.known_essence = example, UNKNOWN
    if extraction.text_column and isinstance(example, Text):  # so that --where and --keep-columns see it too
        put(document.columns, extraction.text_column, example.text)


def _read(columns: Record, extraction: Extraction) -> Example | None:
    """Returns the example that these columns give, or None if a stage has deleted what it takes."""
    try:
        return extraction.extractor(columns)[0]
    except BadRecord as bad:
        if bad.reason is not Rejection.MISSING_COLUMN:
            raise
    return None


def _differ(name: str, first: Record, second: Record) -> bool:
    return has(first, name) and (not has(second, name) or spelled(find(first, name)) != spelled(find(second, name)))


def _has_changed(first: Record, second: Record) -> bool:
    with suppress(ValueError):  # two arrays have no single answer
        return first != second
    return True


def _copied(value: Any) -> Any:
    """Copies the lists and objects in it. The records that a formatter gives for one may share them."""
    if isinstance(value, dict):
        return {key: _copied(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_copied, value)) if value and isinstance(value[0], dict | list) else list(value)
    return value

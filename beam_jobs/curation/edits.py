"""Lends a document to a stage that may change it, and takes back what the stage has done.

It may set the text or the turns, or edit the columns that they were read from, but not both: that is a bad record, also
if an earlier stage made one of the edits. Only a formatter can add such a column, as a judge's `reasoning` or `label`
may not be meant for training. Setting the text also sets its column, if it has just one, and no other.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.columns import Record, find, has, has_plainly, put, spelled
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

    def update(self, *others: Any, **named: Any) -> None:
        for name, value in dict(*others, **named).items():
            self[name] = value

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def lend(document: Document, *, to_edit_in_place: bool) -> Document:
    """Returns it as it was. To be edited in place, it gets its own copy of all that a stage can reach."""
    before = document.copy()
    if to_edit_in_place:
        document.example, document.columns = document.example.editable(), _Columns(_copied(document.columns))
        document.columns.written = set()
    return before


def show_measures(document: Document, names: tuple[str, ...]) -> None:
    """Makes columns of them. A record's own column of that name stands, as a setting that names it means that one."""
    if type(document.columns) is not _Columns:
        document.columns = dict(document.columns)
    lacking = _lacking(tuple(document.columns), names)
    dict.update(document.columns, zip(lacking, map(document.measures.get, lacking), strict=True))


@lru_cache(maxsize=4096)
def _lacking(keys: tuple[Any, ...], names: tuple[str, ...]) -> list[str]:
    own = {str(key).strip().casefold() for key in keys}
    return [name for name in names if name not in own]


def columns_set(document: Document, before: Document, tested: Sequence[str]) -> set[str]:
    """Returns which of the `tested` columns the stage has set."""
    columns, written = document.columns, getattr(document.columns, "written", ())
    return {name for name in tested if name.casefold() in written or _is_replaced(name, columns, before.columns)}


def take_columns(document: Document, before: Document, extraction: Extraction) -> None:
    """Those that the stage has deleted are null from here on."""
    columns = document.columns
    if not isinstance(columns, dict) or document.id is not before.id:
        raise UsageError(
            "A stage must leave `document.columns` a dict, and must not set `document.id`. To change an id, set the "
            "--id-column in `document.columns`."
        )
    document.columns = dict(columns)
    for name in extraction.side_columns:
        if has_plainly(before.columns, name) and find(columns, name) is None:
            document.columns |= {} if has(columns, name) else {name: None}  # or the raw record's would be taken
            document.id = None if name == extraction.id_column else document.id
    extraction.take_id(document)


def take_example(document: Document, before: Document, extraction: Extraction, *, was_edited_in_place: bool) -> None:
    """Only an edit in place may have changed the example through its columns."""
    example = document.example.edited(before.example, extraction.max_record_bytes)
    if not was_edited_in_place:
        document.columns = _copied(document.columns)
    elif _has_changed(document.columns, before.columns):
        new = _read(document.columns, before.columns, extraction)
        old = new if new.content() == example.content() else extraction.extractor(before.columns)[0]
        if new.content() != old.content():
            _refuse_added(document.columns, before.columns, extraction, new.content())
            if example.content() != old.content():
                raise BadRecord(Rejection.EDITED_TWICE)
            example = new.edited(new, extraction.max_record_bytes)
    document.example, document.known_essence = example, UNKNOWN
    if extraction.text_column and isinstance(example, Text):  # so that --where and --keep-columns see it too
        put(document.columns, extraction.text_column, example.text)


def _read(columns: Record, before: Record, extraction: Extraction) -> Example:
    try:
        return extraction.extractor(columns)[0]
    except (BadRecord, Dropped):
        _refuse_added(columns, before, extraction, None)
        raise


def _refuse_added(columns: Record, before: Record, extraction: Extraction, content: bytes | None) -> None:
    """Raises if the example's content is due to a new column. A judge's `reasoning` may not be meant for training."""
    without = None
    with suppress(BadRecord, Dropped):
        without = extraction.extractor({name: columns[name] for name in columns if name in before})[0].content()
    if without != content:
        raise BadRecord(Rejection.ADDS_A_READ_COLUMN, ", ".join(f"`{name}`" for name in columns if name not in before))


def _is_replaced(name: str, columns: Record, before: Record) -> bool:
    """A plain value that is equal, but another object, has been set too."""
    new, old = find(columns, name), find(before, name)
    return new is not old and (not isinstance(new, dict | list) or spelled(new) != spelled(old))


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

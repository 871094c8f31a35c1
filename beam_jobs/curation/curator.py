"""Takes a block through a job's stages, and brings the workers their assets.

A stage that edits is lent copies. It may set the text or the turns, or edit the columns that they were read from.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import cramjam
import msgspec

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.block import DocumentBlock
from beam_jobs.columns import Record, find, has, has_plainly, put, spelled
from beam_jobs.curation.where.stage import Where, columns_of
from beam_jobs.document import Document, Example, Text
from beam_jobs.hashes import UNKNOWN
from beam_jobs.job import Job
from beam_jobs.records.extraction import Extraction
from beam_jobs.stage import Curate
from shard_format import UsageError
from shard_format.io import storage
from shard_format.reasons import Rejection
from shard_format.tables.attachments import excerpt_of


def save_assets(job: Job, assets: dict[str, bytes]) -> None:
    """Takes them by their stages' names."""
    if job.stages:
        storage.write(job.run_file("assets"), bytes(cramjam.zstd.compress(msgspec.msgpack.encode(assets), level=1)))


@dataclass
class Curator:
    """Loads each stage on its first use."""

    job: Job
    assets: dict[str, bytes] | None  # None for those that the launch has saved
    extraction_for: Callable[[str], Extraction]  # by an input's own settings
    _stages: dict[int, Curate] = field(default_factory=dict)

    def _loaded(self, number: int) -> Curate:
        if number not in self._stages:
            if self.assets is None:
                content = cramjam.zstd.decompress(storage.read_dataset_file(self.job.run_file("assets")))
                self.assets = msgspec.msgpack.decode(content, type=dict[str, bytes])
            stage = self.job.stages[number]
            self._stages[number] = stage.load(self.assets.get(stage.name, b""), self.job.rules)
        return self._stages[number]

    def load(self) -> None:
        for number in range(len(self.job.stages)):
            self._loaded(number)

    def curated(self, block: DocumentBlock, *, only_edits: bool) -> DocumentBlock:
        """`only_edits` leaves out the filters, whose drops may be known. A condition may also reject, so it stays."""
        job, names = self.job, [stage.name for stage in self.job.stages]
        block = block.copy(documents=[document.copy() for document in block.documents], is_curated=True)
        for number, stage in enumerate(job.stages):
            if only_edits and not stage.edits and not isinstance(stage, Where):
                continue
            for column in self.run(block, number):
                if job.rules.where_after.get(column) not in names[number:]:
                    raise UsageError(
                        f"The {stage.name} sets `{column}`, which --where has tested before it, as the first records "
                        f"did not show that. Give its class the attribute `sets = [{column!r}]`. A dataset that has "
                        "been made without that needs another --output."
                    )
        if job.has_editing_stages:
            for document in block.documents:
                try:
                    self.extraction_for(block.pieces[document.place.piece].settings).finish(document, block.tally)
                except BadRecord as bad:
                    document.problem = bad.with_traceback(None)
            block.set_aside_marked()
        return block

    def run(self, block: DocumentBlock, number: int) -> set[str]:
        """Takes a block through one stage, in place. Returns the columns of --where that this has set."""
        stage, documents, changed = self.job.stages[number], block.documents, set[str]()
        originals = list(map(_lend, documents)) if stage.edits else []
        if documents:
            self._loaded(number)(documents)
        for document in documents:
            if isinstance(document.problem, Dropped):
                reason = excerpt_of(str(document.problem.reason)).removeprefix(f"{stage.name}: ")
                document.problem.reason = f"{stage.name}: {reason}"
        for document, before in zip(documents, originals, strict=False):
            extraction = self.extraction_for(block.pieces[document.place.piece].settings)
            try:
                changed |= _take_columns(document, before, extraction, columns_of(self.job.recipe.where))
                if document.problem is None:
                    _take_example(document, before, extraction)
            except BadRecord as bad:
                document.problem = BadRecord(Rejection.BAD_EDIT, bad.cause, f"Fix the {stage.name}")
            except Dropped as dropped:
                document.problem = dropped.with_traceback(None)
        block.set_aside_marked()
        return changed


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


def _lend(document: Document) -> Document:
    """Gives a document its own copy of all that a stage may edit. Returns it as it was."""
    before = document.copy()
    document.example, document.columns = document.example.editable(), _Columns(_copied(document.columns))
    document.columns.written = set()
    return before


def _take_columns(document: Document, before: Document, extraction: Extraction, tested: Sequence[str]) -> set[str]:
    """Returns which of the `tested` ones the stage has set. Those that it has deleted are null from here on."""
    columns, written = document.columns, getattr(document.columns, "written", ())
    if not isinstance(columns, dict) or document.id is not before.id:
        raise UsageError("A stage's `document.columns` must stay a dict, and `document.id` changes only by its column.")
    document.columns = dict(columns)
    for name in extraction.side_columns:
        if has_plainly(before.columns, name) and find(columns, name) is None:
            document.columns |= {} if has(columns, name) else {name: None}  # or the raw record's would be taken
            document.id = None if name == extraction.id_column else document.id
    extraction.take_id(document)
    return {name for name in tested if name.casefold() in written or _is_replaced(name, columns, before.columns)}


def _take_example(document: Document, before: Document, extraction: Extraction) -> None:
    example = document.example.edited(before.example, extraction.max_record_bytes)
    if _has_changed(document.columns, before.columns):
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

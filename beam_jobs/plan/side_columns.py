"""Decides at launch on the columns that are read beside an example: when --where can test them, and their types.

A formatter or a stage may add any of them, so the first records are taken through those.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, tee
from typing import Any

import numpy as np

from beam_jobs.bad_records import BadRecord, QuotingError
from beam_jobs.block import DocumentBlock
from beam_jobs.chat.records.tracked_record import is_empty
from beam_jobs.columns import Record, has_plainly, missing
from beam_jobs.curation.where.stage import AS_READ, UNDECIDED, columns_of, divided
from beam_jobs.document import Document
from beam_jobs.job import Job
from beam_jobs.plan.preflight import early_records
from beam_jobs.plan.users_code import watching_files
from beam_jobs.records.kept_columns import JSON, NUMBER, TRUTH, as_number, kept_value, name_and_type
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import Engine, Format
from beam_jobs.stage import Stage, users_code_of
from beam_jobs.steps import Steps
from beam_jobs.tasks import Tasks, side_columns
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import UsageError
from shard_format.reasons import StageName
from shard_format.rows.layout import KeptColumn, Layout
from shard_format.rows.payloads.kept_values import VERDICTS
from shard_format.rows.payloads.table import PAYLOADS
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece

_VOTES = 200
_MOST_TRIED = 2000
_FIRST_BATCH = 8
_RECORDS_TESTED = 50
_LARGEST_EXACT = 1 << 53  # a float would round a larger whole number, such as a hash
SPELL_THEIR_NUMBERS = (Format.CSV, Format.TSV)
_HAVE_ONLY_LISTS = (Format.TFRECORD, Format.ARRAY_RECORD)
_BATCH_KEYS = {
    *("tokens", "trained", "source_ids", "prompts"),
    *(side + kind for side in ("inputs", "targets") for kind in ("", "_segmentation", "_position")),
    *(role + kind for role in ("prompt", "chosen", "rejected") for kind in ("_ids", "_mask", "_loss_mask")),
}


class SideColumns:
    def __init__(self, recipe: BaseRecipe, stages: Sequence[Stage], tasks: Tasks, files: list[Piece]) -> None:
        """Raises `UsageError` if the condition fails on the first records, or tests a column that nothing adds."""
        self._recipe, self._tasks, self._files = recipe, tasks, files
        self._first_raw: Record = {}
        self._first: Record = {}  # the first document's columns, as the formatter and any stage left them
        self._edited: list[tuple[str, Document]] = []  # what the last editor was given, as it left them
        self._seen: set[str] = set()  # the side columns that any document has had
        self._documents_given = Counter[str]()  # to each stage
        self._editors = [stage.name for stage in stages if stage.edits]
        self._tested = columns_of(recipe.where)
        self._declared = self._declared_waits(stages) if self._editors else {}
        self._lacking = self._never_read([name for name in self._tested if name not in self._declared])
        if not recipe.formatter and not self._editors:
            self._refuse_tested(self._lacking)
        self._set_by: dict[str, str] = {}  # the last stage that was seen to set each tested column
        self.where_as_read = divided(recipe.where, self._waits(), self._editors).get(AS_READ)
        if self.where_as_read:
            self.where_as_read.load().check(list(islice(self._raw_records(), _RECORDS_TESTED)))

    def try_on(self, job: Job, saved: SavedTokenizer, assets: dict[str, bytes]) -> None:
        """Makes the job's stages and calls each, which shows the files that they read and the columns that they set."""
        (self._batches,) = tee(self._tried_batches(job, saved, assets), 1)  # each copy of it starts at the first
        if self._editors:
            given = self._documents_given
            self._look_until(lambda: given[self._editors[-1]] > 0 or given.total() >= _VOTES)
        name = self._recipe.id_column
        if name and self._never_read([name]) and not self._look_until(lambda: name in self._seen):
            raise self._no_such_column(name, "--id-column", "Name one of those.")

    def where_after(self, existing: Snapshot | None) -> dict[str, str]:
        """Returns the columns that --where must wait for, each with the stage that sets it. A dataset keeps those."""
        if not existing:
            self._look_until(lambda: set(self._lacking) <= self._seen)
            self._refuse_tested(sorted(set(self._lacking) - self._seen))
            return self._waits()
        known = (StageName.FORMATTER, *self._editors)
        theirs = {name: stage for name, stage in existing.manifest.rules.where_after.items() if stage in known}
        if existing.manifest.row_setting("where") == self._recipe.where:
            self._refuse_tested(sorted(set(self._lacking) - theirs.keys()))
        return self._declared | theirs

    def kept(self, existing: Snapshot | None) -> tuple[KeptColumn, ...]:
        """Returns the task's own kept columns, and then the user's. A dataset keeps their types."""
        theirs = {each.name: each for each in existing.manifest.layout.kept_columns} if existing else {}
        return (*self._tasks.common.own_columns, *(self._kept(entry, theirs) for entry in self._recipe.keep_columns))

    def payloads(self, existing: Snapshot | None) -> tuple[str, ...]:
        """Returns the names of those whose columns the first document has."""
        if existing:
            return existing.manifest.layout.payloads
        return tuple(
            kind.name
            for kind in PAYLOADS
            if kind.column and any(kind.column in first for _, first in islice(self._early(), 1))
        )

    def edited_documents(self) -> list[tuple[str, Document]]:
        """Returns the first few as the last stage left them, each with its input's own settings."""
        self._look_until(lambda: len(self._edited) >= _RECORDS_TESTED or self._documents_given.total() >= _MOST_TRIED)
        self._look_until(lambda: bool(self._edited))
        return self._edited

    def _kept(self, entry: str, theirs: dict[str, KeptColumn]) -> KeptColumn:
        """A column is of numbers if most of its first values are. Raises `UsageError` if no early record has one."""
        name, kind = name_and_type(entry)
        if name in theirs or kind == JSON:
            return KeptColumn(name, kind == NUMBER) if kind else theirs[name]
        found = ((file_format, values.get(name)) for file_format, values in self._early())
        present = islice((each for each in found if not is_empty(each[1])), 1 if kind else _VOTES)
        votes = [_is_a_verdict(name, value) or _is_a_number(value, file_format) for file_format, value in present]
        if votes or (kind and (not self._first or (self._editors and name in self._seen))):
            return KeptColumn(name, is_number=bool(kind) or sum(votes) > len(votes) / 2)
        if not self._first:
            raise UsageError(
                f"--keep-columns: no record shows the type of `{name}`. Give {name}:{NUMBER} or {name}:{JSON}."
            )
        if kind is None and ":" in name:
            column = name.rpartition(":")[0]
            raise UsageError(
                f"--keep-columns {name}: no early record has it. For a type, give {column}:{NUMBER} or {column}:{JSON}."
            )
        cause = missing(f"no value of `{name}` in the first records", self._first).cause
        raise UsageError(f"--keep-columns: {cause}. If only later records have one, give {name}:{JSON}.")

    def _raw_records(self) -> Iterator[Record]:
        for _, records in early_records(self._tasks, self._files):
            yield from (record for _, record in records if isinstance(record, dict))

    def _never_read(self, names: list[str]) -> list[str]:
        """Returns the columns that no early record has. With no record at all, none is lacking."""
        if not names:
            return []
        for record in self._raw_records():
            self._first_raw = self._first_raw or record
            if not (names := [name for name in names if not has_plainly(record, name)]):
                break
        return names if self._first_raw else []

    def _no_such_column(self, name: str, option: str, remedy: str) -> UsageError:
        cause = missing(f"no `{name}` in the first records", self._first_raw | self._first).cause
        return UsageError(f"{option}: {cause}. {remedy}")

    def _refuse_tested(self, names: Sequence[str]) -> None:
        if names:
            raise self._no_such_column(names[0], "--where", "Text goes in single quotes.")

    def _declared_waits(self, stages: Sequence[Stage]) -> dict[str, str]:
        """Any stage may edit the text, and with no record to look at, any column. For others it must say so."""
        with watching_files(users_code_of(self._recipe, stages), is_importing=True):
            declared = {name.casefold(): stage.name for stage in stages for name in stage.sets()}
        for settings in {file.settings for file in self._files}:
            declared[(self._tasks.with_settings(settings).text_column or "").casefold()] = self._editors[-1]
        waits = {name: declared.get(name.casefold()) if self._files else self._editors[-1] for name in self._tested}
        return {name: stage for name, stage in waits.items() if stage}

    def _waits(self) -> dict[str, str]:
        """Returns what is known so far of the stage that each tested column must wait for."""
        waits = {name: StageName.FORMATTER.value if name in self._seen else UNDECIDED for name in self._lacking}
        found = sorted([*self._set_by.items(), *self._declared.items()], key=lambda each: self._editors.index(each[1]))
        return waits | dict(found)

    def _look_until(self, is_found: Callable[[], bool]) -> bool:
        """Tries more batches until it is found, or they run out."""
        return is_found() or any(is_found() for _ in copy.copy(self._batches))

    def _early(self) -> Iterator[tuple[str, Record]]:
        """Yields the first kept documents' formats and side columns. Each is made once, when it is first asked for."""
        return chain.from_iterable(copy.copy(self._batches))

    def _tried_batches(
        self, job: Job, saved: SavedTokenizer, assets: dict[str, bytes]
    ) -> Iterator[list[tuple[str, Record]]]:
        """If the filters keep none of the first records, it takes a few of those that they drop."""
        last_editor = max((number for number, stage in enumerate(job.stages) if stage.edits), default=-1)
        stages = job.stages[: last_editor + 1]

        def batches(waits: dict[str, str], chosen: tuple[Stage, ...]) -> Iterator[list[tuple[str, Record]]]:
            trial = replace(job, identity=job.identity | {"where_after": waits}, stages=chosen)
            steps, size = Steps.for_looking(trial, Engine.REFERENCE, saved, assets), _FIRST_BATCH
            with watching_files(job.users_code, is_importing=True):
                steps.curator.load()
            for file, records in early_records(self._tasks, self._files):
                while batch := list(islice(records, size)):
                    with watching_files(job.users_code, is_importing=False):
                        kept = self._tried(steps, file, batch)
                    yield [(file.format, self._side_values(document)) for document in kept]
                    size = min(2 * size, _VOTES)

        yield from batches(dict.fromkeys(self._waits(), UNDECIDED), stages)
        if not (self._edited if self._editors else self._first):
            editors = tuple(each for each in stages if each.edits and (each is stages[-1] or not each.measures))
            unfiltered = batches(dict.fromkeys(self._tested, UNDECIDED), editors)
            with suppress(QuotingError):  # a stage need not be able to take those
                yield from islice(unfiltered, 1 if self._editors else None)

    def _tried(self, steps: Steps, file: Piece, records: list[tuple[int, Any]]) -> list[Document]:
        """Takes some records through the stages, and tests each term of --where as soon as its columns are seen."""
        if not self._editors:
            found = steps.gatherer([file]).formatted([records])
            return self._noted([each for each in found if isinstance(each, Document) and not each.problem])
        block = steps.gather_some(file, records)
        self._test(block, StageName.FORMATTER)
        for number, stage in enumerate(steps.job.stages):
            given = block.documents
            if stage.edits:
                self._documents_given[stage.name] += len(self._noted(given))
            for name in steps.curator.run(block, number):
                self._set_by[name] = max(stage.name, self._set_by.get(name, stage.name), key=self._editors.index)
            if stage.edits:
                self._noted(given)
                self._test(block, stage.name)
            if stage.name == self._editors[-1]:
                self._edited += [(file.settings, document) for document in given]
        return block.documents

    def _test(self, block: DocumentBlock, after: str) -> None:
        self._seen.update(name for document in block.documents for name in self._side_values(document))
        if part := divided(self._recipe.where, self._waits(), self._editors).get(after):
            part.load().judge(block.documents)
            block.set_aside_marked()

    def _noted(self, documents: list[Document]) -> list[Document]:
        for document in documents:
            self._first = self._first or document.raw | document.columns
            self._seen.update(self._side_values(document))
        return documents

    def _side_values(self, document: Document) -> Record:
        values: Record = {}
        for name in side_columns(self._recipe):
            if has_plainly(document.columns, name) or has_plainly(document.raw, name):
                values[name] = None
                with suppress(BadRecord):  # its name is ambiguous
                    values[name] = kept_value(name, document.raw, document.columns)
        return values


def check_kept_names(layout: Layout) -> None:
    names = [column.name for column in layout.kept_columns]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"`{name}` is kept twice, by --keep-columns or --keep-answers. Name it once.")
        if name in _BATCH_KEYS or any(column.name == name for column in layout.columns):
            raise UsageError(f"The kept column `{name}` would clash with a key of the batch. Rename it in a formatter.")


def _is_a_number(value: Any, file_format: str) -> bool:
    if isinstance(value, str) and file_format not in SPELL_THEIR_NUMBERS:
        return False
    if isinstance(value, list | np.ndarray) and file_format not in _HAVE_ONLY_LISTS:
        return False
    number = as_number(value)
    is_an_id = number is not None and abs(number) > _LARGEST_EXACT and str(value).removeprefix("-").isdigit()
    return number is not None and not is_an_id


def _is_a_verdict(name: str, value: Any) -> bool:
    """Answers that it calls bad are kept only for this label, so it must reach the batch however it is spelled."""
    return name.casefold() in VERDICTS and str(value).lower() in TRUTH

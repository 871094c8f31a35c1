"""Decides at launch on the columns that are read beside an example: when --where can test them, and their types.

A formatter or a stage may add any of them, so the first records are taken through those.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, tee
from typing import Any

import numpy as np

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.records.tracked_record import is_empty
from beam_jobs.curation.where.stage import AS_READ, UNDECIDED, columns_of, condition_of, divided
from beam_jobs.document import Document
from beam_jobs.job import Job
from beam_jobs.plan.preflight import early_records, has_plainly, lacking_columns, no_such_column, raw_records
from beam_jobs.plan.users_code import watching_files
from beam_jobs.records.kept_columns import JSON, NUMBER, TRUTH, as_number, kept_value, name_and_type
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import Engine, Format
from beam_jobs.sources.columns import Record, missing
from beam_jobs.stage import Stage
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
_FIRST_BATCH = 8
_RECORDS_TESTED = 50
_LARGEST_EXACT = 1 << 53  # a float would round a larger whole number, such as a hash
_SPELL_THEIR_NUMBERS = (Format.CSV, Format.TSV)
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
        self._set_by: dict[str, str] = {}  # the last stage that was seen to change each tested column
        self._first: Record = {}
        self._editors = [stage.name for stage in stages if stage.edits]
        self._tested = columns_of(recipe.where)
        self._lacking = lacking_columns(self._tested, raw_records(tasks, files))
        if not recipe.formatter and not self._editors:
            self._refuse_tested(self._lacking)
        self._edited: list[str] = []  # those that any stage may change unseen
        if self._editors:
            text_column = (tasks.common.text_column or "").casefold()
            self._edited = [name for name in self._tested if name.casefold() == text_column or not files]
        self._undecided = dict.fromkeys([*self._lacking, *self._edited], UNDECIDED)
        self.where_as_read = divided(recipe.where, self._undecided, ()).get(AS_READ)
        if self.where_as_read:
            condition_of(self.where_as_read).check(list(islice(raw_records(tasks, files), _RECORDS_TESTED)))

    def try_on(self, job: Job, saved: SavedTokenizer, assets: dict[str, bytes]) -> None:
        """Makes the job's stages and calls them once, which shows the files that they read."""
        self._looked_at = tee(self._values(job, saved, assets), 1)[0]
        if self._editors:
            next(self._early(), None)
        name = self._recipe.id_column
        for lacking, first in lacking_columns([name] if name else [], raw_records(self._tasks, self._files)).items():
            if not any(lacking in values for _, values in self._early()):
                raise no_such_column(lacking, first | self._first, "--id-column", "Name one of those.")

    def where_after(self, existing: Snapshot | None) -> dict[str, str]:
        """Returns the columns that --where must wait for, each with the stage that sets it. A dataset keeps those."""
        if existing:
            known = (StageName.FORMATTER, *self._editors)
            theirs = {name: stage for name, stage in existing.manifest.rules.where_after.items() if stage in known}
            if existing.manifest.row_setting("where") == self._recipe.where:
                self._refuse_tested(self._lacking.keys() - theirs.keys())
            return theirs
        self._refuse_tested(name for name in self._lacking if not any(name in values for _, values in self._early()))
        from_formatter = dict.fromkeys(self._lacking, StageName.FORMATTER.value)
        after_all = dict.fromkeys(self._edited, self._editors[-1]) if self._editors else {}
        return from_formatter | self._set_by | after_all

    def kept(self, existing: Snapshot | None) -> tuple[KeptColumn, ...]:
        """Returns the task's own kept columns, and then the user's. A dataset keeps their types."""
        theirs = {each.name: each for each in existing.manifest.layout.kept_columns} if existing else {}
        return (*self._tasks.common.own_columns, *(self._kept(entry, theirs) for entry in self._recipe.keep_columns))

    def payloads(self, existing: Snapshot | None) -> tuple[str, ...]:
        """Returns the names of those whose columns the first document has."""
        if existing:
            return existing.manifest.layout.payloads
        from_columns = (kind for kind in PAYLOADS if kind.column)
        return tuple(
            kind.name for kind in from_columns for _, first in islice(self._early(), 1) if kind.column in first
        )

    def _kept(self, entry: str, theirs: dict[str, KeptColumn]) -> KeptColumn:
        """A column is of numbers if most of its first values are. Raises `UsageError` if no early record has one."""
        name, kind = name_and_type(entry)
        if name in theirs or kind == JSON:
            return KeptColumn(name, kind == NUMBER) if kind else theirs[name]
        found = ((file_format, values.get(name)) for file_format, values in self._early())
        present = islice((each for each in found if not is_empty(each[1])), 1 if kind else _VOTES)
        votes = [_is_a_verdict(name, value) or _is_a_number(value, file_format) for file_format, value in present]
        if votes or (kind and not self._first):
            return KeptColumn(name, is_number=bool(kind) or sum(votes) > len(votes) / 2)
        if not self._first:
            raise UsageError(f"--keep-columns: with no record to look at, give {name}:{NUMBER} or {name}:{JSON}.")
        if kind is None and ":" in name:
            column = name.rpartition(":")[0]
            raise UsageError(
                f"--keep-columns {name}: no early record has it. For a type, give {column}:{NUMBER} or {column}:{JSON}."
            )
        cause = missing(f"no value of `{name}` in the first records", self._first).cause
        raise UsageError(f"--keep-columns: {cause}. If only later records have one, give {name}:{JSON}.")

    def _refuse_tested(self, names: Iterable[str]) -> None:
        for name in names:
            first = self._lacking[name] | self._first
            raise no_such_column(name, first, "--where", "Text goes in single quotes.")

    def _early(self) -> Iterator[tuple[str, Record]]:
        """Yields the first documents' formats and side columns. Each is made only once, when it is first asked for."""
        return copy.copy(self._looked_at)

    def _values(self, job: Job, saved: SavedTokenizer, assets: dict[str, bytes]) -> Iterator[tuple[str, Record]]:
        """Takes the documents that the filters keep, or if they keep none of the first, any."""
        names = side_columns(self._recipe)
        last_editor = max((number for number, stage in enumerate(job.stages) if stage.edits), default=-1)
        stages = job.stages[: last_editor + 1]
        unfiltered = dict.fromkeys(self._tested, UNDECIDED), tuple(stage for stage in stages if stage.edits)
        for where_after, chosen in ((self._undecided, stages), unfiltered):
            trial = replace(job, identity=job.identity | {"where_after": where_after}, stages=chosen)
            for file, document in self._documents(Steps.for_looking(trial, Engine.REFERENCE, saved, assets)):
                raw, columns = document.raw, document.columns
                self._first = self._first or raw | columns
                present = (name for name in names if has_plainly(columns, name) or has_plainly(raw, name))
                yield file.format, {name: _value(name, document) for name in present}
            if self._first:
                return

    def _documents(self, steps: Steps) -> Iterator[tuple[Piece, Document]]:
        users_code, size = steps.job.users_code, _FIRST_BATCH
        with watching_files(users_code, is_importing=True):
            steps.curator.load()
        for file, records in early_records(self._tasks, self._files):
            while batch := list(islice(records, size)):
                with watching_files(users_code, is_importing=False):
                    if self._editors:
                        found: Iterable[Any] = steps.curator.curated(
                            steps.gather_some(file, batch), self._note_change
                        ).documents
                    else:
                        found = list(steps.gatherer([file]).formatted([batch]))
                yield from ((file, each) for each in found if isinstance(each, Document) and not each.problem)
                size = min(2 * size, _VOTES)

    def _note_change(self, stage: Stage, column: str) -> None:
        self._set_by[column] = max(stage.name, self._set_by.get(column, stage.name), key=self._editors.index)


def _value(name: str, document: Document) -> Any:
    with suppress(BadRecord):
        return kept_value(name, document.raw, document.columns)
    return None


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

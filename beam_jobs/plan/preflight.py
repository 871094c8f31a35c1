"""A look at the first records, so that a wrong column is named before any work starts."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.curation.screening import Screen, screen_for
from beam_jobs.plan.kept_types import EarlyRecord, kept_column
from beam_jobs.recipe.choices import TOKEN_FILES
from beam_jobs.recipe.recipe import Recipe
from beam_jobs.records.formatter import RecordFormatter
from beam_jobs.records.gathering import Excluded
from beam_jobs.sources.columns import has, missing
from beam_jobs.sources.formats.table import read_piece
from beam_jobs.sources.reading import Reading
from beam_jobs.tasks import Tasks
from beam_jobs.tasks.definition import Sample, TaskDefinition
from shard_format import UsageError
from shard_format.arithmetic import ceil_div
from shard_format.reasons import Rejection
from shard_format.rows.layout import KeptColumn
from shard_format.tables.inputs import Piece

_FILES = 50
_RECORDS_OF_A_FILE = 50
_VOTES = 5
_RECORDS_SEARCHED = 10_000  # for a column that most records may lack

_FirstRecords = Callable[[Piece, Reading], Iterator[dict[str, Any]]]


def check_side_columns(recipe: Recipe, tasks: Tasks, files: list[Piece], format_record: RecordFormatter) -> None:
    """Raises `UsageError` if no early record has the id column or one of the condition's, or if that fails on all."""
    if recipe.where:
        from beam_jobs.curation.where.condition import Condition

        condition = Condition(recipe.where)
        remedy = " It sees each record before the formatter does." if recipe.formatter else ""
        for name in condition.columns:
            _check_column("--where", name, _early_records(tasks, files), f"Text goes in single quotes.{remedy}")
        condition.check(list(islice(_early_records(tasks, files), _RECORDS_OF_A_FILE)))
    if recipe.id_column:
        records = (each for raw in _early_records(tasks, files) for each in _raw_and_formatted(raw, format_record))
        _check_column("--id-column", recipe.id_column, records, "Name one of those.")


def kept_columns(
    recipe: Recipe, tasks: Tasks, files: list[Piece], format_record: RecordFormatter
) -> tuple[KeptColumn, ...]:
    """Returns the task's own kept columns, and then the user's, each with the type that its first values have."""

    def records() -> Iterator[EarlyRecord]:
        for file, raw in _early_records_by_file(tasks, files):
            *_, formatted = _raw_and_formatted(dict(raw), format_record)
            yield EarlyRecord(file.format, raw, formatted)

    return (*tasks.common.own_columns, *(kept_column(entry, records()) for entry in recipe.keep_columns))


def _check_column(flag: str, name: str, records: Iterator[dict[str, Any]], remedy: str) -> None:
    first = None
    for record in records:
        with suppress(BadRecord):
            if has(record, name):
                return
        first = first or record
    if first:
        raise UsageError(f"{flag}: {missing(f'no `{name}` in the first records', first).cause}. {remedy}")


def _early_records(tasks: Tasks, files: list[Piece]) -> Iterator[dict[str, Any]]:
    return (record for _, record in _early_records_by_file(tasks, files))


def _early_records_by_file(tasks: Tasks, files: list[Piece]) -> Iterator[tuple[Piece, dict[str, Any]]]:
    """Yields the first records of files from all over the list."""
    some_files = files[:: ceil_div(len(files), _FILES) or 1]
    for file in some_files:
        records = islice(read_piece(file, tasks.reading_of(file)), _RECORDS_SEARCHED // len(some_files))
        yield from ((file, record) for _, record in records if isinstance(record, dict))


def _raw_and_formatted(record: dict[str, Any], format_record: RecordFormatter) -> Iterator[dict[str, Any]]:
    yield record
    with suppress(BadRecord):
        yield from (each for each in format_record(record) if isinstance(each, dict))


def first_sample(tasks: Tasks, files: list[Piece], format_record: RecordFormatter, where: str | None) -> Sample:
    """Returns what the first usable records show. Token files, and inputs with own settings, are looked at apart."""
    alike: dict[tuple[str, bool], list[Piece]] = defaultdict(list)
    for file in files:
        alike[file.settings, file.format in TOKEN_FILES].append(file)
    first_records = partial(_first_records, format_record=format_record, screen=screen_for(where))
    samples = []
    paths: dict[bool, str] = {}  # by whether it holds ids
    for (settings, _), own in alike.items():
        if sample := _sample_of(tasks.with_settings(settings), own, first_records):
            samples.append(sample)
            paths.setdefault(sample.reads_ids, own[0].path)
    if len(paths) > 1:
        raise UsageError(
            f"Some inputs hold token ids and others text, as {paths[True]} and {paths[False]} do. Give --input only "
            "one kind. For both, prepare them apart, and mix the datasets."
        )
    return _commonest(samples) if samples else tasks.common.sample_without_records()


def _sample_of(task: TaskDefinition, files: list[Piece], first_records: _FirstRecords) -> Sample | None:
    """Raises `UsageError` if a file's first records all lack a column."""
    for file in files[:_FILES]:
        problems = []
        samples = []
        for record in first_records(file, task.reading):
            try:
                if sample := task.sample(record):
                    samples.append(sample)
            except BadRecord as bad:
                problems.append(bad)
            except Dropped:
                continue
            if len(samples) == _VOTES:
                break
        if samples:
            return _commonest(samples)
        if problems and all(bad.reason is Rejection.MISSING_COLUMN for bad in problems):
            raise UsageError(f"{file.path}: {problems[0].cause}. {problems[0].remedy}.")
    return None


def _commonest(samples: list[Sample]) -> Sample:
    """Returns the first sample of the commonest kind, so that one odd record does not make all the others bad."""
    kinds = [(sample.reads_ids, sample.extra_columns) for sample in samples]
    return samples[kinds.index(max(kinds, key=kinds.count))]


def _first_records(
    file: Piece, reading: Reading, format_record: RecordFormatter, screen: Screen
) -> Iterator[dict[str, Any]]:
    """Yields a file's first records, but for the dropped ones, and the bad ones, which the job itself will report."""
    for records in screen([islice(read_piece(file, reading), _RECORDS_OF_A_FILE)]):
        for _, record in records:
            try:
                results = [] if record is None or isinstance(record, Excluded) else format_record(record)
            except BadRecord as bad:
                if bad.reason is Rejection.TOO_LARGE:  # to look past it would mean reading all of it
                    return
                continue
            yield from (result for result in results if isinstance(result, dict))

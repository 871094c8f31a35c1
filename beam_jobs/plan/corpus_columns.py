"""Decides on a new corpus's columns, from the first records of its inputs.

From a user's own pipeline the launch sees no record. Then only the address, the id and the partition get columns.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, cast

from beam_jobs.bad_records import BadRecord
from beam_jobs.columns import Record, find, has_plainly, missing
from beam_jobs.corpus.columns import MEASURE_TYPES, Fields, fields_of, number_in, with_numbers
from beam_jobs.corpus.partitions import folder_of
from beam_jobs.curation.mask_pii.stage import masked
from beam_jobs.document import Document
from beam_jobs.job import Job
from beam_jobs.plan.measured import MEASURES
from beam_jobs.plan.preflight import early_records
from beam_jobs.plan.side_columns import SPELL_THEIR_NUMBERS, SideColumns
from beam_jobs.sources.formats.table import is_costly_to_read
from beam_jobs.tasks import Tasks
from beam_jobs.tasks.curating import URL, Curating
from shard_format import UsageError
from shard_format.rows.places import Place
from shard_format.tables.inputs import Piece
from shard_format.tally import Tally

_FILES = 16
_PAGES_OF_A_FILE = 8
_ENOUGH_TO_TELL = 20  # values, which are no groups if nearly all differ


def corpus_columns(job: Job, tasks: Tasks, files: list[Piece], trial: SideColumns) -> Fields:
    """The user's own code may add and take away any, so with that, only what it has given counts."""
    records: list[Record] = []
    if job.users_code or any(set(stage.sets()) - set(stage.wanted) for stage in job.stages):
        edited = list(_as_stored(tasks, trial.edited_documents(), job))
        are_tables = all(file.format in SPELL_THEIR_NUMBERS for file in files)
        records += _with_cells_as_numbers(edited) if are_tables else edited
    if not job.users_code:
        records += _as_stored(tasks, _raw_documents(tasks, files), job)
    if not files:  # a user's own pipeline gives the records
        named = filter(None, (URL, job.recipe.id_column, job.recipe.partition_by))
        records = [dict.fromkeys(name for name in named if name.casefold() not in job.rules.measured)]
    elif job.recipe.partition_by and records:
        _check_partitions(job.recipe.partition_by, records, job)
    measured = job.rules.measured
    if getattr(job.recipe, "mask_pii", False):  # an address may be an object's key
        records = list(map(masked, records))
    return [*fields_of(records), *([name, MEASURE_TYPES[MEASURES[name]]] for name in measured)]


def _raw_documents(tasks: Tasks, files: list[Piece]) -> Iterator[tuple[str, Document]]:
    for file, records in early_records(tasks, files[:: 1 + len(files) // _FILES]):
        usable = (record for _, record in records if isinstance(record, dict))
        first = list(islice(usable, _PAGES_OF_A_FILE if is_costly_to_read(file) else None))
        for record in _with_cells_as_numbers(first) if file.format in SPELL_THEIR_NUMBERS else first:
            yield file.settings, Document(Place(0, 0), record, record)


def _with_cells_as_numbers(records: list[Record]) -> list[Record]:
    """A table's column is of numbers if each cell spells one, and no two spell the same in different ways."""
    cells = defaultdict(set)
    for record in records:
        for name, cell in record.items():
            if type(cell) is str and cell.strip():
                cells[name].add(cell)
    others = {name for name, own in cells.items() if len(set(map(number_in, own)) - {None}) < len(own)}
    return [with_numbers(record, record.keys() - others) for record in records]


def _as_stored(tasks: Tasks, documents: Iterable[tuple[str, Document]], job: Job) -> Iterator[Record]:
    for settings, document in documents:
        yield cast(Curating, tasks.with_settings(settings)).own_columns_of(document, job.rules.measured, Tally())


def _check_partitions(name: str, records: list[Record], job: Job) -> None:
    if name.casefold() in job.rules.measured:
        is_continuous = MEASURES[name.casefold()] is not str
    else:
        values = [_folder(find(record, name), name) for record in records if has_plainly(record, name)]
        if not values:
            cause = missing(f"no `{name}` in the first records", records[0]).cause
            raise UsageError(f"--partition-by: {cause}. Name one of those.")
        is_continuous = len(values) >= _ENOUGH_TO_TELL and len(set(values)) > 0.9 * len(values)
    if is_continuous:
        raise UsageError(
            f"--partition-by {name} would give nearly every document a folder of its own. Choose a column with a few "
            "values, such as `language`, or let a --stage add one."
        )


def _folder(value: Any, name: str) -> str:
    try:
        return folder_of(value, name)
    except BadRecord as bad:
        raise UsageError(f"--partition-by: {bad.cause}. Choose another column.") from None

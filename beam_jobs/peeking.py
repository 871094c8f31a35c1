"""A look at the first records, so that a wrong column is named before any work starts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from beam_jobs.recipe import Recipe, Task
from beam_jobs.sources import read_piece
from beam_jobs.sources.columns import MISSING, find
from beam_jobs.sources.reading import BadRecord
from beam_jobs.tasks import TASKS, formatted, token_ids
from beam_jobs.tasks.pretrain import text_columns
from shard_format import UsageError
from shard_format.inputs import Piece
from shard_format.rows import Column

_PEEK = 50  # records of a file, and files


@dataclass(frozen=True)
class Peek:
    reads_ids: bool = False
    token_columns: list[Column] = field(default_factory=list)
    example: Any = None


def _first_records(recipe: Recipe, file: Piece) -> Iterator[dict[str, Any]]:
    """Up to the first bad record, which the job itself will report."""
    format_record = formatted(recipe)
    for _, record in islice(read_piece(file, TASKS[recipe.task].reading(recipe)), _PEEK):
        if isinstance(record, BadRecord):
            return
        try:
            if record is not None and (record := format_record(record)) is not None:
                yield record
        except BadRecord:
            return


def peek(recipe: Recipe, files: list[Piece]) -> Peek:
    """Raises `UsageError` if a column is in none of a file's first records."""
    extract, name = TASKS[recipe.task].extractor(recipe, None), text_columns(recipe)[0]
    for file in files[:_PEEK]:
        problems = []
        for record in _first_records(recipe, file):
            try:
                if recipe.task is Task.PRETRAIN and token_ids.holds_ids(find(record, name)):
                    if len(recipe.columns) > 1:
                        raise UsageError(f"`{name}` holds token ids. Name the others with --token-columns.")
                    return Peek(True, token_ids.extra_columns(recipe, record, name))
                example = extract(record)[0]
            except BadRecord as bad:
                problems.append(bad)
            else:
                if not recipe.token_columns:
                    return Peek(example=example)
        if problems and all(bad.reason == MISSING for bad in problems):
            raise UsageError(f"{file.path}: {problems[0].cause}. {problems[0].remedy}.")
    if recipe.token_columns:
        raise UsageError(f"--token-columns needs input files whose column `{name}` holds token ids.")
    return Peek()

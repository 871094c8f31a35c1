"""Refuses --block-urls for inputs that it could not filter."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from beam_jobs.job import Job
from beam_jobs.plan.preflight import early_records
from beam_jobs.settings.choices import Engine
from beam_jobs.steps import Steps
from beam_jobs.tasks import Tasks
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import UsageError
from shard_format.tables.inputs import Piece

_RECORDS_AT_ONCE = 8


def check_addresses(job: Job, saved: SavedTokenizer, files: list[Piece]) -> None:
    """The files of one format in one folder count as one input, of which some first record must have an address."""
    if not getattr(job.recipe, "block_urls", None):
        return
    steps = Steps.for_looking(replace(job, stages=()), Engine.REFERENCE, saved, where=None)
    lacking: dict[tuple[str, str], str] = {}
    with_addresses = set()
    for file, records in early_records(Tasks(job.recipe, job.tokenizer, reads_all=False), files):
        group = (file.path.rpartition("/")[0], file.format)
        if group in with_addresses:
            continue
        for address in _addresses(steps, file, records):
            if address:
                with_addresses.add(group)
                break
            lacking[group] = file.path
    if path := next((path for group, path in lacking.items() if group not in with_addresses), None):
        raise UsageError(
            f"--block-urls cannot filter {path}: its first records have no address in `url`, `meta.url`, "
            "`metadata.url` or the --id-column. If another column has addresses that start with http, name it with "
            "--id-column. Or let a --formatter add `url`, or prepare this input separately."
        )


def _addresses(steps: Steps, file: Piece, records: Iterator[tuple[int, Any]]) -> Iterator[str | None]:
    while batch := list(islice(records, _RECORDS_AT_ONCE)):
        yield from (document.address for document in steps.gather_some(file, batch).documents)

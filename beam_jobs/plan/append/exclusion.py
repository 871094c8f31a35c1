"""--exclude-removed: what was removed from another dataset, in the terms of this job's recipe.

Ids and hashes carry over as they are only between recipes that take the same examples from a record. For any other, the
removed records are read again from their files, and hashed as this job would.
"""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from beam_jobs.job import Job
from beam_jobs.plan.append.stored_sources import StoredSources, job_of, keys_under
from beam_jobs.recipe import Engine
from beam_jobs.snapshots.history import undone_snapshots
from beam_jobs.snapshots.lookup import Located, Lookup
from beam_jobs.snapshots.removals import Removals
from beam_jobs.snapshots.takedown import distinct, kept_ids_in_files
from beam_jobs.stages import Stages
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import DatasetError, UsageError
from shard_format.drop_lists import InputRecord
from shard_format.inputs import Piece
from shard_format.reasons import Drop, Stage
from shard_format.snapshot import Snapshot
from shard_format.stored_json import digest

_HASHED = (Drop.REMOVED, Drop.REMOVED_BEFORE)  # such a record had reached the tokenizer
_DECIDE_AN_EXAMPLE = (
    *("task", "columns", "token_columns", "formatter", "formatter_args", "system", "prompt_template"),
    *("completion_template", "reasoning_separator", "template_strings"),
)


def excluded_removals(job: Job, tokenizer: SavedTokenizer, files: Sequence[Piece], known: Removals) -> Removals:
    """Returns the removals of each dataset that the recipe names, unless `known` has brought them in already."""
    found = Removals()
    for root in job.recipe.exclude_removed:
        theirs = _open(root)
        table = theirs.manifest.removals
        if table and (name := digest([theirs.manifest.id, table.path])) not in known.excluded:
            found |= replace(
                _translated(theirs, job, tokenizer, files), records=frozenset(), excluded=frozenset([name])
            )
    return found


def _open(root: str) -> Snapshot:
    try:
        return (Snapshot.newest(root) or Snapshot.open(root)).main()
    except DatasetError as error:
        raise UsageError(f"--exclude-removed: {error}") from None


def _translated(theirs: Snapshot, job: Job, tokenizer: SavedTokenizer, files: Sequence[Piece]) -> Removals:
    old, stored = job_of(theirs), Removals.of(theirs)
    if old.recipe.text_unit != job.recipe.text_unit:
        raise UsageError(
            f"--exclude-removed: {theirs.root} was made with --text-unit {old.recipe.text_unit}, so its removed "
            "records are not records of this job. Give the same, or take their text out of the files."
        )
    has_same_ids = job.recipe.id_column in (old.recipe.id_column, None)  # a dataset that is read again brings its own
    removals = replace(
        stored,
        ids=stored.ids if has_same_ids else frozenset(),
        ids_in_files=stored.ids_in_files - kept_ids_in_files(stored.ids_in_files, theirs, ())
        if has_same_ids
        else frozenset(),
    )
    has_same_examples = _examples_of(old) == _examples_of(job)
    hashes_carry_over = has_same_examples and all(block.hashes for block in Lookup(theirs).blocks())
    wanted = (
        each.record for each in _removed_records(theirs, stored) if not (hashes_carry_over and each.reason in _HASHED)
    )
    readable, own_settings = [], {file.path: file.settings for file in files}
    have_same_tokens = old.tokenizer == job.tokenizer and (old.bos_id, old.eos_id) == (job.bos_id, job.eos_id)
    for record, raw in StoredSources(theirs, others=files).read(wanted):
        if not isinstance(raw, Exception) and old.reads_ids == job.reads_ids:
            piece = replace(record.line.piece, settings=own_settings.get(record.line.piece.path, ""))
            readable.append((record._replace(line=msgspec.structs.replace(record.line, piece=piece)), raw))
        elif not _is_known_without_its_file(record, removals, job) and not (
            have_same_tokens and (has_same_examples or job.reads_ids)
        ):
            file, number, *_ = record.source
            cause = raw if isinstance(raw, Exception) else "it is of another kind than this job's"
            raise UsageError(
                f"--exclude-removed: record {number} of {file} was removed from {theirs.root}, but with other settings "
                f"it can be recognised only from its file: {cause}. Put the file back, or give that dataset's "
                "--id-column, or else its tokenizer, columns and formatter."
            )
    stages = Stages.for_looking(job, Engine.REFERENCE, tokenizer, where=None)
    return removals | keys_under(stages, readable, by_parts=old.recipe.formatter == job.recipe.formatter)


def _examples_of(job: Job) -> list[object]:
    """Returns all that decides which example a record gives."""
    settings = [job.identity["settings"].get(name) for name in _DECIDE_AN_EXAMPLE]
    return [*settings, job.reads_ids, job.identity["formatter_code"], {own for _, own in job.recipe.inputs()} - {""}]


def _is_known_without_its_file(record: InputRecord, removals: Removals, job: Job) -> bool:
    has_id = record.id is not None and bool(job.recipe.id_column)
    return has_id and (
        str(record.id) in removals.ids or (record.line.piece.path, str(record.id)) in removals.ids_in_files
    )


def _removed_records(theirs: Snapshot, removals: Removals) -> list[Located]:
    """Returns those of the files' present versions. A replaced one's are listed again if its correction has them."""
    found, named_units = [], {unit for unit, _, _ in removals.records}
    for snapshot in (theirs, *undone_snapshots(theirs.root)):
        lines = (line for split in snapshot.splits() for line in split.inputs)
        units = named_units | {line.unit for line in lines if Stage.REMOVED in dict(line.dropped)}
        for each in (each for block in Lookup(snapshot, units).blocks() for each in block.listed()):
            is_listed = snapshot is theirs and each.reason in _HASHED  # format 2 has no other trace of its place
            if is_listed or (each.block.unit, *each.place) in removals.records:
                found.append(each)
    return [each for each in distinct(found) if not each.record.line.is_replaced]

"""Turns a recipe into a job: looks up all that the recipe leaves open, and works out the job's identity."""

import time
import uuid
from dataclasses import replace
from typing import NamedTuple

from beam_jobs.curation.decontamination.benchmarks import Benchmarks
from beam_jobs.curation.quality.rules import QualityRules
from beam_jobs.job import (
    ALGORITHMS_VERSION,
    FIRST_RULE,
    HASHES_VERSION,
    NEWEST_RULE,
    ROWS_OF_0_2,
    SAMPLE_BY_ESSENCE,
    SECOND_RULE,
    WHOLE_PAIRS,
    Identity,
    Job,
    Resolved,
)
from beam_jobs.plan.dataset_inputs import from_datasets
from beam_jobs.plan.formatter_identity import dependencies, own_module, source_digest, watching_files
from beam_jobs.plan.kept_types import check_kept_names
from beam_jobs.plan.other_datasets import open_others, with_implied_dedup
from beam_jobs.plan.preflight import check_side_columns, first_sample, kept_columns
from beam_jobs.plan.unused_settings import unused_settings
from beam_jobs.recipe.choices import ARCHIVES, TOKEN_FILES
from beam_jobs.recipe.fields import Input
from beam_jobs.recipe.recipe import Recipe, flag
from beam_jobs.records.formatter import RecordFormatter, record_formatter
from beam_jobs.records.kept_columns import JSON, NUMBER
from beam_jobs.sources.discovery import catalogues
from beam_jobs.sources.discovery.file_choice import chosen_as_by_0_2, is_chosen_as_by_0_2, refuse_unclear_splits
from beam_jobs.sources.formats import prepared
from beam_jobs.sources.marked_records import is_for_training
from beam_jobs.sources.reading import DEFAULT_TEXT_COLUMN
from beam_jobs.tasks import TASKS, Tasks
from beam_jobs.tasks.definition import RowSpec, Sample
from beam_jobs.tokenizer.huggingface import Fetcher
from beam_jobs.tokenizer.saved import SavedTokenizer, TokenizerChoice
from shard_format import UsageError
from shard_format.io import storage
from shard_format.io.stored_json import digest
from shard_format.manifest import TokenizerInfo, load_manifest
from shard_format.rows.layout import LOSS_MASK, Layout, token_column
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece
from shard_format.tally import Group, Tally
from shard_format.tokenizer_files import CHAT_TEMPLATE


class Resolution(NamedTuple):
    job: Job
    tokenizer: SavedTokenizer
    benchmarks: Benchmarks | None


def resolve(
    recipe: Recipe, files: list[Piece], remarks: Tally, fetcher: Fetcher = Fetcher(), existing: Snapshot | None = None
) -> Resolution:
    """Inspects the first records, loads the tokenizer and the benchmarks, and returns the job. Writes nothing.

    `remarks` are the listing's. The job gets them, with those on the tokenizer and the settings. What an
    `existing` dataset has been made with is not refused.
    """
    started = time.time()
    files = _with_clear_splits(files, remarks, existing)
    others = open_others(recipe, remarks)
    recipe = with_implied_dedup(recipe, others, existing)
    choice = recipe.select(TokenizerChoice, uses_templates=TASKS[recipe.task].uses_templates)
    early_tokenizer = _for_token_files(recipe, files, choice, fetcher)
    tasks = Tasks(recipe, early_tokenizer.info if early_tokenizer else None)
    task = tasks.common
    format_record = _watched_formatter(recipe)
    QualityRules(recipe.quality, recipe.quality_thresholds)  # refuses an unknown threshold
    benchmarks = Benchmarks.read(recipe, remarks) if recipe.decontaminate else None
    if any(file.format == prepared.FORMAT for file in files):
        sample, tokenizer = from_datasets(recipe, files, choice, fetcher, is_new=existing is None)
    else:
        check_side_columns(recipe, tasks, files, format_record)
        sample = first_sample(tasks, files, format_record, recipe.where)
        sample = replace(sample, kept_columns=kept_columns(recipe, tasks, files, format_record))
        tokenizer = early_tokenizer or SavedTokenizer.fetch(choice, fetcher)
    resolved = _resolve_settings(recipe, tokenizer.info, sample.reads_ids)
    adds_loss_mask = _adds_loss_mask(recipe, sample, files)
    layout = _layout(recipe, tokenizer.info, sample, adds_loss_mask)
    identity = _identity(recipe, tokenizer.info, resolved, layout)
    if adds_loss_mask:
        identity["loss_mask"] = True
    if layout.row_kind.roles:
        identity["pair_rule"] = WHOLE_PAIRS
    if layout.keeps_messages:
        identity["keeps_messages"] = True
    if layout.kept_columns:
        check_kept_names(layout)
        identity["kept_columns"] = [f"{each.name}:{NUMBER if each.is_number else JSON}" for each in layout.kept_columns]
    if rule := _holdout_rule(recipe, files):
        identity["holdout_rule"] = rule
    if benchmarks:
        identity["benchmarks"] = benchmarks.digest
    if recipe.dedup or recipe.sample_fraction < 1 or recipe.fim_rate:
        samples_documents = recipe.sample_fraction < 1 and layout.row_kind.holds_documents
        identity["hashes"] = SAMPLE_BY_ESSENCE if samples_documents else HASHES_VERSION
    job = Job(
        recipe=_with_absolute_paths(recipe),
        tokenizer=tokenizer.info,
        layout=layout,
        identity=identity,
        run_id=uuid.uuid4().hex[:12],
        started=started,
        other_datasets={other.root: (other.manifest.id, other.manifest.snapshot) for other in others},
    )
    task.check(RowSpec.of(job), tokenizer, sample, remarks)
    for name in unused_settings(recipe, files, tokenizer.info):
        remarks.mark(Group.UNUSED_SETTING, flag(name))
    for token in tokenizer.new_tokens:
        remarks.mark(Group.ADDED_TOKEN, token)
    job = replace(job, remarks=remarks.bounded().stored())
    job = _with_formatter_dependencies(job)
    if others or not is_for_training(recipe.split):  # they change the first pass, or the drops
        job = replace(job, unit_salt=digest([job.unit_salt, recipe.split, bool(others)]))
    return Resolution(job, tokenizer, benchmarks)


def _with_clear_splits(files: list[Piece], remarks: Tally, existing: Snapshot | None) -> list[Piece]:
    """Refuses files that may be for evaluation. Returns the files so that none that the dataset has is refused."""
    has_doubts = remarks.group(Group.UNCLEAR_SPLIT) or any(file.format in ARCHIVES for file in files)
    known: set[str] = set()
    of_0_2: set[str] = set()
    for line in existing.read_inputs() if existing and has_doubts else ():
        known.add(line.piece.path)
        if line.algorithms <= ROWS_OF_0_2 or is_chosen_as_by_0_2(line.piece):
            of_0_2.add(line.piece.path)
    refuse_unclear_splits(remarks, known)
    return [chosen_as_by_0_2(file) if file.path in of_0_2 else file for file in files] if of_0_2 else files


def _for_token_files(
    recipe: Recipe, files: list[Piece], choice: TokenizerChoice, fetcher: Fetcher
) -> SavedTokenizer | None:
    """Loads the tokenizer before the first records are read, if it takes its EOS to tell them apart."""
    file = next((file for file in files if file.format in TOKEN_FILES), None)
    if file and not recipe.task.row_kind.holds_documents:
        raise UsageError(f"{file.path} holds token ids, which are an input only for --task pretrain.")
    return SavedTokenizer.fetch(choice, fetcher) if file else None


def _resolve_settings(recipe: Recipe, info: TokenizerInfo, reads_ids: bool) -> Resolved:
    """Decides on BOS and EOS. By default text gets EOS, and BOS if its tokenizer adds one; ids get neither."""
    add_bos = recipe.add_bos
    if add_bos is None:
        add_bos = recipe.bos_every_chunk or (info.adds_bos and not reads_ids)
    add_eos = recipe.add_eos
    if add_eos is None:
        add_eos = not reads_ids
    if add_bos and info.bos_id is None:
        raise UsageError(f"The tokenizer {recipe.tokenizer} has no BOS token. Give --no-add-bos.")
    if add_eos and info.eos_id is None:
        raise UsageError(f"The tokenizer {recipe.tokenizer} has no EOS token. Give --no-add-eos.")
    return Resolved(add_bos, add_eos, reads_ids)


def _adds_loss_mask(recipe: Recipe, sample: Sample, files: list[Piece]) -> bool:
    """Returns whether token ids or pairs get a loss mask: they do wherever some record could need one."""
    if recipe.loss_mask and recipe.task.row_kind.holds_documents and not sample.reads_ids:
        raise UsageError("--loss-mask applies to token ids with `labels`, and these inputs are text.")
    if recipe.loss_mask is not None:
        return recipe.loss_mask
    has_records = any(file.format not in (*TOKEN_FILES, prepared.FORMAT) for file in files)
    may_need_one = bool(recipe.task.row_kind.roles) or sample.has_loss_mask or (sample.reads_ids and has_records)
    return may_need_one and not recipe.bos_every_chunk


def _layout(recipe: Recipe, info: TokenizerInfo, sample: Sample, adds_loss_mask: bool) -> Layout:
    columns = [token_column(info.vocab_size), *sample.extra_columns]
    if recipe.task.row_kind.stores_loss_mask or recipe.bos_every_chunk or adds_loss_mask:
        columns.append(LOSS_MASK)
    return Layout(
        task=recipe.task.value,
        length=recipe.max_target_length,
        prompt_length=recipe.prompt_length,
        vocab_size=info.vocab_size,
        pad_id=info.pad_id,
        columns=tuple(columns),
        kept_columns=sample.kept_columns,
        keeps_messages=not recipe.task.row_kind.has_loss and CHAT_TEMPLATE in info.checksums,
    )


def _identity(recipe: Recipe, info: TokenizerInfo, resolved: Resolved, layout: Layout) -> Identity:
    settings = recipe.row_settings()
    if settings.get("columns") == [DEFAULT_TEXT_COLUMN]:
        del settings["columns"]
    settings.pop("keep_columns", None)  # the identity has them with their types, given or not
    return Identity(
        algorithms=ALGORITHMS_VERSION,
        settings=settings,
        tokenizer=info.folder,
        add_bos=resolved.add_bos,
        add_eos=resolved.add_eos,
        reads_ids=resolved.reads_ids,
        token_columns=[[column.name, column.dtype, list(column.shape)] for column in layout.extra_columns],
        formatter_code=source_digest(recipe.formatter) if recipe.formatter else recipe.formatter,
    )


def _holdout_rule(recipe: Recipe, files: list[Piece]) -> int | None:
    """Returns the rule that a new dataset stores: the earliest that gives the same rows, or None for the first."""
    rule = recipe.holdout_rule or NEWEST_RULE
    hashes_content = recipe.holdout_fraction > 0 and not recipe.holdout_key
    if rule == FIRST_RULE:
        return None
    if rule == NEWEST_RULE and (hashes_content or (recipe.holdout_key and recipe.formatter)):
        return NEWEST_RULE
    layout_or_edits_matter = bool(recipe.formatter) or not recipe.task.row_kind.holds_documents
    sources = {prepared.root_of(file) for file in files if file.format == prepared.FORMAT and not file.split}
    differs = (hashes_content and layout_or_edits_matter) or any(load_manifest(root).holdout for root in sources)
    return SECOND_RULE if differs else None


def _watched_formatter(recipe: Recipe) -> RecordFormatter:
    """Imports the formatter, and notes the files that it reads then and on each call."""
    with watching_files(recipe.formatter, is_importing=True):
        format_record = record_formatter(recipe.formatter, recipe.formatter_args)
    return watching_files(recipe.formatter, is_importing=False)(format_record)


def _with_formatter_dependencies(job: Job) -> Job:
    if not job.recipe.formatter:
        return job
    found = dependencies(job.recipe.formatter, job.recipe.formatter_files)
    not_in_identity = {
        name: value for name, value in found.items() if name != own_module(job.recipe.formatter) and value
    }
    return replace(job, formatter_dependencies=found, unit_salt=digest(not_in_identity) if not_in_identity else "")


def _with_absolute_paths(recipe: Recipe) -> Recipe:
    """Returns the recipe as workers need it, as they may run in another folder."""
    paths = {
        "input": tuple(map(_located, recipe.input)),
        "output": storage.locate(recipe.output),
        "exclude_removed": tuple(map(storage.locate, recipe.exclude_removed)),
        "dedup_against": tuple(map(storage.locate, recipe.dedup_against)),
        "data_dir": storage.locate(recipe.data_dir) if recipe.data_dir else None,
    }
    return recipe.model_copy(update=paths)


def _located(given: str | Input) -> str | Input:
    if isinstance(given, str):
        return given if catalogues.is_name(given) else storage.locate(given)
    return given.model_copy(update={"path": _located(given.path)})

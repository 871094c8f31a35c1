"""Turns a recipe into a job: looks up all that the recipe leaves open, and works out the job's identity."""

import time
import uuid
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from beam_jobs.corpus import rows as corpus_rows
from beam_jobs.curation.stages import stages_of
from beam_jobs.job import ALGORITHMS_VERSION, ROWS_OF_0_2, Job
from beam_jobs.plan.corpus_columns import corpus_columns
from beam_jobs.plan.image_inputs import image_inputs
from beam_jobs.plan.measured import wanted_measures
from beam_jobs.plan.other_datasets import open_others, with_implied_dedup
from beam_jobs.plan.preflight import first_sample, from_datasets, unused_settings
from beam_jobs.plan.side_columns import SideColumns, check_kept_names
from beam_jobs.plan.users_code import dependencies, own_module, source_digest, watched_formatter
from beam_jobs.records.kept_columns import JSON, NUMBER
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import ARCHIVES, PAGE_FORMATS, TOKEN_FILES
from beam_jobs.settings.fields import Input, flag
from beam_jobs.sources.discovery import catalogues
from beam_jobs.sources.discovery.file_choice import chosen_as_by_0_2, is_chosen_as_by_0_2, refuse_unclear_splits
from beam_jobs.sources.discovery.file_names import is_photo
from beam_jobs.sources.formats import prepared
from beam_jobs.sources.marked_records import is_for_training
from beam_jobs.sources.reading import DEFAULT_TEXT_COLUMN
from beam_jobs.tasks import TASKS, Tasks
from beam_jobs.tasks.curating import not_text
from beam_jobs.tasks.definition import InputSample
from beam_jobs.tokenizer.huggingface import Fetcher
from beam_jobs.tokenizer.saved import SavedTokenizer, TokenizerChoice
from shard_format import UsageError
from shard_format.io import storage
from shard_format.io.stored_json import digest
from shard_format.manifest import TokenizerInfo, load_manifest
from shard_format.rows.layout import LOSS_MASK, Layout, token_column
from shard_format.rules import NEWEST_RULE, SECOND_RULE, WHOLE_PAIRS
from shard_format.saved_tokenizer import CHAT_TEMPLATE
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece
from shard_format.tally import Group, Tally


class Resolution(NamedTuple):
    job: Job
    tokenizer: SavedTokenizer
    assets: dict[str, bytes]  # by their stages' names


def resolve(
    recipe: BaseRecipe,
    files: list[Piece],
    remarks: Tally,
    fetcher: Fetcher = Fetcher(),
    existing: Snapshot | None = None,
) -> Resolution:
    """Inspects the first records, loads the tokenizer and the stages' assets, and returns the job. Writes nothing.

    `remarks` are the listing's. The job gets them, with those on the tokenizer and the settings. What an
    `existing` dataset has been made with is not refused.
    """
    started = time.time()
    files = _with_clear_splits(files, remarks, existing)
    others = open_others(recipe, remarks)
    recipe = with_implied_dedup(recipe, others, existing)
    format_record = watched_formatter(recipe)
    recipe, image_model, has_inline_images = image_inputs(recipe, files, format_record, fetcher, existing)
    choice = recipe.select(TokenizerChoice, uses_templates=TASKS[recipe.task].uses_templates)
    early_tokenizer = _early_tokenizer(recipe, files, choice, fetcher) or (image_model and image_model.tokenizer)
    tasks_for = partial(Tasks, recipe, early_tokenizer.info if early_tokenizer else None)
    measured = wanted_measures(recipe, tasks_for(reads_all=False), files, existing)
    stages = stages_of(recipe, measured)
    has_editors = any(stage.edits for stage in stages)
    tasks = tasks_for(reads_all=has_editors)
    assets = {stage.name: stage.assets(recipe, remarks) for stage in stages}
    has_datasets = any(file.format == prepared.FORMAT for file in files)
    if has_datasets:
        sample, tokenizer = from_datasets(recipe, files, choice, fetcher, is_new=existing is None)
    side_columns = SideColumns(recipe, stages, tasks, files)
    if not has_datasets:
        sample = first_sample(tasks, files, format_record, side_columns.where_as_read)
        tokenizer = early_tokenizer or SavedTokenizer.fetch(choice, fetcher)

    layout = _layout(recipe, tokenizer.info, sample, files)
    if image_model:
        layout = replace(layout, images=image_model.policy)
        for path in filter(is_photo, remarks.group(Group.SIDE_FILE)):  # which the records are likely to name
            del remarks[Group.SIDE_FILE.key(path)]
    identity = _identity(recipe, tokenizer.info, sample, layout, files, has_editors)
    identity |= {"measured": list(measured)} if measured else {}
    for each in assets.values():
        identity |= each.identity
    job = Job(_with_absolute_paths(recipe), tokenizer.info, layout, identity, uuid.uuid4().hex[:12], started, stages)
    contents = {name: each.content for name, each in assets.items()}
    tasks.common.check(job, tokenizer, sample, remarks)
    side_columns.try_on(job, tokenizer, contents)
    if layout.is_a_corpus:
        sample = replace(sample, payloads=layout.payloads)
    elif not has_datasets:
        sample = replace(sample, kept_columns=side_columns.kept(existing), payloads=side_columns.payloads(existing))
    job = _with_side_columns(job, sample, side_columns.where_after(existing))
    if layout.is_a_corpus and not existing:
        job = replace(job, identity=job.identity | {"corpus_columns": corpus_columns(job, tasks, files, side_columns)})

    for name in unused_settings(recipe, files, tokenizer.info):
        remarks.mark(Group.UNUSED_SETTING, flag(name))
    for token in tokenizer.new_tokens:
        remarks.mark(Group.ADDED_TOKEN, token)
    other_datasets = {other.root: (other.manifest.id, other.manifest.snapshot) for other in others}
    job = replace(
        job,
        may_read_pages=any(file.format in (*PAGE_FORMATS, *ARCHIVES) for file in files),
        has_inline_images=has_inline_images,
    )
    job = _with_dependencies(replace(job, remarks=remarks.bounded().stored(), other_datasets=other_datasets))
    if others or not is_for_training(recipe.split):  # they change the first pass, or the drops
        job = replace(job, unit_salt=digest([job.unit_salt, recipe.split, bool(others)]))
    return Resolution(job, tokenizer, contents)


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


def _early_tokenizer(
    recipe: BaseRecipe, files: list[Piece], choice: TokenizerChoice, fetcher: Fetcher
) -> SavedTokenizer | None:
    """Loads the tokenizer before the first records are read, if it takes its EOS to tell them apart."""
    if not recipe.task.row_kind.is_tokenized:
        if ids := next((file for file in files if file.format in (*TOKEN_FILES, prepared.FORMAT)), None):
            raise not_text(ids.path)
        return SavedTokenizer(corpus_rows.TOKENIZER, {})
    file = next((file for file in files if file.format in TOKEN_FILES), None)
    if file and not recipe.task.row_kind.holds_documents:
        raise UsageError(f"{file.path} holds token ids, which are an input only for --task pretrain.")
    return SavedTokenizer.fetch(choice, fetcher) if file else None


def _edges(recipe: BaseRecipe, info: TokenizerInfo, reads_ids: bool) -> dict[str, bool]:
    """Decides on BOS and EOS. By default text gets EOS, and BOS if its tokenizer adds one; ids get neither."""
    by_default = recipe.bos_every_chunk or (info.adds_bos and not reads_ids)
    add_bos = by_default if recipe.add_bos is None else recipe.add_bos
    add_eos = not reads_ids and recipe.task.row_kind.is_tokenized if recipe.add_eos is None else recipe.add_eos
    if add_bos and info.bos_id is None:
        raise UsageError(f"The tokenizer {recipe.tokenizer} has no BOS token. Give --no-add-bos.")
    if add_eos and info.eos_id is None:
        raise UsageError(f"The tokenizer {recipe.tokenizer} has no EOS token. Give --no-add-eos.")
    return {"add_bos": add_bos, "add_eos": add_eos}


def _adds_loss_mask(recipe: BaseRecipe, sample: InputSample, files: list[Piece]) -> bool:
    """Returns whether token ids or pairs get a loss mask: they do wherever some record could need one."""
    if recipe.loss_mask and recipe.task.row_kind.holds_documents and not sample.reads_ids:
        raise UsageError("--loss-mask applies to token ids with `labels`, and these inputs are text.")
    if recipe.loss_mask is not None:
        return recipe.loss_mask
    has_records = any(file.format not in (*TOKEN_FILES, prepared.FORMAT) for file in files)
    may_need_one = bool(recipe.task.row_kind.roles) or sample.has_loss_mask or (sample.reads_ids and has_records)
    return may_need_one and not recipe.bos_every_chunk


def _layout(recipe: BaseRecipe, info: TokenizerInfo, sample: InputSample, files: list[Piece]) -> Layout:
    if not recipe.task.row_kind.is_tokenized:
        return corpus_rows.LAYOUT
    columns = [token_column(info.vocab_size), *sample.extra_columns]
    if recipe.task.row_kind.stores_loss_mask or recipe.bos_every_chunk or _adds_loss_mask(recipe, sample, files):
        columns.append(LOSS_MASK)
    return Layout(
        task=recipe.task.value,
        length=recipe.max_target_length,
        prompt_length=recipe.prompt_length,
        vocab_size=info.vocab_size,
        pad_id=info.pad_id,
        columns=tuple(columns),
        keeps_messages=not recipe.task.row_kind.has_loss and CHAT_TEMPLATE in info.checksums,
    )


def _identity(
    recipe: BaseRecipe, info: TokenizerInfo, sample: InputSample, layout: Layout, files: list[Piece], has_editors: bool
) -> dict[str, Any]:
    settings = recipe.row_settings()
    if settings.get("columns") == [DEFAULT_TEXT_COLUMN]:
        del settings["columns"]
    settings.pop("keep_columns", None)  # the identity has them with their types, given or not
    of_every_job = {
        "algorithms": ALGORITHMS_VERSION,
        "settings": settings,
        "tokenizer": info.folder,
        **_edges(recipe, info, sample.reads_ids),
        "reads_ids": sample.reads_ids,
        "token_columns": [[column.name, column.dtype, list(column.shape)] for column in layout.extra_columns],
        "formatter_code": source_digest(recipe.formatter) if recipe.formatter else recipe.formatter,
    }
    rules = {
        "loss_mask": _adds_loss_mask(recipe, sample, files),
        "pair_rule": layout.row_kind.roles and WHOLE_PAIRS,
        "keeps_messages": layout.keeps_messages,
        "holdout_rule": _holdout_rule(recipe, files, has_editors),
        "images": layout.images and layout.images.identity,
        "hashes": int(bool(recipe.dedup or recipe.fim_rate)),
    }
    return of_every_job | {key: value for key, value in rules.items() if value}


def _holdout_rule(recipe: BaseRecipe, files: list[Piece], has_editors: bool) -> int | None:
    """Returns the rule that a new dataset stores: the earliest that gives the same rows, or None for the first."""
    if recipe.holdout_fraction and (recipe.formatter or has_editors or not recipe.holdout_key):
        return NEWEST_RULE
    sources = {prepared.root_of(file) for file in files if file.format == prepared.FORMAT and not file.split}
    return SECOND_RULE if any(load_manifest(root).holdout for root in sources) else None


def _with_side_columns(job: Job, sample: InputSample, where_after: dict[str, str]) -> Job:
    layout = replace(job.layout, kept_columns=sample.kept_columns, payloads=sample.payloads)
    check_kept_names(layout)
    kept_columns = [f"{each.name}:{NUMBER if each.is_number else JSON}" for each in layout.kept_columns]
    found = {"kept_columns": kept_columns, "payloads": list(layout.payloads), "where_after": where_after}
    identity = job.identity | {key: value for key, value in found.items() if value}
    return replace(job, layout=layout, identity=identity, stages=stages_of(job.recipe, job.rules.measured, where_after))


def _with_dependencies(job: Job) -> Job:
    if not job.users_code:
        return job
    found = dependencies(job.users_code, job.recipe.formatter_files)
    in_identity = job.recipe.formatter and own_module(job.recipe.formatter)
    others = {name: value for name, value in found.items() if name != in_identity and value}
    return replace(job, formatter_dependencies=found, unit_salt=digest(others) if others else "")


def _with_absolute_paths(recipe: BaseRecipe) -> BaseRecipe:
    """Returns the recipe as workers need it, as they may run in another folder."""
    paths = {
        "input": tuple(map(_located, recipe.input)),
        "output": storage.locate(recipe.output),
        "exclude_removed": tuple(map(storage.locate, recipe.exclude_removed)),
        "dedup_against": tuple(map(storage.locate, recipe.dedup_against)),
        "image_root": tuple(map(storage.locate, recipe.image_root)),
        "data_dir": storage.locate(recipe.data_dir) if recipe.data_dir else None,
    }
    return recipe.model_copy(update=paths)


def _located(given: str | Input) -> str | Input:
    if isinstance(given, str):
        return given if catalogues.is_name(given) else storage.locate(given)
    return given.model_copy(update={"path": _located(given.path)})

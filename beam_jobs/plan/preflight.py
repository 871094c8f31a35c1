"""A look at the inputs before any work starts, to name a wrong column, an unfit dataset or an unused setting."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.columns import Record
from beam_jobs.curation.where.stage import ConditionPart, Screen, screen_for
from beam_jobs.records.formatter import RecordFormatter
from beam_jobs.records.gathering import EndOfPiece, as_documents
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import ARCHIVES, PAGE_FORMATS, TEXT_FORMATS, TOKEN_FILES, Format, Packing
from beam_jobs.settings.fields import flag
from beam_jobs.sources.formats import prepared
from beam_jobs.sources.formats.table import is_costly_to_read, read_piece
from beam_jobs.sources.reading import DEFAULT_TEXT_COLUMN, DroppedBySource, Reading, Records
from beam_jobs.tasks import Tasks
from beam_jobs.tasks.definition import InputSample, TaskDefinition
from beam_jobs.tokenizer.huggingface import Fetcher
from beam_jobs.tokenizer.saved import SavedTokenizer, TokenizerChoice
from shard_format import UsageError
from shard_format.arithmetic import ceil_div
from shard_format.manifest import TokenizerInfo, load_manifest
from shard_format.reasons import Rejection
from shard_format.saved_tokenizer import CHAT_TEMPLATE, HuggingFaceModel, TiktokenModel
from shard_format.tables.inputs import Piece

_FILES = 50
_RECORDS_OF_A_FILE = 50
_VOTES = 5
_RECORDS_SEARCHED = 10_000  # for a column that most records may lack
_PAGES_SEARCHED = 200  # as each must be extracted
_FORMATS_THAT_USE: dict[str, tuple[Format, ...]] = {
    "encoding": TEXT_FORMATS,
    "extractor": (*PAGE_FORMATS, Format.WET),
    "text_unit": (Format.TEXT, Format.CODE),
    "token_dtype": (Format.TOKENS,),
    "records_key": (Format.JSON,),
    **dict.fromkeys(("header", "csv_quotes", "csv_backslashes"), (Format.CSV, Format.TSV)),
}


def early_records(tasks: Tasks, files: list[Piece]) -> Iterator[tuple[Piece, Iterator[tuple[int, Any]]]]:
    """Yields files from all over the list, each with its first records."""
    some_files = files[:: ceil_div(len(files), _FILES) or 1]
    for file in some_files:
        most = _PAGES_SEARCHED if is_costly_to_read(file) else _RECORDS_SEARCHED
        yield file, islice(_undropped(file, tasks.reading_of(file)), most // len(some_files))


def _undropped(file: Piece, reading: Reading) -> Records:
    """A crawl may start with any number of errors and pictures, which show nothing."""
    first = islice(read_piece(file, reading), _RECORDS_SEARCHED)
    return (numbered for numbered in first if type(numbered[1]) is not DroppedBySource)


def first_sample(
    tasks: Tasks, files: list[Piece], format_record: RecordFormatter | None, where: ConditionPart | None
) -> InputSample:
    """Returns what the first usable records show. Token files, and inputs with own settings, are looked at apart."""
    alike: dict[tuple[str, bool], list[Piece]] = defaultdict(list)
    for file in files:
        alike[file.settings, file.format in TOKEN_FILES].append(file)
    screen, samples = screen_for(where), []
    paths: dict[bool, str] = {}  # by whether it holds ids
    for (settings, _), own in alike.items():
        if sample := _sample_of(tasks.with_settings(settings), own, format_record, screen):
            samples.append(sample)
            paths.setdefault(sample.reads_ids, own[0].path)
    if len(paths) > 1:
        raise UsageError(
            f"Some inputs hold token ids and others text, as {paths[True]} and {paths[False]} do. Give --input only "
            "one kind. For both, prepare them separately, and mix the datasets."
        )
    recipe = tasks.common.recipe
    if recipe.token_columns and not samples:
        column = (recipe.columns or (DEFAULT_TEXT_COLUMN,))[0]
        raise UsageError(f"--token-columns needs input files whose column `{column}` holds token ids.")
    return _commonest(samples) if samples else InputSample()


def _sample_of(
    task: TaskDefinition, files: list[Piece], format_record: RecordFormatter | None, screen: Screen
) -> InputSample | None:
    """Raises `UsageError` if a file's first records all lack a column."""
    for file in files[:_FILES]:
        problems, samples = [], []
        for record in _first_records(file, task.reading, format_record, screen):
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


def _commonest(samples: list[InputSample]) -> InputSample:
    """Returns the first sample of the commonest kind, so that one odd record does not make all the others bad."""
    kinds = [(sample.reads_ids, sample.extra_columns) for sample in samples]
    return samples[kinds.index(max(kinds, key=kinds.count))]


def _first_records(
    file: Piece, reading: Reading, format_record: RecordFormatter | None, screen: Screen
) -> Iterator[Record]:
    """Yields a file's first records, but for the dropped ones, and the bad ones, which the job itself will report."""
    for document in screen(as_documents([islice(_undropped(file, reading), _RECORDS_OF_A_FILE)])):
        if isinstance(document, EndOfPiece):
            return
        if isinstance(document.problem, BadRecord) and document.problem.reason is Rejection.TOO_LARGE:
            return  # to look past it would mean reading all of it
        if document.problem is None:
            with suppress(BadRecord):
                results = format_record(document.raw) if format_record else [document.raw]
                yield from (result for result in results if isinstance(result, dict))


def from_datasets(
    recipe: BaseRecipe, files: list[Piece], choice: TokenizerChoice, fetcher: Fetcher, *, is_new: bool
) -> tuple[InputSample, SavedTokenizer]:
    """Takes the tokenizer and the columns from inputs that are tokenmill datasets, if they all agree."""
    shards = [file for file in files if file.format == prepared.FORMAT]
    roots = sorted({prepared.root_of(shard) for shard in shards})
    if not recipe.task.row_kind.holds_documents or len(shards) < len(files):
        raise UsageError(f"The dataset {roots[0]} can be an input only for --task pretrain, and not beside raw files.")
    if recipe.holdout_key:
        raise UsageError(f"The dataset {roots[0]} has no columns for --holdout-key. Its own holdout is kept as it is.")
    if name := recipe.first_given("where", "id_column", "keep_columns"):
        raise UsageError(f"The dataset {roots[0]} has no columns for {flag(name)}. Its own ids and values are kept.")
    if not choice.tokenizer and (name := recipe.first_given("add_tokens", "eos_token")):
        raise UsageError(f"The dataset {roots[0]} is already tokenized, so leave out {flag(name)}.")
    manifests = [load_manifest(root) for root in roots]
    for root, manifest in zip(roots, manifests, strict=True):
        if is_new and manifest.row_setting("fim_rate"):
            raise UsageError(
                f"{root} was rearranged with --fim-rate, and new rows or a new holdout would separate its markers. "
                "Prepare it again from its own inputs."
            )
    info = SavedTokenizer.fetch(choice, fetcher).info if choice.tokenizer else manifests[0].tokenizer
    extra_columns = manifests[0].layout.extra_columns
    if any(each.tokenizer != info or each.layout.extra_columns != extra_columns for each in manifests):
        raise UsageError(
            f"The tokenizers or token columns of {', '.join(roots)} differ from each other or from --tokenizer. "
            "A dataset brings its own tokenizer: leave the flag out."
        )
    kept, payloads = manifests[0].layout.kept_columns, manifests[0].layout.payloads
    if any((each.layout.kept_columns, each.layout.payloads) != (kept, payloads) for each in manifests):
        raise UsageError(f"The kept columns of {', '.join(roots)} differ. Prepare each separately.")
    has_loss_mask = any(each.rules.loss_mask for each in manifests)
    sample = InputSample(
        reads_ids=True, extra_columns=extra_columns, has_loss_mask=has_loss_mask, kept_columns=kept, payloads=payloads
    )
    return sample, SavedTokenizer.load(roots[0], info)


def unused_settings(recipe: BaseRecipe, files: list[Piece], tokenizer: TokenizerInfo) -> Iterator[str]:
    """Returns those that were given, but that these files and this tokenizer have no use for."""
    formats = {file.format for file in files}
    paths = [path for path, _ in recipe.inputs()]
    is_packed = not recipe.task.row_kind.roles
    is_always_templated = recipe.task.row_kind.stores_loss_mask and CHAT_TEMPLATE in tokenizer.checksums
    is_used = {
        **{name: bool(formats & {*some, *ARCHIVES}) for name, some in _FORMATS_THAT_USE.items()},
        "dataset_revision": any(path.startswith("hf:") for path in paths),
        "data_dir": any(path.startswith("tfds:") for path in paths),
        "tokenizer_revision": tokenizer.kind == HuggingFaceModel.KIND,
        "tiktoken_encoding": tokenizer.kind == TiktokenModel.KIND,
        "packing": is_packed and not (recipe.fim_rate and recipe.packing is Packing.CONCAT),
        "max_segments_per_seq": is_packed,
        **dict.fromkeys(("add_bos", "add_eos"), not is_always_templated),
    }
    given = set(recipe.model_dump(exclude_defaults=True))
    given.update(name for _, settings in recipe.inputs() for name in json.loads(settings or "{}"))
    return (name for name in sorted(given) if not is_used.get(name, True))

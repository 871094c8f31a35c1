"""Turns a recipe's inputs into a sorted list of files."""

import glob
import json
from dataclasses import replace
from itertools import takewhile

from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import ARCHIVES, Format
from beam_jobs.sources.discovery import catalogues
from beam_jobs.sources.discovery.file_names import TRAIN, format_of, split_of
from beam_jobs.sources.discovery.matching import InputFiles, is_remote_glob, matching_files
from beam_jobs.sources.formats import megatron, prepared, token_arrays
from beam_jobs.sources.io import hub
from beam_jobs.sources.io.versions import Stat, stat
from shard_format import DataError, UsageError
from shard_format.errors import StorageError, UnreadableError
from shard_format.io import storage
from shard_format.tables.inputs import Piece
from shard_format.tally import Group, Tally

_FIRST_SNAPSHOT = "/snapshots/000001.json"
_HEAD_BYTES = 16


def input_files(recipe: BaseRecipe, remarks: Tally | None = None) -> list[Piece]:
    """Lists the recipe's input files. `remarks` is told of those that were passed over."""
    inputs = []
    for path, settings in recipe.inputs():
        own = recipe.for_input(settings)
        given_split = own.split if "split" in own.model_fields_set else None
        inputs.append(own.select(InputFiles, path=path, settings=settings, given_split=given_split))
    return list_inputs(inputs, Tally() if remarks is None else remarks)


def list_inputs(inputs: list[InputFiles], remarks: Tally) -> list[Piece]:
    """Returns each file once, in the order of their paths, so that the order of the patterns changes nothing."""
    if not inputs:
        raise UsageError("--input is required, as a flag or as `input` in the recipe.")
    by_path: dict[str, Piece] = {}
    by_name = set()
    for each in inputs:
        for file in _files_of(each, remarks):
            if file.path == storage.locate(each.path):  # it is asked for by name
                by_name.add(file.path)
            if by_path.setdefault(file.path, file).settings != file.settings:
                raise UsageError(f"{file.path} is in two inputs with different settings. A file is read only once.")
    if len(inputs) > 1:
        _note_mixed_splits([storage.locate(each.path) for each in inputs if not each.given_split], remarks)
    for group in (Group.OTHER_SPLIT, Group.SIDE_FILE, Group.BOOKKEEPING):
        for path in remarks.group(group).keys() & by_path.keys():  # another input took it
            del remarks[group.key(path)]
    for path in by_name:
        del remarks[Group.UNCLEAR_SPLIT.key(path)]
    return [by_path[path] for path in sorted(by_path)]


def _note_mixed_splits(patterns: list[str], remarks: Tally) -> None:
    """Notes an input that is named for evaluation, beside one that is not."""
    folders = [pattern.split("/")[:-1] for pattern in patterns]
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*folders, strict=False))))
    splits = {pattern: split_of("/".join(pattern.split("/")[shared:])) or TRAIN for pattern in patterns}
    if len(set(splits.values())) > 1:
        for pattern in (pattern for pattern, split in splits.items() if split != TRAIN):
            remarks.mark(Group.MIXED_SPLIT, pattern)


def _files_of(inputs: InputFiles, remarks: Tally) -> list[Piece]:
    pattern = inputs.path
    if "::" in pattern and "://" in pattern.partition("::")[0]:
        raise UsageError(f"{pattern} is a chain of addresses. Give the archive itself: {pattern.rpartition('::')[2]}")
    try:
        spelled, pinned = hub.pin(pattern)  # at one commit, the hub's files cannot change, and need no second look
        files = _expand(pinned + pattern.removeprefix(spelled), inputs, remarks)
    except StorageError:
        raise
    except OSError as error:  # a network mount may answer the next time
        raise UnreadableError(f"Cannot list {pattern}: {error}") from None
    except (json.JSONDecodeError, KeyError) as error:  # from a dataset's own metadata
        raise DataError(f"Cannot list {pattern}: {error}") from None
    if not files:
        raise UsageError(f"No input file matches {pattern}. Check the path, and quote a glob.")
    if not pinned:
        return files
    return [
        replace(file, path=hub.without_revision(spelled + file.url.removeprefix(pinned))) if file.address else file
        for file in files
    ]


def _expand(pattern: str, inputs: InputFiles, remarks: Tally) -> list[Piece]:
    """Returns the files of one input: a tokenmill dataset, a dataset that lists its own files, or plain files."""
    if is_remote_glob(pattern):
        return _plain_files(pattern, inputs, remarks)
    if not catalogues.is_name(pattern) and prepared.is_dataset(storage.locate(pattern)):
        return prepared.pieces(storage.locate(pattern))
    listed = catalogues.files_of(pattern, inputs)
    if listed is None:
        return _plain_files(pattern, inputs, remarks)
    of_the_split = replace(inputs, given_split=None)
    return [
        replace(_piece(each.path, stat(each.path), each.format, of_the_split), selection=each.selection)
        for each in listed
    ]


def _plain_files(pattern: str, inputs: InputFiles, remarks: Tally) -> list[Piece]:
    matches = matching_files(_with_megatrons_suffix(storage.locate(pattern)), inputs, remarks)
    files: list[Piece] = []
    archives = []  # the places of those that may hold any split
    unnamed = None  # reported last, as it may be a file of a dataset
    for path, name, found, its_format in matches:
        if path.endswith(_FIRST_SNAPSHOT):
            dataset = path.removesuffix(_FIRST_SNAPSHOT)
            raise UsageError(f"{pattern} takes in the dataset {dataset}. Give a dataset as an --input of its own.")
        if not its_format:
            unnamed = unnamed or path
            continue
        file = _piece(path, found, its_format, replace(inputs, given_split=None) if split_of(name) else inputs)
        if its_format in ARCHIVES and not split_of(name):
            archives.append(len(files))
        files.append(replace(file, name=name) if its_format in (Format.TEXT, Format.CODE) else file)
    if unnamed:
        raise _unknown_format(unnamed)
    for place in archives:
        files[place] = replace(files[place], has_siblings=len(files) > 1)
    return files


def _with_megatrons_suffix(pattern: str) -> str:
    """Megatron's users name a pair by its prefix."""
    is_plain_name = not glob.has_magic(pattern) and not format_of(pattern) and not pattern.startswith("http")
    is_prefix = is_plain_name and not storage.exists(pattern) and storage.is_file(pattern + megatron.INDEX_SUFFIX)
    return pattern + megatron.INDEX_SUFFIX if is_prefix else pattern


def _piece(url: str, found: Stat, given_format: Format | None, inputs: InputFiles) -> Piece:
    file_format = format_of(url, given_format)
    if file_format is None:
        raise _unknown_format(url)
    if file_format is Format.MEGATRON and _is_from_llm_c(url, found):
        file_format = Format.TOKENS
    if file_format is Format.MEGATRON:  # either file stands for the pair
        url = megatron.tokens_of(url)
        found = stat(url)
    path = hub.without_revision(url)
    address = url if url != path else None
    settings = inputs.settings
    if file_format in ARCHIVES and inputs.given_split:
        settings = json.dumps(json.loads(settings or "{}") | {"split": inputs.given_split}, sort_keys=True)
    piece = Piece(
        path,
        file_format.value,
        found.size,
        found.version,
        address=address,
        changed_at=found.changed_at,
        settings=settings,
    )
    return megatron.with_index_version(piece) if file_format is Format.MEGATRON else piece


def _is_from_llm_c(url: str, found: Stat) -> bool:
    is_alone = url.endswith(megatron.TOKENS_SUFFIX) and not storage.is_file(megatron.index_of(url))
    return is_alone and token_arrays.has_llm_c_header(storage.read_range(url, 0, min(found.size, _HEAD_BYTES)))


def _unknown_format(url: str) -> UsageError:
    return UsageError(
        f"The name of {url} does not tell its format. Give --format ({', '.join(Format)}), "
        "or a glob that leaves the file out."
    )

"""Turns a recipe's inputs, which are paths, folders, globs or datasets' names, into a sorted list of data files."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from beam_jobs.corpus import data_folder
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import ARCHIVES, Format
from beam_jobs.sources.discovery import catalogues
from beam_jobs.sources.discovery.file_choice import ALL_SPLITS, FileChoice
from beam_jobs.sources.discovery.file_names import TRAIN, format_of, is_program, split_of
from beam_jobs.sources.discovery.mixed_splits import Listed, with_others_noted, without_mixed_splits
from beam_jobs.sources.formats import megatron, prepared, token_arrays
from beam_jobs.sources.io import hub
from beam_jobs.sources.io.versions import Stat, remote_stat, stat
from shard_format import DataError, UsageError
from shard_format.errors import StorageError, UnreadableError
from shard_format.io import storage
from shard_format.rows.kinds import Task
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece
from shard_format.tally import Group, Tally

_FIRST_SNAPSHOT = "/snapshots/000001.json"
_HEAD_BYTES = 16

_Match = tuple[str, str, Stat, Format | None]  # a path, its name below the input's folder, its stat and its format


@dataclass(frozen=True)
class InputFiles(catalogues.Selection):
    """Which files one input names."""

    path: str
    settings: str  # its own, which its pieces carry
    given_split: str | None
    output: str  # its files are never inputs
    task: Task
    append: bool
    image_root: tuple[str, ...] = ()
    may_give_none: bool = False  # `--split train` may skip all its files, as there are other inputs


def input_files(recipe: BaseRecipe, remarks: Tally | None = None) -> list[Piece]:
    """Lists the recipe's input files. `remarks` is told of those that were skipped."""
    inputs = []
    for path, settings in recipe.inputs():
        own = recipe.for_input(settings)
        given_split = own.split if "split" in own.model_fields_set else None
        may_give_none = given_split == TRAIN and len(recipe.input) > 1
        own_facts = {"given_split": given_split, "may_give_none": may_give_none}
        inputs.append(own.select(InputFiles, path=path, settings=settings, **own_facts))
    return list_inputs(inputs, Tally() if remarks is None else remarks)


def list_inputs(inputs: list[InputFiles], remarks: Tally) -> list[Piece]:
    """Returns each file once, in the order of their paths, so that the order of the patterns changes nothing."""
    if not inputs:
        raise UsageError("--input is required, as a flag or as `input` in the recipe.")
    by_path: dict[str, Piece] = {}
    listed = [Listed(each.path, each.given_split, _files_of(each, remarks)) for each in inputs]
    for file in without_mixed_splits(listed, _held_by(inputs[0]), remarks):
        if by_path.setdefault(file.path, file).settings != file.settings:
            raise UsageError(f"{file.path} is in two inputs with different settings. A file is read only once.")
    if not by_path:
        raise UsageError(f"Every input is named like test or validation data. To read them, give --split {ALL_SPLITS}.")
    for group in (Group.OTHER_SPLIT, Group.SIDE_FILE, Group.BOOKKEEPING):
        for path in remarks.group(group).keys() & by_path.keys():  # another input took it
            del remarks[group.key(path)]
    return with_others_noted([by_path[path] for path in sorted(by_path)], _held_by(inputs[0]))


def _held_by(inputs: InputFiles) -> Iterator[Piece]:
    """Yields the files of the dataset that a job adds to. It opens nothing until the first is asked for."""
    existing = Snapshot.newest(storage.locate(inputs.output)) if inputs.append else None
    if existing:
        yield from (line.piece for line in existing.read_inputs())


def _files_of(inputs: InputFiles, remarks: Tally) -> list[Piece]:
    pattern = inputs.path
    if "::" in pattern and "://" in pattern.partition("::")[0]:
        raise UsageError(f"{pattern} is a chain of addresses. Give the archive itself: {pattern.rpartition('::')[2]}")
    skipped = remarks.sum_of(Group.OTHER_SPLIT) if inputs.may_give_none else 0
    try:
        spelled, pinned = hub.pin(pattern)  # at one commit, the hub's files cannot change, and need no second look
        files = _expand(pinned + pattern.removeprefix(spelled), inputs, remarks)
    except StorageError:
        raise
    except OSError as error:  # a network mount may answer the next time
        raise UnreadableError(f"Cannot list {pattern}: {error}") from None
    except (json.JSONDecodeError, KeyError) as error:  # from a dataset's own metadata
        raise DataError(f"Cannot list {pattern}: {error}") from None
    if not files and not (inputs.may_give_none and remarks.sum_of(Group.OTHER_SPLIT) > skipped):
        raise UsageError(f"No input file matches {pattern}. Check the path, and quote a glob.")
    if not pinned:
        return files
    return [
        replace(file, path=hub.without_revision(spelled + file.url.removeprefix(pinned))) if file.address else file
        for file in files
    ]


def _expand(pattern: str, inputs: InputFiles, remarks: Tally) -> list[Piece]:
    """Returns the files of one input: a tokenmill dataset, a dataset that lists its own files, or plain files."""
    if _is_remote_glob(pattern):
        return _plain_files(pattern, inputs, remarks)
    if not catalogues.is_name(pattern):
        if of_a_corpus := data_folder.files_in(storage.locate(pattern)):
            return _corpus_files(of_a_corpus, inputs)
        if prepared.is_dataset(storage.locate(pattern)):
            return prepared.pieces(storage.locate(pattern))
    listed = catalogues.files_of(pattern, inputs)
    if listed is None:
        return _plain_files(pattern, inputs, remarks)
    of_the_split = replace(inputs, given_split=None)
    return [
        replace(_piece(each.path, stat(each.path), each.format, of_the_split), selection=each.selection)
        for each in listed
    ]


def _corpus_files(paths: list[str], inputs: InputFiles) -> list[Piece]:
    folder = paths[0].rpartition(f"/{data_folder.DATA}/")[0]
    if folder == storage.locate(inputs.output):
        raise UsageError(f"The corpus {folder} is both an input and the output. Choose another --output.")
    if not storage.is_local(folder):
        storage.find(f"{folder}/{data_folder.DATA}")  # so that one listing answers for all
    try:
        return [_piece(path, stat(path), Format.PARQUET, inputs) for path in paths]
    except FileNotFoundError as error:
        raise DataError(f"The corpus lacks a file: {error}. Run `tokenmill verify {folder} --repair`.") from None


def _plain_files(pattern: str, inputs: InputFiles, remarks: Tally) -> list[Piece]:
    matches = _matching_files(_with_megatrons_suffix(storage.locate(pattern)), inputs, remarks)
    files: list[Piece] = []
    archives = []  # the places of those that may hold any split
    unnamed = None  # reported last, as it may be a file of a dataset
    for path, name, found, its_format in matches:
        if path.endswith(_FIRST_SNAPSHOT):
            dataset = path.removesuffix(_FIRST_SNAPSHOT)
            raise UsageError(f"{pattern} includes the dataset {dataset}. Give that as an --input of its own.")
        if not its_format:
            unnamed = unnamed or path
            continue
        file = _piece(path, found, its_format, replace(inputs, given_split=None) if split_of(name) else inputs)
        if its_format in ARCHIVES and not split_of(name):
            archives.append(len(files))
        files.append(replace(file, name=name) if its_format in (Format.TEXT, Format.CODE, Format.HTML) else file)
    if unnamed:
        raise _unknown_format(unnamed)
    for place in archives:
        files[place] = replace(files[place], has_siblings=len(files) > 1 or inputs.may_give_none)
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
    settings = inputs.settings
    if file_format in ARCHIVES and inputs.given_split:
        settings = json.dumps(json.loads(settings or "{}") | {"split": inputs.given_split}, sort_keys=True)
    index = stat(megatron.index_of(url)) if file_format is Format.MEGATRON else None
    return Piece(
        path,
        file_format.value,
        found.size,
        found.version,
        address=url if url != path else None,
        changed_at=found.changed_at,
        settings=settings,
        image_root=tuple(map(storage.locate, inputs.image_root)),
        index_version=index.version if index else None,
        index_changed_at=index.changed_at if index and index.changed_at else msgspec.UNSET,
    )


def _is_from_llm_c(url: str, found: Stat) -> bool:
    is_alone = url.endswith(megatron.TOKENS_SUFFIX) and not storage.is_file(megatron.index_of(url))
    return is_alone and token_arrays.has_llm_c_header(storage.read_range(url, 0, min(found.size, _HEAD_BYTES)))


def _unknown_format(url: str) -> UsageError:
    return UsageError(
        f"The name of {url} does not tell its format. Give --format ({', '.join(Format)}), "
        "or a glob that leaves the file out."
    )


def _is_remote_glob(pattern: str) -> bool:
    """Returns whether a pattern is surely a glob, so that no requests are spent on asking what else it might be."""
    return not storage.is_local(pattern) and "*" in pattern


def _matching_files(pattern: str, inputs: InputFiles, remarks: Tally) -> Iterable[_Match]:
    """Returns a file itself, or the data files in a folder or a glob."""
    is_glob = _is_remote_glob(pattern)
    if not is_glob and storage.is_file(pattern):
        folder, _, name = pattern.rpartition("/")
        if inputs.split not in (TRAIN, ALL_SPLITS) and format_of(name, inputs.format) not in ARCHIVES:
            FileChoice(folder, inputs.format, inputs.split, remarks).choose([name])  # refuses one of another split
        its_format = format_of(name, inputs.format) or (Format.CODE if is_program(name) else None)
        return [(pattern, name, stat(pattern), its_format)]
    is_folder = not is_glob and not pattern.startswith("http") and storage.is_folder(pattern)
    before_wildcards = re.split(r"[*?\[]", pattern)[0]
    base = pattern if is_folder else before_wildcards.rpartition("/")[0]
    if storage.is_local(pattern):
        matches = [pattern] if is_folder else glob.glob(pattern, recursive=True)
        return _data_among((path for match in matches for path in _walk(match)), stat, base, inputs, remarks)
    listed = _remote_files(pattern, is_folder)
    return _data_among(listed, lambda path: remote_stat(path, listed[path]), base, inputs, remarks)


def _data_among(
    paths: Iterable[str], stat_of: Callable[[str], Stat], base: str, inputs: InputFiles, remarks: Tally
) -> Iterator[_Match]:
    """Yields the files of the wanted split, by a dataset card if there is one and otherwise by their names."""
    output = storage.locate(inputs.output)
    names = [path.removeprefix(f"{base}/") for path in paths if not path.startswith(f"{output}/")]
    choice = FileChoice(base, inputs.format, inputs.given_split, remarks, has_siblings=inputs.may_give_none)
    choice = choice.with_code_if_a_project(names, lambda name: stat_of(f"{base}/{name}").size, inputs.task, output)
    split = None if inputs.split == ALL_SPLITS else inputs.split
    has_card = catalogues.CARD in names
    by_card = None
    if has_card:
        by_card = catalogues.card_files(base, inputs.dataset_config, split, remarks)
    elif storage.is_local(base) and storage.is_file(f"{base}/{catalogues.CARD}"):  # which a glob has left out
        with suppress(UsageError):  # the glob may have chosen another split itself
            by_card = catalogues.card_files(base, inputs.dataset_config, split, Tally())
    if by_card and (has_card or any(map(by_card.pattern.match, names))):
        names = choice.only_data(names)
        names = choice.without(names, lambda name: not by_card.pattern.match(name), Group.OTHER_SPLIT)
        if by_card.is_one_split:
            choice = replace(choice, split=ALL_SPLITS)
    elif inputs.dataset_config:
        remarks.mark(Group.UNUSED_SETTING, "--dataset-config")
    names = choice.choose(names)
    catalogues.check_lake_tables([f"{base}/{name}" for name in names if name.endswith(".parquet")])
    for name in names:
        yield f"{base}/{name}", name, stat_of(f"{base}/{name}"), format_of(name, choice.format)


def _walk(path: str) -> Iterator[str]:
    """Yields a local file itself, or every file below a folder. A hidden folder's name stands for its files."""

    def refuse(error: OSError) -> None:
        raise error

    if not os.path.isdir(path):
        yield path
        return
    for folder, folders, files in os.walk(path, onerror=refuse, followlinks=True):
        hidden = [name for name in folders if name.startswith(".")]
        folders[:] = [name for name in folders if name not in hidden]
        yield from (os.path.join(folder, name) for name in (*files, *hidden))


def _remote_files(pattern: str, is_folder: bool) -> dict[str, storage.Info]:
    """Lists a remote folder or glob. A folder that a glob matches stands for all the files below it."""
    scheme = pattern[: len(pattern) - len(storage.without_scheme(pattern))]
    infos = storage.find(pattern) if is_folder else storage.glob(pattern)
    if "**" not in pattern:
        for folder in [name for name, info in infos.items() if info["type"] == "directory"]:
            infos |= storage.find(scheme + folder)
    return {scheme + name: info for name, info in infos.items() if info["type"] == "file" and not name.endswith("/")}

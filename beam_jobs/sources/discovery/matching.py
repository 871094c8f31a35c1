"""Finds the data files that one path, folder or glob stands for."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from beam_jobs.settings.choices import ARCHIVES, Format
from beam_jobs.sources.discovery import catalogues, dataset_card, lake_tables
from beam_jobs.sources.discovery.file_choice import ALL_SPLITS, FileChoice
from beam_jobs.sources.discovery.file_names import format_of
from beam_jobs.sources.discovery.source_code import format_of_file
from beam_jobs.sources.io.versions import Stat, remote_stat, stat
from shard_format import UsageError
from shard_format.io import storage
from shard_format.rows.kinds import Task
from shard_format.tally import Group, Tally


@dataclass(frozen=True)
class InputFiles(catalogues.Selection):
    """Which files one input names."""

    path: str
    settings: str  # its own, which its pieces carry
    given_split: str | None
    output: str  # its files are never inputs
    task: Task


class MatchedFile(NamedTuple):
    path: str
    name: str  # below the input's folder
    stat: Stat
    format: Format | None


def is_remote_glob(pattern: str) -> bool:
    """Returns whether a pattern is surely a glob, so that no requests are spent on asking what else it might be."""
    return not storage.is_local(pattern) and "*" in pattern


def matching_files(pattern: str, inputs: InputFiles, remarks: Tally) -> Iterable[MatchedFile]:
    """Returns a file itself, or the data files in a folder or a glob."""
    is_glob = is_remote_glob(pattern)
    if not is_glob and storage.is_file(pattern):
        folder, _, name = pattern.rpartition("/")
        if inputs.split not in ("train", ALL_SPLITS) and format_of(name, inputs.format) not in ARCHIVES:
            FileChoice(folder, inputs.format, inputs.split, remarks).choose([name])  # refuses one of another split
        return [MatchedFile(pattern, name, stat(pattern), format_of_file(name, inputs.format))]
    is_folder = not is_glob and not pattern.startswith("http") and storage.is_folder(pattern)
    base = pattern if is_folder else _folder_above_wildcards(pattern)
    if storage.is_local(pattern):
        matches = [pattern] if is_folder else glob.glob(pattern, recursive=True)
        return _data_among((path for match in matches for path in _walk(match)), stat, base, inputs, remarks)
    listed = _remote_files(pattern, is_folder)
    return _data_among(listed, lambda path: remote_stat(path, listed[path]), base, inputs, remarks)


def _data_among(
    paths: Iterable[str], stat_of: Callable[[str], Stat], base: str, inputs: InputFiles, remarks: Tally
) -> Iterator[MatchedFile]:
    """Yields the files of the wanted split, by a dataset card if there is one and otherwise by their names."""
    output = storage.locate(inputs.output)
    inside_output = f"{output}/"
    names = [path.removeprefix(f"{base}/") for path in paths if not path.startswith(inside_output)]
    choice = FileChoice(base, inputs.format, inputs.given_split, remarks)
    choice = choice.with_code_if_a_project(names, lambda name: stat_of(f"{base}/{name}").size, inputs.task, output)
    split = None if inputs.split == ALL_SPLITS else inputs.split
    has_card = dataset_card.CARD in names
    by_card = None
    if has_card:
        by_card = dataset_card.files_of(base, inputs.dataset_config, split, remarks)
    elif storage.is_local(base) and storage.is_file(f"{base}/{dataset_card.CARD}"):  # which a glob has left out
        with suppress(UsageError):  # the glob may have chosen another split itself
            by_card = dataset_card.files_of(base, inputs.dataset_config, split, Tally())
    if by_card and (has_card or any(map(by_card.pattern.match, names))):
        names = choice.only_data(names)
        names = choice.without(names, lambda name: not by_card.pattern.match(name), Group.OTHER_SPLIT)
        if by_card.is_one_split:
            choice = replace(choice, split=ALL_SPLITS)
    elif inputs.dataset_config:
        remarks.mark(Group.UNUSED_SETTING, "--dataset-config")
    names = choice.choose(names)
    lake_tables.check_live([f"{base}/{name}" for name in names if name.endswith(".parquet")])
    for name in names:
        yield MatchedFile(f"{base}/{name}", name, stat_of(f"{base}/{name}"), format_of(name, choice.format))


def _folder_above_wildcards(pattern: str) -> str:
    """Returns `data/web` for `data/web/part-*/*.jsonl`."""
    fixed_start = re.split(r"[*?\[]", pattern)[0]
    return fixed_start.rpartition("/")[0]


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

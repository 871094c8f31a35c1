"""Datasets that describe their own files: TFDS, the Hugging Face hub and its cards, `save_to_disk`, and lake tables."""

import importlib
import json
import os
import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import yaml
from fsspec.utils import glob_translate

from beam_jobs.columns import as_list
from beam_jobs.settings.choices import Format
from shard_format import UsageError
from shard_format.errors import StorageError
from shard_format.io import storage
from shard_format.io.storage_errors import status_of, translated
from shard_format.io.yaml_files import BoundedLoader
from shard_format.tally import Group, Tally

_MIXED_SLICE = re.compile(r"\d%:-?\d+\]|\d:-?[\d.]+%")  # as in `train[10%:500]`
CARD = "README.md"
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?---\r?\n(.*?)\n---", re.DOTALL)
_EXPORT = "Export the live rows to Parquet with the table's own library, and give that."


@dataclass(frozen=True)
class Selection:
    """Which part of a dataset to read."""

    split: str
    dataset_config: str | None
    dataset_revision: str | None
    data_dir: str | None
    format: Format | None


class DatasetFile(NamedTuple):
    path: str
    format: Format | None
    selection: tuple[int, int] | None = None  # the records that a slice of the split asks for


def is_name(pattern: str) -> bool:
    """Returns whether an input is `tfds:NAME` or `hf:NAME`, and not a path."""
    return pattern.startswith(("tfds:", "hf:")) and "://" not in pattern


def files_of(pattern: str, selection: Selection) -> list[DatasetFile] | None:
    """Returns the files of the selected split, or None if the pattern is only a path."""
    if is_name(pattern):
        kind, _, name = pattern.partition(":")
        return _tfds(name, selection) if kind == "tfds" else _hub(name, selection)
    folder = storage.locate(pattern)
    if storage.exists(f"{folder}/dataset_dict.json"):
        _check_split(folder, selection.split, json.loads(storage.read(f"{folder}/dataset_dict.json"))["splits"])
        folder = f"{folder}/{selection.split}"
    if not storage.exists(f"{folder}/dataset_info.json"):
        return None
    if storage.exists(f"{folder}/state.json"):
        files = json.loads(storage.read(f"{folder}/state.json"))["_data_files"]
        return [DatasetFile(f"{folder}/{file['filename']}", Format.ARROW) for file in files]
    return _tfds(folder, selection) if storage.exists(f"{folder}/features.json") else None


def import_extra(module: str, extra: str) -> Any:
    """Imports a module of an optional dependency, or says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UsageError(f"This needs {module}. Install tokenmill with its `{extra}` extra.") from None


def _check_split(dataset: str, split: str, splits: list[str]) -> None:
    if split not in splits:
        raise UsageError(f"{dataset} has no split `{split}`. Give --split: {', '.join(splits)}.")


def _tfds(name_or_folder: str, selection: Selection) -> list[DatasetFile]:
    """Returns the files of a TFDS split, each with the records that the split takes from it."""
    split = selection.split
    if _MIXED_SLICE.search(split):  # TFDS would silently read both ends as per cent
        raise UsageError(f"The split `{split}` mixes per cent with a count. Use one or the other.")
    builders = import_extra("tensorflow_datasets.core.read_only_builder", "tfds")
    try:
        info = _tfds_builder(builders, name_or_folder, selection.data_dir).info
        parts = info.splits[split].file_instructions
    except Exception as error:  # TFDS raises its own types, KeyError and AssertionError
        raise UsageError(
            f"Cannot open split `{split}` of the TFDS dataset {name_or_folder}: {error}",
            "It must be prepared already. Check --split and --data-dir.",
        ) from None
    if len({part.filename for part in parts}) < len(parts):
        raise UsageError(f"The split `{split}` takes two slices of one file. Use one slice.")
    file_format = Format(info.file_format.value) if info.file_format else Format.TFRECORD
    if file_format is Format.PARQUET:
        raise UsageError(f"{name_or_folder} is TFDS's own kind of Parquet. Prepare it as tfrecord or array_record.")
    files = []
    for part in parts:
        stop = part.examples_in_shard if part.take == -1 else part.skip + part.take
        files.append(DatasetFile(str(part.filename), file_format, (part.skip, stop)))
    return files


def _tfds_builder(builders: Any, name_or_folder: str, data_dir: str | None) -> Any:
    """Opens a dataset that is prepared already. `tfds.builder` would also import the code that downloads it."""
    if name_or_folder.startswith("/") or "://" in name_or_folder:
        return builders.builder_from_directory(name_or_folder)
    if data_dir:
        data_dir = storage.locate(data_dir)
        folder = f"{data_dir}/{name_or_folder.replace(':', '/')}"
        if storage.exists(f"{folder}/features.json"):  # TFDS writes some names that it cannot parse
            return builders.builder_from_directory(folder)
    return builders.builder_from_files(name_or_folder, data_dir=data_dir)


def _hub(name: str, selection: Selection) -> list[DatasetFile]:
    """Returns the files of a split on the Hugging Face hub, at one commit."""
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    datasets = import_extra("datasets", "hf")
    datasets.config.USE_PARQUET_EXPORT = False  # only the list of files is wanted, not the viewer's statistics
    load = partial(datasets.load_dataset_builder, name, selection.dataset_config, revision=selection.dataset_revision)
    try:
        builder = translated(f"hf://datasets/{name}", "list", load)
    except OSError as error:  # datasets and the hub client raise many unrelated types
        cause = error.__cause__ if isinstance(error, StorageError) else error
        if isinstance(cause, ConnectionError) or (status_of(error) or 0) >= 429:  # the hub's fault, and not the user's
            raise
        raise UsageError(
            f"Cannot open the Hugging Face dataset {name}: {cause}",
            "Check --dataset-config and --dataset-revision. A gated dataset needs HF_TOKEN.",
        ) from None
    files = {str(split): urls for split, urls in builder.config.data_files.items()}
    _check_split(name, selection.split, list(files))
    return [DatasetFile(url, selection.format) for url in files[selection.split]]


class CardFiles(NamedTuple):
    pattern: re.Pattern[str]  # of their names
    is_one_split: bool  # if not, the card gave only a config's files, and their names must tell


def card_files(folder: str, config: str | None, split: str | None, remarks: Tally) -> CardFiles | None:
    """Returns a split's files by the README of a downloaded hub repository, if that says. No split means all."""
    configs = _configs(folder)
    if config:
        names = [str(each.get("config_name")) for each in configs]
        if config not in names:
            raise UsageError(f"{folder} has no config `{config}`. Its card names: {', '.join(names) or 'none'}.")
        configs = [configs[names.index(config)]]
    defaults = [each for each in configs if each.get("default") or each.get("config_name") == "default"]
    globs = [pair for each in defaults or configs for pair in _globs(each)]
    if not globs:
        return None
    if len(defaults or configs) > 1:
        for each in configs:
            remarks.mark(Group.SEVERAL_CONFIGS, str(each.get("config_name")))
    chosen = [glob for name, glob in globs if name is None or split in (None, name)]
    if not chosen:
        _check_split(folder, str(split), list(dict.fromkeys(str(name) for name, _ in globs)))
    pattern = re.compile("|".join(f"(?:{glob_translate(glob)})" for glob in chosen))
    return CardFiles(pattern, is_one_split=all(name for name, _ in globs))


def _configs(folder: str) -> list[dict[str, Any]]:
    """Returns the card's configs. A README that is no card has none."""
    found = _FRONT_MATTER.match(storage.read(f"{folder}/{CARD}"))
    try:
        card = yaml.load(found[1], BoundedLoader) if found else None
    except yaml.YAMLError:
        return []
    configs = card.get("configs") if isinstance(card, dict) else None
    return [each for each in configs if isinstance(each, dict)] if isinstance(configs, list) else []


def _globs(config: dict[str, Any]) -> list[tuple[str | None, str]]:
    """Returns each pattern of a config, with its split if it has one."""
    start = f"{str(config['data_dir']).strip('/')}/" if config.get("data_dir") else ""
    globs = []
    for entry in as_list(config.get("data_files") or (["**"] if start else [])):
        split, paths = (str(entry.get("split")), entry.get("path", [])) if isinstance(entry, dict) else (None, entry)
        for path in map(str, as_list(paths)):
            globs.append((split, re.sub(r"\*\*(?=[^/])", "**/*", start + path.removeprefix("./"))))
    return globs


def check_lake_tables(paths: list[str]) -> None:
    """Refuses Parquet files of a Delta, Iceberg or Hudi table, unless they are known to hold just its live rows."""
    by_table = defaultdict(list)
    for path in paths:
        folder = posixpath.dirname(path)
        while "=" in posixpath.basename(folder):  # a partition, as in `web/year=2026/lang=en`
            folder = posixpath.dirname(folder)
        by_table[folder].append(path)
    for folder, files in by_table.items():
        if storage.is_folder(f"{folder}/_delta_log"):
            _check_delta(folder, files)
        elif storage.is_folder(f"{folder}/.hoodie") or _is_icebergs(folder):
            raise UsageError(f"{folder} is an Iceberg or Hudi table, whose files also hold deleted rows. {_EXPORT}")


def _is_icebergs(folder: str) -> bool:
    table, name = posixpath.split(folder)
    return name == "data" and any(file.endswith(".metadata.json") for file in storage.sizes(f"{table}/metadata"))


def _check_delta(folder: str, files: list[str]) -> None:
    """Passes a table to which files have only ever been added."""
    commits = sorted(name for name in storage.sizes(f"{folder}/_delta_log") if name.endswith(".json"))
    actions = (
        json.loads(line) for name in commits for line in storage.read(f"{folder}/_delta_log/{name}").splitlines()
    )
    added = set()
    has_removals = False
    for action in actions:
        has_removals = has_removals or "remove" in action
        if "add" in action:
            added.add(f"{folder}/{unquote(action['add']['path'])}")
    if has_removals or not added.issuperset(files):
        raise UsageError(
            f"{folder} is a Delta table whose files may also hold deleted or superseded rows. {_EXPORT} For example: "
            "pyarrow.parquet.write_table(deltalake.DeltaTable(FOLDER).to_pyarrow_table(), 'live.parquet')"
        )

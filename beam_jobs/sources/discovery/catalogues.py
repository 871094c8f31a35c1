"""Datasets that describe their own files: TFDS, the Hugging Face hub, and `save_to_disk` folders."""

import importlib
import json
import os
import re
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from beam_jobs.settings.choices import Format
from shard_format import UsageError
from shard_format.errors import StorageError
from shard_format.io import storage
from shard_format.io.storage_errors import status_of, translated

_MIXED_SLICE = re.compile(r"\d%:-?\d+\]|\d:-?[\d.]+%")  # as in `train[10%:500]`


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

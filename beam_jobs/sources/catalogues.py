"""Datasets that describe their own files: TFDS, the Hugging Face hub, and `save_to_disk` folders."""

import importlib
import json
import os
import re
from dataclasses import dataclass
from typing import Any

from beam_jobs.recipe import Format, Recipe
from shard_format import UsageError, storage


@dataclass(frozen=True)
class Member:
    path: str
    format: Format | None
    selection: tuple[int, int] | None = None


def is_name(pattern: str) -> bool:
    return pattern.startswith(("tfds:", "hf:")) and "://" not in pattern


def members(pattern: str, recipe: Recipe) -> list[Member] | None:
    """The files of the recipe's split, or None if the pattern is only a path."""
    if is_name(pattern):
        kind, _, name = pattern.partition(":")
        return _tfds(name, recipe) if kind == "tfds" else _hub(name, recipe)
    folder = storage.locate(pattern)
    if storage.exists(f"{folder}/dataset_dict.json"):
        _check_split(folder, recipe.split, json.loads(storage.read(f"{folder}/dataset_dict.json"))["splits"])
        folder = f"{folder}/{recipe.split}"
    if not storage.exists(f"{folder}/dataset_info.json"):
        return None
    if storage.exists(f"{folder}/state.json"):
        files = json.loads(storage.read(f"{folder}/state.json"))["_data_files"]
        return [Member(f"{folder}/{file['filename']}", Format.ARROW) for file in files]
    return _tfds(folder, recipe) if storage.exists(f"{folder}/features.json") else None


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UsageError(f"This needs {module}. Install tokenmill with its `{extra}` extra.") from None


def _check_split(dataset: str, split: str, splits: list[str]) -> None:
    if split not in splits:
        raise UsageError(f"{dataset} has no split `{split}`. Give --split: {', '.join(splits)}.")


def _tfds(name_or_folder: str, recipe: Recipe) -> list[Member]:
    if re.search(r"\d%:-?\d+\]|\d:-?[\d.]+%", recipe.split):  # TFDS would silently read both as per cent
        raise UsageError(f"The split `{recipe.split}` mixes per cent with a count. Use one or the other.")
    builders = require("tensorflow_datasets.core.read_only_builder", "tfds")
    data_dir = recipe.data_dir and storage.locate(recipe.data_dir)
    folder = f"{data_dir}/{name_or_folder.replace(':', '/')}"
    try:
        if name_or_folder.startswith("/") or "://" in name_or_folder:
            builder = builders.builder_from_directory(name_or_folder)
        elif data_dir and storage.exists(f"{folder}/features.json"):
            builder = builders.builder_from_directory(folder)  # TFDS writes some names that it cannot parse
        else:
            builder = builders.builder_from_files(name_or_folder, data_dir=data_dir)
        parts = builder.info.splits[recipe.split].file_instructions
    except Exception as error:  # TFDS raises its own types, KeyError and AssertionError
        raise UsageError(
            f"Cannot open split `{recipe.split}` of the TFDS dataset {name_or_folder}: {error}\n"
            "It must be prepared already. Check --split and --data-dir."
        ) from None
    if len({part.filename for part in parts}) < len(parts):
        raise UsageError(f"The split `{recipe.split}` takes two slices of one file. Use one slice.")
    stored = Format(builder.info.file_format.value if builder.info.file_format else "tfrecord")
    if stored is Format.PARQUET:
        raise UsageError(f"{name_or_folder} is TFDS's own kind of Parquet. Prepare it as tfrecord or array_record.")
    return [
        Member(str(p.filename), stored, (p.skip, p.examples_in_shard if p.take == -1 else p.skip + p.take))
        for p in parts
    ]


def _hub(name: str, recipe: Recipe) -> list[Member]:
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    datasets = require("datasets", "hf")
    datasets.config.USE_PARQUET_EXPORT = False  # only the list of files is wanted, not the viewer's statistics
    try:
        builder = datasets.load_dataset_builder(name, recipe.dataset_config, revision=recipe.dataset_revision)
    except Exception as error:  # datasets and the hub client raise many unrelated types
        raise UsageError(
            f"Cannot open the Hugging Face dataset {name}: {error}\n"
            "Check --dataset-config and --dataset-revision. A gated dataset needs HF_TOKEN."
        ) from None
    files = {str(split): urls for split, urls in builder.config.data_files.items()}
    _check_split(name, recipe.split, list(files))
    return [Member(url, recipe.format) for url in files[recipe.split]]

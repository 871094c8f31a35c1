"""Turns a recipe's inputs into a sorted list of files."""

import glob
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from beam_jobs.recipe import Format, Recipe
from beam_jobs.sources import catalogues, prepared
from beam_jobs.sources.file_names import data_files, format_of
from beam_jobs.sources.streams import local_version, version_in
from shard_format import DataError, UsageError, storage
from shard_format.inputs import Piece

_Found = dict[str, tuple[int, str]]  # path -> size and version
_PINNED = re.compile(r"(hf://[^@]*)@[^/]*")


def list_inputs(recipe: Recipe) -> list[Piece]:
    """Each file once, in the order of their paths, so that the order of the patterns changes nothing."""
    if not recipe.input:
        raise UsageError("--input is required, as a flag or as `input` in the recipe.")
    pieces = {}
    for pattern in recipe.input:
        try:
            found = list(_expand(pattern, recipe))
        except (OSError, json.JSONDecodeError, KeyError) as error:  # the last two from a dataset's own metadata
            raise DataError(f"Cannot list {pattern}: {error}") from None
        if not found:
            raise UsageError(f"No input file matches {pattern}. Check the path, and quote a glob.")
        pieces.update({piece.path: piece for piece in found})
    return [pieces[path] for path in sorted(pieces)]


def _expand(pattern: str, recipe: Recipe) -> Iterator[Piece]:
    if not catalogues.is_name(pattern) and prepared.is_dataset(storage.locate(pattern)):
        yield from prepared.pieces(storage.locate(pattern))
    elif (members := catalogues.members(pattern, recipe)) is not None:
        for member in members:
            yield replace(_piece(member.path, *_stat(member.path), member.format), selection=member.selection)
    else:
        output = storage.locate(recipe.output) + "/"
        if recipe.split != "train":
            raise UsageError(f"{pattern} is plain files, which have no --split. Choose them with a glob.")
        files = {
            path: found
            for path, found in _files(storage.locate(pattern), recipe).items()
            if not path.startswith(output)
        }
        if inner := next((path for path in files if path.endswith("/snapshots/000001.json")), None):
            raise UsageError(
                f"{pattern} takes in the dataset {inner.rsplit('/', 2)[0]}. Give a dataset as an --input of its own."
            )
        yield from (_piece(path, size, version, recipe.format) for path, (size, version) in files.items())


def _piece(url: str, size: int, version: str, forced: Format | None) -> Piece:
    found = forced or format_of(url)
    if found is None:
        raise UsageError(
            f"The name of {url} does not tell its format. Give --format ({', '.join(Format)}), "
            "or a glob that leaves the file out."
        )
    path = _PINNED.sub(r"\1", url)  # a file is the same file at a later commit, if its content is
    return Piece(path, found.value, size, version, address=url if url != path else None)


def _stat(path: str) -> tuple[int, str]:
    if storage.is_local(path):
        status = os.stat(path)
        return status.st_size, local_version(status)
    info = storage.filesystem(path).info(path)
    return info["size"], version_in(info)


def _files(path: str, recipe: Recipe) -> _Found:
    fs = storage.filesystem(path)
    fs.invalidate_cache()
    if fs.isfile(path):
        return {path: _stat(path)}
    is_folder = not path.startswith("http") and fs.isdir(path)
    base = path if is_folder else re.split(r"[*?\[]", path)[0].rpartition("/")[0]
    if storage.is_local(path):
        matches = [path] if is_folder else glob.glob(path, recursive=True)
        found = dict.fromkeys(file for match in matches for file in _walk(match))
    else:
        found = _remote_files(fs, path, is_folder)
    kept = data_files([file.removeprefix(base + "/") for file in found], recipe.format)
    return {file: found[file] or _stat(file) for file in (f"{base}/{name}" for name in kept)}


def _walk(path: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise error

    if not os.path.isdir(path):
        yield path
        return
    for folder, folders, files in os.walk(path, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (os.path.join(folder, name) for name in files)


def _remote_files(fs: Any, path: str, is_folder: bool) -> dict[str, Any]:
    infos = fs.find(path, detail=True) if is_folder else fs.glob(path, detail=True)
    for folder in [name for name, info in infos.items() if info["type"] == "directory" and "**" not in path]:
        infos |= fs.find(folder, detail=True)
    scheme = path[: len(path) - len(fs._strip_protocol(path))]
    return {
        scheme + name: (info["size"], version_in(info))
        for name, info in infos.items()
        if info["type"] == "file" and not name.endswith("/")
    }

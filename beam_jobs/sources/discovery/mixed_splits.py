"""Keeps one input's test data from joining another's training data. `file_choice.py` does that within an input.

What the dataset holds already counts as one more input.
"""

import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, compress, repeat, takewhile
from os.path import basename
from typing import NamedTuple

from beam_jobs.settings.choices import ARCHIVES, Format
from beam_jobs.sources.discovery import catalogues
from beam_jobs.sources.discovery.file_names import TRAIN, split_name, split_of
from shard_format.io import storage
from shard_format.tables.inputs import Piece
from shard_format.tally import Group, Tally

_MOST_OTHER_WORDS = 2  # as in `my_test_set`


class Listed(NamedTuple):
    pattern: str
    given_split: str | None
    files: list[Piece]


def without_mixed_splits(listed: list[Listed], held: Iterable[Piece], remarks: Tally) -> Iterator[Piece]:
    """An input that is named for evaluation is unclear beside one of another split, and `--split train` skips it."""
    inputs = [*listed, *_as_inputs(held, listed)]
    splits = [
        TRAIN if catalogues.is_name(each.pattern) else _split_by_names(each.files, above)  # a catalogue has chosen
        for each, above in zip(inputs, _telling_folders([each.pattern for each in inputs]), strict=True)
    ]
    is_mixed = len(set(splits)) > 1
    for each, split in zip(listed, splits, strict=False):
        is_doubtful = is_mixed and split != TRAIN and each.given_split in (None, TRAIN)
        if is_doubtful:
            for file in each.files:
                remarks.mark(Group.OTHER_SPLIT if each.given_split else Group.UNCLEAR_SPLIT, file.path)
        if not (is_doubtful and each.given_split):
            yield from each.files


def with_others_noted(files: list[Piece], held: Iterable[Piece]) -> list[Piece]:
    """Marks the archives that are alone in their inputs, if the dataset may have other data for training."""
    alone = [file for file in files if file.format in ARCHIVES and not file.has_siblings]
    if not alone:
        return files
    held = (each for each in held if basename(each.path) != basename(alone[0].path))  # it may have moved
    others = {each.path for each in chain(files, held) if split_of(basename(each.path)) in (None, TRAIN)}
    marked = {file for file in alone if file.path in others and len(others) > 1}
    return [replace(file, is_among_others=True) if file in marked else file for file in files]


def _as_inputs(held: Iterable[Piece], listed: list[Listed]) -> list[Listed]:
    """Returns one for each folder, or none if no input can be for evaluation or the dataset has taken from them."""
    parts = (part for each in listed for file in each.files[:1] for part in file.path.split("/"))
    if all(split_of(part) in (None, TRAIN) for part in parts):
        return []
    given, by_folder = {file.path for each in listed for file in each.files}, defaultdict(list)
    for file in held:
        if file.path in given:
            return []
        by_folder[file.path.rpartition("/")[0]].append(file)
    return [Listed(f"{folder}/", None, files) for folder, files in by_folder.items()]


def _telling_folders(patterns: list[str]) -> list[list[bool]]:
    """Returns, for each folder above each input, whether it may tell the split.

    Those that all share do not, nor does the home folder, nor a long name further up with no counterpart for training.
    """
    home = os.path.expanduser("~").split("/")
    folders = [storage.locate(pattern).split("/")[:-1] for pattern in patterns]
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*folders, strict=False))))
    named = {part: found for parts in folders for part in parts if (found := split_name(part))}
    titles = {found.other_words for found in named.values() if found.split == TRAIN}
    telling = {part for part, (_, words) in named.items() if len(words) <= _MOST_OTHER_WORDS or words in titles}
    telling |= {parts[-1] for parts in folders if parts}
    firsts = [max(shared, len(home) if parts[: len(home)] == home else 0) for parts in folders]
    return [
        [glob.has_magic(part) or (depth >= first and part in telling) for depth, part in enumerate(parts)]
        for parts, first in zip(folders, firsts, strict=True)
    ]


def _split_by_names(files: list[Piece], above: list[bool]) -> str:
    """Returns the split that an input's files are named for: `train`, unless all are named for another."""
    splits = set()
    for file in files:
        parts = file.path.split("/")[: -1 if file.format == Format.CODE else None]
        split = split_of("/".join(compress(parts, chain(above, repeat(True)))))
        if split is None or split == TRAIN:
            return TRAIN
        splits.add(split)
    return min(splits, default=TRAIN)

"""Reads the benchmarks of `--decontaminate` at launch. Workers load the saved copy, and need not reach the files.

A text file has an item on each line. Benchmarks are known by their content, so they may move between appends.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import xxhash

from beam_jobs.bad_records import BadRecord
from beam_jobs.columns import check_nesting, find, missing
from beam_jobs.curation.decontamination.columns import is_a_columns_name, is_prose, items_in, sort_texts, texts_in
from beam_jobs.curation.decontamination.evidence import Item, Texts, evidence_of
from beam_jobs.curation.decontamination.letters import letters_in
from beam_jobs.curation.mask_pii.stage import masked
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import Format, TextUnit
from beam_jobs.settings.fields import Input
from beam_jobs.sources.discovery import catalogues
from beam_jobs.sources.discovery.file_choice import ALL_SPLITS
from beam_jobs.sources.discovery.file_names import split_of
from beam_jobs.sources.discovery.listing import input_files
from beam_jobs.sources.formats import prepared
from beam_jobs.sources.formats.table import read_piece
from beam_jobs.sources.reading import Reading
from shard_format import DataError, UsageError
from shard_format.io import storage
from shard_format.tables.attachments import Hit, valid_text
from shard_format.tables.inputs import Piece
from shard_format.tally import Group, Tally

_MOST_LETTERS = 32 << 20  # each worker's index takes about 50 bytes for each while it is built
_FEWEST_HASHED = 32
_WITH_COLUMNS = re.compile(r"(?!(?:hf|tfds):[^:]*$)(?P<path>.+):(?P<columns>(?![\d.]+$)[^:/]+)")
_NO_COLUMNS_NAME = re.compile(r".*[?？。]|(\S+\s+){4}.*|[^\x00-\u2fff]{6}.*", re.DOTALL)


def read_benchmarks(benchmarks: Sequence[str | Input], output: str, remarks: Tally) -> tuple[list[Item], str]:
    """Returns their items, and a hash of their content, whatever the files are called and in whichever order.

    Raises `UsageError` for a benchmark that is missing, unreadable, too large or with nothing to look for.
    """
    reader = _Reader(output, remarks)
    items = []
    for benchmark in map(_with_settings, benchmarks):
        try:
            items += reader.items_of(benchmark)
        except (UsageError, DataError) as error:
            raise UsageError(*f"--decontaminate {benchmark.path}: {error}".split("\n")) from None
    return items, xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(sorted(filter(None, reader.hashed))))


class _Reader:
    def __init__(self, output: str, remarks: Tally) -> None:
        self.hashed: list[list[bytes]] = []
        self._output = output
        self._remarks = remarks
        self._letters = 0

    def items_of(self, benchmark: Input) -> list[Item]:
        """Returns those that can be found, and counts the others."""
        settings = {"text_unit": TextUnit.LINE} | benchmark.settings
        recipe = BaseRecipe(input=benchmark.path, output=self._output, max_target_length=2, **settings)
        reading = recipe.select(Reading, wanted_columns=recipe.columns, reads_only_wanted=False)
        name = valid_text(benchmark.path)
        found: list[tuple[Hit, Texts]] = []
        with_text: dict[str, None] = {}
        first_record = None
        for file in _files_of(recipe, self._remarks):
            numbered = _records_of(file, reading, recipe.max_nesting)
            records = [(number, self._counted(record, recipe.columns)) for number, record in numbered]
            first_record = first_record or next((record for _, record in records), None)
            if not recipe.columns:
                held = [item for _, record in records for item in items_in(record, is_alone=len(records) == 1)]
                is_nested = any(item is not own for item, (_, own) in zip(held, records, strict=False))
                records = list(enumerate(held, 1)) if is_nested else records
            hits = [Hit(name, valid_text(file.path), number) for number, _ in records]
            texts = [list(texts_in(_named(record, recipe.columns))) for _, record in records]
            in_order, columns = sort_texts(texts, are_all_wanted=bool(recipe.columns))
            found += zip(hits, in_order, strict=True)
            with_text |= dict.fromkeys(columns)
        if absent := [column for column in recipe.columns if column not in with_text]:
            raise UsageError(missing(f"no text in `{absent[0]}`", first_record or {}).cause + ".")
        items = evidence_of(found)
        if not items:
            raise UsageError("No item has enough text of its own to search for. Check the file and its columns.")
        self._remarks.add(Group.BENCHMARK, f"{name} ({', '.join(column[:40] for column in with_text)})", len(items))
        self._remarks.add(Group.SHORT_ITEM, name, len(found) - len(items))
        return items + _once_masked(found)

    def _counted(self, record: dict[str, Any], columns: tuple[str, ...]) -> dict[str, Any]:
        letters = _as_hashed(_named(record, columns))
        self.hashed.append(letters)
        self._letters += sum(map(len, letters))
        if self._letters > _MOST_LETTERS:
            raise UsageError(f"The benchmarks have over {_MOST_LETTERS:,} letters. Name fewer columns, as in FILE:A,B.")
        return record


def _once_masked(found: list[tuple[Hit, Texts]]) -> list[Item]:
    """Returns the items that --mask-pii changes, as it leaves them. A corpus may have been masked by an earlier job."""
    changed = [(hit, Texts(*(list(map(masked, part)) for part in texts))) for hit, texts in found]
    hits = {hit for (hit, before), (_, after) in zip(found, changed, strict=True) if before != after}
    return [item for item in evidence_of(changed) if item.hit in hits] if hits else []


def _named(record: dict[str, Any], columns: tuple[str, ...]) -> dict[str, Any]:
    return {column: find(record, column) for column in columns} or record


def _with_settings(given: str | Input) -> Input:
    """Returns a benchmark with its settings. In `FILE:A,B`, what follows the colon is the columns."""
    if isinstance(given, Input):
        return given
    parts = _WITH_COLUMNS.fullmatch(given)
    if parts is None or (storage.is_local(given) and storage.exists(given)):
        return Input(path=given)
    return Input(**parts.groupdict())


def _files_of(recipe: BaseRecipe, remarks: Tally) -> list[Piece]:
    """Unless a split is given, takes a dataset's test split, and of plain files all but those named for training."""
    if "split" in recipe.model_fields_set:
        return input_files(recipe, remarks)
    path = str(recipe.input[0])
    descriptions = (f"{storage.locate(path)}/{name}" for name in ("dataset_info.json", "dataset_dict.json"))
    if catalogues.is_name(path) or any(map(storage.exists, descriptions)):
        for split in ("test", "validation"):
            with suppress(UsageError):
                return input_files(recipe.model_copy(update={"split": split}), remarks)
        return input_files(recipe, remarks)
    files = input_files(recipe.model_copy(update={"split": ALL_SPLITS}), Tally())
    paths = {file: storage.without_scheme(file.path) for file in files}
    folder = os.path.commonpath([os.path.dirname(path) for path in paths.values()])
    for_training = [file for file in files if split_of(os.path.relpath(paths[file], folder)) == "train"]
    if len(for_training) == len(files):
        return files
    for file in for_training:
        remarks.add(Group.OTHER_SPLIT, file.path)
    return [file for file in files if file not in for_training]


def _records_of(file: Piece, reading: Reading, max_nesting: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each record with its number, from 1. A tokenmill dataset's documents are decoded."""
    if file.format == prepared.FORMAT:
        yield from enumerate(({reading.text_column: text} for text in prepared.texts(file, reading)), 1)
        return
    is_first = file.format in (Format.CSV, Format.TSV)
    if is_first and not reading.columns:  # by these a header is found below a title
        reading = replace(reading, wanted_columns=("question", "prompt", "problem", "query"))
    names: dict[str, str] = {}
    for position, record in read_piece(file, reading):
        try:
            if isinstance(record, BadRecord):
                raise record
            check_nesting(record, max_nesting)
        except BadRecord as bad:
            raise UsageError(f"{file.path}, record {position + 1}: {bad.cause}. {bad.remedy}.") from None
        if is_first and isinstance(record, dict) and not reading.columns and _is_an_item(list(record)):
            names = {cell: f"column {number}" for number, cell in enumerate(record, 1)}
            yield position, _FirstRow({name: cell for cell, name in names.items()})
        if record is not None:
            is_first = False
            cells = record if isinstance(record, dict) else {reading.text_column: record}
            yield position + 1, {names.get(name, name): cell for name, cell in cells.items()}


class _FirstRow(dict[str, Any]):
    """Of a table with no header row."""


def _is_an_item(header: list[str]) -> bool:
    """A table with no header row has had its first item taken for one."""
    if any(_NO_COLUMNS_NAME.fullmatch(cell) or len(letters_in(cell)) >= _FEWEST_HASHED for cell in header):
        return True
    return sum(" " in cell for cell in header) > sum(map(is_a_columns_name, header))


def _as_hashed(record: dict[str, Any]) -> list[bytes]:
    """Returns an item as the digest takes it, which is part of the format: its texts' letters, after any labels."""
    texts = list(_joined_texts(record))
    letters = list(map(letters_in, texts))
    is_a_label = [not is_prose(text) and len(text) < 2 * _FEWEST_HASHED for text in texts]
    own = list(filter(None, letters[is_a_label.index(False) if False in is_a_label else 0 :]))
    size = max(map(len, own), default=0) if isinstance(record, _FirstRow) else sum(map(len, own))
    return own if size >= _FEWEST_HASHED else []


def _joined_texts(value: Any) -> Iterator[str]:
    """Yields each string, however it is nested. A list of strings is one text."""
    if isinstance(value, bytes):  # a picture, say, which is no text but is part of the digest
        yield value.decode(errors="replace")
    elif isinstance(value, str):
        yield value
    elif isinstance(value, list) and value and all(isinstance(each, str) for each in value):
        yield " ".join(value)
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _joined_texts(each)

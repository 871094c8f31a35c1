"""Decides at launch whether a job takes images: its flags say so, or its dataset has them, or its first records do."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.chat.records.image_values import image_columns
from beam_jobs.input_images import InputImage
from beam_jobs.plan.image_model import ImageModel, NoImageProcessor, image_model
from beam_jobs.records.formatter import RecordFormatter
from beam_jobs.settings.base_recipe import IMAGE_SETTINGS, NO_IMAGES, BaseRecipe
from beam_jobs.settings.choices import ARCHIVES, Format
from beam_jobs.sources.formats.table import read_piece
from beam_jobs.tasks import TASKS, Tasks
from beam_jobs.tokenizer.huggingface import Fetcher
from shard_format import DataError, UsageError
from shard_format.arithmetic import ceil_div
from shard_format.images.policy import MARK
from shard_format.reasons import OF_AN_IMAGE
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece

_FILES, _RECORDS = 8, 2000
_TRIED = 5  # records of a file, beside those that seem to have images
_OF_RECORDS = (Format.JSON, Format.PARQUET, Format.ARROW, Format.CSV, Format.TSV, Format.TFRECORD, Format.ARRAY_RECORD)
_OF_A_PART = re.compile("image|inline|/9j/|iVBOR")
_BY_DEFAULT = "transformers"


class ImageInputs(NamedTuple):
    recipe: BaseRecipe  # with its policy, if it has images
    model: ImageModel | None = None
    are_inline: bool = False  # whether the input files hold the images themselves


def image_inputs(
    recipe: BaseRecipe,
    files: list[Piece],
    format_record: RecordFormatter | None,
    fetcher: Fetcher,
    existing: Snapshot | None,
) -> ImageInputs:
    """With no flag for images, a model that has no image processor is left to reject each record that has one."""
    if not TASKS[recipe.task].uses_templates or recipe.image_policy == NO_IMAGES:
        return ImageInputs(recipe)
    is_asked_for = recipe.first_given("image_policy", *IMAGE_SETTINGS)
    stored = existing.manifest.recipe.get("image_policy", NO_IMAGES) if existing else None  # 0.2 had no such setting
    if existing and not existing.manifest.layout.images:
        if is_asked_for:
            raise UsageError(f"{existing.root} has only text. For images, choose another --output, and mix the two.")
        return ImageInputs(recipe.model_copy(update={"image_policy": stored}) if stored else recipe)
    with_images = recipe.model_copy(update={"image_policy": recipe.image_policy or stored or _BY_DEFAULT})
    found = list(_early_images(with_images, files, format_record))
    if not (found or is_asked_for or stored or any(file.image_root for file in files)):
        return ImageInputs(recipe)
    try:
        model = image_model(with_images, fetcher)
    except NoImageProcessor:
        if is_asked_for or stored:
            raise
        return ImageInputs(recipe)
    return ImageInputs(with_images, model, any(image and isinstance(image.source, bytes) for image in found))


def starts_with_image_paths(recipe: BaseRecipe, files: list[Piece]) -> bool:
    """A guess from a few records, before any tokenizer is loaded."""
    if not TASKS[recipe.task].uses_templates or recipe.image_policy == NO_IMAGES:
        return False
    found = _early_images(recipe.model_copy(update={"image_policy": _BY_DEFAULT}), files[:1], None, _TRIED)
    return any(image and isinstance(image.source, str) for image in found)


def _early_images(
    recipe: BaseRecipe, files: list[Piece], format_record: RecordFormatter | None, most_records: int = _RECORDS
) -> Iterator[InputImage | None]:
    """Yields the first image of each of a few files, or None for one that cannot be used."""
    tasks, some = Tasks(recipe, None, reads_all=False), files[:: ceil_div(len(files), _FILES) or 1]
    for file in some:
        with suppress(DataError, UsageError):  # which the job reports in its turn
            if file.format in _OF_RECORDS or (file.format in ARCHIVES and file is some[0] and most_records > _TRIED):
                records = islice(read_piece(file, tasks.reading_of(file)), most_records // len(some))
                likely = (
                    each for at, each in records if isinstance(each, dict) and (at < _TRIED or _may_have_one(each))
                )
                yield from islice(_images_of(islice(likely, 2 * _TRIED), tasks, file, format_record), 1)


def _images_of(
    records: Iterator[dict[str, Any]], tasks: Tasks, file: Piece, format_record: RecordFormatter | None
) -> Iterator[InputImage | None]:
    for record in records:
        result: Any = record
        try:
            for result in format_record(record) if format_record else [record]:
                is_telling = isinstance(result, dict) and not _may_mean_something_else(result)
                if is_telling and (sample := tasks.with_settings(file.settings).sample(result)):
                    yield from sample.example.images()
        except BadRecord as bad:
            if bad.reason in OF_AN_IMAGE or image_columns(result):
                yield None
        except Dropped:
            continue


def _may_mean_something_else(record: dict[str, Any]) -> bool:
    """As an agent's run does whose `image` is `ubuntu:24.04`."""
    return image_columns(record, is_sure=True) != image_columns(record) and MARK not in str(record)


def _may_have_one(record: dict[str, Any]) -> bool:
    """A quick test. A chat of plain text has neither a column of images, nor a message with parts or other keys."""
    messages = (
        each for value in record.values() if isinstance(value, list) for each in value if isinstance(each, dict)
    )
    parts = (each for message in messages for each in message.values() if isinstance(each, list))
    return bool(image_columns(record)) or any(map(_OF_A_PART.search, map(str, parts)))

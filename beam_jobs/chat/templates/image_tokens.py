"""Puts each image's tokens in its placeholder's place.

That is done to the text, as a tokenizer may merge the newlines round an image with those beside it. A run of features
is one token until the text has been encoded.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.templates.markers import Markers
from beam_jobs.chat.templates.rendering import no_span
from beam_jobs.input_images import InputImage
from shard_format.arithmetic import Array, bounds_of
from shard_format.images.families.table import family_of
from shard_format.images.policy import ImagePolicy, Size
from shard_format.reasons import Rejection


class PlacedImage(NamedTuple):
    start: int  # in tokens, with its markers
    stop: int
    image: InputImage


class _Spelled(NamedTuple):
    text: str
    runs: list[int]  # the tokens that each run becomes
    markers_before: int  # its first run
    markers: int


class ImageTokens:
    def __init__(self, policy: ImagePolicy, markers: Markers) -> None:
        self.most_in_a_row = policy.most_in_a_row
        self._family = family_of(policy)
        self._markers = markers
        self._feature_id = policy.token_id
        self._run_id = markers.ids[self._family.run_token]
        self._of_size = lru_cache(maxsize=4096)(self._spell)

    def check(self, images: Sequence[InputImage]) -> None:
        try:
            for image in images:
                self._of(image)
        except ValueError as error:
            raise BadRecord(Rejection.IMAGE_REFUSED, str(error), "Crop or pad it, or remove the record") from None

    def spelled(self, text: str, images: Iterator[InputImage]) -> str:
        """Takes as many of the images as the text has placeholders."""
        first, *rest = text.split(self._family.placeholder)
        return first + "".join([self._of(next(images)).text + after for after in rest]) if rest else text

    def expanded(
        self, ids: Array, marker_places: Array, images: Sequence[InputImage]
    ) -> tuple[Array, Array, list[PlacedImage]]:
        """Returns the ids with whole runs, the new place of each old one and of the end, and the images' spans."""
        spelled, (before, after) = list(map(self._of, images)), self._family.round_a_run
        at, runs = np.flatnonzero(ids == self._run_id), [run for each in spelled for run in each.runs]
        if len(at) != len(runs):
            raise no_span("the template writes an image's token where there is no image")
        counts, ids = np.ones(len(ids), np.int64), ids.copy()
        counts[at], ids[at] = runs, self._feature_id
        ids, moved = ids.repeat(counts), bounds_of(counts)
        for offset, token in enumerate(before):
            ids[moved[at] + offset] = token
        for offset, token in enumerate(after, -len(after)):
            ids[moved[at + 1] + offset] = token
        placed, run = [], 0
        for image, own in zip(images, spelled, strict=True):
            first = marker_places.searchsorted(at[run]) - own.markers_before
            start, last = marker_places[first], marker_places[first + own.markers - 1]
            placed.append(PlacedImage(int(moved[start]), int(moved[last + 1]), image))
            run += len(own.runs)
        return ids, moved, placed

    def _of(self, image: InputImage) -> _Spelled:
        return self._of_size(image.checked().size)

    def _spell(self, size: Size) -> _Spelled:
        family, added = self._family, sum(map(len, self._family.round_a_run))
        runs, text = [run + added for run in family.runs(size)], family.spelled(size)
        markers = self._markers.pattern.findall(text)
        return _Spelled(text, runs, markers.index(family.run_token), len(markers))

"""Puts each image's tokens in its placeholder's place.

That is done to the text, as a tokenizer may merge the newlines round an image with those beside it. A run of features
is one token until the text has been encoded.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.templates.markers import Markers
from beam_jobs.chat.templates.rendering import no_span
from beam_jobs.input_images import InputImage
from shard_format.arithmetic import Array, bounds_of, starts_of
from shard_format.images.families.table import family_of
from shard_format.images.policy import ImagePolicy
from shard_format.reasons import Rejection


class PlacedImage(NamedTuple):
    start: int  # in tokens, with its markers
    stop: int
    image: InputImage


class ImageTokens:
    def __init__(self, policy: ImagePolicy, markers: Markers) -> None:
        self.most_in_a_row = policy.most_in_a_row
        self._family = family_of(policy)
        self._markers = markers
        self._feature_id = policy.token_id
        self._run_id = markers.ids[self._family.run_token]

    def check(self, images: Sequence[InputImage]) -> None:
        try:
            for image in images:
                self._family.runs(image.checked().size)
        except ValueError as error:
            raise BadRecord(Rejection.IMAGE_REFUSED, str(error), "Crop or pad it, or remove the record") from None

    def spelled(self, text: str, images: Iterator[InputImage]) -> str:
        """Takes as many of the images as the text has placeholders."""
        first, *rest = text.split(self._family.placeholder)
        return first + "".join([self._family.spelled(next(images).checked().size) + after for after in rest])

    def expanded(
        self, ids: Array, marker_places: Array, images: Sequence[InputImage]
    ) -> tuple[Array, Array, list[PlacedImage]]:
        """Returns the ids with whole runs, the new place of each old one and of the end, and the images' spans."""
        family, (before, after) = self._family, self._family.round_a_run
        runs = [family.runs(image.checked().size) for image in images]
        at = np.flatnonzero(ids == self._run_id)
        if len(at) != sum(map(len, runs)):
            raise no_span("the template writes an image's token where there is no image")
        counts, ids = np.ones(len(ids), np.int64), ids.copy()
        counts[at], ids[at] = [len(before) + run + len(after) for own in runs for run in own], self._feature_id
        ids, moved = ids.repeat(counts), bounds_of(counts)
        for offset, token in enumerate(before):
            ids[moved[at] + offset] = token
        for offset, token in enumerate(after, -len(after)):
            ids[moved[at + 1] + offset] = token
        first_runs = np.searchsorted(marker_places, at[starts_of(np.array(list(map(len, runs)), np.int64))])
        placed = []
        for image, first_run in zip(images, first_runs.tolist(), strict=True):
            own = self._markers.pattern.findall(family.spelled(image.checked().size))
            first = first_run - own.index(family.run_token)
            start, last = marker_places[first], marker_places[first + len(own) - 1]
            placed.append(PlacedImage(int(moved[start]), int(moved[last + 1]), image))
        return ids, moved, placed

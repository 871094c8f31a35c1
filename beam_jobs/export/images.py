"""An export's images: a column that `datasets` decodes, and texts in which each image is its placeholder again."""

import json
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from shard_format.images.families.table import family_of
from shard_format.images.files import read_image
from shard_format.rows.payloads.images import IMAGES, StoredImage
from shard_format.snapshot import Snapshot

_BYTES_IN_A_ROW_GROUP = 64 << 20
_TYPE = pa.list_(pa.struct([("bytes", pa.binary()), ("path", pa.string())]))
_FEATURES = {
    "huggingface": json.dumps({"info": {"features": {IMAGES: {"_type": "List", "feature": {"_type": "Image"}}}}})
}


def with_images(table: Any, images: Sequence[Sequence[StoredImage]], shard_path: str) -> Iterator[Any]:
    """Takes each example's images, and yields the table in parts that memory holds."""
    sizes = np.cumsum([sum(image.bytes for image in own) for own in images], dtype=np.int64)
    starts = [0, *(np.flatnonzero(np.diff(sizes // _BYTES_IN_A_ROW_GROUP)) + 1).tolist()]
    for start, stop in zip(starts, [*starts[1:], len(images)], strict=True):
        read = cache(lambda image: {"bytes": read_image(shard_path, image), "path": None})
        column = pa.array([list(map(read, own)) for own in images[start:stop]], _TYPE)
        yield table.slice(start, stop - start).append_column(IMAGES, column).replace_schema_metadata(_FEATURES)


def text_with_placeholders(ids: list[int], images: Sequence[StoredImage], split: Snapshot) -> str:
    """Returns what a processor takes, together with the images, to give these ids."""
    policy = split.manifest.layout.images
    assert policy is not None
    family, at, short = family_of(policy), 0, []
    before, after = map(len, family.round_a_run)
    for run in (run for image in images for run in family.runs(image.size)):
        if policy.token_id not in ids[at:]:  # it comes later in the chat
            break
        start = ids.index(policy.token_id, at)
        short += [*ids[at : start - before], _marker_ids(split)[family.run_token]]
        at = start + run + after
    rest, texts = split.model.decode(short + ids[at:]), list[str]()
    for image in images:
        text, is_there, after_it = rest.partition(family.spelled(image.size))
        texts, rest = ([*texts, text], after_it) if is_there else (texts, rest)
    return family.placeholder.join([*texts, rest])


@lru_cache(maxsize=2)
def _marker_ids(split: Snapshot) -> dict[str, int]:
    return {text: token_id for token_id, text in split.model.markers().items()}

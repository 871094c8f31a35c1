"""Stored rows, taken apart into their segments for a person to look at."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shard_format.arithmetic import Array
from shard_format.rows.codec import decode_rows
from shard_format.rows.kinds import Role
from shard_format.rows.layout import Layout
from shard_format.rows.payloads.completions import COMPLETIONS
from shard_format.rows.payloads.images import IMAGES, StoredImage
from shard_format.rows.payloads.table import as_columns, decoded_payloads
from shard_format.rows.places import Place, places_in
from shard_format.rows.segments import TOKENS, TRAINED


class StoredSegment(NamedTuple):
    row: int  # among the records that were decoded together
    start: int  # in the row
    tokens: Array
    trained: Array  # of booleans
    completion: Array
    role: Role | None  # None in a packed row
    place: Place
    offset: int
    columns: dict[str, Any]
    images: Sequence[StoredImage]


def segments_of_rows(layout: Layout, records: Sequence[bytes]) -> list[StoredSegment]:
    """Decodes the records together, and returns their segments in order."""
    rows = decode_rows(layout, records)
    count, payloads = len(rows.segments), decoded_payloads(layout, rows.payloads)
    tokens = rows.values[TOKENS].astype(np.int32).ravel()
    trained = rows.values[TRAINED].ravel() > 0 if layout.has_loss_mask else np.ones(len(tokens), bool)
    row_numbers = rows.segment_rows()
    starts = rows.segment_starts()
    flat_starts = row_numbers * layout.capacity + starts
    windows = list(map(slice, flat_starts.tolist(), (flat_starts + rows.segments["length"]).tolist()))

    own_roles = layout.row_kind.roles or (None,)
    roles = list(own_roles) * (count // len(own_roles))
    for role, window in zip(roles, windows, strict=True):
        if role and role.is_prompt:
            trained[window] = False
    fields = zip(
        row_numbers.tolist(),
        starts.tolist(),
        [tokens[window] for window in windows],
        [trained[window] for window in windows],
        payloads.get(COMPLETIONS) or [tokens[:0]] * count,
        roles,
        places_in(rows.segments),
        rows.segments["offset"].tolist(),
        as_columns(layout, payloads, count),
        payloads.get(IMAGES) or [()] * count,
        strict=True,
    )
    return list(map(StoredSegment._make, fields))

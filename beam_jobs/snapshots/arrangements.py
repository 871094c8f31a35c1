"""Which segments are in which rows of a shard.

Packing depends on every record of a block. Once a file's old version is gone, only this can rebuild the shards that it
shared with other files.
"""

import zlib
from collections.abc import Sequence

import numpy as np

from beam_jobs.packing.concat import cut, whole_documents
from beam_jobs.settings.choices import Packing
from shard_format import DataError
from shard_format.arithmetic import Array
from shard_format.rows.codec import decode_chunks, segment_counts
from shard_format.rows.layout import Layout
from shard_format.rows.places import places_in
from shard_format.rows.segments import TOKENS, Chunks

# A chat's examples have one record and offset, so their tokens' checksums tell them apart.
_KEY = [("piece", "<u4"), ("record", "<u8"), ("offset", "<u8"), ("length", "<u4"), ("crc32", "<u4")]


def arrangement_of(layout: Layout, rows: Sequence[bytes]) -> Array:
    keys = _segment_keys(decode_chunks(layout, rows))
    row_numbers = np.repeat(np.arange(len(rows)), segment_counts(rows)).tolist()
    return np.array([(*key, row) for key, row in zip(keys, row_numbers, strict=True)], [*_KEY, ("row", "<u4")])


def arranged(chunks: Chunks, arrangement: Array, rows: int, packing: Packing) -> tuple[Chunks, Array]:
    """Returns what a packer does, but by an arrangement. Raises `DataError` if the chunks lack one of its segments."""
    try:
        if packing is Packing.CONCAT:
            documents = whole_documents(chunks)
            numbers = _numbers(places_in(documents.segments), places_in(arrangement))
            chunks = cut(documents, numbers, *(arrangement[name].astype(np.int64) for name in ("offset", "length")))
        else:
            chunks = chunks.take(_numbers(_segment_keys(chunks), [each[:-1] for each in arrangement.tolist()]))
    except LookupError:
        raise DataError("its sources now give other tokens") from None
    return chunks, np.searchsorted(arrangement["row"], np.arange(rows + 1))


def _numbers(keys: Sequence[object], wanted: Sequence[object]) -> Array:
    numbers = {key: number for number, key in enumerate(keys)}
    return np.array([numbers[key] for key in wanted], np.int64)


def _segment_keys(chunks: Chunks) -> list[tuple[int, ...]]:
    """Returns what an arrangement says of each segment, but for its row."""
    tokens = chunks.values[TOKENS].astype("<u4")
    described = chunks.segments[["piece", "record", "offset", "length"]].tolist()
    starts = chunks.starts.tolist()
    return [(*each, zlib.crc32(tokens[at : at + each[-1]].data)) for each, at in zip(described, starts, strict=True)]

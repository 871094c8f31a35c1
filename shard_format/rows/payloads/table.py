"""The payloads, in the order in which a row stores them."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from shard_format import DatasetError
from shard_format.rows.layout import Layout
from shard_format.rows.payloads.completions import Completions
from shard_format.rows.payloads.corpus_columns import CorpusColumns
from shard_format.rows.payloads.images import Images
from shard_format.rows.payloads.kept_values import KeptValues
from shard_format.rows.payloads.payload import Payload

PAYLOADS: list[type[Payload]] = [
    Completions,
    CorpusColumns,
    Images,
    KeptValues,  # last, as it has no stored size
]


@lru_cache(maxsize=256)
def payloads_of(layout: Layout) -> tuple[Payload, ...]:
    """Returns those that its rows have."""
    for name in set(layout.payloads) - {kind.name for kind in PAYLOADS}:
        raise DatasetError(f"This tokenmill does not know the payload {name!r}. Upgrade tokenmill.")
    return tuple(payload for payload in (kind(layout) for kind in PAYLOADS) if payload.is_stored)


def payload_keys(layout: Layout) -> list[str]:
    """Returns the keys that they add to a batch."""
    return [key for payload in payloads_of(layout) for key in payload.batch_keys]


def decoded_payloads(layout: Layout, parts: Mapping[str, Sequence[bytes]]) -> dict[str, list[Any]]:
    """Returns each segment's value, by the payload's name."""
    return {payload.name: payload.values_of(parts[payload.name]) for payload in payloads_of(layout)}


def as_columns(layout: Layout, values: Mapping[str, list[Any]], count: int) -> list[dict[str, Any]]:
    """Returns all that is shown of each of that many segments' payloads."""
    columns: list[dict[str, Any]] = [{} for _ in range(count)]
    for payload in payloads_of(layout):
        for own, value in zip(columns, values[payload.name], strict=True):
            own.update(payload.as_columns(value))
    return columns

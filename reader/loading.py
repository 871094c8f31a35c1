"""One step's batch for this host: its rows are found, read, decoded and placed."""

import sys
from collections import defaultdict
from typing import Any

import numpy as np

from reader.assembly import Batch, as_one_segment, assemble
from reader.pool import Request, ShardPool
from reader.schedule import Schedule
from reader.settings import Settings
from shard_format.rows import EMPTY_ROW, Layout, decode_rows


def lead_shape(settings: Settings) -> tuple[int, ...]:
    count = settings.microbatches
    return (count, settings.batch_size // count) if count else (settings.batch_size,)


class Batches:
    """A Grain source whose element i is the whole batch of step `first + i`. Row by row, Grain is far slower."""

    def __init__(self, settings: Settings, schedule: Schedule, pool: ShardPool, first: int) -> None:
        self._settings, self._schedule, self._pool, self._first = settings, schedule, pool, first
        self._lead = lead_shape(settings)
        self._own_rows = settings.placement.own_rows(self._lead)
        own = np.arange(settings.batch_size).reshape(self._lead)[..., self._own_rows]
        self._local_shape = own.shape
        self._local_slots = np.full(settings.batch_size, -1)  # for each global slot, its place on this host
        self._local_slots[own.ravel()] = np.arange(own.size)
        self._count = own.size

    def __len__(self) -> int:
        end = self._schedule.end(self._settings.ending)
        return sys.maxsize if end is None else max(0, end - self._first)

    def __getitem__(self, index: int) -> dict[str, Any]:
        requests: list[Request] = []
        slots: list[int] = []
        by_layout: dict[Layout, list[int]] = defaultdict(list)
        for source, global_slots, rows in self._schedule.batch_rows(self._first + index, self._settings.sources):
            local = self._local_slots[global_slots]
            shards, offsets = source.locate(rows[local >= 0])
            requests += [(source, shard, row) for shard, row in zip(shards.tolist(), offsets.tolist(), strict=True)]
            slots += (taken := local[local >= 0].tolist())
            by_layout[source.layout] += taken
        records = [EMPTY_ROW] * self._count
        for slot, record in zip(slots, self._pool.read(requests), strict=True):
            records[slot] = record
        batch = self._assemble(records, by_layout)
        shaped = {key: array.reshape(*self._local_shape, *array.shape[1:]) for key, array in batch.items()}
        return self._settings.placement.deliver(shaped, self._lead, self._own_rows)

    def _assemble(self, records: list[bytes], by_layout: dict[Layout, list[int]]) -> Batch:
        settings = self._settings

        def arrays(layout: Layout, some: list[bytes]) -> Batch:
            rows = decode_rows(layout, some)
            return assemble(as_one_segment(rows) if settings.merge_segments else rows, layout, shift=settings.shift)

        if len(by_layout) <= 1:
            return arrays(next(iter(by_layout), next(iter(settings.sources.values())).layout), records)
        # A mixture of text and chats, which are stored differently. Mixtures never end, so no slot is empty.
        parts = [arrays(layout, [records[slot] for slot in slots]) for layout, slots in by_layout.items()]
        order = np.argsort([slot for slots in by_layout.values() for slot in slots])
        return {key: np.concatenate([part[key] for part in parts])[order] for key in parts[0]}

"""This host's batches: their rows are found, read, decoded and placed."""

import math
import sys
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from reader.batches.assembly import (
    SOURCE_IDS,
    Batch,
    arrays_by_role,
    as_one_segment,
    as_text,
    assemble,
    has_targets,
    left_padded,
    with_payloads,
)
from reader.batches.cutting import cut_rows
from reader.batches.images import SHOWN, PixelMaker, in_fixed_shapes, with_token_arrays
from reader.io.pool import ImageAddress, ShardPool
from reader.ordering.schedule import Schedule
from reader.settings import Settings
from reader.sources import RowAddress
from shard_format.arithmetic import Array
from shard_format.io.native_calls import native_call
from shard_format.rows.codec import EMPTY_ROW, decode_payloads, decode_rows
from shard_format.rows.layout import Layout
from shard_format.rows.payloads.images import IMAGES, Images, StoredImage
from shard_format.rows.segments import Rows


class _Slots:
    """A slot is a row's place in a batch, counted through the microbatches. A local slot is its place on this host."""

    def __init__(self, settings: Settings, batch_size: int) -> None:
        self.lead_shape = settings.lead_shape(batch_size)
        self.own_rows = settings.placement.own_rows(self.lead_shape)
        count = math.prod(self.lead_shape)
        self.own = np.arange(count).reshape(self.lead_shape)[..., self.own_rows]
        self.has_any_row = bool((self.own < batch_size).any())
        self._local = np.full(count, -1)  # by global slot; -1 where another host has it
        self._local[self.own.ravel()] = np.arange(self.own.size)
        self._batch_size = batch_size

    def own_among(self, slots: Array) -> tuple[Array, Array]:
        """Takes slots that count through several steps. Returns which are this host's, and their local slots."""
        steps, in_step = np.divmod(slots, self._batch_size)
        local = self._local[in_step]
        is_ours = local >= 0
        return is_ours, (steps * self.own.size + local)[is_ours]


class _Records:
    """What has been read for each local slot. One with no row has an empty record."""

    def __init__(self, count: int, length: int) -> None:
        self.records = [EMPTY_ROW] * count
        self.starts = np.zeros(count, np.int64)  # in its record
        self.stops = np.full(count, length)
        self.has_fragments = False
        self.source_numbers = np.zeros(count, np.int32)
        self.addresses: dict[int, RowAddress] = {}  # by slot
        self.slots_by_layout: dict[Layout, list[int]] = defaultdict(list)

    def are_cut(self, slots: list[int], length: int) -> bool:
        return bool(self.starts[slots].any() or (self.stops[slots] < length).any())


class Batches:
    """Element i is the batch of step `first_step + i`."""

    def __init__(self, settings: Settings, schedule: Schedule, pool: ShardPool, first_step: int) -> None:
        self._settings = settings
        self._layout = settings.layout
        self._schedule = schedule
        self._pool = pool
        self._first_step = first_step
        self._slots = {size: _Slots(settings, size) for size in settings.batch_sizes.values}

    def __len__(self) -> int:
        end = self._schedule.end(self._settings.ending)
        return sys.maxsize if end is None else max(0, end - self._first_step)

    def __getitem__(self, index: int) -> dict[str, Any]:
        (batch,) = self.several(range(index, index + 1))
        return batch

    def several(self, indices: range) -> list[dict[str, Any]]:
        """Returns these elements, whose arrays may be parts of larger ones."""
        steps = range(self._first_step + indices.start, self._first_step + indices.stop)
        return [batch for in_a_phase in self._schedule.by_phase(steps) for batch in self._load(in_a_phase)]

    def _load(self, steps: range) -> list[dict[str, Any]]:
        slots = self._slots[self._schedule.phase_at(steps.start).batch_size]
        if slots.has_any_row:
            oldest_unfinished = max(self._first_step, steps.start - self._settings.loading_threads)
            self._pool.look_ahead(self._schedule, self._settings.sources, oldest_unfinished)
        read = self._read(steps, slots)
        batch, whole = self._assemble(read), Batch()
        if policy := self._layout.images:
            maker = self._settings.pixel_maker(policy)
            batch[SHOWN] = self._images(read, maker)
            if self._settings.placement.has_fixed_shapes:
                whole = in_fixed_shapes(batch, policy, self._layout.length, maker)
                batch = with_token_arrays(batch, policy, maker.family, self._layout.pad_id) | whole
                del batch[SHOWN]
        by_step = [array.reshape(len(steps), *slots.own.shape, *array.shape[1:]) for array in batch.values()]
        shaped = (dict(zip(batch, arrays, strict=True)) for arrays in zip(*by_step, strict=True))
        return [self._settings.placement.deliver(each, slots.lead_shape, slots.own_rows, whole) for each in shaped]

    def _read(self, steps: range, slots: _Slots) -> _Records:
        read = _Records(len(steps) * slots.own.size, self._layout.length)
        addresses: list[RowAddress] = []
        filled: list[int] = []
        for drawn in self._schedule.batch_rows(steps.start, self._settings.sources, len(steps)):
            source = drawn.source
            is_ours, ours = slots.own_among(drawn.slots)
            shards, offsets = source.locate(drawn.rows[is_ours])
            addresses += [(source, shard, row) for shard, row in zip(shards.tolist(), offsets.tolist(), strict=True)]
            filled += ours.tolist()
            read.slots_by_layout[source.layout] += ours.tolist()
            read.source_numbers[ours] = source.number
            if drawn.tokens is not None:
                read.starts[ours], read.stops[ours] = (each[is_ours] for each in drawn.tokens)
                read.has_fragments = True
        for slot, record in zip(filled, self._records(addresses), strict=True):
            read.records[slot] = record
        if self._layout.images:
            read.addresses = dict(zip(filled, addresses, strict=True))
        return read

    def _images(self, read: _Records, maker: PixelMaker) -> Array:
        """Returns the list of each slot's. One that comes twice in the batch is fetched and processed once."""
        by_slot: list[list[StoredImage]] = [[] for _ in read.records]
        wanted: dict[bytes, ImageAddress] = {}
        for slot, (source, shard, _) in read.addresses.items():
            if source.layout.images:
                parts = decode_payloads(source.layout, [read.records[slot]])[IMAGES]
                by_slot[slot] = [image for own in Images(source.layout).values_of(parts) for image in own]
                wanted |= {image.digest: (source, shard, image) for image in by_slot[slot]}
        contents, sizes = self._pool.read_images(list(wanted.values())), [each.size for *_, each in wanted.values()]
        made = self._pool.pixel_threads.map(native_call()(maker.shown), zip(contents, sizes, strict=True))
        shown = dict(zip(wanted, made, strict=True))
        return np.fromiter(([shown[image.digest] for image in images] for images in by_slot), object, len(by_slot))

    def _records(self, addresses: list[RowAddress]) -> list[bytes]:
        if not self._settings.cut_length:
            return self._pool.read(addresses)
        distinct = list(dict.fromkeys(addresses))
        found = dict(zip(distinct, self._pool.read(distinct), strict=True))
        return [found[address] for address in addresses]

    def _assemble(self, read: _Records) -> Batch:
        every_slot = list(range(len(read.records)))
        by_layout = read.slots_by_layout
        if len(by_layout) <= 1:
            return self._arrays(next(iter(by_layout), self._layout), read, every_slot)
        # A mixture of sources that are stored differently, such as text and chats. Empty slots go with the first.
        next(iter(by_layout.values())).extend(set(every_slot).difference(*by_layout.values()))
        parts = [self._arrays(layout, read, slots) for layout, slots in by_layout.items()]
        order = np.argsort([slot for slots in by_layout.values() for slot in slots])
        return {key: np.concatenate([part[key] for part in parts])[order] for key in parts[0]}

    def _arrays(self, stored: Layout, read: _Records, slots: list[int]) -> Batch:
        records = [read.records[slot] for slot in slots]
        length = self._layout.length
        if stored.length == length and not (read.has_fragments and read.are_cut(slots, length)):
            rows = self._decoded(stored, records)
        else:
            numbers: dict[bytes, int] = {}
            which = np.array([numbers.setdefault(record, len(numbers)) for record in records], np.int64)
            whole = self._decoded(stored, list(numbers))
            rows = cut_rows(whole, which, read.starts[slots], read.stops[slots], length, stored.pad_id)
        settings = self._settings
        if settings.for_sampling:
            batch = left_padded(rows, stored)
        elif has_targets(stored):
            batch = assemble(rows, replace(stored, length=length), shift=settings.shift)
        else:
            batch = arrays_by_role(rows, self._layout, self._layout.role_widths)
        if settings.with_text:
            batch |= as_text(rows, stored, settings.first_source.snapshot_on_disk().model)
        if settings.with_source_ids:
            is_packed = has_targets(stored) and not settings.for_sampling
            batch[SOURCE_IDS] = _source_ids(read.source_numbers[slots], rows.lengths, length if is_packed else 1)
        return batch

    def _decoded(self, layout: Layout, records: list[bytes]) -> Rows:
        rows = with_payloads(decode_rows(layout, records), layout)
        return as_one_segment(rows) if self._settings.merge_segments else rows


def _source_ids(numbers: Array, lengths: Array, width: int) -> Array:
    """Gives each token its row's source, and padding -1. A row of one example may have a width of 1."""
    filled = np.minimum(lengths, width)
    values = np.column_stack([numbers, np.full_like(numbers, -1)])
    return np.repeat(values, np.column_stack([filled, width - filled]).ravel()).reshape(-1, width)

"""One contract for every packer, and the row codec, on seeded random blocks."""

from itertools import combinations, pairwise

import numpy as np
import pytest

from beam_jobs.packing import PACKERS, Budgets, pack
from beam_jobs.settings.choices import Packing
from shard_format.rows.codec import decode_rows, encode_rows
from shard_format.rows.layout import Column, Layout, token_column
from shard_format.rows.segments import NO_TOKEN, SEGMENT, Chunks


def random_chunks(rng, length):
    """Whole documents, in which a token's value is its place in the block."""
    sizes = rng.integers(1, rng.choice([2, length // 3 + 2, length + 1]), rng.integers(1, 80)).clip(max=length)
    segments = np.zeros(len(sizes), SEGMENT)
    segments["length"], segments["next"], segments["record"] = sizes, NO_TOKEN, np.arange(len(sizes))
    return Chunks({"tokens": np.arange(sizes.sum())}, np.cumsum(sizes) - sizes, segments)


def packed(chunks, packing, length, cap=None, others=()):
    budgets = Budgets.of(length, cap, len(chunks.segments))
    for limit, costs in others:
        budgets = budgets.and_also(limit, costs.tolist())
    return pack(chunks, packing, budgets)


def rows_of(chunks, bounds):
    return [chunks.segments[a:b] for a, b in pairwise(bounds)]


def longest_first(segment):
    return -int(segment["length"]), int(segment["record"])


@pytest.mark.parametrize("packing", PACKERS)
def test_every_token_is_placed_once_within_the_limits(packing):
    rng = np.random.default_rng(0)
    for _ in range(200):
        length, cap = int(rng.integers(1, 40)), rng.choice([None, 1, 2, 5])
        given = random_chunks(rng, length)
        chunks, bounds = packed(given, packing, length, cap)
        assert all(0 < row["length"].sum() <= length and len(row) <= (cap or length) for row in rows_of(chunks, bounds))
        placed = [np.arange(a, a + n) for a, n in zip(chunks.starts, chunks.segments["length"], strict=True)]
        assert np.array_equal(np.sort(np.concatenate(placed)), given.values["tokens"])
        assert np.array_equal(chunks.starts, given.starts[chunks.segments["record"]] + chunks.segments["offset"])
        if packing is not Packing.CONCAT:
            assert len(chunks.segments) == len(given.segments)
        elif cap is None:
            assert len(bounds) - 1 == -(-len(given.values["tokens"]) // length)


@pytest.mark.parametrize("packing", [Packing.BEST_FIT, Packing.FIRST_FIT])
def test_rows_are_as_full_as_the_textbook_algorithm_makes_them(packing):
    rng = np.random.default_rng(1)
    for _ in range(100):
        given, fills = random_chunks(rng, 30), []
        sizes = given.segments["length"].tolist()
        for size in sorted(sizes, reverse=True) if packing is Packing.BEST_FIT else sizes:
            fitting = [n for n, fill in enumerate(fills) if fill + size <= 30]
            if not fitting:
                fills.append(size)
            else:
                fills[max(fitting, key=fills.__getitem__) if packing is Packing.BEST_FIT else fitting[0]] += size
        assert sorted(row["length"].sum() for row in rows_of(*packed(given, packing, 30))) == sorted(fills)


@pytest.mark.parametrize("packing", PACKERS)
def test_rows_keep_to_every_budget_and_none_is_opened_while_another_has_room(packing):
    rng = np.random.default_rng(3)
    for _ in range(100):
        given, limits = random_chunks(rng, 30), np.array([30, 5, 3, 1 << 30])
        count = len(given.segments)
        extra = [rng.integers(0, limit + 1, count) * rng.integers(0, 2, count) for limit in limits[2:]]
        rows = rows_of(*packed(given, packing, 30, 5, zip(limits[2:].tolist(), extra, strict=True)))
        costs = [np.column_stack([r["length"], np.ones(len(r)), *(each[r["record"]] for each in extra)]) for r in rows]
        assert all((own.sum(axis=0) <= limits).all() for own in costs)
        assert sum(row["length"].sum() for row in rows) == given.segments["length"].sum()
        if packing is Packing.FIRST_FIT:
            for earlier, later in combinations(costs, 2):
                assert (earlier.sum(axis=0) + later > limits).any(axis=1).all()
        if packing is Packing.BEST_FIT:  # each row was opened by its longest chunk, and the longest came first
            opened = sorted(zip(rows, costs, strict=True), key=lambda each: min(map(longest_first, each[0])))
            for (_, earlier), (_, later) in combinations(opened, 2):
                assert (earlier.sum(axis=0) + later[later[:, 0].argmax()] > limits).any()


@pytest.mark.parametrize("vocab_size", [1 << 16, (1 << 16) + 1, 1 << 31])
def test_rows_come_back_from_their_records(vocab_size):
    rng = np.random.default_rng(2)
    layout = Layout("pretrain", 30, None, vocab_size, 7, (token_column(vocab_size), Column("extra", "<f4", (2,))))
    for _ in range(50):
        chunks, bounds = packed(random_chunks(rng, 30), Packing.FIRST_FIT, 30)
        size = len(chunks.values["tokens"])
        chunks.values.update(tokens=vocab_size - 1 - rng.integers(0, 9, size), extra=rng.random((size, 2), np.float32))
        chunks.segments["offset"], chunks.segments["record"] = 1 << 40, 1 << 33
        rows = decode_rows(layout, list(encode_rows(layout, chunks, bounds, {})))
        assert np.array_equal(rows.segments, chunks.segments)
        places = zip(rows.segment_rows(), rows.segment_starts(), chunks.starts, rows.segments["length"], strict=True)
        for row, at, start, length in places:
            for name, values in chunks.values.items():
                assert np.array_equal(rows.values[name][row, at : at + length], values[start : start + length])
        assert (rows.values["tokens"][np.arange(30) >= rows.lengths[:, None]] == 7).all()

import json
import os
import pickle
import random
import shutil
from contextlib import closing
from pathlib import Path

import grain
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from reader import DatasetError, GrainPipelineBuilder, UsageError
from shard_format.io.shard_readers import LocalShard
from shard_format.snapshot import Snapshot
from tests.fixtures import documents, everything, row_keys, same, summary, take
from tests.servers import Bucket, as_cloud_storage


@pytest.fixture(scope="module")
def mesh():
    return Mesh(np.array(jax.devices()).reshape(2, 2, 2), ("data", "context", "model"))


def rows_from(batches):
    return [key for batch in batches for key in row_keys(batch)]


@pytest.mark.parametrize("window", [None, 1, 3])
def test_each_epoch_is_every_row_once_in_a_new_order(web, window):
    stored = row_keys(everything(web))
    dataset = GrainPipelineBuilder(web).shuffle(1, window=window).repeat(2).batch(7, drop_remainder=False).build()
    read = rows_from(dataset)
    first, second = read[: len(stored)], read[len(stored) :]
    assert isinstance(dataset, grain.IterDataset)
    assert sorted(first) == sorted(second) == sorted(stored)
    assert len({tuple(first), tuple(second), tuple(stored)}) == 3
    assert rows_from(dataset) == read


def test_a_window_keeps_reads_within_that_many_shards(web):
    def shards(window):
        builder = GrainPipelineBuilder(web).shuffle(1, window=window).batch(16)
        steps = range(builder.steps_per_epoch())
        return [{np.searchsorted(bounds, s.row, "right") for s in builder.trace(step)} for step in steps]

    bounds = np.cumsum(np.load(next(Path(web).glob("tables/index*")))["rows"])
    windowed = shards(2)
    assert len(windowed[0]) == 2 < len(shards(None)[0])
    for step in range(1, len(windowed)):  # a shard that is read both before and after a step is in use at it
        assert len(set().union(*windowed[:step]) & set().union(*windowed[step:])) <= 2


def test_host_slices_make_up_the_global_batch_and_all_take_the_same_steps(web):
    builder = GrainPipelineBuilder(web).shuffle(0).batch(96, drop_remainder=False).shift()
    whole, hosts = list(builder.build()), [list(builder.for_host(i, 12).build()) for i in range(12)]
    assert summary(web)["rows"] % 96
    assert {len(batches) for batches in hosts} == {len(whole)} == {builder.steps_per_epoch()}
    for step, batch in enumerate(whole):
        assert same(batch, {key: np.concatenate([host[step][key] for host in hosts]) for key in batch})
    assert GrainPipelineBuilder(web).batch(96).trace(len(whole) - 1) == []
    assert not whole[-1]["targets_segmentation"][summary(web)["rows"] % 96 :].any()


@pytest.mark.parametrize("seed", range(8))
def test_batches_that_are_loaded_together_are_those_that_are_loaded_alone(web, seed):
    rng = random.Random(seed)
    builder = GrainPipelineBuilder(web).shuffle(seed, lanes=rng.choice([None, 2])).repeat(2).shift().with_source_ids()
    builder = builder.split_rows(32) if seed % 4 == 3 else builder
    builder = builder.batch({0: 8, rng.randrange(1, 30): 16, rng.randrange(30, 60): 24}, drop_remainder=seed < 4)
    builder = builder.for_host(1, 2) if seed % 2 else builder
    together, alone = builder, builder.reading(prefetch=0)
    assert together._settings.steps_at_once > 1 == alone._settings.steps_at_once
    first, second = iter(together.build()), iter(alone.build())
    for batch, expected in zip(first, second, strict=True):
        assert same(batch, expected)
        if rng.random() < 0.03:
            assert first.get_state() == second.get_state()
            first.skip(3)
            second.skip(3)
    assert first.step > 20


def test_a_missing_shard_stops_the_reader_at_the_first_step_that_needs_it(web, tmp_path):
    copy = shutil.copytree(web, tmp_path / "copy")
    snapshot = Snapshot.open(copy)
    os.remove(snapshot.shard_path(2))
    batches = iter(GrainPipelineBuilder(copy).batch(2).build())
    take(batches, int(snapshot.index["rows"][:2].sum()) // 2)
    with pytest.raises(DatasetError, match="missing"):
        next(batches)


def test_large_batches_that_two_threads_load_are_the_small_ones_joined(web, monkeypatch):
    monkeypatch.setattr("reader.settings._LARGE_BATCH", 512 * 64)
    builder = GrainPipelineBuilder(web).shuffle(0).repeat(None).shift().reading(max_open_shards=3)
    large, small = builder.batch(512), builder.batch(256)
    threads = [each._settings.loading_threads for each in (large, small, large.for_host(0, 2))]
    assert threads == [2, 1, 1]
    halves = take(iter(small.build()), 8)
    for batch, first, second in zip(take(iter(large.build()), 4), halves[::2], halves[1::2], strict=True):
        assert same(batch, {key: np.concatenate([first[key], second[key]]) for key in batch})


@pytest.mark.parametrize(
    "spec", [None, PartitionSpec("data"), PartitionSpec(("model", "data"), "context"), PartitionSpec(None, "model")]
)
@pytest.mark.parametrize("microbatches", [None, 2])
def test_a_mesh_gets_the_same_global_batch(web, mesh, spec, microbatches):
    expected = next(iter(GrainPipelineBuilder(web).shuffle(0).batch(16).shift().build()))
    builder = GrainPipelineBuilder(web).shuffle(0).batch(16, microbatches=microbatches).shift().to_mesh(mesh, spec)
    batch = next(iter(pickle.loads(pickle.dumps(builder)).build()))
    lead = (2, 8) if microbatches else (16,)
    assert same(batch, {key: array.reshape(*lead, 64) for key, array in expected.items()})
    wanted = PartitionSpec(mesh.axis_names) if spec is None else spec
    assert batch["inputs"].sharding.spec == PartitionSpec(*[None] * (len(lead) - 1), *wanted)


def test_the_state_counts_batches_handed_over_and_restores_on_any_hosts(web):
    builder = GrainPipelineBuilder(web).shuffle(3).repeat(None).batch(8).reading(prefetch=8)
    batches = iter(builder.build())
    take(batches, 5)
    state = json.loads(json.dumps(batches.get_state()))
    assert state == batches.get_state()
    expected, half = next(batches), iter(builder.for_host(1, 2).build())
    half.set_state(state)
    assert same(next(half), {key: array[4:] for key, array in expected.items()})
    assert half.get_state() == batches.get_state()
    assert same(next(iter(builder.start_at(5).build())), expected)


def test_restoring_far_into_a_run_reads_nothing_before_it(web, monkeypatch):
    builder, rows = GrainPipelineBuilder(web).repeat(None).batch(4).reading(prefetch=0), row_keys(everything(web))
    reads, read = [], LocalShard.read
    monkeypatch.setattr(LocalShard, "read", lambda shard, row: reads.append(row) or read(shard, row))
    batches = iter(builder.build())
    batches.set_state(iter(builder.start_at(10**15).build()).get_state())
    assert row_keys(next(batches)) == [rows[(4 * 10**15 + n) % len(rows)] for n in range(4)]
    assert len(reads) == 4


@pytest.mark.parametrize("window", [None, 2])
def test_another_batch_size_neither_skips_nor_repeats_and_the_past_can_be_traced(web, window):
    shuffled = GrainPipelineBuilder(web).shuffle(3, window=window).repeat(2)
    state, seen = None, []
    for size, steps in ((8, 5), (50, 7), (3, 0), (13, None)):
        batches = iter(shuffled.batch(size, drop_remainder=False).build())
        batches.set_state(state or batches.get_state())
        seen += list(batches) if steps is None else take(batches, steps)
        state = batches.get_state()
    assert rows_from(seen) == rows_from(shuffled.batch(1).build())
    for step in (0, 4, 5, 12, len(seen) - 1):
        for s in batches.trace(step):
            assert np.array_equal(seen[step]["inputs"][s.batch_row, s.start : s.start + s.length], s.tokens)


def test_a_state_survives_moving_the_dataset_but_not_another_dataset_or_seed(web, mill, tmp_path):
    batches = iter(GrainPipelineBuilder(web).shuffle(1).batch(4).build())
    next(batches)
    state, moved = batches.get_state(), shutil.copytree(web, tmp_path / "moved")
    again = iter(GrainPipelineBuilder(moved).shuffle(1).batch(4).build())
    again.set_state(state)
    assert same(next(again), next(batches))
    with pytest.raises(UsageError, match="seed 1.*seed 2"):
        iter(GrainPipelineBuilder(web).shuffle(2).batch(4).build()).set_state(state)
    with pytest.raises(UsageError, match="another dataset"):
        iter(GrainPipelineBuilder(mill(documents(30, seed=9))).shuffle(1).batch(4).build()).set_state(state)
    with pytest.raises(UsageError, match="newer version"):
        again.set_state(state | {"order": 2})
    with pytest.raises(UsageError, match="not a state"):
        again.set_state({"next_index": 3})


def test_padding_goes_on_for_ever_with_no_weight(web):
    builder = GrainPipelineBuilder(web).batch(100, drop_remainder=False)
    batches = take(iter(builder.pad_forever().shift().build()), builder.steps_per_epoch() + 3)
    assert rows_from(batches) == row_keys(everything(web))
    batches.append(next(iter(builder.pad_forever().shift().start_at(10**12).build())))
    assert not any(batch["targets_segmentation"].any() for batch in batches[-4:])


def test_merged_segments_predict_across_documents(mill):
    dataset = mill([{"ids": [1, 2]}, {"ids": [3, 4, 5]}], columns="ids", max_target_length=4, packing="concat")
    batch = next(iter(GrainPipelineBuilder(dataset).batch(2).shift().merge_segments().build()))
    assert batch["targets"][0].tolist() == [2, 3, 4, 5]
    assert batch["inputs_position"].tolist() == [[0, 1, 2, 3], [0, 0, 0, 0]]
    assert batch["inputs_segmentation"].tolist() == [[1, 1, 1, 1], [1, 0, 0, 0]]
    assert batch["targets_segmentation"].tolist() == [[1, 1, 1, 1], [0, 0, 0, 0]]


def test_synthetic_rows_have_the_same_layout(web, mesh):
    builder = GrainPipelineBuilder.synthetic(64, vocab_size=100).shuffle(0).repeat(None).batch(8).shift()
    batch = next(iter(builder.to_mesh(mesh).build()))
    assert {k: (a.shape, a.dtype) for k, a in batch.items()} == {
        k: ((8, 64), a.dtype) for k, a in everything(web).items()
    }
    assert np.array_equal(batch["targets"][:, :-1], batch["inputs"][:, 1:])
    assert batch["inputs"].max() == 99


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        (lambda b, mesh: b.build(), r"Call batch\(size\) before build"),
        (lambda b, mesh: b.to_mesh(mesh), r"Call batch\(size\) before to_mesh"),
        (lambda b, mesh: b.batch(8).shuffle(0), r"shuffle\(\) cannot follow batch"),
        (lambda b, mesh: b.batch(8).batch(8), "already called"),
        (lambda b, mesh: b.batch(8).for_host(0, 2).to_mesh(mesh), r"to_mesh\(\) cannot follow for_host"),
        (lambda b, mesh: b.batch(8).for_host(0, 3), "8 rows does not divide among 3 hosts"),
        (lambda b, mesh: b.batch(8).for_host(2, 2), "below the host count"),
        (lambda b, mesh: b.batch(12).to_mesh(mesh), "12 rows does not divide among the 8 devices"),
        (lambda b, mesh: b.batch(8).to_mesh(mesh, PartitionSpec("stage")), "the mesh's axes"),
        (lambda b, mesh: b.batch(8, microbatches=3), "does not divide into 3"),
        (lambda b, mesh: b.batch(0), "whole number from 1"),
        (lambda b, mesh: b.batch(8).pad_forever(), "drop_remainder=False"),
        (lambda b, mesh: b.batch(10**6).build(), "too few for one batch"),
    ],
)
def test_a_wrong_call_fails_at_once(web, mesh, calls, message):
    with pytest.raises(UsageError, match=message):
        calls(GrainPipelineBuilder(web), mesh)


def flip_the_first_row(path):
    content = bytearray(path.read_bytes())
    content[130] ^= 0xFF
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 70000), flip_the_first_row])
def test_a_missing_or_damaged_shard_is_named_and_never_passed_over(web, tmp_path, damage):
    copy = shutil.copytree(web, tmp_path / "copy")
    shard = sorted(copy.glob("shards/*"))[2]
    damage(shard)
    batches = iter(GrainPipelineBuilder(copy).batch(4, drop_remainder=False).build())
    for _ in range(2):
        with pytest.raises(DatasetError, match=shard.name):
            list(batches)


def test_an_unfinished_or_newer_dataset_is_refused(web, tmp_path):
    manifest = shutil.copytree(web, tmp_path / "copy") / "manifest.json"
    stored = json.loads(manifest.read_text())
    manifest.write_text(json.dumps(stored | {"a later key": 1}))
    assert same(everything(manifest.parent), everything(web))
    manifest.write_text(json.dumps(stored | {"format_version": 99}))
    with pytest.raises(DatasetError, match="format version 99"):
        GrainPipelineBuilder(manifest.parent)
    manifest.unlink()
    with pytest.raises(DatasetError, match="copy has no manifest.json: it is unfinished"):
        GrainPipelineBuilder.mix({web: 1, manifest.parent: 1})


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts open files through /proc")
def test_shards_open_lazily_and_few_stay_open(web, tmp_path):
    copy = shutil.copytree(web, tmp_path / "copy")

    def open_shards():
        return sum(str(copy) in os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir())

    batches = iter(GrainPipelineBuilder(copy).shuffle(0).batch(32).reading(max_open_shards=3, prefetch=0).build())
    assert open_shards() == 0
    assert {open_shards() for _ in batches} == {3}


def test_a_state_restores_beside_other_keys_and_with_its_numbers_as_arrays_or_floats(web):
    first, second = (iter(GrainPipelineBuilder(web).shuffle(0).batch(4).build()) for _ in range(2))
    take(first, 2)
    state = first.get_state()
    second.set_state(state | {"step": 2.0, "version": np.array(1), "saved": object()})
    assert second.get_state() == state


@pytest.mark.filterwarnings("ignore::reader.SlowReadWarning")
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_shard_in_the_place_of_one_with_its_rows_and_size_is_noticed(mill, cli, is_remote):
    records = [{"ids": [number, *range(200, 263)]} for number in range(100, 140)]
    dataset = Path(mill(records, columns="ids", block_bytes=3400))
    index = Snapshot.open(dataset).index
    assert index[["rows", "bytes"]][1] == index[["rows", "bytes"]][2]
    everything(dataset)
    shutil.copyfile(*(dataset / index["path"][number].decode() for number in (1, 2)))
    with as_cloud_storage(Bucket()) as bucket:
        path = bucket.upload(dataset, "swapped") if is_remote else dataset
        batches = iter(GrainPipelineBuilder(path).batch(4).reading(cache_bytes=0, attempts=1, prefetch=0).build())
        with pytest.raises(DatasetError, match="another file has taken its place"), closing(batches):
            list(batches)
    assert cli("verify", dataset, "--repair")[0] == 0
    assert everything(dataset)["inputs"][:, 0].tolist() == list(range(100, 140))

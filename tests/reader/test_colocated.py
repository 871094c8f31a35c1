"""`to_mesh(colocated=True)` against plain `to_mesh`. On CPUs, JAX pickles the hosts' half and runs it in this process.

`two_hosts.py` gives that half only some of the devices.
"""

import gc
import pickle
import shutil
import time
from itertools import islice
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from orbax.checkpoint import v1 as ocp

from reader import DatasetError, GrainPipelineBuilder, UsageError
from reader.batches import colocated
from reader.batches.loading import Batches
from reader.maxtext.iterators import EvaluationIterator
from reader.sources import Source
from tests.fixtures import chat, documents, take
from tests.images.conftest import model  # noqa: F401
from tests.photos import image_chats, write_chats, write_photos
from tests.servers import Bucket, as_cloud_storage

# JAX pairs these with other CPU devices, in another order, so each batch really moves.
MESH = Mesh(np.array(jax.devices()[:3:-1]).reshape(2, 2), ("data", "sequence"))
BOTH_AXES = PartitionSpec("data", "sequence")
SHORT = [text + "." for text in documents(40, longest=4)]
PROMPTS = {"task": "prompts", "max_prompt_length": 40, "packing": "none"}


def both(builder, spec=None, mesh=MESH):
    return [iter(builder.to_mesh(mesh, spec, colocated=flag).build()) for flag in (True, False)]


def assert_same(ours, theirs, count=None):
    """Compares that many batches, or all to the end, and returns ours."""
    pairs = list(zip(islice(ours, count), islice(theirs, count), strict=True))
    assert pairs and len(pairs) == (count or len(pairs))
    for batch, expected in pairs:
        assert batch.keys() == expected.keys()
        for key, array in batch.items():
            assert (array.dtype, array.sharding) == (expected[key].dtype, expected[key].sharding)
            assert np.array_equal(array, expected[key])
    return [batch for batch, _ in pairs]


@pytest.fixture
def crossings(monkeypatch):
    """The size of each message that a host has been sent."""
    sizes, bytes_of = [], colocated._bytes_of
    monkeypatch.setattr(colocated, "_bytes_of", lambda array: sizes.append(array.nbytes) or bytes_of(array))
    return sizes


@pytest.mark.parametrize("spec", [None, BOTH_AXES, PartitionSpec()])
def test_text_is_the_same_through_a_ramp_of_microbatches_and_to_the_end(web, spec):
    builder = GrainPipelineBuilder(web).shuffle(0).batch({0: 8, 2: 16, 4: 256}, drop_remainder=False, microbatches=2)
    ours, theirs = both(builder.shift(), spec)
    assert {batch["inputs"].shape for batch in assert_same(ours, theirs)} == {(2, 4, 64), (2, 8, 64), (2, 128, 64)}
    assert next(ours, "the end") == "the end"


def test_a_mixture_of_chats_and_text_is_the_same_on_the_trainers_explicit_mesh(mill, web):
    chats = mill([chat(text, "flour") for text in SHORT], task="sft")
    mesh = jax.make_mesh((4, 2), ("data", "sequence"))
    with jax.set_mesh(mesh):
        builder = GrainPipelineBuilder.mix({web: 1, chats: 1}).shuffle(0).batch(4).fill_to(8).shift().with_source_ids()
        assert_same(*both(builder, BOTH_AXES, mesh), 3)


def test_pairs_and_their_kept_values_are_the_same(mill):
    pairs = [
        {"prompt": text, "chosen": " flour", "rejected": " water", "reward": n / 4} for n, text in enumerate(SHORT)
    ]
    builder = GrainPipelineBuilder(mill(pairs, task="dpo", keep_columns="reward")).batch(16, drop_remainder=False)
    assert np.asarray(assert_same(*both(builder, BOTH_AXES))[0]["reward"])[:3].tolist() == [[0], [0.25], [0.5]]


def test_images_are_the_same(mill, model, tmp_path):  # noqa: F811
    source = write_chats(tmp_path / "a.jsonl", image_chats(write_photos(tmp_path, 4), 16))
    dataset = mill(source, tokenizer=model, task="sft", max_target_length=256)
    batches = assert_same(*both(GrainPipelineBuilder(dataset).batch(4, drop_remainder=False).shift(), BOTH_AXES))
    assert np.asarray(batches[0]["pixel_values"]).any()


def test_prompts_cross_as_ids_and_are_refused_as_strings(mill):
    builder = GrainPipelineBuilder(mill([{"question": text} for text in SHORT], **PROMPTS)).batch(8)
    assert_same(*both(builder.for_sampling()))
    with pytest.raises(UsageError, match="Strings cannot cross"):
        builder.to_mesh(MESH, colocated=True).for_sampling(with_text=True).build()


def test_a_changed_schedule_crosses_once_and_otherwise_only_the_step(nightly, crossings):
    ours, theirs = both(GrainPipelineBuilder(nightly(1)).shuffle(0).repeat(None).batch(4).shift())
    start = ours.get_state()
    nightly(2)
    for change in (
        lambda batches: None,
        lambda batches: batches.skip(5),
        lambda batches: batches.move_to_snapshot(),
        lambda batches: batches.set_state(start),
    ):
        crossings.clear()
        change(ours), change(theirs)
        assert_same(ours, theirs, 30)
        assert crossings[0] > 8 and crossings[1:] == [8] * 30
        assert ours.get_state() == theirs.get_state()
    assert [(each.file, each.record) for each in ours.trace()] == [(each.file, each.record) for each in theirs.trace()]


def test_each_evaluation_starts_again_with_only_the_step(web, crossings):
    builder = GrainPipelineBuilder(web).batch(256, drop_remainder=False)
    evaluation = EvaluationIterator(builder.to_mesh(MESH, colocated=True).build(), None)
    for _ in range(2):
        assert_same(evaluation, builder.to_mesh(MESH).build())
    assert set(crossings[1:]) == {8}


def test_a_run_resumes_through_orbax_on_other_devices_and_far_on(web, tmp_path):
    builder = GrainPipelineBuilder(web).shuffle(0).repeat(None).batch(8).shift()
    saved = iter(builder.start_at(2**33).to_mesh(MESH, colocated=True).build())
    take(saved, 3)
    ocp.save_checkpointables(tmp_path / "saved", {"reader": saved})
    mesh = jax.make_mesh((8,), ("data",))
    resumed = iter(pickle.loads(pickle.dumps(builder.to_mesh(mesh, colocated=True))).build())
    ocp.load_checkpointables(tmp_path / "saved", {"reader": resumed})
    assert isinstance(resumed._prefetcher, colocated.ColocatedPrefetchers)
    assert_same(resumed, builder.start_at(2**33 + 3).to_mesh(mesh).build(), 2)


def test_the_hosts_read_ahead_and_load_no_step_twice_and_the_controller_opens_no_shard(web, monkeypatch):
    loaded, load, opened, open_shard = [], Batches.several, [], Source.open_shard
    monkeypatch.setattr(Batches, "several", lambda self, indices: loaded.extend(indices) or load(self, indices))
    monkeypatch.setattr("reader.settings._MOST_ROWS_AT_ONCE", 16)
    monkeypatch.setattr(Source, "open_shard", lambda self, shard: opened.append(self) or open_shard(self, shard))
    batches = iter(GrainPipelineBuilder(web).batch(8).to_mesh(MESH, colocated=True).build())
    batches.start_prefetch()
    take(batches, 5)
    give_up = time.monotonic() + 60
    while len(loaded) < 9 and time.monotonic() < give_up:
        time.sleep(0.01)
    assert sorted(loaded) == list(range(9))
    assert opened and batches._settings.first_source not in opened


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_the_hosts_keep_their_cache_across_a_jump_and_let_go_of_it_at_the_end(web, cache_folder, how):
    with as_cloud_storage(Bucket()) as bucket:
        builder = GrainPipelineBuilder(bucket.upload(web, "web")).shuffle(0).repeat(None).batch(64)
        batches = iter(builder.to_mesh(MESH, colocated=True).build())
        take(batches, 3)
        (reader,) = cache_folder.glob("*/readers/*")
        batches.skip(100)
        take(batches, 3)
        assert list(cache_folder.glob("*/readers/*")) == [reader]
        downloads = bucket.reads(".array_record")
        assert len(downloads) == len(set(downloads)) > 1
        if how == "closed":
            batches.close()
        else:
            del batches
            gc.collect()
        assert not reader.exists()


def test_a_hosts_error_reaches_the_caller_and_the_step_is_tried_again(web, tmp_path, monkeypatch):
    dataset = Path(shutil.copytree(web, tmp_path / "web"))
    ours = iter(GrainPipelineBuilder(dataset).batch(8).reading(prefetch=0).to_mesh(MESH, colocated=True).build())
    theirs = iter(GrainPipelineBuilder(web).batch(8).reading(prefetch=0).to_mesh(MESH).build())
    (dataset / "shards").rename(dataset / "away")
    with pytest.raises(DatasetError, match=r"^On host 0: .*array_record is missing"):
        next(ours)
    (dataset / "away").rename(dataset / "shards")
    assert_same(ours, theirs, 2)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"(?s)On host 0: ZeroDiv.*Traceback"):
        patch.setattr(Batches, "several", lambda *_: 1 / 0)
        next(ours)
    assert_same(ours, theirs, 2)


def test_a_host_with_other_code_is_refused(web, monkeypatch):
    checksums = iter([1, 2])  # the controller's, and then the host's
    monkeypatch.setattr(colocated, "_checksum_of_the_code", lambda: next(checksums))
    with pytest.raises(UsageError, match="code is not the same as on the controller"):
        next(both(GrainPipelineBuilder(web).batch(8))[0])


def test_reading_goes_on_after_jax_has_cleared_its_caches(web):
    ours, theirs = both(GrainPipelineBuilder(web).batch(8))
    assert_same(ours, theirs, 2)
    jax.clear_caches()
    assert_same(ours, theirs, 2)
    jax.clear_caches()
    ours.close()

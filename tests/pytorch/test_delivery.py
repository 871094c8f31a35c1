"""Which batches a rank gets: under any workers, and after resuming."""

import json
import subprocess
import sys
from importlib.util import find_spec
from itertools import islice

import numpy as np
import pytest

from reader import GrainPipelineBuilder, UsageError
from tests.pytorch.conftest import on_two_processes

torch = pytest.importorskip("torch", reason="`make test-torch` installs PyTorch")
DataLoader = torch.utils.data.DataLoader
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")


@pytest.fixture
def builder(made):
    return GrainPipelineBuilder(made / "pretrain").shuffle(3).repeat(2).batch(8).shift()


@pytest.fixture
def mesh(made):
    return np.load(made / "mesh.npz")


def ids(batches, key="input_ids"):
    return np.stack([batch[key].numpy() for batch in batches])


def test_the_reader_alone_is_installed(made):
    assert [name for name in ("jax", "grain", "apache_beam") if find_spec(name)] == []


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_the_ranks_together_have_the_batches_of_the_mesh(builder, mesh, world_size):
    ranks = [list(builder.to_torch(rank, world_size).build()) for rank in range(world_size)]
    labels = np.where(mesh["targets_segmentation"] > 0, mesh["targets"], -100)
    wanted = {"input_ids": mesh["inputs"], "position_ids": mesh["inputs_position"], "margin": mesh["margin"]}
    for key, values in (wanted | {"shift_labels": labels}).items():
        assert np.array_equal(np.concatenate([ids(own, key) for own in ranks], axis=1), values)
    assert len(builder.to_torch(0, world_size).build()) == len(labels)


@pytest.mark.parametrize(("workers", "context"), [(0, None), (1, None), (2, None), (3, None), (5, None), (2, "spawn")])
def test_any_workers_give_each_batch_once_and_in_order(builder, mesh, workers, context):
    loader = DataLoader(builder.to_torch(1, 2).build(), None, num_workers=workers, multiprocessing_context=context)
    assert np.array_equal(ids(loader), mesh["inputs"][:, 4:])


@pytest.mark.parametrize(("before", "after"), [(0, 3), (3, 0), (2, 2)])
def test_a_state_resumes_on_another_world_size_with_other_workers(builder, mesh, before, after):
    loader = builder.to_torch(0, 2).build().loader(num_workers=before)
    assert np.array_equal(ids(islice(loader, 5)), mesh["inputs"][:5, :4])
    state = json.loads(json.dumps(loader.state_dict()))
    assert state == builder.to_torch().build().state_dict(step=5)
    resumed = builder.to_torch(3, 4).build().loader(num_workers=after)
    resumed.load_state_dict(state)
    assert np.array_equal(ids(resumed), mesh["inputs"][5:, 6:])


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_a_pass_follows_a_skip_and_a_restore(builder, mesh, options):
    dataset = builder.to_torch().build()
    batches = iter(dataset.loader(**options))
    given = list(islice(batches, 3))
    state = dataset.state_dict()
    dataset.skip(2)
    given += islice(batches, 2)
    assert dataset.trace()[0].tokens.tolist() == given[-1]["input_ids"][0, : dataset.trace()[0].length].tolist()
    dataset.load_state_dict(state)
    given += islice(batches, 2)
    assert np.array_equal(ids(given), mesh["inputs"][[0, 1, 2, 5, 6, 3, 4]])


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_the_pass_after_a_resumed_one_is_whole(builder, mesh, options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    for loader_of in (lambda data: data.loader(**options), lambda data: StatefulDataLoader(data, None, **options)):
        first, resumed = (loader_of(builder.to_torch().build()) for _ in range(2))
        list(islice(first, 5))
        resumed.load_state_dict(first.state_dict())
        assert np.array_equal(ids(resumed), mesh["inputs"][5:])
        assert len(resumed) == len(mesh["inputs"])
        assert np.array_equal(ids(resumed), mesh["inputs"])


def test_a_plain_loaders_workers_refuse_to_cut_a_second_pass(builder, mesh):
    dataset = builder.to_torch().build()
    dataset.load_state_dict(dataset.state_dict(step=5))
    loader = DataLoader(dataset, None, num_workers=2)
    assert np.array_equal(ids(loader), mesh["inputs"][5:])
    with pytest.raises(UsageError, match="before step 5"):
        next(iter(loader))


def test_prompts_are_not_given_as_if_they_had_labels(made):
    with pytest.raises(UsageError, match="for_sampling"):
        GrainPipelineBuilder(made / "prompts").batch(2).to_torch().build()


def test_two_passes_do_not_disturb_each_other(builder, mesh):
    dataset = builder.to_torch().build()
    first, second = zip(*zip(dataset, dataset, strict=True), strict=True)
    assert np.array_equal(ids(first), mesh["inputs"]) and np.array_equal(ids(second), mesh["inputs"])


def test_a_plain_loaders_workers_never_leave_a_stale_place(builder):
    dataset = builder.to_torch().build()
    loader = DataLoader(dataset, None, num_workers=2, persistent_workers=True)
    next(iter(loader))
    for call in (dataset.state_dict, dataset.trace, lambda: dataset.skip(1)):
        with pytest.raises(UsageError, match="does not know its step"):
            call()
    dataset.load_state_dict(dataset.state_dict(step=1))
    with pytest.raises(UsageError, match="moved since its DataLoader's workers started"):
        next(iter(loader))


@pytest.mark.parametrize("workers", [0, 3])
def test_torchdatas_loader_resumes(builder, made, mesh, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def restored(builder):
        loader = StatefulDataLoader(builder.to_torch(1, 2).build(), None, num_workers=workers)
        loader.load_state_dict(state)
        return loader

    first = StatefulDataLoader(builder.to_torch().build(), None, num_workers=workers)
    list(islice(first, 4))
    state = first.state_dict()
    assert np.array_equal(ids(restored(builder)), mesh["inputs"][4:, 4:])
    if workers:
        with pytest.raises(UsageError, match="with the same settings"):
            next(iter(restored(GrainPipelineBuilder(made / "pretrain").shuffle(3).repeat(2).batch(4))))


def test_microbatches_come_as_a_list(made, mesh):
    builder = GrainPipelineBuilder(made / "pretrain").shuffle(3).batch(8, microbatches=2)
    parts = next(iter(builder.to_torch(1, 2).build()))
    assert np.array_equal(ids(parts), mesh["inputs"][0].reshape(2, 4, -1)[:, 2:])


def test_ranks_that_differ_are_told_over_gloo(made, tmp_path):
    script = f"""
import sys, torch
from reader import GrainPipelineBuilder
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", "file://{tmp_path}/rendezvous", rank=rank, world_size=2)
for seed in (0, rank):
    GrainPipelineBuilder("{made}/sft").shuffle(seed).batch(2).to_torch(rank, 2).build().check_ranks()
    print("agreed")
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", script, str(rank)], **pipes) for rank in range(2)]
    for output, errors in [rank.communicate(timeout=300) for rank in ranks]:
        assert output.count("agreed") == 1
        assert "The ranks' readers differ in shuffle seed." in errors


def test_under_torchrun_each_rank_takes_its_own_slice_with_no_word(made, mesh):
    script = f"""
import torch
from reader import GrainPipelineBuilder
builder = GrainPipelineBuilder("{made}/pretrain").shuffle(3).repeat(2).batch(8).shift()
dataset = builder.to_torch().build()
print(next(iter(dataset))["input_ids"].tolist())
torch.distributed.init_process_group("gloo")
import os; del os.environ["RANK"]
for context in ("fork", "spawn"):
    options = {{"num_workers": 1, "multiprocessing_context": context}}
    loader = torch.utils.data.DataLoader(builder.to_torch().build(), None, **options)
    print(next(iter(loader))["input_ids"].tolist())
dataset.check_ranks()
builder.to_torch(0, 2).build().check_ranks()
"""
    for rank, (_, output, errors) in enumerate(on_two_processes("-c", script)):
        assert output.splitlines() == [str(mesh["inputs"][0, 4 * rank : 4 * rank + 4].tolist())] * 3
        assert "No process reads the slice of rank 1." in errors


def outcome(script):
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout, done.stderr


def test_an_exit_waits_for_the_batches_that_are_loading(made):
    """Else the process aborts, though only if a thread is in native code just then."""
    script = f"""
import atexit, sys, traceback

@atexit.register  # before the reader's own, so that it runs later
def print_whether_loading():
    from reader.batches import loading
    frames = [frame for top in sys._current_frames().values() for frame in traceback.extract_stack(top)]
    print(any(frame.filename == loading.__file__ for frame in frames))

from reader import GrainPipelineBuilder
batches = iter(GrainPipelineBuilder("{made}/sft").shuffle(0).repeat(None).batch(20_000).shift().to_torch().build())
next(batches)
"""
    assert outcome(script) == (0, "False\n", "")


def test_a_pass_over_a_bucket_that_outlives_our_modules_ends_quietly(made, tmp_path):
    script = f"""
import fsspec, os, sys
from reader import GrainPipelineBuilder
fsspec.filesystem("memory").put("{made}/sft", "/sft", recursive=True)
builder = GrainPipelineBuilder("memory://sft").batch(2).reading(cache_dir="{tmp_path}")
os.batches = iter(builder.to_torch().build())
next(os.batches)
sys.held = dict(sys.modules)  # Python empties the modules that are still held, the last imported first
"""
    assert outcome(script) == (0, "", "")

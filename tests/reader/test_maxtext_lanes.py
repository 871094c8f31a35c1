"""The lanes that MaxText's adapter chooses for a new run, and keeps for a restored one."""

from types import SimpleNamespace

import numpy as np
import pytest

from reader import GrainPipelineBuilder, UsageError, maxtext_adapter
from reader.io.remote import working_sets
from reader.maxtext import resuming
from reader.maxtext.datasets import Datasets
from tests.fixtures import documents, same, take
from tests.reader.test_maxtext_adapter import iterators
from tests.servers import Bucket, as_cloud_storage


@pytest.fixture(scope="module")
def local(mill):
    return mill(documents(150), block_bytes=1500)


@pytest.fixture
def remote(local, monkeypatch):
    """A usual window is made so small that the dataset is too large for a full shuffle."""
    monkeypatch.setattr(working_sets, "_USUAL_WINDOW", 12)
    with as_cloud_storage(Bucket()) as bucket:
        yield bucket.upload(local, "large")


def shuffle_of(training):
    return training.local_iterator.get_state()["shuffle"]


def test_a_new_run_gets_lanes_and_a_restored_one_keeps_its_order(remote, local, tmp_path, capsys):
    new = iterators(remote)[0]
    assert "shuffled with --window 4 --lanes 3." in capsys.readouterr().out
    assert shuffle_of(new) == {"seed": 0, "window": 4, "lanes": 3}
    expected = GrainPipelineBuilder(local).shuffle(0, window=4, lanes=3).batch(8).shift()
    assert all(map(same, take(new, 2), expected.build()))
    for earlier, restored in ((new, iterators(local)[0]), (iterators(local, window=5)[0], iterators(remote)[0])):
        restored.local_iterator.set_state(earlier.local_iterator.get_state())
        assert same(next(restored), next(earlier))
        earlier.close(), restored.close()
    with pytest.raises(UsageError, match="is missing.*--window N` and any `--lanes N"):
        resuming.go_to_step(iterators(remote)[0], 3, str(tmp_path))


def test_the_flags_and_a_run_file_choose_other_lanes(remote, tmp_path, monkeypatch):
    run = tmp_path / "run.yaml"
    run.write_text(f"{{seed: 0, window: 6, lanes: 5, sources: {{a: {{path: {remote}}}}}}}")
    assert shuffle_of(iterators(str(run), eval_interval=0)[0]) == {"seed": 0, "window": 6, "lanes": 5}
    assert shuffle_of(iterators(remote, window=5)[0]) == {"seed": 0, "window": 5}
    assert shuffle_of(iterators(remote, lanes=8)[0]) == {"seed": 0, "window": 8, "lanes": 8}
    installed = {}
    monkeypatch.setattr(maxtext_adapter, "install", lambda **options: installed.update(options))
    monkeypatch.setattr(maxtext_adapter.runpy, "run_module", lambda *_, **__: None)
    monkeypatch.setattr("sys.argv", ["adapter"])
    maxtext_adapter.main(["--window", "4", "--lanes", "7", "base.yml"])
    assert (installed["window"], installed["lanes"]) == (4, 7)


@pytest.mark.parametrize(
    ("hosts_of_devices", "used", "slices"),
    [
        ([[0, 0, 1, 1, 2, 2, 3, 3]], 8, 4),
        ([[0, 0, 1, 1, 2, 2, 3, 3]], 4, 2),  # the others have only filling
        ([[0, 1, 2, 3, 0, 1, 2, 3]], 8, 8),
        ([[0, 0, 1, 1], [2, 2, 3, 3]], 8, 2),  # a model axis spans two hosts
    ],
)
def test_there_are_two_lanes_for_each_run_of_rows_that_a_host_holds(remote, hosts_of_devices, used, slices):
    devices = np.array([[SimpleNamespace(process_index=host) for host in line] for line in hosts_of_devices])
    mesh = SimpleNamespace(devices=devices, axis_names=("tensor", "data"), shape={})
    sizes = {"global_batch_size_to_train_on": used, "global_batch_size_to_load": 8}
    config = SimpleNamespace(max_target_length=64, vocab_size=512, data_sharding=[["data", "fsdp"]], **sizes)
    assert Datasets(remote, config, mesh).shuffle_for("auto", None) == (4, 2 * slices)


@pytest.mark.parametrize(("window", "lanes"), [(12, 32), (2, 8), (1, 4)])
def test_under_a_single_controller_the_devices_tell_the_hosts_and_small_caches_still_get_lanes(
    remote, monkeypatch, window, lanes
):
    monkeypatch.setattr(working_sets, "_USUAL_WINDOW", window)
    devices = np.array([SimpleNamespace(process_index=0, id=number) for number in range(64)])
    sizes = {"global_batch_size_to_train_on": 64, "global_batch_size_to_load": 64, "colocated_python_data_input": True}
    config = SimpleNamespace(max_target_length=64, vocab_size=512, data_sharding=["data"], **sizes)
    mesh = SimpleNamespace(devices=devices, axis_names=("data",), shape={})
    assert Datasets(remote, config, mesh).shuffle_for("auto", None) == (4, lanes)

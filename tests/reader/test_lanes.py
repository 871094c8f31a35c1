"""Lanes: every token once an epoch whatever happens to the run, and each host downloads about its share."""

import json
import pickle
import random
import re
import uuid
from collections import Counter
from functools import cache
from unittest import mock

import jax
import numpy as np
import pytest

from beam_jobs.snapshots.removal.remove import remove
from reader import GrainPipelineBuilder, SlowReadWarning, UsageError
from reader.batches.placement import HostSlice
from reader.io.remote.cache import SMALLEST_CHARGE
from reader.ordering.finding import steps_of
from reader.ordering.lanes import run as laned
from reader.ordering.lanes.strands import LanedStretch
from reader.ordering.schedule import Schedule
from reader.progress import Progress
from reader.tracing import trace_state
from shard_format.io.stored_json import digest
from shard_format.snapshot import Snapshot
from tests.fixtures import documents, everything, row_keys, same, take, trained_pairs, write_jsonl
from tests.reader.simulation import simulate, with_only_an_index
from tests.reader.test_control import all_pairs, assert_traced, resumed, rows
from tests.servers import Bucket, as_cloud_storage

pytestmark = pytest.mark.filterwarnings("error::reader.SlowReadWarning")
LENGTH = 64


@pytest.fixture(scope="module")
def indexed(web, tmp_path_factory):
    """Makes a dataset with shards of uneven sizes. Its id is its name, so its place in a mixture is fixed."""

    @cache
    def make(name, shards, mean_rows):
        sizes = np.random.RandomState(shards).randint(1, 2 * mean_rows, shards)
        return with_only_an_index(web, tmp_path_factory.mktemp("indexed") / name, sizes)

    return make


def drawn(run, step=None):
    """Each fragment of a step's batch as its slot, source, row, start and stop."""
    found = []
    for source, slots, numbers, tokens in run._schedule.batch_rows(
        run.step if step is None else step, run._settings.sources
    ):
        starts, stops = tokens or (np.zeros_like(slots), np.full_like(slots, LENGTH))
        found += zip(slots.tolist(), [source.id] * len(slots), *(each.tolist() for each in (numbers, starts, stops)))  # noqa: B905
    return sorted(found)


@pytest.mark.parametrize("seed", range(24))
def test_any_changes_to_a_run_read_each_token_once_an_epoch_and_find_knows_when(indexed, seed):
    rng = random.Random(seed)
    paths = rng.sample([indexed("a", 12, 9), indexed("b", 3, 30), indexed("c", 1, 3)], rng.randint(1, 3))
    order, epochs = {"window": rng.choice([1, 5]), "lanes": rng.choice([1, 3, 8])}, rng.randint(1, 3)
    run, batches, skipped, length = None, [], [], LENGTH
    while run is None or not run._is_at_the_end():
        length = rng.choice([length, length, 16, 24, LENGTH]) if seed % 2 else length
        size, microbatches = rng.choice([(1, None), (7, None), (12, 3), (12, 2), (40, None)])
        mixture = GrainPipelineBuilder.mix({path: rng.choice([1, 1, 9]) for path in paths}).split_rows(length)
        builder = mixture.shuffle(seed, **order).repeat(epochs).batch(size, False, microbatches=microbatches)
        state, run = run and json.loads(json.dumps(run.get_state())), Progress(builder._settings)
        run.set_state(state or run.get_state())
        for _ in range(rng.choice([0, 1, 2, 9])):
            if rng.random() < 0.2:
                passed_over, following = drawn(run), drawn(run, run.step + 1)
                run.skip(1)
                assert drawn(run) == following
                skipped.append((run.step, passed_over))
            if batch := drawn(run):
                assert len({slot for slot, *_ in batch}) == len(batch)
                assert len(batch) == size or not drawn(run, run.step + 1)
                batches.append((run.step, batch))
                run._step += 1

    sources = run._settings.sources
    times_read = {key: np.zeros((source.rows, LENGTH), int) for key, source in sources.items()}
    for _, batch in sorted(skipped + batches, key=lambda entry: entry[0]):
        for _, key, row, start, stop in batch:
            times_read[key][row, start:stop] += 1
        assert all(np.ptp(times) <= 1 for times in times_read.values())  # no epoch begins before the last has ended
    assert all((times == epochs).all() for times in times_read.values())
    assert all(drawn(run, step) == batch for step, batch in batches)  # no change has reached back
    for key, source in sources.items():
        row, start = rng.randrange(source.rows), rng.randrange(LENGTH - 9)
        expected = [
            step
            for step, batch in batches
            if any(each[1:3] == (key, row) and each[3] < start + 9 and start < each[4] for each in batch)
        ]
        assert steps_of(run._schedule, run.step, source, row, range(start, start + 9)) == expected


@pytest.mark.parametrize(("size", "lanes"), [(32, 8), (8, 8), (250, 16), (1024, 256)])
def test_each_batch_has_the_mixtures_shares_and_a_cap_is_exact(indexed, size, lanes):
    weights = {indexed(name, 40, 9000): weight for name, weight in zip("abcd", (0.5, 0.25, 0.24, 0.01), strict=True)}
    last = list(weights)[-1]
    builder = GrainPipelineBuilder.mix(weights, max_tokens={last: size * LENGTH}).shuffle(0, window=4, lanes=lanes)
    run = Progress(builder.batch(size)._settings)
    by_step = [Counter(key for _, key, *_ in drawn(run, step)) for step in range(130)]
    counts, shares = np.array([[each[key] for key in "abcd"] for each in by_step]), np.array(list(weights.values()))
    errors = counts[:80] - size * shares
    assert errors.var(axis=0).sum() <= (size * shares * (1 - shares)).sum()  # which chance would give
    assert np.abs(errors.sum(axis=0)).max() <= 2 * np.sqrt(lanes)
    assert counts[:, 3].sum() == size
    assert (counts.sum(axis=1) == size).all()


def test_a_far_step_and_a_tiny_weight_are_arithmetic_and_the_state_is_small(indexed):
    weights = {indexed("a", 3000, 10**7): 1e-9, indexed("b", 3000, 10**7): 1}
    run = Progress(GrainPipelineBuilder.mix(weights).shuffle(0, lanes=256).batch(1000)._settings)
    run.skip(10**12)
    assert len(set(drawn(run))) == 1000
    assert len(json.dumps(run.get_state())) < 1500
    rare = run._settings.sources["a"]
    assert next(run._schedule.coming(range(16), {"a": rare}, {1000: np.arange(1024)}))


def test_golden_values(indexed):
    """Checkpoints depend on these: never change them."""
    a, b, c = indexed("a", 12, 9), indexed("b", 3, 30), indexed("c", 1, 3)
    mixture = GrainPipelineBuilder.mix({a: 5, b: 2, c: 1}, stages={9: {a: 1, b: 1}}, max_epochs={c: 2})
    batched = mixture.shuffle(7, window=4, lanes=3).batch({0: 10, 5: 14}, microbatches=2)
    first, second = Progress(batched.split_rows(24).start_at(12)._settings), Progress(batched._settings)
    first.skip(3)
    second.set_state(first.get_state())
    assert digest([drawn(second, step) for step in range(40)]) == "9e39ca229abfae89"


def restored(builder, run):
    other = Progress(builder._settings)
    other.set_state(run.get_state())
    return other


def test_sources_that_run_out_are_played_again_together_on_a_restore_and_not_at_all_in_a_run(indexed, monkeypatch):
    paths = [indexed(f"capped-{n}", 2 + n, 6) for n in range(16)]
    mixture = GrainPipelineBuilder.mix(dict.fromkeys(paths, 1), max_epochs=dict.fromkeys(paths, 1))
    builder = mixture.shuffle(0, window=4, lanes=2).batch(32)
    spies = {}
    for owner, name in ((laned._Replay, "play"), (LanedStretch, "drawn_until")):
        spies[name] = mock.create_autospec(getattr(owner, name), side_effect=getattr(owner, name))
        monkeypatch.setattr(owner, name, spies[name])
    run = Progress(builder._settings)
    batches = [drawn(run, step) for step in range(run._schedule.end(run._settings.ending))]
    legs = sum(range(len(paths)))
    assert legs / 2 < spies["play"].call_count <= 2 * legs
    spies["drawn_until"].reset_mock()
    late = len(batches) * 9 // 10
    assert drawn(restored(builder, run), late) == batches[late]
    assert 0 < spies["drawn_until"].call_count < 2 * len(paths)
    assert all(drawn(restored(builder, run), step) == batches[step] for step in range(0, len(batches), 3))
    assert len(pickle.dumps(run._schedule)) == len(pickle.dumps(Schedule(run._schedule.order, run._schedule.phases)))


def test_the_batches_stay_with_more_epochs_after_another_batch_size_that_read_nothing_and_at_a_like_window(indexed):
    def builder(epochs=2, size=10, window=4):
        return GrainPipelineBuilder(indexed("a", 12, 9)).shuffle(0, window=window, lanes=3).repeat(epochs).batch(size)

    run = Progress(builder().start_at(3)._settings)
    run.skip(1)
    there_and_back = restored(builder(), restored(builder(size=16), run))
    for other in (restored(builder(epochs=3), run), there_and_back, restored(builder(window=2), run)):
        assert [drawn(other, step) for step in range(15)] == [drawn(run, step) for step in range(15)]


def test_an_order_in_lanes_gives_no_positions(web):
    with pytest.raises(TypeError, match="no position"):
        GrainPipelineBuilder(web).shuffle(0, lanes=2)._settings.order.rows_at(None, np.arange(1))


CASES = {
    "plain": lambda a, _: GrainPipelineBuilder(a).shuffle(0, window=4, lanes=8).batch(56, False),
    "a row a host": lambda a, _: GrainPipelineBuilder(a).shuffle(0, window=1, lanes=8).batch(7, False),
    "ramp": lambda a, _: GrainPipelineBuilder(a).shuffle(0, window=4, lanes=8).batch({0: 14, 9: 35, 40: 84}, False),
    "microbatches": lambda a, _: GrainPipelineBuilder(a).shuffle(0, window=4, lanes=8).batch(84, microbatches=4),
    "filled": lambda a, _: GrainPipelineBuilder(a).shuffle(0, window=4, lanes=8).batch(50).fill_to(56),
    "mixture": lambda a, b: (
        GrainPipelineBuilder.mix({a: 1, b: 1}, stages={30: {a: 1, b: 3}}, max_epochs={a: 1, b: 2})
        .split_rows(32)
        .shuffle(0, window=4, lanes=8)
        .batch({0: 28, 50: 112}, False)
    ),
}


@pytest.mark.parametrize(("case", "hosts"), [*((case, 7) for case in CASES), ("plain", 1), ("plain", 8)])
def test_hosts_download_little_more_than_they_read_and_never_wait(indexed, case, hosts):
    times, found = simulate(CASES[case](indexed("a", 160, 20), indexed("b", 170, 12)), hosts)
    assert 1 <= times <= (1.3 if hosts == 7 else 1 + 2 * (hosts - 1) / 160)
    assert sum(host.waits for host in found) == 0


class TwoRuns(HostSlice):
    def own_rows(self, lead):
        return np.arange(lead[-1]).reshape(2, self.count, -1)[:, self.index].ravel()


def test_a_host_with_separate_runs_of_rows_fetches_only_their_shards(indexed):
    builder = GrainPipelineBuilder(indexed("a", 160, 20)).shuffle(0, window=4, lanes=8).batch(30, False)
    times, found = simulate(builder, 3, TwoRuns)
    assert (1 <= times <= 1.3, sum(host.waits for host in found)) == (True, 0)


def test_without_lanes_every_host_downloads_everything(indexed):
    times, _ = simulate(GrainPipelineBuilder(indexed("a", 160, 20)).shuffle(0, window=32).batch(56, False), 7)
    assert times == 7


def test_a_row_is_about_as_likely_at_any_step_and_a_batch_mixes_as_many_shards_as_the_lanes_hold(indexed):
    steps = []
    for seed in range(60):
        builder = GrainPipelineBuilder(indexed("a", 200, 100)).shuffle(seed, window=5, lanes=4).batch(100)
        run = Progress(builder._settings)
        (source,) = run._settings.sources.values()
        assert 18 <= len(set(source.locate(np.array([row for _, _, row, *_ in drawn(run, 50)]))[0])) <= 30
        steps += steps_of(run._schedule, 0, source, 777, range(1))
    assert np.histogram(steps, 4, (0, source.rows / 100))[0].min() >= 7


def test_hosts_meshes_and_microbatches_get_the_same_batch_and_trace_names_its_rows(web):
    shuffled = GrainPipelineBuilder(web).shuffle(0, window=2, lanes=3)
    builder = shuffled.batch(24, drop_remainder=False)
    whole = list(builder.build())
    assert sorted(rows(whole)) == sorted(row_keys(everything(web)))
    assert len(whole) == builder.steps_per_epoch()
    hosts = [next(iter(builder.start_at(3).for_host(host, 3).build())) for host in range(3)]
    assert rows(hosts) == row_keys(whole[3])
    assert same(next(iter(builder.to_mesh(jax.make_mesh((8,), ("data",))).build())), whole[0])

    plain = iter(builder.build())
    take(plain, 2)
    in_four = resumed(shuffled.batch(24, microbatches=4), plain)
    batch = next(in_four)
    assert np.array_equal(batch["inputs"].swapaxes(0, 1).reshape(24, -1), whole[2]["inputs"])
    state = in_four.get_state()
    assert_traced(trace_state(state, [web], 2), {key: array.reshape(24, -1) for key, array in batch.items()})
    assert_traced(trace_state(state, [web], 1), whole[1])
    assert pickle.loads(pickle.dumps(in_four._schedule)) == in_four._schedule


def test_changes_of_length_train_the_same_pairs(mill):
    dataset = mill(documents(40, seed=3), block_bytes=3000)
    found, batches = [], None
    for length, steps in ((7, 3), (50, 1), (16, 2), (None, 1000)):
        builder = GrainPipelineBuilder(dataset).shuffle(0, lanes=2, window=4).batch(13, drop_remainder=False).shift()
        builder = builder.split_rows(length) if length else builder
        batches = resumed(builder, batches) if batches else iter(builder.build())
        found += [batch for _, batch in zip(range(steps), batches, strict=False)]
    assert all_pairs(found) == trained_pairs(everything(dataset, shift=True))
    for step, batch in enumerate(found):
        assert_traced(trace_state(batches.get_state(), [dataset], step), batch)


def test_appended_rows_join_the_epoch_a_removal_moves_no_row_and_the_commands_know_the_steps(mill, cli, tmp_path):
    def append(day):
        records = [{"text": text, "id": f"{day}-{n}"} for n, text in enumerate(documents(40, day))]
        write_jsonl(tmp_path / f"raw/{day}.jsonl", records)
        return mill(tmp_path / "raw", output=tmp_path / "out", append=True, id_column="id", block_bytes=2000)

    def places(step):
        return {(segment.batch_row, segment.row, segment.id) for segment in batches.trace(step)}

    dataset = append(0)
    first_rows = Snapshot.open(dataset).manifest.rows
    batches = iter(GrainPipelineBuilder(dataset).shuffle(5, window=4, lanes=2).repeat(2).batch(10, False).build())
    _, printed, _ = cli(
        "trace", dataset, "--step=1", "--batch-size=10", "--seed=5", "--window=4", "--lanes=2", "--json"
    )
    assert {(each["batch_row"], each["row"], each["id"]) for each in json.loads(printed)} == places(1)
    take(batches, 2)
    append(1)
    coming = [places(step) for step in range(2, first_rows // 10)]
    batches.move_to_snapshot()
    assert len(coming) > 1
    assert [places(step) for step in range(2, first_rows // 10)] == coming
    take(batches, 2)
    before = [places(step) for step in range(4, 9)]
    gone = min(before[1])[2]
    remove(dataset, [gone])
    read = [row for step in range(99) for _, row in {place[:2] for place in places(step)}]
    assert Counter(read) == dict.fromkeys(range(Snapshot.open(dataset).manifest.rows), 2)
    assert set(read[: first_rows // 10 * 10]) <= set(range(first_rows))
    batches.move_to_snapshot()
    assert [places(step) for step in range(4, 9)] == [{each for each in own if each[2] != gone} for own in before]

    steps = 4 + len(list(batches))
    write_jsonl(tmp_path / "state.json", [batches.get_state()])
    by_step = [{place[2] for place in places(step)} for step in range(steps)]
    for wanted in ("0-3", "1-7", gone):
        facts = json.loads(cli("find", dataset, "--id", wanted, "--state", tmp_path / "state.json", "--json")[1])
        assert facts["steps"] == [step for step in range(steps) if wanted in by_step[step]]


def test_a_run_file_takes_lanes_and_wrong_ones_are_refused(web, tmp_path):
    run = tmp_path / "run.yaml"
    run.write_text(f"{{seed: 1, lanes: 4, batch: 8, sources: {{a: {{path: {web}}}}}}}")
    state = iter(GrainPipelineBuilder.from_file(run).build()).get_state()
    assert (state["version"], state["shuffle"]) == (4, {"seed": 1, "window": 16, "lanes": 4})
    with pytest.raises(UsageError, match="window 16 in 4 lanes, but this one has shuffle seed 1 and window 16"):
        iter(GrainPipelineBuilder(web).shuffle(1, window=16).batch(8).build()).set_state(state)
    run.write_text(run.read_text().replace("seed: 1", "seed: null"))
    with pytest.raises(UsageError, match="`lanes`, which needs a shuffle"):
        GrainPipelineBuilder.from_file(run)
    for lanes, message in ((0, "lanes must be a whole number from 1 up"), (10**9, "Set lanes to the most hosts")):
        with pytest.raises(UsageError, match=message):
            GrainPipelineBuilder(web).shuffle(0, lanes=lanes)


def test_lanes_with_no_seed_and_a_word_for_colocated_are_refused(web, cli):
    assert "Give its --seed too" in cli("trace", web, "--step=1", "--batch-size=2", "--lanes=3")[2]
    with pytest.raises(UsageError, match="colocated must be True or False"):
        GrainPipelineBuilder(web).batch(8).to_mesh(jax.make_mesh((8,), ("data",)), colocated="no")


def test_too_many_hosts_or_too_small_a_cache_get_a_remedy_with_a_lane_for_each_host(indexed):
    def start(cache_bytes, **order):
        builder = remote.shuffle(0, **order).batch(16).for_host(0, 8)
        iter(builder.reading(cache_bytes=cache_bytes).build()).close()

    with as_cloud_storage(Bucket(name=f"bucket-{uuid.uuid4().hex}")) as bucket:
        remote = GrainPipelineBuilder(bucket.upload(indexed("a", 160, 20), "many"))
        with pytest.warns(SlowReadWarning, match="8 hosts are too many.*at least 2 times.*window=4, lanes=8"):
            start(1 << 30, window=4, lanes=1)
        with pytest.warns(SlowReadWarning, match=r"window=4, lanes=8\) with TOKENMILL_CACHE_BYTES=") as caught:
            start(5 * SMALLEST_CHARGE, window=8)
        start(int(re.search(r"BYTES=(\d+)", str(caught[0].message))[1]), window=4, lanes=8)


def test_hosts_on_a_bucket_follow_the_warnings_remedy_and_each_download_their_share(mill, tmp_path):
    local = mill(documents(700), max_target_length=32, block_bytes=3400)
    shards = Snapshot.open(local).manifest.shards

    def host(builder, number):
        limits = {"cache_dir": tmp_path / str(number), "cache_bytes": 20 * SMALLEST_CHARGE}
        return iter(builder.batch(12, drop_remainder=False).for_host(number, 3).reading(**limits).build())

    with as_cloud_storage(Bucket(name=f"bucket-{uuid.uuid4().hex}")) as bucket:
        remote = GrainPipelineBuilder(bucket.upload(local, "many"))
        with pytest.warns(SlowReadWarning) as caught:
            host(remote.shuffle(0, window=16, lanes=3), 0).close()
        window, lanes = map(int, re.search(r"window=(\d+), lanes=(\d+)", str(caught[0].message)).groups())
        slices = [list(host(remote.shuffle(0, window=window, lanes=lanes), number)) for number in range(3)]
        assert shards <= len(bucket.reads(".array_record")) <= shards + 2
    expected = GrainPipelineBuilder(local).shuffle(0, window=window, lanes=lanes).batch(12, drop_remainder=False)
    assert rows(batch for step in zip(*slices, strict=True) for batch in step) == rows(expected.build())

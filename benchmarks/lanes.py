"""What hosts download with lanes, and how well windows and lanes shuffle. Also, how long a restore takes."""

import time
from collections.abc import Iterator

import numpy as np

from benchmarks.measuring import ROOT, Result, fresh
from reader import GrainPipelineBuilder
from reader.ordering.schedule import Schedule
from reader.progress import Progress
from tests.reader.simulation import simulate, with_only_an_index

_MODEL = ROOT / "tests/golden/v1/pretrain"


def _dataset(name: str, shard_rows: np.ndarray) -> str:
    return with_only_an_index(_MODEL, fresh(name), shard_rows)


def _uneven(name: str, shards: int) -> str:
    """Real shards have a thousand times the rows. That changes no count of downloads, but the steps to simulate."""
    return _dataset(name, np.random.default_rng(shards).integers(8, 57, shards))


def lane_downloads() -> Iterator[Result]:
    """One epoch through the real order and look-ahead, with a cache on each host that keeps nothing more."""
    one = GrainPipelineBuilder(_uneven("lanes", 240_000)).shuffle(0, window=4, lanes=256)
    parts = {_uneven(f"lanes-{shards}", shards): shards for shards in (150_000, 60_000, 30_000)}
    even = dict.fromkeys(parts, 1)
    mixed = GrainPipelineBuilder.mix(parts, stages={200: even}).shuffle(0, window=4, lanes=256).repeat(1)
    for work, builder, hosts in (
        ("256 hosts, 256 lanes, 240,000 shards", one.batch(8192, False), 256),
        ("the same on 255 hosts", one.batch(8160, False), 255),
        ("the same on 100 hosts", one.batch(8000, False), 100),
        (
            "255 hosts, 3 sources, a stage, a ramp, microbatches",
            mixed.batch({0: 2040, 50: 4080, 100: 8160}, False, microbatches=4),
            255,
        ),
    ):
        times, found = simulate(builder, hosts)
        most, waits = max(host.most_held for host in found), sum(host.waits for host in found)
        detail = f"at most {most} shards on a host, {waits} not fetched ahead"
        yield Result(f"{work}, downloads in an epoch", "the data", times, "×", detail)


def shuffle_quality() -> Iterator[Result]:
    """Takes a corpus for 16 equal subjects, stored one after another, and asks how far batches are from an even mix."""
    rows = 4096 * 1024
    builder = GrainPipelineBuilder(_dataset("subjects", np.full(4096, 1024)))

    def distance(window: int | None, lanes: int | None = None) -> float:
        settings = builder.shuffle(0, window=window, lanes=lanes).batch(256)._settings
        schedule = Schedule.begin(settings)
        batches = (next(schedule.batch_rows(step, settings.sources)).rows for step in range(rows // 256))
        shares = np.array([np.bincount(batch * 16 // rows, minlength=16) for batch in batches]) / 256
        return float(np.abs(shares - 1 / 16).sum(axis=1).mean() / 2)

    full = distance(None)
    for window, lanes in ((2, None), (8, None), (64, None), (512, None), (4, 2), (4, 16), (4, 64), (4, 256)):
        found, order = distance(window, lanes), f"window {window}" + (f" in {lanes} lanes" if lanes else "")
        detail = f"{found:.1%} of a batch against {full:.1%}"
        yield Result(f"{order}, distance from an even mix", "a full shuffle", found / full, "×", detail)


def restoring() -> Iterator[Result]:
    """Restores a mixture in which every source has a cap, in the middle of its run, late and at the end."""
    paths = [_dataset(f"capped-{number}", np.full(4, 1000 + number)) for number in range(300)]

    def seconds(count: int, share_of_the_run: float) -> float:
        mixture = GrainPipelineBuilder.mix(dict.fromkeys(paths[:count], 1), max_epochs=dict.fromkeys(paths[:count], 4))
        settings = mixture.shuffle(0).batch(256)._settings
        step = int((Schedule.begin(settings).end(settings.ending) or 0) * share_of_the_run)
        state, start = Progress(settings).get_state() | {"step": step}, time.perf_counter()
        Progress(settings).set_state(state)
        return time.perf_counter() - start

    few, many, late = (min(seconds(*case) for _ in range(3)) for case in ((30, 0.5), (300, 0.5), (300, 1)))
    detail = f"{many * 1000:.0f} ms against {few * 1000:.1f} ms, and {late * 1000:.0f} ms once all have run out"
    yield Result("restoring 300 capped sources, time", "30", many / few, "×", detail)

    def seconds_to_a_late_batch(lanes: int | None) -> float:
        weights = {path: 1 + number % 5 for number, path in enumerate(paths)}
        mixture = GrainPipelineBuilder.mix(weights, max_epochs=dict.fromkeys(paths, 1))
        settings = mixture.shuffle(0, window=4, lanes=lanes).batch(1024)._settings
        step = int((Schedule.begin(settings).end(settings.ending) or 0) * 0.9)
        state, start = Progress(settings).get_state() | {"step": step}, time.perf_counter()
        run = Progress(settings)
        run.set_state(state)
        list(run._schedule.batch_rows(step, settings.sources))
        return time.perf_counter() - start

    plain = seconds_to_a_late_batch(None)
    for lanes in (16, 512):
        laned = seconds_to_a_late_batch(lanes)
        work, detail = (
            f"the first batch at 90% of 300 capped sources in {lanes} lanes",
            f"{laned:.2f} s against {plain:.2f} s",
        )
        yield Result(f"{work}, time", "no lanes", laned / plain, "×", detail)

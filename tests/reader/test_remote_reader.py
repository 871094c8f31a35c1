"""Training from a bucket: the batches of a local copy, for few requests and descriptors, whatever fails."""

import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
import uuid
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

from reader import DatasetError, GrainPipelineBuilder, SlowReadWarning
from reader.io.remote import cache, rows
from reader.io.threads import Threads
from shard_format.snapshot import Snapshot
from tests.fixtures import ROOT, documents, same, take
from tests.pinned.test_format_1 import EXPECTED, GOLDEN, as_lists
from tests.servers import Bucket, as_cloud_storage, failure

pytestmark = pytest.mark.filterwarnings("error::reader.SlowReadWarning")
SHARD = ".array_record"
ENTRY = cache.SMALLEST_CHARGE
OPENED = []
ORDERS = {"unshuffled": lambda b: b, "window": lambda b: b.shuffle(0, window=8), "full": lambda b: b.shuffle(0)}


@pytest.fixture(scope="module")
def many(mill):
    """Over 200 shards, of about 50 rows."""
    return mill(documents(2200), max_target_length=32, block_bytes=3400)


@pytest.fixture
def bucket():
    """Its name is its own, so that it does not count a request that an earlier test left under way."""
    with as_cloud_storage(Bucket(name=f"bucket-{uuid.uuid4().hex}")) as served:
        yield served
        while OPENED:
            OPENED.pop().close()


@pytest.fixture
def remote(bucket, many):
    return bucket.upload(many, "many")


def batches(path, order="window", size=32, epochs=1, **reading):
    builder = ORDERS[order](GrainPipelineBuilder(path)).repeat(epochs).batch(size).shift()
    OPENED.append(iter(builder.reading(**reading).build()))
    return OPENED[-1]


def assert_same(found, expected):
    found, expected = list(found), list(expected)
    assert len(found) == len(expected) > 0
    assert all(map(same, found, expected))


def cache_bytes(folder):
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in set(names) - {"usage", "alive"}:
            try:
                status = os.stat(Path(parent, name))
                sizes[status.st_ino] = max(status.st_size, ENTRY)
            except FileNotFoundError:
                continue
    return sum(sizes.values())


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("order", ORDERS)
def test_two_epochs_are_the_local_ones_and_each_shard_is_fetched_once(bucket, remote, many, order):
    assert_same(batches(remote, order, epochs=2), batches(many, order, epochs=2))
    manifest = Snapshot.open(many).manifest
    assert len(bucket.reads(SHARD)) == manifest.shards > 200
    assert len(bucket.log) < 0.05 * manifest.rows


UNDER_A_LIMIT = """
import os, resource, sys, warnings
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
from reader import GrainPipelineBuilder
warnings.simplefilter("ignore")
builder = GrainPipelineBuilder(sys.argv[1])
cases = (builder, None, 99), (builder.shuffle(0, window=64), None, 99), (builder.shuffle(0), 0, 3)
for order, budget, steps in cases:
    batches = iter(order.batch(256).reading(cache_dir=f"{sys.argv[2]}/{id(order)}", cache_bytes=budget).build())
    print(max(len(os.listdir("/dev/fd")) for _ in zip(range(steps), batches)))
    batches.close()
"""


def test_a_slow_store_is_read_to_the_end_within_300_descriptors(bucket, remote, tmp_path):
    bucket.latency = 0.03
    done = subprocess.run(
        [sys.executable, "-c", UNDER_A_LIMIT, remote, tmp_path], capture_output=True, text=True, cwd=ROOT
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert [int(count) <= 300 for count in done.stdout.split()] == [True] * 3


@pytest.mark.parametrize("order", ["unshuffled", "window"])
def test_the_next_window_has_arrived_before_a_row_needs_it(bucket, remote, many, order, monkeypatch):
    reader, waits = batches(remote, order, epochs=2, prefetch=0), []
    next(reader)
    downloads = reader._pool._remote._downloads
    monkeypatch.setattr(rows.RemoteRows, "_fetch", lambda self, shards: waits.append(shards))
    while reader.step < 250:  # into the second epoch, with a trainer that is slower than the store
        wait_until(lambda: {wanted.name for wanted in downloads._wanted.values()} <= downloads._held)
        next(reader)
    assert waits == []


def test_the_cache_stays_within_its_budget_and_evicts_nothing_that_is_in_use(bucket, remote, many, cache_folder):
    budget, expected = 60 * ENTRY, batches(many)
    for batch in batches(remote, cache_bytes=budget):
        assert same(batch, next(expected))
        assert cache_bytes(cache_folder) <= budget
    assert len(bucket.reads(SHARD)) == len(set(bucket.reads(SHARD))) > 200


def test_an_order_that_does_not_fit_says_so_at_once_and_its_remedy_works(bucket, remote, many):
    with pytest.warns(SlowReadWarning, match=r"will be slow.*shuffle\(seed, window=(\d+)\)") as caught:
        reader = batches(remote, "full", cache_bytes=60 * ENTRY)
    assert bucket.reads(SHARD) == []
    assert_same(take(reader, 8), take(batches(many, "full"), 8))
    reader.close()
    assert len(bucket.reads(SHARD)) <= 2 * 32 * 12  # a footer and a row at most, for what was read or prefetched
    window = int(str(caught[0].message).partition("window=")[2].partition(")")[0])
    assert (
        len(
            list(
                GrainPipelineBuilder(remote).shuffle(0, window=window).batch(32).reading(cache_bytes=60 * ENTRY).build()
            )
        )
        > 99
    )


def test_rows_are_requested_concurrently(bucket, remote):
    with pytest.warns(SlowReadWarning):
        reader = batches(remote, "unshuffled", size=8, prefetch=0, attempts=1, cache_bytes=0)
    next(reader)
    together = threading.Barrier(8, timeout=20)  # it opens only if all the batch's reads are in flight at once
    bucket.fault = lambda name: together.wait() and None
    assert next(reader)["inputs"].shape == (8, 32)


def test_a_mixture_of_remote_and_local_sources_with_stages_is_the_local_one(bucket, remote, many, mill):
    other, third = (mill(documents(60, seed), max_target_length=32, block_bytes=3000) for seed in (1, 2))

    def mixture(first, second):
        builder = GrainPipelineBuilder.mix({first: 3, third: 1}, stages={20: {first: 1, second: 2}})
        return take(iter(builder.shuffle(1, window=4).batch(16).build()), 60)

    assert_same(mixture(remote, bucket.upload(other, "other")), mixture(many, other))


def test_a_released_state_resumes_from_a_bucket(bucket):
    sources = {bucket.upload(GOLDEN / "pretrain", "p"): 1, bucket.upload(GOLDEN / "sft", "s"): 2}
    reader = iter(GrainPipelineBuilder.mix(sources).shuffle(seed=2, window=2).batch(3).shift().build())
    reader.set_state(json.loads((GOLDEN / "state.json").read_text()))
    assert as_lists(take(reader, 4)) == EXPECTED["resumed"]


def test_a_resumed_run_fetches_only_where_it_is(bucket, remote, many):
    local, reader = batches(many), batches(remote)
    take(local, 150)
    reader.set_state(local.get_state())
    assert same(next(reader), next(local))
    assert len(bucket.reads(SHARD)) <= 40


def test_a_row_is_traced_with_two_requests(bucket, remote, many):
    def trace(path):
        return [(s.file, s.record, s.text) for s in GrainPipelineBuilder(path).shuffle(0).batch(3).trace(7)]

    assert trace(remote) == trace(many)
    assert len(bucket.reads(SHARD)) <= 6


def test_readers_that_share_a_cache_download_little_twice_and_never_take_from_each_other(bucket, remote, many):
    expected = list(batches(many))
    paused, quick = (batches(remote, cache_bytes=100 * ENTRY) for _ in range(2))
    assert same(next(paused), expected[0])
    assert_same(quick, expected)  # which turns the whole cache over, twice
    bucket.fault = lambda name: failure(404)
    assert_same(take(paused, 8), expected[1:9])


HOST = """
import sys, zlib
from reader import GrainPipelineBuilder
builder = GrainPipelineBuilder(sys.argv[1]).shuffle(0, window=8).batch(32).shift().reading(cache_bytes=100 << 16)
print([zlib.crc32(batch["inputs"]) for batch in builder.for_host(int(sys.argv[2]), 2).build()])
"""


def test_hosts_on_one_machine_get_their_own_rows(remote, many, cache_folder):
    hosts = [subprocess.Popen([sys.executable, "-c", HOST, remote, n], stdout=subprocess.PIPE, cwd=ROOT) for n in "01"]
    for number, host in enumerate(hosts):
        expected = [zlib.crc32(batch["inputs"][16 * number :][:16]) for batch in batches(many)]
        assert json.loads(host.communicate(timeout=120)[0]) == expected
    assert cache_bytes(cache_folder) <= 100 * ENTRY


def test_the_users_own_files_in_the_cache_folder_are_left_alone(remote, cache_folder):
    theirs = [cache_folder / name for name in ("shards/a.array_record", "readers/notes/a.txt", "usage")]
    for file in theirs:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("theirs")
    assert len(list(batches(remote, cache_bytes=60 * ENTRY))) > 99
    assert [file.read_text() for file in theirs] == ["theirs"] * 3


EXITING = """
import sys
from reader import GrainPipelineBuilder
batches = iter(GrainPipelineBuilder(sys.argv[1]).shuffle(0, window=64).batch(2).reading(cache_dir=sys.argv[2]).build())
next(batches)
"""


def test_a_program_that_exits_in_the_middle_of_downloads_exits_quietly(bucket, remote, tmp_path):
    bucket.latency = 0.01
    for attempt in "abc":
        line = [sys.executable, "-c", EXITING, remote, tmp_path / attempt]
        done = subprocess.run(line, capture_output=True, text=True, cwd=ROOT, timeout=100)
        assert (done.returncode, done.stderr) == (0, "")


def test_a_dead_readers_hold_on_the_cache_ends(cache_folder):
    dead = cache.ShardCache(cache_folder, 2 * ENTRY)
    for name in "ab":
        with dead.new_entry(name, 1) as draft:
            draft.write(b"x")
    alive = cache.ShardCache(cache_folder, 2 * ENTRY)
    with pytest.raises(OSError, match="all in use"), alive.new_entry("c", 1):
        pass
    dead._alive.close()  # as the system does when its process is killed
    with alive.new_entry("c", 1) as draft:
        draft.write(b"x")
    assert Path(alive.held_path("c")).read_bytes() == b"x"


@pytest.mark.parametrize("fault", ["missing", "full", "locked"])
def test_a_cache_that_cannot_be_used_gives_the_right_batches_and_a_warning(remote, many, tmp_path, monkeypatch, fault):
    def no_space(self, data):
        raise OSError(28, "No space left on device")

    (tmp_path / "file").touch()
    if fault == "full":
        monkeypatch.setattr(cache.Draft, "write", no_space)
    if fault == "locked":  # by a process that was suspended
        monkeypatch.setattr(cache, "_LOCK_SECONDS", 0.05)
        monkeypatch.setattr(cache, "_try_lock", lambda descriptor: False)
    with pytest.warns(SlowReadWarning, match="cache cannot be used.*TOKENMILL_CACHE_DIR"):
        reader = batches(remote, cache_dir=tmp_path / ("file/cache" if fault == "missing" else "cache"))
        assert_same(take(reader, 5), take(batches(many), 5))
    reader.close()


@pytest.mark.parametrize("harm", ["delete", "flip", "cut", "zero"])
def test_a_cache_that_is_deleted_or_damaged_under_a_reader_changes_no_batch(remote, many, cache_folder, harm):
    warnings.filterwarnings("ignore", "The shard cache cannot be used")  # if it goes in the middle of a download
    rng, expected = random.Random(0), batches(many)
    for step, batch in zip(range(40), batches(remote), strict=False):
        assert same(batch, next(expected))
        if step % 10 == 0 and harm == "delete":
            shutil.rmtree(cache_folder, ignore_errors=True)
        elif step % 10 == 0:
            assert any(cache_folder.glob(f"{cache.SUBFOLDER}/shards/*"))
            for entry in cache_folder.glob(f"{cache.SUBFOLDER}/shards/*"):
                with suppress(FileNotFoundError), entry.open("r+b") as file:  # the reader may have discarded it
                    rest = entry.read_bytes()[file.seek(rng.randrange(entry.stat().st_size or 1)) :]
                    file.write(
                        {"flip": bytes(255 - b for b in rest[:9]) + rest[9:], "cut": b"", "zero": bytes(len(rest))}[
                            harm
                        ]
                    )
                    file.truncate()


def test_threads_that_are_closed_in_the_middle_of_a_submit_leave_no_call_waiting(monkeypatch):
    """The garbage collector can close a dropped reader at any point."""
    threads, start = Threads(2), threading.Thread.start
    futures = []
    submitter = threading.Thread(target=lambda: futures.append(threads.submit(print)), daemon=True)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (threads.close(), start(thread)))
    start(submitter)
    submitter.join(10)
    assert [future.cancelled() for future in futures] == [True]


def cut_off(content):
    return 206, {"Content-Length": len(content)}, content[: len(content) // 2]


def with_a_wrong_byte(content):
    return 206, {}, content[:-1] + b"x"


FAULTS = {
    "absent": (lambda content: failure(404), "is missing"),
    "denied": (lambda content: failure(403), "access is denied"),
    "short": (lambda content: (206, {}, content[:999]), "cut off"),
    "wrong": (with_a_wrong_byte, "has the wrong checksum"),
}


@pytest.mark.parametrize("fault", [*FAULTS, "503", "cut off"])
def test_a_passing_fault_changes_no_batch(bucket, remote, many, fault):
    answer = {"503": lambda content: failure(503), "cut off": cut_off}.get(fault) or FAULTS[fault][0]
    bucket.fault = lambda name: answer(bucket.objects[name]) if SHARD in name and name not in bucket.reads() else None
    assert_same(take(batches(remote), 3), take(batches(many), 3))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_lasting_fault_names_the_shard_and_the_same_step_comes_after_it(bucket, remote, many, fault):
    answer, message = FAULTS[fault]
    bucket.fault = lambda name: answer(bucket.objects[name]) if SHARD in name else None
    reader = batches(remote, "unshuffled", attempts=2)
    with pytest.raises(DatasetError, match=rf"{remote}/shards/\S+\.array_record.*{message}"):
        next(reader)
    bucket.fault = lambda name: None
    assert same(next(reader), next(batches(many, "unshuffled")))


@pytest.mark.parametrize("cache_bytes", [None, 0])
def test_a_closed_reader_does_not_try_again(bucket, remote, cache_bytes):
    asked, closed, before = threading.Event(), threading.Event(), set(threading.enumerate())
    with warnings.catch_warnings(action="ignore"):
        reader = batches(remote, "unshuffled", threads=1, prefetch=1, cache_bytes=cache_bytes)
    bucket.fault = lambda name: (asked.set(), closed.wait(30), failure(403))[2] if SHARD in name else None
    reader.start_prefetch()
    assert asked.wait(30)
    reader.close()
    closed.set()
    wait_until(lambda: all(thread.name != "tokenmill-reader" for thread in set(threading.enumerate()) - before))
    assert len(bucket.reads(SHARD)) == 1


def test_a_damaged_row_is_noticed_without_the_cache_too(bucket, remote):
    for name, content in bucket.objects.items():
        bucket.objects[name] = content[:120] + b"xxxx" + content[124:] if SHARD in name else content
    with warnings.catch_warnings(action="ignore"), pytest.raises(DatasetError, match="damaged"):
        next(batches(remote, "unshuffled", cache_bytes=0, attempts=1))


def test_a_store_that_does_not_answer_is_an_error_and_not_a_hang(bucket, remote, many):
    released = threading.Event()
    bucket.fault = lambda name: SHARD in name and released.wait(30) and None
    reader = batches(remote, "unshuffled", timeout=0.5, attempts=1)
    with pytest.raises(DatasetError, match=r"\.array_record gave no answer in 0.5 seconds"):
        next(reader)
    released.set()
    assert same(next(reader), next(batches(many, "unshuffled")))

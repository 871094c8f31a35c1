"""A killed command blocks nobody for long, and a living one is never taken for dead."""

import signal
import subprocess
import sys
import time

import pytest

from beam_jobs.snapshots import locks
from beam_jobs.snapshots.locks import Busy, locked
from shard_format import DataError
from shard_format.manifest import Operation
from tests.curation.helpers import kept_ids, numbered
from tests.servers import RepeatingS3, as_s3

HOLD = """
import sys
from beam_jobs.snapshots.locks import Operation, locked
with locked(sys.argv[1], Operation.PURGE):
    print(flush=True)
    input()
"""


def test_on_one_machine_a_suspended_command_keeps_others_out_and_a_killed_one_does_not(mill, cli, monkeypatch):
    dataset = mill(numbered(["mill", "wheel"]), id_column="id")
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.01)
    monkeypatch.setattr(locks, "_LONGEST_WAIT", 0.2)
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, dataset], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        holder.send_signal(signal.SIGSTOP)
        status, _, errors = cli("remove", dataset, "--id=0")
        refusal = cli("clean", dataset)
        holder.kill()
    assert status == 1 and "(purge). Waiting for it." in errors and "run it again when that has ended" in errors
    assert refusal[0] == 0 and "Nothing was changed by this one" in refusal[1]
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 9999)
    assert cli("remove", dataset, "--id=0")[::2] == (0, "")
    assert kept_ids(dataset) == [1]


@pytest.fixture
def bucket():
    with as_s3(RepeatingS3()) as store:
        yield store


def age(bucket, seconds):
    bucket.objects = {name: (content, written - seconds) for name, (content, written) in bucket.objects.items()}


def test_in_a_bucket_a_silent_command_is_taken_over_and_then_changes_nothing(bucket, monkeypatch):
    root = "s3://bucket/out"
    with locked(root, Operation.REMOVE) as silent:
        age(bucket, locks._LEASE_SECONDS - 5)
        with pytest.raises(Busy, match="remove"), locked(root, Operation.CLEAN, waits=False):
            pass
        age(bucket, 10)
        with locked(root, Operation.CLEAN, waits=False):
            assert len(bucket.objects) == 1
        silent._renewed_at -= locks._LEASE_SECONDS + 5
        with pytest.raises(DataError, match="held up for so long"):
            silent.confirm()
    assert bucket.objects == {}


def test_in_a_bucket_a_slow_command_renews_its_lease(bucket, monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 6)
    with locked("s3://bucket/out", Operation.PURGE):
        age(bucket, 999)
        while len(bucket.objects) < 2:
            time.sleep(0.05)
        with pytest.raises(Busy), locked("s3://bucket/out", Operation.APPEND, waits=False):
            pass

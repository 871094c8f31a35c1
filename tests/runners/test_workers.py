"""Local workers survive a suspension, and never hang or stay behind, whoever dies and whenever."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.fixtures import documents, summary, write_jsonl

pytestmark = pytest.mark.slow
DOCUMENTS = documents(6000)


@pytest.fixture
def started(tmp_path, tokenizer):
    """Starts a job with two workers in a process group of its own, as a shell would."""
    line = [sys.executable, "-m", "tokenmill", "prepare", "--input", write_jsonl(tmp_path / "a.jsonl", DOCUMENTS)]
    line += ["--output", tmp_path / "out", "--tokenizer", tokenizer]
    line += ["--max-target-length=64", "--block-bytes=9000", "--engine=reference", "--workers=2"]

    @contextmanager
    def start(first="pass", *flags):
        """`first` is Python that sets up the process."""
        wrapper = f"import os, resource, signal, sys; {first}; os.execv(sys.argv[1], sys.argv[1:])"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", wrapper, *line, *flags], process_group=0, **pipes) as job:
            try:
                yield job
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)

    return start


def family_once(job, condition):
    """Waits for a condition, and returns the workers' parent and the workers."""
    while not condition(family := psutil.Process(job.pid).children(recursive=True)):
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.002)
    return family


def is_working(tmp_path):
    return lambda _: len(list(tmp_path.glob("out/receipts/*"))) > 3


@pytest.mark.parametrize("flag", ["--runner=DirectRunner", "--direct_running_mode=multi_processing"])
def test_a_job_opens_no_port_and_only_its_owner_can_reach_its_socket(started, tmp_path, flag):
    temporary = tmp_path / ("long" * 30) if "multi" in flag else Path(tempfile.mkdtemp(prefix="é%41?"))
    temporary.mkdir(exist_ok=True)
    with started(f"os.environ['TMPDIR'] = {str(temporary)!r}", flag) as job:
        family = [psutil.Process(job.pid), *family_once(job, is_working(tmp_path))]
        assert [each for process in family for each in process.net_connections("inet")] == []
        (socket,) = {Path(each.laddr) for each in family[0].net_connections("unix") if each.laddr}
        assert socket.parent.stat().st_mode & 0o777 == 0o700
        assert (job.communicate(timeout=120)[1], job.returncode) == ("", 0)
    assert not socket.parent.exists()
    shutil.rmtree(temporary)


def test_a_suspended_job_goes_on(started, tmp_path):
    with started() as job:
        family_once(job, is_working(tmp_path))
        os.killpg(job.pid, signal.SIGSTOP)
        time.sleep(1)
        os.killpg(job.pid, signal.SIGCONT)
        assert (job.communicate(timeout=120)[1], job.returncode) == ("", 0)
    assert summary(tmp_path / "out")["records_kept"] == len(DOCUMENTS)


def test_ctrl_c_ends_the_job_before_its_work_does(started, tmp_path):
    with started("signal.signal(signal.SIGINT, signal.SIG_DFL)") as job:
        family_once(job, is_working(tmp_path))
        os.killpg(job.pid, signal.SIGINT)
        assert "interrupted" in job.communicate(timeout=120)[1]
    assert job.returncode == 130
    assert len(list(tmp_path.glob("out/receipts/*"))) < (tmp_path / "a.jsonl").stat().st_size // 9000


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_job_in_a_users_program_ends_quietly(mill, caplog):
    mill(DOCUMENTS[:500], workers=2, block_bytes=9000)
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


@pytest.mark.parametrize("victim", ["a new parent", "a new worker", "the parent of busy workers"])
def test_a_death_is_an_error_and_leaves_no_process(started, tmp_path, victim):
    def is_parent(process):
        with suppress(psutil.Error):
            return "worker_parent" in " ".join(process.cmdline())

    moments = {
        "a new parent": lambda family: any(map(is_parent, family)),
        "a new worker": lambda family: len(list(filter(is_parent, family))) > 1,
        "the parent of busy workers": is_working(tmp_path),
    }
    with started() as job:
        family = list(filter(is_parent, family_once(job, moments[victim])))
        family[-1 if victim == "a new worker" else 0].kill()
        errors = job.communicate(timeout=120)[1]  # it ends only when every process has let go of the pipes
        assert (job.returncode, errors.count("\n")) == (1, 1)
        assert "A worker died" in errors


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize("megabytes", [2500, 4095])
def test_workers_with_too_little_address_space_are_refused_and_the_remedy_works(started, tmp_path, megabytes):
    with started(f"resource.setrlimit(resource.RLIMIT_AS, ({megabytes << 20},) * 2)") as job:
        errors = job.communicate(timeout=120)[1]
    assert (job.returncode, (tmp_path / "out").exists()) == (2, False)
    assert "`ulimit -v` allows. Raise it to 4194304, or give --workers 1." in errors
    with started(
        f"resource.setrlimit(resource.RLIMIT_AS, ({megabytes << 20},) * 2); sys.argv[-1] = '--workers=1'"
    ) as job:
        assert (job.communicate(timeout=120)[1], job.returncode) == ("", 0)

"""What the tests of distributed runners stand on: a worker's installation, and a network of their own."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from beam_jobs.runners.dataflow import worker_wheel
from tests.fixtures import ROOT

UV = Path(sys.executable).with_name("uv")
TOKENMILL = [sys.executable, "-m", "tokenmill"]

_RUN_COMMANDS = """
import json, sys
from tokenmill.cli import main
for arguments in json.loads(sys.argv[1]):
    assert main(arguments) == 0, arguments
"""
_GET = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=30)
connection.request("GET", sys.argv[2])
print(connection.getresponse().read().decode())
"""


@functools.cache
def worker_python(parent):
    """Installs Beam and the wheel that a Dataflow job stages, which is what a worker has. Returns its Python."""
    folder = parent / "worker"
    subprocess.run([UV, "venv", "-q", "--python", sys.executable, folder], check=True)
    install = [UV, "pip", "install", "-q", "--python", folder, "--compile-bytecode", "-c", ROOT / "constraints.txt"]
    subprocess.run([*install, "apache-beam", worker_wheel()], check=True)
    return folder / "bin/python"


def wait_for(condition, process, log, seconds=300):
    """Returns the first true value of `condition()`. Fails with the log if the process ends or the time runs out."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert process.poll() is None, log.read_text()[-5000:]
        assert time.monotonic() < deadline, log.read_text()[-5000:]
        time.sleep(0.2)
    return value


@dataclass(frozen=True)
class Network:
    """A network namespace with only loopback, as Beam's servers listen on every interface.

    Its ports below 32768 are free. Linux gives the others to outgoing connections, which hold them after they close.
    """

    enter: list[str]

    def run(self, *line, **settings):
        line = [*self.enter, *map(str, line)]
        return subprocess.run(line, capture_output=True, text=True, timeout=600, **settings)

    def run_commands(self, commands, **settings):
        """Runs `tokenmill` commands that must succeed, in one process, which imports Beam once. Returns the output."""
        done = self.run(sys.executable, "-c", _RUN_COMMANDS, json.dumps(commands, default=str), **settings)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get_json(self, port, path):
        """Returns a local server's answer, or an empty dict if there is none."""
        return json.loads(self.run(sys.executable, "-S", "-c", _GET, port, path).stdout or "{}")

    @contextmanager
    def start(self, *line, log, **variables):
        """Yields a process that runs in its log's folder. Afterwards, kills it and all that it started."""
        with log.open("w") as output:
            process = subprocess.Popen(
                [*self.enter, *map(str, line)],
                cwd=log.parent,
                env=os.environ | {"PYTHONPATH": "", "TMPDIR": str(log.parent)} | variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @contextmanager
    def serving(self, port, *line, log, **variables):
        """Like `start`, but waits until the process listens on the port."""
        probe = ["-S", "-c", f"import socket; socket.create_connection(('127.0.0.1', {port}))"]
        with self.start(*line, log=log, **variables) as process:
            wait_for(lambda: self.run(sys.executable, *probe).returncode == 0, process, log)
            yield process


@contextmanager
def worker_pool(network, python, log):
    """Starts Beam's pool of workers, waits until it listens, and yields the flags that send work to it."""
    port = 8100
    line = [python, "-m", "apache_beam.runners.worker.worker_pool_main", f"--service_port={port}"]
    with network.serving(port, *line, log=log, PATH=f"{python.parent}:{os.environ['PATH']}"):
        yield ["--environment_type=EXTERNAL", f"--environment_config=localhost:{port}"]


@contextmanager
def private_network():
    """Yields a new `Network`, or skips the test where none can be made."""
    for program in ("unshare", "nsenter", "ip"):
        if not shutil.which(program):
            pytest.skip(f"a private network needs `{program}`")
    unshare = ["unshare", "--net"]
    enter = ["nsenter", "--net"]
    if os.getuid() != 0:
        unshare += ["--map-root-user"]
        enter += ["--user", "--preserve-credentials"]
    line = [*unshare, "sh", "-c", "ip link set lo up && echo up && exec cat"]  # it lasts until its input is closed
    pipe = subprocess.PIPE
    with subprocess.Popen(line, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as holder:
        if holder.stdout.readline() != "up\n":
            pytest.skip(f"a private network cannot be made: {holder.stderr.read().strip()}")
        yield Network([*enter, f"--target={holder.pid}"])

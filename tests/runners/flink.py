"""Flink's jars and Beam's job server, for the tests. The server cannot be closed to others, so it gets a `Network`."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.fixtures import ROOT

FLINK, RUNNER = "1.20", "2.77.0"
JARS = Path(os.environ.get("TOKENMILL_FLINK_DIR") or ROOT / ".tools/flink") / f"flink-{FLINK}-beam-{RUNNER}"
PORT = 8099
# Without slf4j-simple, Flink logs nothing.
POM = f"""\
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>tokenmill</groupId>
  <artifactId>local-flink</artifactId>
  <version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.beam</groupId>
      <artifactId>beam-runners-flink-{FLINK}</artifactId>
      <version>{RUNNER}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>2.0.16</version>
    </dependency>
  </dependencies>
</project>
"""
EMBEDDED_CONFIG = """\
rest.address: 127.0.0.1
taskmanager.host: 127.0.0.1
# Deduplication's shuffles need more than the 64 MB that an embedded cluster has.
taskmanager.memory.network.min: 256m
taskmanager.memory.network.max: 256m
"""


def fetched_jars():
    """Returns the folder of jars, or skips the test. Maven fetches them once, outside the private network."""
    for program in ("java", "mvn"):
        if not shutil.which(program) or subprocess.run([program, "-version"], capture_output=True).returncode:
            pytest.skip(f"Flink needs a working `{program}`")
    if not JARS.is_dir():
        JARS.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=JARS.parent) as project:
            Path(project, "pom.xml").write_text(POM)
            line = ["mvn", "--batch-mode", "dependency:copy-dependencies", "-DoutputDirectory=lib"]
            done = subprocess.run(line, cwd=project, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout[-5000:]
            Path(project, "lib").rename(JARS)
    return JARS


@contextmanager
def job_server(network, folder, master="[local]"):
    """Yields the server's process, and the flags that send a job to it. By default it runs a cluster inside itself."""
    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text(EMBEDDED_CONFIG)
    java = ["java", f"-Djava.io.tmpdir={folder}", "-cp", f"{fetched_jars()}/*"]
    line = [*java, "org.apache.beam.runners.flink.FlinkJobServerDriver", "--job-host=127.0.0.1", f"--job-port={PORT}"]
    line += ["--artifact-port=0", "--expansion-port=-1", f"--artifacts-dir={folder / 'artifacts'}"]
    line += [f"--flink-master={master}", f"--flink-conf-dir={folder}"]
    with network.serving(PORT, *line, log=folder / "job-server.log") as process:
        yield process, ["--runner=PortableRunner", f"--job_endpoint=127.0.0.1:{PORT}", "--parallelism=2"]

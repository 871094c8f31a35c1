import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from orbax.checkpoint import v1 as ocp

from reader import GrainPipelineBuilder
from tests.fixtures import ROOT, documents, free_port, same, summary


@pytest.mark.slow
def test_two_processes_read_only_their_rows_and_one_resumes_from_their_checkpoint(mill, tmp_path):
    for seed in range(2):
        dataset = mill(documents(60, seed), output=tmp_path / "data", append=True)
    line = [sys.executable, ROOT / "tests/reader/two_hosts.py", dataset, f"127.0.0.1:{free_port()}"]
    hosts = [subprocess.Popen([*line, str(n), tmp_path / "saved"], stdout=subprocess.PIPE, text=True) for n in range(2)]
    try:
        outputs = [host.communicate(timeout=90)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    assert [output.split()[-1] for output in outputs] == [str(summary(dataset)["tokens"])] * 2

    builder = GrainPipelineBuilder(dataset).shuffle(0).batch(8).shift()
    batches, model = iter(builder.build()), {"w": jax.device_put(jnp.zeros(4), jax.devices()[0])}
    restored = ocp.load_checkpointables(tmp_path / "saved", {"model": model, "reader": batches})
    assert restored["model"]["w"].tolist() == [0, 1, 2, 3]
    assert same(next(batches), next(iter(builder.start_at(3).build())))

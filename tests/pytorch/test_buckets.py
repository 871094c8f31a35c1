"""A DataLoader's workers on gs:// and s3://, with the classes that gcsfs and s3fs give by default."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.pytorch.conftest import ROOT

pytest.importorskip("torch", reason="`make test-torch` installs PyTorch")
SCRIPT = """
import gc, sys, fsspec, torch
from reader import GrainPipelineBuilder
path, cache = sys.argv[1:]
builder = GrainPipelineBuilder(path).shuffle(3).repeat(2).batch(8).shift()
ours = fsspec.core.url_to_fs(path)[0]
ours.cat_file(f"{path}/manifest.json")  # a program's own use of the bucket
print(type(ours).__name__)
del ours
for number, context in enumerate(["fork"] * 5 + ["spawn"]):
    dataset = builder.reading(cache_dir=f"{cache}/{number}").to_torch().build()
    options = {"num_workers": 2, "multiprocessing_context": context, "timeout": 40}
    if number % 2:
        options["worker_init_fn"] = gc.collect if context == "spawn" else lambda _: gc.collect()
    loader = dataset.loader(**options) if number == 2 else torch.utils.data.DataLoader(dataset, None, **options)
    print(sum(int(batch["input_ids"].sum()) for batch in loader))
"""


@pytest.fixture
def server(made, tmp_path):
    line = [sys.executable, "-m", "tests.pytorch.cloud_storage", made / "pretrain", tmp_path / "authority.pem"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, cwd=ROOT) as running:
        yield running
        running.kill()


@pytest.mark.parametrize(("scheme", "client"), [("gs", "ExtendedGcsFileSystem"), ("s3", "S3FileSystem")])
def test_forked_and_spawned_workers_read_a_bucket(server, made, tmp_path, scheme, client):
    kept = {name: value for name, value in os.environ.items() if "proxy" not in name.lower() and "GCSFS" not in name}
    line = [sys.executable, "-W", "ignore", "-c", SCRIPT, f"{scheme}://bucket/data", tmp_path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(line, env=kept | json.loads(server.stdout.readline()), **pipes) as program:
        try:
            output, errors = program.communicate(timeout=180)
        except subprocess.TimeoutExpired:
            os.killpg(program.pid, signal.SIGKILL)
            raise
    assert output.split() == [client, *[str(np.load(made / "mesh.npz")["inputs"].sum())] * 6], errors[-3000:]
    server.kill()
    assert ("asked over gRPC" in server.stdout.read()) == (scheme == "gs")

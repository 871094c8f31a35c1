import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.loopback import STAY_ON_LOOPBACK

os.environ.update(STAY_ON_LOOPBACK, GLOO_SOCKET_IFNAME="lo")
ROOT = Path(__file__).parent.parent.parent


def on_two_processes(*arguments):
    """Runs Python twice with the variables that torchrun sets. Returns each one's status, output and errors."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    ranks = [world | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"} for rank in "01"]
    running = [subprocess.Popen([sys.executable, *map(str, arguments)], env=os.environ | own, **pipes) for own in ranks]
    try:
        with ThreadPoolExecutor(2) as pool:
            said = list(pool.map(lambda each: each.communicate(timeout=300), running))
    finally:
        for each in running:
            each.kill()
    return [(each.returncode, *own) for each, own in zip(running, said, strict=True)]


@pytest.fixture(scope="session")
def in_the_job_environment():
    """Runs Python where all of tokenmill is installed."""
    if "TOKENMILL_PYTHON" not in os.environ:
        pytest.skip("`make test-torch` runs these")

    def run(*arguments):
        done = subprocess.run(
            [os.environ["TOKENMILL_PYTHON"], *map(str, arguments)], capture_output=True, text=True, cwd=ROOT
        )
        assert done.returncode == 0, done.stderr[-3000:]

    return run


@pytest.fixture(scope="session")
def made(in_the_job_environment, tmp_path_factory):
    """The folder that `make_datasets.py` fills."""
    folder = tmp_path_factory.mktemp("made")
    in_the_job_environment("-m", "tests.pytorch.make_datasets", folder)
    return folder


@pytest.fixture(scope="session")
def model_folder(made):
    """A small Llama whose weights are large enough for any leak between examples to change its loss."""
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(made / "tokenizer")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes, **ids)
    transformers.LlamaForCausalLM(config).save_pretrained(made / "model")
    tokenizer.save_pretrained(made / "model")
    return made / "model"

"""The unchanged pipeline on distributed engines, with workers that have only the installed package."""

import pytest

from tests.fixtures import ROOT, chat, documents, everything, same, write_jsonl
from tests.runners.clusters import TOKENMILL, private_network, worker_pool, worker_python

pytestmark = pytest.mark.runners
PRISM = ROOT / ".tools/prism"


@pytest.fixture(scope="module")
def clean_python(tmp_path_factory):
    return worker_python(tmp_path_factory.getbasetemp())


@pytest.fixture
def network():
    with private_network() as made:
        yield made


@pytest.fixture(params=["prism", "job service"])
def engine(request, network, clean_python, tmp_path):
    port = 8099
    if request.param == "prism" and not PRISM.exists():
        pytest.skip("`make test-runners` builds Prism, which needs Go")
    lines = {
        "prism": [PRISM, f"--job_port={port}", "--serve_http=false"],
        "job service": [clean_python, "-m", "apache_beam.runners.portability.local_job_service_main", f"--port={port}"],
    }
    with (
        network.serving(port, *lines[request.param], log=tmp_path / "engine.log"),
        worker_pool(network, clean_python, tmp_path / "pool.log") as pool,
    ):
        yield ["--runner=PortableRunner", f"--job_endpoint=localhost:{port}", "--direct_num_workers=2", *pool]
    if request.param == "job service":
        assert (tmp_path / "pool.log").read_text().count("Starting worker with command") >= 2


def test_the_rows_are_the_local_runs_and_a_bad_record_is_reported(engine, network, mill, tokenizer, tmp_path):
    def run(task, source, output, *others):
        flags = ["--tokenizer", tokenizer, "--max-target-length", 64, "--block-bytes", 8000, "--task", task, *others]
        return network.run(*TOKENMILL, "prepare", "--input", source, "--output", tmp_path / output, *flags, *engine)

    for task, records in (("pretrain", documents(300)), ("sft", [chat(t[:20], t[20:40]) for t in documents(300)])):
        source = write_jsonl(tmp_path / f"{task}.jsonl", records + records[::7])
        dedup = "near" if task == "sft" else None
        done = run(task, source, task, *([f"--dedup={dedup}"] if dedup else []))
        assert done.returncode == 0, done.stderr
        assert same(everything(tmp_path / task), everything(mill(source, task=task, block_bytes=8000, dedup=dedup)))
    failed = run("pretrain", write_jsonl(tmp_path / "bad.jsonl", ["a", {"text": 7}]), "bad")
    assert failed.returncode == 1
    assert "bad.jsonl, line 2: a column is not text" in failed.stderr

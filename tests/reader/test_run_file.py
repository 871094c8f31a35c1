"""One run file gives the builder, `trace` and `plan` the same run."""

import json
import re
from collections import Counter

import numpy as np
import pytest

from reader import GrainPipelineBuilder
from tests.fixtures import documents, same, summary, take

RUN = """
seed: 3
batch: {{0: 4, 5: 8}}
split_rows: 32
sources:
  web: {{path: {web}, weight: 3}}
  code: {{path: {code}, max_epochs: 6}}
stages:
  6.4K: {{web: 1, code: 9}}
"""


@pytest.fixture(scope="module")
def code(mill):
    return mill(documents(8, seed=1))


@pytest.fixture
def run_file(web, code, tmp_path):
    (tmp_path / "run.yaml").write_text(RUN.format(web=web, code=code))
    return tmp_path / "run.yaml"


def test_the_builder_and_trace_read_it(run_file, web, code, cli, tmp_path):
    mixture = GrainPipelineBuilder.mix({web: 3, code: 1}, stages={28: {web: 1, code: 9}}, max_epochs={code: 6})
    expected = mixture.split_rows(32).shuffle(3).batch({0: 4, 5: 8})
    batches = iter(GrainPipelineBuilder.from_file(run_file).build())
    assert all(map(same, take(batches, 60), take(iter(expected.build()), 60)))
    (tmp_path / "state.json").write_text(json.dumps(batches.get_state()))
    for more in ([], ["--state", tmp_path / "state.json"]):
        traced = json.loads(cli("trace", run_file, "--step=30", "--json", *more)[1])
        assert [each["tokens"] for each in traced] == [each.tokens.tolist() for each in expected.trace(30)]


def test_the_plan_is_what_the_run_reads(run_file, web, code, cli):
    plan = json.loads(cli("plan", run_file, "--tokens=50K", "--json")[1])
    assert [(each["first_step"], each["batch_size"]) for each in plan["stages"]] == [(0, 4), (5, 8), (28, 8)]
    assert 50_000 <= plan["tokens"] < 50_000 + 8 * 32
    batches = take(iter(GrainPipelineBuilder.from_file(run_file).with_source_ids().build()), plan["steps"])
    read = Counter(np.concatenate([batch["source_ids"].ravel() for batch in batches]).tolist())
    assert plan["sources"][code] == {"tokens": pytest.approx(read[1], abs=3), "epochs": pytest.approx(6)}
    assert plan["sources"][web]["tokens"] == pytest.approx(read[0], rel=0.01)
    assert read[1] == 6 * summary(code)["tokens"]
    shown = cli("plan", run_file, "--tokens=50K")[1]
    assert re.findall("warning: (.*) repeats 6.0 times", shown) == [code]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed: 3", "sed: 3", "unknown field `sed`"),
        ("seed: 3", "seed: 3\nseed: 4", "given twice"),
        ("weight: 3", "weight: much", "sources[...].weight"),
        ("code: 9", "cod: 9", "names `cod`"),
        ("6.4K", "soon", "such as 500000, 20M"),
        ("batch: {0: 4, 5: 8}", "", "Give the batch size once"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(run_file, cli, old, new, message):
    run_file.write_text(run_file.read_text().replace(old, new))
    status, _, errors = cli("plan", run_file, "--tokens=1M")
    assert status == 2
    assert message in errors

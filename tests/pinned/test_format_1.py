"""Datasets and a reader state that format version 1 wrote. Every later release must read them as the same batches.

Never write these files again: add a folder beside them for a new version.
"""

import json
from pathlib import Path

import pytest

from reader import GrainPipelineBuilder
from tests.fixtures import take

GOLDEN = Path(__file__).parent.parent / "golden/v1"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())


def as_lists(batches):
    return [{key: array.tolist() for key, array in batch.items()} for batch in batches]


def epoch(task):
    builder = GrainPipelineBuilder(GOLDEN / task).shuffle(seed=1).batch(4, drop_remainder=False)
    found = [[s.file, s.record, s.offset, s.text, s.completion_text] for s in builder.trace(0)]
    return {"batches": as_lists((builder if task == "dpo" else builder.shift()).build()), "trace": found}


def mixture(weights, size):
    sources = dict(zip((GOLDEN / "pretrain", GOLDEN / "sft"), weights, strict=True))
    return iter(GrainPipelineBuilder.mix(sources).shuffle(seed=2, window=2).batch(size).shift().build())


@pytest.mark.parametrize("task", ["pretrain", "sft", "dpo", "prompts"])
def test_a_stored_dataset_gives_the_same_batches(task, cli):
    assert epoch(task) == EXPECTED[task]
    assert cli("verify", GOLDEN / task)[0] == 0


def test_a_stored_state_goes_on_with_the_same_batches():
    batches = mixture((1, 2), 3)
    batches.set_state(json.loads((GOLDEN / "state.json").read_text()))
    assert as_lists(take(batches, 4)) == EXPECTED["resumed"]

"""A dataset of many snapshots: its tables are in parts, and a reader's state holds only changes."""

import json
import random

import pytest

from beam_jobs.snapshots import tables
from beam_jobs.snapshots.undo import undo
from reader import GrainPipelineBuilder
from reader.ordering import state
from shard_format.io import stored_json
from shard_format.snapshot import Snapshot
from tests.fixtures import documents, same, segments, take, texts, write_jsonl

NIGHTS = 20


def night(number):
    return documents(8, seed=number)


@pytest.fixture(scope="module")
def grown(mill, tmp_path_factory):
    """Parts start at snapshot 3 and are joined by threes, so that 20 nights reach the third level."""
    folder = tmp_path_factory.mktemp("grown")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "SNAPSHOTS_WITH_WHOLE_TABLES", 2)
        patch.setattr(tables, "_PARTS_JOINED", 3)
        for number in range(NIGHTS):
            write_jsonl(folder / f"raw/{number:02}.jsonl", [*night(number), {"text": 7}])
            mill(folder / "raw", output=folder / "out", append=True, max_bad_records=1)
    return str(folder / "out")


def test_every_snapshot_has_its_rows_and_sources_in_few_parts(grown, cli):
    assert cli("clean", grown, "--grace-hours", 0)[0] == 0
    assert texts(grown) == [text for number in range(NIGHTS) for text in night(number)]
    assert {segment.record for segment in segments(grown)} == set(range(1, 9))
    for number in range(1, NIGHTS + 1):
        manifest = Snapshot.open(grown, number).manifest
        assert cli("verify", grown, "--snapshot", number, "--deep")[0] == 0
        assert max(len(manifest.index_parts), len(manifest.inputs_parts), len(manifest.rejects)) <= 5
        assert number > 2 or len(manifest.index_parts) == 1


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 8))])
def test_a_state_of_changes_says_all_that_a_full_one_does(grown, web, monkeypatch, seed):
    rng = random.Random(seed)
    first = GrainPipelineBuilder(grown, snapshot=1).shuffle(seed).repeat(None).batch(2)
    batches = iter(first.build())
    for number in range(2, NIGHTS + 1):
        take(batches, rng.choice([0, 1, 1, 2, 40]))
        if batches.get_state().get("paths") is None:
            batches.move_to_snapshot(number)
        if rng.random() < 0.3:
            builder = GrainPipelineBuilder(grown)
            if number > NIGHTS - 4:
                builder = GrainPipelineBuilder.mix({grown: rng.randint(0, 2), web: 1})
            saved, batches = batches.get_state(), iter(builder.shuffle(seed).repeat(None).batch(number).build())
            batches.set_state(saved)
    compact = json.loads(json.dumps(batches.get_state()))
    assert state.parse_state(compact) == (batches._schedule, batches.step)
    assert len(json.dumps(compact)) < len(stored_json.encode(batches._schedule.phases))
    expected = next(batches)
    batches.set_state(compact)
    assert same(next(batches), expected)


def test_appends_after_an_undo_keep_only_the_parts_that_remain(mill, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(tables, "SNAPSHOTS_WITH_WHOLE_TABLES", 1)
    monkeypatch.setattr(tables, "_PARTS_JOINED", 3)
    expected = []
    for number in range(7):
        dataset = mill(night(number), output=tmp_path / "out", append=True, holdout_fraction=0.3)
        if number in (2, 4):
            undo(dataset)
        else:
            expected += night(number)
    assert sorted(texts(dataset) + texts(f"{dataset}/holdout")) == sorted(expected)
    assert cli("verify", dataset, "--deep", "--sample", "all")[0] == 0

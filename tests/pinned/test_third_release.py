"""A dataset that the third release made is read, verified, run again, repaired, appended to and resumed."""

import json
import shutil

import pytest

from shard_format.snapshot import Snapshot
from tests.fixtures import write_jsonl
from tests.pinned import third_release as release
from tests.pinned.test_released_datasets import stamps
from tests.pinned.third_release import DATASETS, expected

# The second day took away a file of this one, so it cannot be made again from its inputs.
WHOLE = [name for name in release.FLAGS if name != "orphaned"]


@pytest.fixture
def dataset(name, tmp_path):
    with release.raw_files(name):
        yield shutil.copytree(DATASETS / name, tmp_path / "dataset")


def assert_that_the_state_resumes(name, dataset):
    if name != "corpus":
        assert (
            release.resumed(release.reader_of(dataset).batch(2), expected(name)["state"]) == expected(name)["resumed"]
        )


@pytest.mark.parametrize("name", release.FLAGS)
def test_it_has_the_same_contents_and_its_state_resumes(name, dataset, cli):
    assert release.contents(dataset) == expected(name)["stored"]
    assert_that_the_state_resumes(name, dataset)
    assert cli("verify", dataset)[::2] == (0, "")


@pytest.mark.parametrize("name", WHOLE)
def test_the_same_command_changes_nothing(name, dataset, cli):
    before = stamps(dataset)
    assert cli(*release.nightly(name, dataset))[0] == 0
    assert stamps(dataset) == before


@pytest.mark.parametrize("name", release.FLAGS)
def test_an_append_adds_what_the_release_would_have_and_the_state_still_resumes(name, dataset, cli):
    release.add_day(name, "later")
    assert cli(*release.nightly(name, dataset))[0] == 0
    assert release.contents(dataset) == expected(name)["appended"]
    assert_that_the_state_resumes(name, dataset)
    assert cli("verify", dataset, "--deep", "--sample", "all")[::2] == (0, "")


@pytest.mark.parametrize("name", ["chats"])
def test_an_append_uses_the_stored_index_of_keys(name, dataset, tmp_path, cli):
    largest = max(dataset.glob("keys/*.keys"), key=lambda file: file.stat().st_size)
    first = json.loads((release.GOLDEN / "inputs/chats/1/a.jsonl").read_text().splitlines()[0])
    release.put(write_jsonl(tmp_path / "raw/copy.jsonl", [first | {"id": 99}]).parent, "inputs/chats")
    assert cli(*release.nightly(name, dataset))[0] == 0
    assert release.contents(dataset) == expected(name)["stored"]
    assert largest.exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", WHOLE)
def test_lost_shards_are_rebuilt(name, dataset, cli):
    for shard in dataset.glob("**/shards/*"):
        shard.unlink()
    assert cli("verify", dataset, "--repair")[0] == 0
    assert release.contents(dataset) == expected(name)["stored"]


@pytest.mark.parametrize("name", release.STATES)
def test_a_stored_state_goes_on_with_the_same_batches(name):
    stored = expected(f"state-{name}")
    assert release.resumed(release.STATES[name]()[-1], stored["state"]) == stored["resumed"]
    assert stored["state"]["version"] == (4 if name.startswith("lanes") else 3)


def test_the_stored_files_have_the_features_that_they_are_named_for():
    manifests = {name: json.loads((DATASETS / name / "manifest.json").read_text()) for name in release.FLAGS}
    for name, key in {"corrected": "skipped", "orphaned": "orphans", "against": "other_datasets"}.items():
        assert manifests[name][key]
    assert {each["operation"] for each in manifests.values()} == {"append", "replace", "remove", "purge"}
    rules = {"holdout_rule", "loss_mask", "pair_rule", "keeps_messages", "quality_rule", "where_after", "measured"}
    assert {key for each in manifests.values() for key in each["identity"]} >= {*rules, "corpus_columns", "images"}
    kinds = {file.suffixes[0] for file in DATASETS.glob("*/records/*")}
    assert kinds >= {".hashes", ".signatures", ".revived", ".moved", ".arrangement", ".survey"}
    assert any(line.piece.is_among_others for line in Snapshot.open(DATASETS / "archive").inputs)
    assert '"resume_at": -' in json.dumps(expected("state-lanes_split")["state"])

"""Finding, removing, purging and replacing records, while a run keeps its place."""

import json
import shutil
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from beam_jobs.maintain.verify import verify
from beam_jobs.snapshots.clean import clean
from beam_jobs.snapshots.removal.remove import remove
from beam_jobs.snapshots.undo import undo
from beam_jobs.sources.formats import prepared
from beam_jobs.steps import Steps
from reader import GrainPipelineBuilder, RemovalWarning
from shard_format import DataError, UsageError
from shard_format.io import storage
from shard_format.snapshot import Snapshot
from tests.curation.helpers import drops, kept_ids, matches, numbered, prose
from tests.fixtures import chat, documents, everything, same, segments, summary, take, texts, write_jsonl
from tests.snapshots.helpers import assert_valid, files_with

SECRET = "Zebulon Quixote lives at 17 Vexing Way. " * 12


def contents(dataset):
    """Each row's segments, as their records' ids and their tokens."""
    found = {}
    for segment in GrainPipelineBuilder(dataset).batch(summary(dataset)["rows"]).trace(0):
        found.setdefault(segment.row, []).append((segment.id, segment.tokens.tolist(), segment.completion.tolist()))
    return found


def holds_secret(dataset, oracle):
    return bool(files_with(dataset, "Zebulon", oracle))


@pytest.mark.parametrize(
    ("records", "settings"),
    [
        (documents(60), {}),
        (documents(60), {"packing": "concat"}),
        ([chat(text[:9], text[9:20], "more", "yes") for text in documents(60)], {"task": "sft", "expand_turns": True}),
        ([chat(text[:9], text[9:20]) for text in documents(60)], {"task": "prompts"}),
        ([{"prompt": text[:9], "chosen": " a", "rejected": " b"} for text in documents(60)], {"task": "dpo"}),
    ],
)
def test_only_the_removed_records_go_and_nothing_brings_them_back(mill, tmp_path, records, settings):
    settings = settings | {"id_column": "id", "block_bytes": 1500, "holdout_fraction": 0.3, "output": tmp_path / "out"}
    source = write_jsonl(tmp_path / "a.jsonl", numbered(records))
    dataset = mill(source, **settings)
    before = {split: contents(split) for split in (dataset, f"{dataset}/holdout")}
    gone = [kept_ids(dataset)[0], kept_ids(dataset)[-1], kept_ids(f"{dataset}/holdout")[1]]
    shards = set(tmp_path.rglob("*.array_record"))
    remove(dataset, [str(gone[0]), str(gone[2])], [(str(source), gone[1] + 1)])
    for split, rows in before.items():
        expected = {row: [each for each in own if each[0] not in gone] for row, own in rows.items()}
        assert contents(split) == {row: own for row, own in expected.items() if own}
    assert {drop["id"] for drop in drops(dataset) if drop["stage"] == "removed"} == set(gone)
    assert_valid(dataset, deep=99)

    rewritten = set(tmp_path.rglob("*.array_record")) - shards
    assert len(rewritten) == 3 < len(shards)
    after = everything(dataset)
    clean(dataset, grace_seconds=0)
    for path in rewritten:
        path.unlink()
    assert_valid(dataset, repair=True)
    assert same(everything(dataset), after)
    assert verify(Snapshot.open(dataset, 1)).problems == []

    again = [numbered(records)[gone[1]] | {"id": "renamed"}, numbered(records)[30] | {"id": gone[0]}]
    mill(again, append=True, **settings)
    assert {drop["id"] for drop in drops(dataset) if "came again" in drop["reason"]} == {"renamed", gone[0]}
    assert_valid(dataset, deep=99)


def test_a_removal_reads_only_its_shard_and_a_rechunk_lacks_the_record(mill, monkeypatch):
    dataset = mill(numbered(documents(100)), id_column="id", block_bytes=2000)
    read, real = [], Snapshot.read_shard
    monkeypatch.setattr(Snapshot, "read_shard", lambda self, shard: read.append(shard) or real(self, shard))
    remove(dataset, ["50"])
    assert len(set(read)) == 1
    assert kept_ids(mill(dataset, tokenizer=None, max_target_length=200)) == [n for n in range(100) if n != 50]


def test_what_matches_nothing_is_an_error_and_a_second_removal_is_not(mill, cli, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", numbered(documents(30)))
    dataset = mill(source, id_column="id", block_bytes=1000)
    for flags in (
        ["--id=3", "--id=99"],
        [f"--record={source}:31"],
        [f"--record={source}:0"],
        ["--record=b.jsonl:1"],
        [],
    ):
        assert cli("remove", dataset, *flags)[0] == 2
    assert summary(dataset)["snapshot"] == 1
    (tmp_path / "ids.txt").write_bytes(b"\xef\xbb\xbf3\r29\r\n\r\n")
    assert "Snapshot 2 has 2 records fewer" in cli("remove", dataset, "--ids", tmp_path / "ids.txt")[1]
    assert "was already left out" in cli("remove", dataset, f"--record={source}:30")[1]
    assert summary(dataset)["snapshot"] == 2
    assert "2 records came back" in cli("undo", dataset)[1]
    assert kept_ids(dataset) == list(range(30))


@pytest.mark.slow
def test_a_training_run_finds_a_bad_document_removes_it_and_goes_on_with_other_hosts(mill, cli, oracle, tmp_path):
    docs = documents(120)
    docs[77] = SECRET
    web, code = mill(numbered(docs), id_column="id", block_bytes=6000), mill(documents(40, seed=1))
    builder = GrainPipelineBuilder.mix({web: 3, code: 1}).shuffle(0).batch(8).shift()

    @jax.jit
    def train(logits, batch):
        def losses(logits):
            return -jax.nn.log_softmax(logits)[batch["targets"]] * (batch["targets_segmentation"] > 0)

        return logits - 20 * jax.grad(lambda each: losses(each).mean())(logits), losses(logits).mean(axis=1).max()

    batches = iter(builder.to_mesh(jax.make_mesh((8,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))).build())
    logits, worst = jnp.zeros(len(oracle)), []
    for _ in range(120):
        logits, loss = train(logits, next(batches))
        worst.append(float(loss))
    spike = 60 + int(np.argmax(worst[60:]))
    assert 77 in [segment.id for segment in batches.trace(spike)]
    (state := tmp_path / "state.json").write_text(json.dumps(batches.get_state()))
    found = json.loads(cli("find", web, "--text", "zebulon  QUIXOTE lives", "--state", state, "--json")[1])
    assert found["id"] == 77 and spike in found["steps"]

    assert cli("remove", web, "--id=77")[0] == 0
    builder = GrainPipelineBuilder.mix({web: 3, code: 1}).shuffle(0).batch(8).shift()
    hosts = [iter(builder.for_host(host, 2).build()) for host in (0, 1)]
    for host in hosts:
        with pytest.warns(RemovalWarning, match="removed .*: 1. Call move_to_snapshot"):
            host.set_state(json.loads(state.read_text()))
        host.move_to_snapshot()
    changed_steps = []
    for step in range(120, 200):
        old, halves = next(batches), [next(host) for host in hosts]
        new = {key: np.concatenate([half[key] for half in halves]) for key in old}
        differing = {row for key in old for row in np.flatnonzero((new[key] != old[key]).any(axis=1)).tolist()}
        assert differing == {each.batch_row for each in batches.trace() if each.id == 77}
        changed_steps += [step] if differing else []
    assert set(found["next_steps"]) <= set(changed_steps) and found["next_steps"]
    assert 77 in [segment.id for segment in hosts[0].trace(spike)], "the past is traced as it was"


@pytest.mark.parametrize("window", [None, 2])
def test_find_gives_the_steps_that_trace_does_whatever_the_run_did(mill, cli, tmp_path, window):
    settings = {"id_column": "id", "block_bytes": 2000, "output": tmp_path / "out"}
    web, code = mill(numbered(documents(40)), **settings), mill(documents(10, seed=1))
    mixture = GrainPipelineBuilder.mix({web: 2, code: 1}).shuffle(1, window=window)
    batches = iter(mixture.batch({0: 8, 9: 16}).build())
    take(batches, 12)
    batches.skip(3)
    take(batches, 2)
    mill([{"text": SECRET, "id": 40}], append=True, **settings)
    remove(web, ["5"])
    state, batches = batches.get_state(), iter(mixture.split_rows(24).batch(32).build())
    batches.set_state(state)
    take(batches, 3)
    batches.move_to_snapshot()
    take(batches, 8)
    (tmp_path / "state.json").write_text(json.dumps(batches.get_state()))
    traced = [{segment.id for segment in batches.trace(step)} for step in range(70)]
    for its_id in (0, 5, 6, 17, 39, 40):
        found = json.loads(cli("find", web, "--id", its_id, "--state", tmp_path / "state.json", "--json")[1])
        steps = [step for step, ids in enumerate(traced) if its_id in ids]
        assert found["steps"] == [step for step in steps if step < 25]
        assert found["next_steps"][:1] == [step for step in steps if step >= 25][:1]
        assert found["rows"] == sorted({s.row for s in segments(web) if s.id == its_id}, key=found["rows"].index)
    assert "not in the dataset: removed" in cli("find", web, "--id=5")[1]
    assert cli("find", web, "--id=41")[0] == 1


class TestPurge:
    @pytest.fixture
    def dataset(self, mill, tmp_path):
        """Three nights, one undone. The secret is kept once, dropped as a duplicate twice, and in the undone night."""
        settings = {
            "id_column": "id",
            "dedup": "near",
            "holdout_fraction": 0.3,
            "output": tmp_path / "out",
            "append": True,
        }
        self.night = lambda texts: mill([{"text": text, "id": name} for name, text in texts.items()], **settings)
        secret = SECRET + prose(0)
        self.night({"a": prose(1), "secret": secret, "copy": secret} | {f"n{n}": prose(n + 2) for n in range(9)})
        self.night({"b": prose(20), "near": secret + " Yes."})
        dataset = self.night({"undone": "Zebulon Quixote again."})
        undo(dataset)
        return dataset

    def test_it_leaves_no_trace_and_an_old_state_resumes_and_is_told(self, dataset, oracle, cli):
        split = dataset if "secret" in kept_ids(dataset) else f"{dataset}/holdout"
        builder = GrainPipelineBuilder(split, snapshot=1).shuffle(0).repeat(None).batch(4)
        batches = iter(builder.build())
        take(batches, 2)
        expected = [
            [(s.batch_row, s.id, s.offset) for s in batches.trace(step) if s.id != "secret"] for step in range(30)
        ]
        remove(dataset, ["secret"])
        assert holds_secret(dataset, oracle)
        assert cli("remove", dataset, "--id=secret", "--id=undone", "--purge")[0] == 0
        assert not holds_secret(dataset, oracle)
        signed = [
            each.entries
            for line in Snapshot.open(dataset, 2).inputs
            for each in line.attachments
            if each.kind == "signatures"
        ]
        assert signed == [10, 1]
        for number in range(1, summary(dataset)["snapshot"] + 1):
            assert cli("verify", dataset, "--snapshot", number)[0] == 0
        again = iter(GrainPipelineBuilder(split).shuffle(0).repeat(None).batch(4).build())
        with pytest.warns(RemovalWarning, match="have been purged .*: 1 in"):
            again.set_state(batches.get_state())
        take(again, 20)
        assert [[(s.batch_row, s.id, s.offset) for s in again.trace(step)] for step in range(30)] == expected
        undo(dataset)
        self.night({"secret": "Zebulon Quixote has moved.", "other": SECRET + prose(0)})
        assert not holds_secret(dataset, oracle)

    @pytest.mark.parametrize("stride", [11, pytest.param(3, marks=pytest.mark.slow)])
    def test_a_kill_midway_harms_nothing_and_a_rerun_finishes(self, dataset, oracle, tmp_path, monkeypatch, stride):
        flush = storage._flush
        for last in count(0, stride):
            copy = str(shutil.copytree(dataset, tmp_path / f"copy-{last}"))
            writes = count()
            monkeypatch.setattr(storage, "_flush", lambda local: flush(local) if next(writes) < last else 1 / 0)  # noqa: B023
            try:
                remove(copy, ["secret", "undone"], purge=True)
                break
            except ZeroDivisionError:
                monkeypatch.setattr(storage, "_flush", flush)
            assert set(kept_ids(copy)) >= set(kept_ids(dataset)) - {"secret"}
            remove(copy, ["secret", "undone"], purge=True)
            assert_valid(copy)
            assert not holds_secret(copy, oracle)
        assert last > 9


@pytest.mark.parametrize("comes_again", [False, True])
def test_a_removal_beside_an_append_loses_neither(mill, tmp_path, monkeypatch, comes_again):
    settings = {"id_column": "id", "dedup": "exact", "output": tmp_path / "out", "append": True}
    dataset = mill(numbered(documents(5)), **settings)
    source = write_jsonl(
        tmp_path / "raw/b.jsonl", [{"text": "new", "id": 9}, {"text": "edited", "id": 2 if comes_again else 8}]
    )
    write = Steps.write
    monkeypatch.setattr(Steps, "write", lambda *given: remove(dataset, ["2"]) and write(*given))
    if comes_again:
        with pytest.raises(DataError, match="removed from .* while it ran"):
            mill(source, **settings)
    mill(source, **settings)
    assert kept_ids(dataset) == [0, 1, 3, 4, *([] if comes_again else [8]), 9]
    assert_valid(dataset, deep=9)


def test_a_corrected_file_takes_the_place_of_its_old_version(mill, cli, tmp_path):
    settings = {"id_column": "id", "dedup": "near", "holdout_fraction": 0.2, "output": tmp_path / "out", "append": True}
    old = [{"text": prose(n), "id": f"a{n}"} for n in range(12)]
    write_jsonl(tmp_path / "raw/a.jsonl", old)
    write_jsonl(tmp_path / "raw/b.jsonl", [{"text": prose(20), "id": "b"}])
    dataset = mill(tmp_path / "raw", **settings)
    batches = iter(GrainPipelineBuilder(dataset).shuffle(0).repeat(None).batch(2).build())
    next(batches)

    def ids():
        return sorted(kept_ids(dataset) + kept_ids(f"{dataset}/holdout"))

    for version in ([*old[1:], {"text": prose(20), "id": "copy"}], old):
        write_jsonl(tmp_path / "raw/a.jsonl", version)
        with pytest.raises(UsageError, match="has changed since .* --replace-changed"):
            mill(tmp_path / "raw", **settings)
        mill(tmp_path / "raw", replace_changed=True, **settings)
        assert ids() == sorted({"b", *(record["id"] for record in version)} - {"copy"})
        assert_valid(dataset, deep=9)
        batches.move_to_snapshot()
    assert matches(dataset) == {"copy": "b"}
    clean(dataset, grace_seconds=0)
    assert summary(mill(tmp_path / "raw", **settings))["snapshot"] == 3
    assert all(cli("verify", dataset, "--snapshot", number)[0] == 0 for number in (1, 2, 3))
    remove(dataset, records=[(str(tmp_path / "raw/a.jsonl"), 2)])
    assert "a1" not in ids()


@pytest.mark.parametrize("id_column", [None, "id"])
def test_a_replaced_version_is_purged_by_its_snapshot_and_the_correction_stays(mill, cli, oracle, tmp_path, id_column):
    settings = {"id_column": id_column, "output": tmp_path / "out", "append": True, "replace_changed": True}
    source = write_jsonl(tmp_path / "a.jsonl", numbered(["mill", SECRET, "wheel"]))
    dataset = mill(source, **settings)
    mill(write_jsonl(source, numbered(["mill", "redacted", "wheel"])), **settings)
    flags = cli("find", dataset, "--text=Zebulon", "--snapshot=1")[1].rpartition("to remove it:")[2].split()
    assert cli("remove", dataset, *flags, "--purge")[0] == 0
    assert not holds_secret(dataset, oracle)
    mill(write_jsonl(source, numbered(["mill", "redacted", "stone"])), **settings)
    assert texts(dataset) == ["mill", "redacted", "stone"]


@pytest.mark.parametrize("how", ["replaced", "undone"])
def test_a_purge_finds_the_copy_in_an_old_version_and_spares_what_had_its_number(mill, oracle, tmp_path, how):
    settings = {"output": tmp_path / "out", "append": True, "replace_changed": True}
    dataset = mill(["stone"], **settings)
    source = write_jsonl(tmp_path / "raw/a.jsonl", ["mill", SECRET])
    mill(source, **settings)
    if how == "undone":
        undo(dataset)
    mill(write_jsonl(source, [SECRET, "mill"]), **settings)
    remove(dataset, records=[(str(source), 1)], purge=True)
    assert not holds_secret(dataset, oracle)
    assert "mill</s>" in [each.text for each in GrainPipelineBuilder(dataset, 2).batch(99, False).trace(0)]
    assert sorted(texts(dataset)) == ["mill", "stone"]


def test_after_a_purge_of_everything_find_says_what_it_cannot_know_and_the_report_opens(mill, cli, tmp_path):
    dataset = mill(numbered(["mill", "wheel"]), id_column="id")
    batches = iter(GrainPipelineBuilder(dataset).repeat(None).batch(1).build())
    next(batches)
    (tmp_path / "state.json").write_text(json.dumps(batches.get_state()))
    remove(dataset, ["0", "1"], purge=True)
    assert "trained at steps: not known" in cli("find", dataset, "--id=0", "--state", tmp_path / "state.json")[1]
    assert cli("report", dataset, "--output", tmp_path / "report.html")[0] == 0
    assert "Every record has been removed" in (tmp_path / "report.html").read_text()


def test_an_earlier_rechunk_still_verifies_after_a_removal_from_its_source(mill):
    source = mill(numbered(documents(20)), id_column="id")
    again = mill(source, tokenizer=None, max_target_length=100)
    remove(source, ["3"])
    prepared._open_dataset.cache_clear()  # as in a new process
    assert_valid(again, deep=9)

"""After a file is replaced, a dataset gives what a fresh one would."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from beam_jobs.snapshots.removal.remove import remove
from beam_jobs.snapshots.undo import undo
from beam_jobs.steps import Steps
from reader import GrainPipelineBuilder
from shard_format import DataError, UsageError
from tests.curation.helpers import drops, kept_ids, matches, numbered, prose
from tests.fixtures import (
    chat,
    creating_under,
    documents,
    everything,
    row_keys,
    same,
    summary,
    take,
    texts,
    write_jsonl,
)
from tests.pinned import second_release as release
from tests.snapshots.helpers import assert_all_valid, assert_valid, documents_in


@pytest.fixture
def night(mill, tmp_path):
    """Writes the given files, and takes in all that the folder holds."""

    def run(settings=None, **files):
        for name, records in files.items():
            write_jsonl(tmp_path / f"raw/{name}.jsonl", records)
        usual = {"output": tmp_path / "out", "append": True, "replace_changed": True}
        return mill(tmp_path / "raw", **usual | (settings or {}))

    return run


def named(prefix, texts):
    return [{"id": f"{prefix}{number}", "text": text} for number, text in enumerate(texts)]


def lose_every_shard(dataset):
    for folder in (dataset, f"{dataset}/holdout"):
        shutil.rmtree(f"{folder}/shards", ignore_errors=True)


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_duplicates_of_a_replaced_file_come_back_and_are_counted_once(night, oracle, cli, dedup):
    pages = [prose(n) for n in range(100)]
    copies = [text + " Yes." for text in pages] if dedup == "near" else pages
    settings = {"dedup": dedup, "id_column": "id", "holdout_fraction": 0.2, "block_bytes": 20000}
    dataset = night(settings, a=named("a", pages), b=named("b", copies), c=named("c", copies[:5]))
    night(settings, a=named("a", pages[:1]))
    assert sorted(text for side in documents_in(dataset, oracle) for text in side) == sorted([pages[0], *copies[1:]])
    assert matches(dataset) == {"b0": "a0", "c0": "a0"} | {f"c{n}": f"b{n}" for n in range(1, 5)}
    assert (summary(dataset)["records_read"], summary(dataset)["operation"]) == (206, "replace")
    found = json.loads(cli("find", dataset, "--id=b99", "--json")[1])
    assert (found["file"][-7:], found["record"], found["reason"]) == ("b.jsonl", 100, None)
    assert summary(night(settings))["snapshot"] == 2

    lose_every_shard(dataset)
    assert_valid(dataset, repair=True, deep=99)
    night(settings, b=named("b", copies[50:60]))  # whose records have been read twice
    assert sorted(text for side in documents_in(dataset, oracle) for text in side) == sorted(
        [pages[0], *copies[1:5], *copies[50:60]]
    )


def test_one_of_a_records_parts_comes_back_alone(night, write_module):
    write_module("halves.py", "def cut(record): return [{'text': part} for part in record['text'].split('|')]\n")
    settings = {"dedup": "exact", "formatter": "halves:cut"}
    dataset = night(settings, a=["mill|wheel"], b=["stone|wheel|river"])
    assert sorted(texts(night(settings, a=["mill"]))[:1]) == ["mill"]
    segments = GrainPipelineBuilder(dataset).batch(9, drop_remainder=False).trace(0)
    assert sorted((each.part, each.text) for each in segments if each.file.endswith("b.jsonl")) == [
        (0, "stone</s>"),
        (1, "wheel</s>"),
        (2, "river</s>"),
    ]
    assert_valid(dataset, deep=9, trusted=["halves:cut"])


def test_duplicates_in_a_file_that_is_gone_are_named_and_come_back_with_it(night, tokenizer, tmp_path, cli):
    night({"dedup": "exact"}, a=["mill", "wheel"], b=["wheel", "stone"])
    aside = (tmp_path / "raw/b.jsonl").rename(tmp_path / "aside")
    write_jsonl(tmp_path / "raw/a.jsonl", ["mill"])
    line = ["prepare", "--input", tmp_path / "raw", "--output", tmp_path / "out", "--tokenizer", tokenizer]
    line += ["--max-target-length=64", "--dedup=exact", "--append"]
    assert "Not read again: 1 record that had been dropped" in cli(*line, "--replace-changed")[1]
    aside.rename(tmp_path / "raw/elsewhere.jsonl")
    assert "Not read again" not in cli(*line)[1]
    assert sorted(texts(tmp_path / "out")) == ["mill", "stone", "wheel"]
    assert cli(*line)[1].startswith("Nothing to do")


def test_a_record_that_the_second_release_lost_comes_back_and_its_shard_is_rebuilt(tmp_path, cli):
    dataset = shutil.copytree(release.GOLDEN / "datasets/corrected", tmp_path / "dataset")
    with release.raw_files():
        assert kept_ids(dataset) == ["p0", "p12", "p9"]
        assert cli(*release.nightly("corrected", dataset))[0] == 0
        assert (kept_ids(dataset), matches(dataset)) == (["p0", "p11", "p12", "p9"], {"p10": "p0"})
        rows = everything(dataset)
        for path in np.load(dataset / json.loads((dataset / "manifest.json").read_text())["index"]["path"])["path"]:
            (dataset / path.decode()).unlink()
        assert cli("verify", dataset, "--repair")[0] == 0
        assert same(everything(dataset), rows)


@pytest.mark.parametrize("dedup", [None, "exact"])
@pytest.mark.parametrize("change", ["a copy came later", "it becomes a copy", "its copy is edited", "it goes back"])
def test_files_that_are_copies_of_each_other_lose_nothing(night, tmp_path, change, dedup):
    old, new, other = documents(40), [*documents(40)[:-1], "mended"], documents(10, seed=1)
    settings = {"dedup": dedup}
    night(settings, a=old, c=other)
    steps = {
        "a copy came later": [{"b": old}, {"a": new}],
        "it becomes a copy": [{"a": other}],
        "its copy is edited": [{"b": old}, {"b": new}],
        "it goes back": [{"a": new}, {"a": old}, {"a": new}],
    }
    for files in steps[change]:
        dataset = night(settings, **files)
    distinct_files = {file.read_text() for file in (tmp_path / "raw").iterdir()}
    present = [json.loads(line)["text"] for content in distinct_files for line in content.splitlines()]
    assert sorted(texts(dataset)) == sorted(set(present) if dedup else present)
    assert summary(night(settings))["snapshot"] == summary(dataset)["snapshot"]


@pytest.mark.parametrize("rule", [None, 1])
@pytest.mark.parametrize("id_column", [None, "id"])
@pytest.mark.slow
def test_a_correction_of_spacing_moves_no_document_across_the_holdout(night, oracle, rule, id_column):
    pages = documents(300, longest=20)
    settings = {"holdout_fraction": 0.1, "id_column": id_column, "block_bytes": 9000}
    with creating_under(rule):
        dataset = night(settings, a=numbered(f"{text} " for text in pages))
    before = [sorted(text.strip() for text in side) for side in documents_in(dataset, oracle)]
    night(settings, a=numbered(text.strip() for text in pages[1:]))  # so every id is now another document's
    expected = [[text for text in side if text != pages[0].strip()] for side in before]
    assert documents_in(dataset, oracle) == expected and len(expected[1]) > 15
    lose_every_shard(dataset)
    assert_valid(dataset, repair=True)


@pytest.mark.parametrize("task", ["pretrain", "sft"])
def test_a_record_with_an_id_keeps_its_side_through_any_edits(night, task):
    def records(edit):
        return numbered(chat(text + edit, "yes") if task == "sft" else text + edit for text in documents(60, longest=6))

    settings = {"task": task, "holdout_fraction": 0.3, "id_column": "id", "dedup": "exact"}
    dataset = night(settings, a=records(""))
    sides = kept_ids(dataset), kept_ids(f"{dataset}/holdout")
    for edit in (" mill", " stone"):
        night(settings, a=records(edit))
        assert (kept_ids(dataset), kept_ids(f"{dataset}/holdout")) == sides
    assert_valid(dataset, deep=9)


def test_a_formatted_text_keeps_its_side_when_another_column_changes_and_no_warning_comes(night, write_module, oracle):
    write_module("join.py", "def page(record): return {'text': record['body']}\n")
    sides = []
    for terms in ("all rights reserved", "public domain", "some rights reserved"):
        records = [{"body": prose(n, 8), "terms": terms} for n in range(200)]
        dataset = night({"holdout_fraction": 0.3, "formatter": "join:page"}, a=records)
        sides.append(documents_in(dataset, oracle))
    assert sides[0] == sides[1] == sides[2] and summary(dataset)["warnings"] == []


class TestEqualTextsStayTogether:
    """A record keeps its side by its id, but no text may then be on both."""

    settings = {"holdout_fraction": 0.3, "id_column": "id", "block_bytes": 2000}
    pages = [prose(n, 8) for n in range(40)]
    misspelt = [f"teh {text}" for text in pages]

    def assert_apart(self, dataset, oracle, count):
        trained, held_out = ([text.casefold() for text in side] for side in documents_in(dataset, oracle))
        assert set(trained).isdisjoint(held_out) and len(trained + held_out) == count and len(held_out) > 10
        lose_every_shard(dataset)
        assert_valid(dataset, repair=True)

    @pytest.mark.parametrize("when", ["before", "with it", "later", "after another correction"])
    @pytest.mark.parametrize(("rule", "spelling"), [(None, str), (None, str.upper), (2, str)])
    @pytest.mark.slow
    def test_a_copy_of_a_corrected_record(self, night, oracle, when, rule, spelling):
        settings, mirror = self.settings, {"b": named("b", map(spelling, self.pages))}
        with creating_under(rule):
            dataset = night(settings, a=named("a", self.misspelt), **mirror if when == "before" else {})
        held_out = kept_ids(f"{dataset}/holdout")
        night(settings, a=named("a", self.pages), **mirror if when == "with it" else {})
        if when == "after another correction":
            night(settings, a=[*named("a", self.pages), *named("more", ["", ""])])
        if when != "before":
            night(settings, **mirror)
            assert [each for each in kept_ids(f"{dataset}/holdout") if each[0] == "a"] == held_out
        self.assert_apart(dataset, oracle, 80)

    def test_two_records_that_a_correction_makes_equal(self, night, oracle):
        dataset = night(self.settings, a=named("a", self.misspelt + self.pages))
        night(self.settings, a=named("a", self.pages * 2))
        self.assert_apart(dataset, oracle, 80)

    def test_an_append_that_a_correction_overtakes(self, night, mill, oracle, monkeypatch):
        dataset = night(self.settings, a=named("a", self.misspelt))
        write, first = Steps.write, iter([True])

        def overtaken(*arguments):
            if next(first, False):
                night(self.settings, a=named("a", self.pages))
            return write(*arguments)

        monkeypatch.setattr(Steps, "write", overtaken)
        mirror = write_jsonl(Path(dataset).with_name("b.jsonl"), named("b", self.pages))
        with pytest.raises(DataError, match="run the same command again"):
            mill(mirror, output=dataset, append=True, **self.settings)
        mill(mirror, output=dataset, append=True, **self.settings)
        self.assert_apart(dataset, oracle, 80)


@pytest.mark.parametrize(
    ("records", "settings"),
    [
        (documents(90), {}),
        (documents(90), {"packing": "concat", "max_segments_per_seq": 3}),
        (documents(90), {"bos_every_chunk": True, "keep_columns": "id"}),
        ([chat(text[:4], "no", "the", "no") for text in documents(90)], {"task": "sft", "expand_turns": True}),
        ([chat(text[:9], text[9:20]) for text in documents(90)], {"task": "prompts"}),
        ([{"prompt": text[:9], "chosen": " a", "rejected": " b"} for text in documents(90)], {"task": "dpo"}),
    ],
)
def test_shards_that_a_replaced_file_shared_are_rebuilt(night, records, settings):
    settings, records = settings | {"holdout_fraction": 0.3, "id_column": "id"}, numbered(records)
    dataset = night(settings, a=records[:30], b=records[30:60], c=records[60:])
    remove(dataset, ["1"])
    night(settings, b=records[30:35])
    remove(dataset, ["70"], purge=True)
    rows = everything(dataset)
    lose_every_shard(dataset)
    assert_valid(dataset, repair=True, deep=9)
    assert same(everything(dataset), rows)


class TestReading:
    @pytest.mark.parametrize("by", ["tokens", "examples"])
    @pytest.mark.parametrize("window", [None, 2])
    def test_a_new_mixture_has_its_shares_and_no_empty_row(self, night, mill, by, window):
        settings = {"block_bytes": 9000, "packing": "none", "max_target_length": 32}
        other = mill(documents(100, seed=9, longest=5), **settings)
        for version in range(4):
            dataset = night(settings, a=documents(60, seed=version, longest=5), b=documents(40, seed=7, longest=5))
        builder = GrainPipelineBuilder.mix({dataset: 1, other: 1}, by=by).shuffle(0, window=window).with_source_ids()
        ids = np.concatenate([batch["source_ids"] for batch in take(iter(builder.batch(10).build()), 200)])
        assert (ids[:, 0] >= 0).all()
        counted = Counter((ids if by == "tokens" else ids[:, 0]).ravel().tolist())
        assert counted[0] / (counted[0] + counted[1]) == pytest.approx(0.5, abs=0.005)
        planned = builder.batch(10).plan(200 * 10 * 32).totals[dataset].tokens
        assert planned == pytest.approx(np.count_nonzero(ids == 0), rel=0.02)

    @pytest.mark.parametrize("window", [None, 2])
    @pytest.mark.slow
    def test_a_run_under_way_keeps_its_order_and_gets_each_new_row_once(self, night, window, cli, tmp_path):
        settings = {"block_bytes": 3000, "id_column": "id"}
        night(settings, a=named("a", documents(40)), b=named("b", documents(40, seed=1)))
        dataset = night(settings, a=named("a", documents(30, seed=2)))
        builder = GrainPipelineBuilder(dataset).shuffle(0, window=window).batch(1)
        unmoved = [row_keys(batch) for batch in builder.build()]
        batches = iter(builder.build())
        seen = [row_keys(batch) for batch in take(batches, 9)]
        night(settings, c=named("c", documents(20, seed=3)))
        night(settings, c=named("c", documents(20, seed=4)))  # the run never had its first version
        resumed = iter(GrainPipelineBuilder(dataset).shuffle(0, window=window).batch(1).build())
        with pytest.warns(UserWarning, match="move_to_snapshot"):
            resumed.set_state(json.loads(json.dumps(batches.get_state())))
        resumed.move_to_snapshot()
        resumed.set_state(json.loads(json.dumps(resumed.get_state())))
        seen += [row_keys(batch) for batch in resumed]
        assert seen[: len(unmoved)] == unmoved
        assert sorted(key for (key,) in seen) == sorted(row_keys(everything(dataset)))

        (tmp_path / "state.json").write_text(json.dumps(resumed.get_state()))
        for its_id in ("a20", "b3", "c7"):
            found = cli("find", dataset, "--id", its_id, "--state", tmp_path / "state.json", "--json")[1].splitlines()
            steps = [step for step in range(len(seen)) if its_id in {each.id for each in resumed.trace(step)}]
            assert [step for line in found for step in json.loads(line)["steps"]] == steps != []

    def test_a_run_gets_the_rows_that_an_undo_has_filled_again(self, night):
        dataset = night({"block_bytes": 3000, "id_column": "id"}, a=numbered(documents(60)))
        whole = sorted(row_keys(everything(dataset)))
        remove(dataset, list(map(str, range(30))))
        assert summary(dataset)["rows_skipped"] > 0
        batches = iter(GrainPipelineBuilder(dataset).shuffle(0).repeat(None).batch(1).build())
        undo(dataset)
        batches.move_to_snapshot()
        assert sorted(key for batch in take(batches, len(whole)) for key in row_keys(batch)) == whole

    def test_the_odd_removal_moves_no_row_even_for_a_run_with_no_state(self, night):
        pairs = numbered({"prompt": text[:9], "chosen": " a", "rejected": " b"} for text in documents(20))
        dataset = night({"task": "dpo", "id_column": "id"}, a=pairs)
        before = [each.id for each in GrainPipelineBuilder(dataset).shuffle(0).batch(20).trace(0)]
        remove(dataset, ["7"])
        after = [each.id for each in GrainPipelineBuilder(dataset).shuffle(0).batch(20).trace(0)]
        assert after == [its_id for its_id in before if its_id != 7]

    def test_a_source_with_nothing_left_is_refused(self, night, web):
        dataset = night({"id_column": "id"}, a=numbered(["mill"]))
        remove(dataset, ["0"])
        with pytest.raises(UsageError, match="Every record of .*out has been removed"):
            GrainPipelineBuilder.mix({dataset: 1, web: 1}).batch(2).build()


def test_an_undo_takes_back_what_a_correction_had_brought_back(night):
    dataset = night({"dedup": "exact"}, a=["mill", "wheel"], b=["wheel"])
    listed = drops(dataset)
    night({"dedup": "exact"}, a=["mill"])
    undo(dataset)
    assert (texts(dataset), drops(dataset)) == (["mill", "wheel"], listed)
    assert_all_valid(dataset)

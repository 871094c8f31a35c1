"""A takedown is complete, and a dataset that is shared holds no text but what it trains."""

import json
import os
import shutil
from itertools import count

import pytest

from beam_jobs.snapshots.clean import clean
from beam_jobs.snapshots.removal.remove import remove
from beam_jobs.snapshots.undo import undo
from beam_jobs.steps import Steps
from reader import DatasetError, GrainPipelineBuilder, RemovalWarning
from shard_format import DataError, UsageError
from shard_format.io import storage
from shard_format.snapshot import Snapshot
from tests.curation.helpers import kept_ids, numbered, prose
from tests.fixtures import CASES, chat, documents, small_tokenizer, summary, take, texts, write_jsonl
from tests.pinned import second_release as release
from tests.snapshots.helpers import assert_all_valid, assert_valid, documents_in, files_with
from tokenmill.views import removal as removal_view

SECRET = f"Zebulon Quixote {prose(0)}"


def by_id(**texts):
    return [{"id": name, "text": text} for name, text in texts.items()]


def all_ids(dataset):
    held_out = summary(dataset)["records_held_out"] and summary(f"{dataset}/holdout")["tokens"]
    return sorted(kept_ids(dataset) + (kept_ids(f"{dataset}/holdout") if held_out else []))


class TestCopies:
    @pytest.mark.parametrize("task", ["pretrain", "sft"])
    def test_exact_copies_go_under_any_id_and_in_both_splits(self, mill, cli, oracle, task):
        def record(n, text):
            return {"id": n} | (chat(text[:40], "yes") if task == "sft" else {"text": text})

        records = [record(n, SECRET if n % 4 == 0 else prose(n)) for n in range(40)]
        dataset = mill(records, task=task, id_column="id", holdout_fraction=0.5, holdout_key="id", block_bytes=2000)
        assert all({n % 4 for n in kept_ids(split)} == {0, 1, 2, 3} for split in (dataset, f"{dataset}/holdout"))
        assert cli("remove", dataset, "--id=8", "--purge")[1].count("removed, as an exact copy") == 9
        assert all_ids(dataset) == [n for n in range(40) if n % 4]
        assert files_with(dataset, "Zebulon", oracle) == []

    @pytest.mark.parametrize("settings", [{"dedup": "exact"}, {"dedup": "near"}, {"where": "id <> 'named'"}])
    def test_naming_the_copy_that_was_dropped_takes_the_kept_one(self, mill, cli, oracle, settings):
        dataset = mill(by_id(kept=SECRET, named=SECRET, other=prose(1)), id_column="id", **settings)
        assert "id kept: removed, as an exact copy" in cli("remove", dataset, "--id=named", "--purge")[1]
        assert (kept_ids(dataset), files_with(dataset, "Zebulon", oracle)) == (["other"], [])

    @pytest.mark.parametrize("dedup", [None, "exact", "near"])
    def test_near_copies_are_named_and_stay(self, mill, cli, dedup):
        records = by_id(kept=SECRET, named=f"{SECRET} Yes.", quoting=f"{prose(2)} {SECRET} {prose(3)}", other=prose(1))
        dataset = mill(records, id_column="id", dedup=dedup)
        said = cli("remove", dataset, "--id=named")[1]
        assert "id kept: a near copy" in said and "other" not in said
        assert "id quoting: a near copy, with about" in cli("remove", dataset, "--id=kept")[1]
        assert kept_ids(dataset) == ["other", "quoting"]

    def test_a_large_dataset_is_read_for_near_copies_only_by_a_purge(self, mill, cli, monkeypatch):
        monkeypatch.setattr(removal_view, "_BYTES_SEARCHED_AT_ONCE", 0)
        dataset = mill(by_id(named=SECRET, near=f"{SECRET} Yes."), id_column="id")
        assert "Near copies were not searched for" in cli("remove", dataset, "--id=named")[1]
        assert "id near: a near copy" in cli("remove", dataset, "--id=named", "--purge")[1]

    @pytest.mark.parametrize("file", ["a", "b"])
    @pytest.mark.parametrize("id_column", [None, "id"])
    def test_a_purged_records_near_duplicate_stays_out_of_a_correction(self, mill, tmp_path, oracle, file, id_column):
        settings = {"dedup": "near", "id_column": id_column, "output": tmp_path / "out", "append": True}
        files = {"a": by_id(other=prose(1)), "b": by_id(more=prose(2))}
        files[file] += by_id(near=f"{SECRET} Yes.")
        write_jsonl(tmp_path / "raw/b.jsonl", files["b"])
        source = write_jsonl(tmp_path / "raw/a.jsonl", [*by_id(secret=SECRET), *files["a"]])
        dataset = mill(tmp_path / "raw", **settings)
        remove(dataset, records=[(str(source), 1)], purge=True)
        for more in ([], by_id(new=prose(3))):
            write_jsonl(source, files["a"] + more)
            mill(tmp_path / "raw", replace_changed=True, **settings)
            assert files_with(dataset, "Zebulon", oracle) == []
        assert sorted(texts(dataset)) == sorted(map(prose, (1, 2, 3)))

    def test_a_removed_records_id_stays_out_of_its_own_file_alone(self, mill, tmp_path):
        settings = {"id_column": "id", "output": tmp_path / "out", "append": True, "replace_changed": True}
        source = write_jsonl(tmp_path / "raw/a.jsonl", numbered(["mill", SECRET, "wheel"]))
        remove(dataset := mill(tmp_path / "raw", **settings), records=[(str(source), 2)])
        write_jsonl(tmp_path / "raw/b.jsonl", numbered(["stone", "river"]))
        for version in (["mill", f"{SECRET} Edited.", "wheel"], ["mill", "wheel"]):  # the second shifts the ids
            write_jsonl(source, numbered(version))
            assert texts(mill(tmp_path / "raw", **settings)) == ["mill", "wheel", "stone", "river"]
        assert texts(mill(tmp_path / "raw", id_column="id", exclude_removed=dataset)) == texts(dataset)

    @pytest.mark.parametrize("purge", [False, True])
    @pytest.mark.parametrize("id_column", [None, "id"])
    @pytest.mark.parametrize("dedup", [None, "exact"])
    def test_a_correction_of_spacing_brings_no_copy_back_and_a_copys_id_is_free(
        self, mill, tmp_path, purge, id_column, dedup
    ):
        def night(ending, last):
            write_jsonl(tmp_path / "raw/a.jsonl", by_id(secret=SECRET + ending, a="mill" + ending))
            write_jsonl(tmp_path / "raw/b.jsonl", by_id(copy=SECRET + ending, rewritten=last))
            settings = {"id_column": id_column, "dedup": dedup, "append": True, "replace_changed": True}
            return mill(tmp_path / "raw", output=tmp_path / "out", **settings)

        remove(night("  ", SECRET + "  "), records=[(str(tmp_path / "raw/a.jsonl"), 1)], purge=purge)
        for ending in (" ", ""):
            assert texts(night(ending, "wheel")) == ["mill" + ending, "wheel"]

    def test_a_near_duplicate_stays_out_whether_it_comes_before_the_removal_or_after(self, mill, tmp_path):
        settings = {"dedup": "near", "id_column": "id", "output": tmp_path / "out", "append": True}
        for name, records in {"a": by_id(secret=SECRET, other=prose(1)), "b": by_id(near=f"{SECRET} Yes.")}.items():
            write_jsonl(tmp_path / f"raw/{name}.jsonl", records)
            remove(dataset := mill(tmp_path / "raw", **settings), ["secret"])
        assert kept_ids(dataset) == ["other"]
        assert texts(mill(tmp_path / "raw", exclude_removed=dataset)) == [prose(1)]

    def test_a_record_that_the_formatter_never_saw_takes_its_formatted_copies(self, mill, write_module, cli, tmp_path):
        write_module("shout.py", "def upper(r): return {'text': (r.get('question', '') + r['text']).upper()}\n")
        records = by_id(low=SECRET, high=SECRET, other=prose(1))
        records += [{"id": name, "question": prose(n), "text": prose(9)} for n, name in enumerate(["low-2", "high-2"])]
        records = [record | {"meta": {"score": int(record["id"][:3] != "low")}} for record in records]
        settings = {"id_column": "id", "where": "meta.score > 0", "formatter": "shout:upper", "append": True}
        dataset = mill(records, **settings)
        assert "id high: removed, as an exact copy" in cli("remove", dataset, "--id=low", "--id=low-2", "--purge")[1]
        later = {"id": "later", "question": prose(0), "text": prose(9), "meta": {"score": 2}}
        assert kept_ids(mill([later], output=dataset, **settings)) == ["high-2", "other"]

    def test_a_part_that_equals_its_raw_record_takes_no_other_part(self, mill, write_module):
        write_module("twice.py", "def both(r): return [r, {'id': 'upper', 'text': r['text'].upper()}]\n")
        remove(dataset := mill(by_id(plain=SECRET), id_column="id", formatter="twice:both"), ["plain"])
        assert kept_ids(dataset) == ["upper"]

    @pytest.mark.parametrize("purge", [False, True])
    def test_a_near_duplicate_is_kept_out_by_its_words_and_not_by_its_id(self, mill, cli, tmp_path, purge):
        def night(*files):
            for name, records in zip("ab", files, strict=True):
                write_jsonl(tmp_path / f"raw/{name}.jsonl", records)
            settings = {"id_column": "id", "dedup": "near", "append": True, "replace_changed": True}
            return mill(tmp_path / "raw", output=tmp_path / "out", **settings)

        dataset = night(by_id(secret=SECRET, a="mill"), by_id(near=f"{SECRET} Yes. "))
        cli("remove", dataset, "--id=secret", *["--purge"] * purge)
        assert texts(night(by_id(a="mill"), by_id(near=f"{SECRET} Yes."))) == ["mill"]
        assert texts(night(by_id(a="mill"), by_id(near="wheel"))) == ["mill", "wheel"]

    def test_chats_are_not_near_copies_for_what_they_all_have(self, mill, cli):
        asked = [f"{prose(0, 8)}?", f"{prose(0, 8)} too?", *(f"{prose(n, 8)}?" for n in range(1, 9))]
        records = numbered(chat(question, "yes") for question in asked)
        dataset = mill(records, task="sft", id_column="id", system=prose(99), max_target_length=900)
        said = cli("remove", dataset, "--id=0")[1]
        assert said.count("a near copy, with") == 1 and "id 1: a near copy" in said

    def test_a_purged_rejected_record_stays_out_once_its_line_is_fixed(self, mill, cli, tmp_path):
        settings = {"id_column": "id", "max_bad_records": 1, "append": True, "replace_changed": True}
        source = write_jsonl(tmp_path / "a.jsonl", [*by_id(a="mill"), {"id": "b", "body": SECRET}])
        said = cli("remove", dataset := mill(source, **settings), f"--record={source}:2", "--purge")[1]
        assert "its copies could not be searched for, as the task can read no text in it" in said
        assert texts(mill(write_jsonl(source, by_id(a="mill", b=SECRET)), output=dataset, **settings)) == ["mill"]

    def test_a_dropped_records_near_copies_are_named_unless_its_file_is_gone(self, mill, cli, tmp_path):
        source = write_jsonl(tmp_path / "a.jsonl", by_id(low=SECRET, near=f"{SECRET} Yes."))
        dataset = mill(source, id_column="id", where="id <> 'low'")
        assert "id near: a near copy" in cli("remove", dataset, "--id=low")[1]
        source.unlink()
        assert "could not be searched for, as " + f"{source} is gone" in cli("remove", dataset, "--id=low")[1]

    def test_a_rejected_record_can_be_purged(self, mill, write_module, cli, tmp_path, oracle):
        write_module("picky.py", "def check(r): return {'text': r['text'], 'n': int(r['id'])}\n")
        source = write_jsonl(tmp_path / "a.jsonl", by_id(**{"1": prose(1), "odd": SECRET, "3": SECRET}))
        dataset = mill(source, formatter="picky:check", max_bad_records=1)
        said = cli("remove", dataset, "--record", f"{source}:2", "--purge")[1]
        assert "was already left out (rejected: the formatter failed (ValueError))" in said
        assert files_with(dataset, "Zebulon", oracle) == []
        assert texts(mill(source, exclude_removed=dataset, columns="id,text")) == [f"1\n\n{prose(1)}"]
        assert cli("remove", dataset, "--record", f"{source}:4")[0] == 2


class TestOtherVersions:
    @pytest.fixture
    def night(self, mill, tmp_path):
        def run(texts, **settings):
            source = write_jsonl(tmp_path / "a.jsonl", numbered(texts))
            return mill(source, output=tmp_path / "out", append=True, replace_changed=True, **settings), source

        return run

    @pytest.mark.parametrize(("id_column", "old"), [(None, f"{SECRET} "), ("id", "Zebulon, in other words.")])
    def test_a_purge_erases_what_the_record_was_before_a_correction(self, night, cli, oracle, id_column, old):
        night([prose(2), prose(3)], id_column=id_column)  # in which its id was another record's
        night([prose(1), old, prose(3)], id_column=id_column)
        dataset, source = night([prose(1), SECRET, prose(3)], id_column=id_column)
        assert (
            "in snapshot 2: erased, as another version" in cli("remove", dataset, f"--record={source}:2", "--purge")[1]
        )
        assert files_with(dataset, "Zebulon", oracle) == []
        assert texts(dataset) == [prose(1), prose(3)]
        assert documents_in(dataset, oracle, snapshot=1) == [sorted([prose(2), prose(3)])]
        assert_all_valid(dataset)

    @pytest.mark.parametrize("purge", [False, True])
    @pytest.mark.parametrize("by", ["id", "record"])
    def test_a_text_that_once_had_its_id_stays(self, night, mill, cli, tmp_path, purge, by):
        night([prose(1), SECRET], id_column="id")
        dataset, source = night([SECRET], id_column="id")
        mill(by_id(moved=prose(1)), output=dataset, append=True, id_column="id")
        cli("remove", dataset, "--id=0" if by == "id" else f"--record={source}:1", *["--purge"] * purge)
        assert texts(dataset) == [prose(1)]

    def test_a_lost_shard_that_held_only_another_version_never_returns(self, night, cli, oracle):
        dataset, _ = night([prose(1), "Zebulon, in other words."], id_column="id")
        first = Snapshot.open(dataset).shard_path(0)
        _, source = night([prose(1), SECRET], id_column="id")
        os.remove(first)
        cli("remove", dataset, f"--record={source}:2", "--purge")
        write_jsonl(source, numbered([prose(1), "Zebulon, in other words."]))
        assert "has since been purged" in "".join(cli("verify", dataset, "--snapshot=1", "--repair")[1:])
        assert files_with(dataset, "Zebulon", oracle) == []
        undo(dataset)
        with pytest.raises(DataError, match="Snapshot 1 lacks a shard"):
            undo(dataset)

    def test_one_that_nothing_identifies_is_named_and_the_remedy_works(self, night, cli, oracle):
        night([prose(1), f"{SECRET} Yes."])
        dataset, source = night([prose(1), SECRET])
        record = f"--record={source}:2"
        assert "is only in older snapshots" in cli("remove", dataset, record, "--snapshot=1")[1]
        assert "in snapshot 1: a near copy" in cli("remove", dataset, record, "--purge")[1]
        assert cli("remove", dataset, record, "--snapshot=1", "--purge")[0] == 0
        assert files_with(dataset, "Zebulon", oracle) == []

    @pytest.mark.parametrize("is_replaced", [False, True])
    def test_a_shard_that_an_older_snapshot_lost_blocks_no_purge_and_never_returns(
        self, night, cli, oracle, is_replaced
    ):
        dataset, _ = night([prose(1), SECRET, SECRET], id_column="id")
        first = Snapshot.open(dataset).shard_path(0)
        night([prose(2), SECRET, SECRET], id_column="id") if is_replaced else remove(dataset, ["0"])
        os.remove(first)
        assert "lack 1 shard" in cli("remove", dataset, "--id=1", "--purge")[1]
        assert cli("verify", dataset, "--snapshot=1", "--repair")[0] == 1
        assert files_with(dataset, "Zebulon", oracle) == []
        assert_valid(dataset)


@pytest.fixture(scope="module")
def other_tokenizer(tmp_path_factory):
    return small_tokenizer(tmp_path_factory.mktemp("other"), specials=("<a>", "<b>", "<c>"), added=("the",))


class TestExcludeRemoved:
    @pytest.fixture
    def old(self, mill, tmp_path, cli):
        records = by_id(other=prose(1), secret=SECRET, near=f"{SECRET} Yes.", low=f"Zebulon {prose(2)}")
        write_jsonl(tmp_path / "raw/a.jsonl", [record | {"title": "On mills"} for record in records])
        dataset = mill(tmp_path / "raw", id_column="id", dedup="near", where="id <> 'low'")
        assert cli("remove", dataset, "--id=secret", "--id=low", "--purge")[0] == 0
        return dataset

    @pytest.mark.parametrize(
        "settings",
        [
            {"max_target_length": 100},
            {"tokenizer": "other", "id_column": "id"},
            {"columns": "title,text"},
            {"task": "sft", "columns": "title,text", "max_target_length": 900},
            {"formatter": "shout:upper", "id_column": "title"},
        ],
    )
    @pytest.mark.slow
    def test_a_rebuilt_dataset_lacks_them_whatever_its_settings(
        self, old, mill, tmp_path, write_module, other_tokenizer, settings
    ):
        write_module("shout.py", "def upper(record): return {'text': record['text'].upper()}\n")
        (tmp_path / "raw").rename(moved := tmp_path / "moved")
        settings = settings | {"output": tmp_path / "new", "append": True}
        if "tokenizer" in settings:
            settings["tokenizer"] = other_tokenizer
        assert summary(mill(moved, exclude_removed=old, **settings))["records_kept"] == 1
        later = [{"id": "again", "title": "On mills", "text": SECRET}]
        assert summary(mill(later, **settings))["records_kept"] == 1, "they are now its own"

    def test_later_removals_reach_a_dataset_that_has_the_records(self, old, mill, tmp_path, tokenizer, cli):
        line = ["prepare", "--input", tmp_path / "raw", "--output", tmp_path / "new", "--tokenizer", tokenizer]
        line += ["--max-target-length=100"]
        cli(*line)
        assert "--exclude-removed took 3 records out" in cli(*line, "--exclude-removed", old)[1]
        assert texts(tmp_path / "new") == [prose(1)]
        assert cli(*line, "--exclude-removed", old)[1].startswith("Nothing to do")

    def test_the_preview_and_the_estimate_leave_them_out(self, old, tmp_path, tokenizer, cli):
        flags = [
            "--input",
            tmp_path / "raw",
            "--tokenizer",
            tokenizer,
            "--max-target-length=64",
            "--exclude-removed",
            old,
        ]
        shown = cli("preview", *flags, "--records=4")[1]
        assert prose(1).split()[0] in shown and "Zebulon" not in shown
        assert "dropped   3\n" in cli("prepare", *flags, "--output", tmp_path / "new", "--dry-run")[1]

    def test_where_nothing_can_tell_it_stops_and_the_remedies_work(self, old, mill, tmp_path):
        source = tmp_path / "raw/a.jsonl"
        source.write_text(source.read_text().replace("On mills", "On wheels"))
        with pytest.raises(
            UsageError, match="record . of .*a.jsonl went into .* removed.* has changed since .*--id-column"
        ):
            mill(source, exclude_removed=old, columns="title,text")
        assert kept_ids(mill(source, exclude_removed=old, columns="title,text", id_column="id")) == ["other"]
        assert texts(mill(source, exclude_removed=old)) == [prose(1)]
        with pytest.raises(UsageError, match="--exclude-removed: There is no dataset"):
            mill(source, exclude_removed=tmp_path / "absent")

    @pytest.mark.parametrize("middle", [{"where": "id = 'other'"}, {"formatter": "shout:upper"}, "re-chunked"])
    @pytest.mark.parametrize("last", [{}, {"formatter": "shout:titled"}, {"columns": "title,text"}])
    @pytest.mark.slow
    def test_they_pass_through_a_second_dataset(self, old, mill, tmp_path, write_module, middle, last):
        code = "def upper(r): return {'text': r['text'].upper()}\ndef titled(r): return {'text': '# ' + r['text']}\n"
        write_module("shout.py", code)
        source, settings = (old, {}) if middle == "re-chunked" else (tmp_path / "raw", middle)
        second = mill(source, exclude_removed=old, **settings)
        assert summary(mill(tmp_path / "raw", exclude_removed=second, **last))["records_kept"] == 1

    @pytest.mark.parametrize("purge", [False, True])
    def test_those_of_a_re_chunked_dataset_reach_one_from_the_files(self, mill, tmp_path, other_tokenizer, purge):
        source = write_jsonl(tmp_path / "a.jsonl", [prose(1), SECRET])
        remove(short := mill(first := mill(source), max_target_length=32), records=[(str(source), 2)], purge=purge)
        assert summary(mill(source, exclude_removed=short, tokenizer=other_tokenizer))["records_kept"] == 1
        shutil.rmtree(first)
        with pytest.raises(UsageError, match="its source dataset .* is gone"):
            mill(source, exclude_removed=short, tokenizer=other_tokenizer)

    def test_a_copy_of_a_record_whose_line_was_deleted_is_never_let_in(self, mill, tmp_path, write_module):
        def page(name, text):
            return {"id": name, "title": "On mills", "text": text}

        write_module("shout.py", "def upper(record): return {'text': record['text'].upper()}\n")
        raw, settings = tmp_path / "raw", {"output": tmp_path / "old", "append": True, "id_column": "id"}
        write_jsonl(raw / "a.jsonl", [page("a", prose(1)), page("secret", SECRET)])
        remove(old := mill(raw, **settings), ["secret"], purge=True)
        write_jsonl(raw / "a.jsonl", [page("a", prose(1))])
        mill(raw, replace_changed=True, **settings)
        other = {"exclude_removed": old, "columns": "title,text", "id_column": "id"}
        assert kept_ids(mill(raw, **other)) == ["a"]
        write_jsonl(raw / "b.jsonl", [page("copy", SECRET)])
        assert texts(mill(raw, exclude_removed=old, formatter="shout:upper")) == [prose(1).upper()]
        with pytest.raises(UsageError, match="First --append these files to that dataset"):
            mill(raw, **other)
        mill(raw, **settings)
        write_jsonl(raw / "c.jsonl", [page("c", prose(2))])
        assert kept_ids(mill(raw, **other)) == ["a", "c"]

    def test_an_append_needs_no_flag_for_later_removals_nor_the_old_dataset(self, mill, tmp_path, caplog):
        source, settings = write_jsonl(tmp_path / "a.jsonl", [prose(1), SECRET]), {"append": True}
        old = mill(source)
        settings["output"] = mill(source, exclude_removed=old)
        remove(old, records=[(str(source), 2)])
        assert sorted(texts(mill([SECRET, prose(2)], **settings))) == sorted(map(prose, (1, 2)))
        shutil.rmtree(old)
        remove(mill(source, output=old, max_target_length=32), records=[(str(source), 1)])  # another, in its place
        assert sorted(texts(mill([SECRET, prose(3)], **settings))) == sorted(map(prose, (1, 2, 3)))
        assert f"{old} is gone" in caplog.text

    @pytest.mark.parametrize("is_inherited", [False, True])
    def test_with_no_flag_a_copy_that_only_the_old_dataset_can_tell_stays_out(self, mill, tmp_path, is_inherited):
        raw, old = tmp_path / "raw", tmp_path / "old"
        secret, other, later = ({"title": "On mills", "text": text} for text in (SECRET, prose(1), prose(2)))
        source = write_jsonl(raw / "a.jsonl", [secret, other])
        remove(mill(raw, output=old), records=[(str(source), 1)], purge=True)
        write_jsonl(source, [other])
        mill(raw, output=old, append=True, replace_changed=True)
        new = mill(raw, exclude_removed=old, columns="title,text")
        new = mill(raw, exclude_removed=new, columns="title,text") if is_inherited else new
        settings = {"output": new, "append": True, "columns": "title,text"}
        write_jsonl(raw / "b.jsonl", [secret, later])
        with pytest.raises(UsageError, match="First --append these files to that dataset"):
            mill(raw, **settings)
        mill(raw, output=old, append=True)
        moved = old.rename(tmp_path / "moved")
        with pytest.raises(UsageError, match="Give its present place to --exclude-removed"):
            mill(raw, **settings)
        assert texts(mill(raw, exclude_removed=moved, **settings)) == [f"On mills\n\n{prose(n)}" for n in (1, 2)]
        assert summary(mill(raw, **settings))["records_kept"] == 2

    def test_all_of_a_record_stays_out_if_the_formatter_cuts_it_anew(self, mill, write_module, tmp_path):
        write_module("cut.py", "def cut(r, n): return [{'text': r['text'][at : at + n]} for at in range(0, 80, n)]\n")
        source = write_jsonl(tmp_path / "a.jsonl", [SECRET, prose(1)])
        remove(old := mill(source, formatter="cut:cut", formatter_args={"n": 40}), records=[(str(source), 1)])
        new = mill(source, exclude_removed=old, formatter="cut:cut", formatter_args={"n": 20})
        assert summary(new)["records_kept"] == 4

    def test_a_deleted_lines_copy_that_the_old_condition_hid_is_never_let_in(self, mill, tmp_path, write_module):
        write_module("shout.py", "def upper(r): return {'text': r['text'].upper()}\ndef same(r): return r\n")
        raw = tmp_path / "raw"
        settings = {"output": tmp_path / "old", "append": True, "formatter": "shout:upper", "where": "id <> 'low'"}
        write_jsonl(raw / "b.jsonl", by_id(low=SECRET))
        source = write_jsonl(raw / "a.jsonl", by_id(secret=SECRET, a=prose(1)))
        remove(old := mill(raw, **settings), records=[(str(source), 1)], purge=True)
        write_jsonl(source, by_id(a=prose(1)))
        mill(raw, replace_changed=True, **settings)
        assert texts(mill(raw, exclude_removed=old)) == [prose(1)]
        other = {"exclude_removed": old, "formatter": "shout:same", "append": True}
        with pytest.raises(UsageError, match="give its --where"):
            mill(raw, **other)
        new = mill(raw, where=settings["where"], **other)
        write_jsonl(raw / "c.jsonl", by_id(copy=SECRET))
        with pytest.raises(UsageError, match="First --append"):
            mill(raw, output=new, where=settings["where"], **other)

    def test_the_second_releases_removals_reach_another_tokenizer(self, mill, other_tokenizer):
        with release.raw_files():
            source, old = f"{release.HOME}/inputs/plain/a.jsonl", release.GOLDEN / "datasets/plain"
            found = texts(mill(source, tokenizer=other_tokenizer, exclude_removed=old))
        assert len(found) == 8 and prose(2, 56) not in found


class TestNoStoredText:
    def test_a_masked_address_is_in_neither_the_dataset_nor_the_report(self, mill, write_module, cli, oracle, tmp_path):
        case = CASES / "curation/pii-excerpt"
        write_module("mask.py", (case / "mask.py").read_text())
        dataset = mill(case / "in.jsonl", where="score>=3", formatter="mask:mask", output=tmp_path / "shared/out")
        cli("report", dataset, "--output", tmp_path / "shared/report.html")
        assert files_with(tmp_path / "shared", "@example.org", oracle) == []
        assert "@example.org" not in cli("dropped", dataset)[1] + cli("dropped", dataset, "--json")[1]
        shown = cli("dropped", dataset, "--text", "--limit=1")[1].splitlines()
        assert shown[1:] == [
            "│ Contact the office at desk@example.org about the results.",
            "1 dropped record, and --limit leaves out more.",
        ]

    @pytest.mark.parametrize(
        "settings",
        [
            {"where": "text NOT LIKE 'Zeb%'"},
            {"where": "CAST(score AS INTEGER) > 0"},
            {"keep_columns": "score:number"},
            {"quality": "gopher", "quality_thresholds": {"max_words": 81}},
            {"decontaminate": "quiz.jsonl"},
            {"formatter": "picky:drop"},
            {"formatter": "picky:fail"},
            {"task": "sft", "max_target_length": 900},
        ],
    )
    def test_no_reason_to_drop_or_reject_a_record_stores_its_text(self, mill, write_module, oracle, tmp_path, settings):
        code = (
            "from beam_jobs import Dropped\ndef drop(r): return Dropped('odd', r['text']) if 'Z' in r['text'] else r\n"
        )
        write_module("picky.py", code + "def fail(r): return r if 'Z' not in r['text'] else int(r['text'])\n")
        write_jsonl(tmp_path / "quiz.jsonl", [SECRET])
        odd = {"text": SECRET, "score": SECRET, "messages": [{"role": SECRET, "content": "a"}]}
        records = [{"text": prose(1), "score": "1", **chat("a", "b")}] * 60 + [odd]
        try:
            mill(records, output=tmp_path / "out", **settings)
        except DataError as error:
            assert "ebulon" in str(error), "the user is told all"
        assert summary(mill(records, output=tmp_path / "out", max_bad_records=1, **settings))["records_kept"] == 60
        assert files_with(tmp_path / "out", "ebulon", oracle) == []

    def test_a_text_that_cannot_be_read_again_says_why(self, mill, cli, tmp_path):
        dataset = mill(source := write_jsonl(tmp_path / "a.jsonl", ["mill", "mill"]), dedup="exact")
        assert "difference: none in their words" in cli("dropped", dataset, "--text")[1]
        write_jsonl(source, ["mill", "stone"])
        shown = json.loads(cli("dropped", dataset, "--text", "--json")[1])
        assert "text" not in shown and "has changed since it was read" in shown["not_read"]

    def test_a_purge_clears_what_the_second_release_stored_and_finds_its_copies(self, tmp_path, oracle, cli):
        curated, plain = (shutil.copytree(release.GOLDEN / "datasets" / n, tmp_path / n) for n in ("curated", "plain"))
        stored = ("Zebulon", "mail is 'zebulon", prose(90, 16), prose(1, 56)[:40], prose(0, 56)[:40])
        assert all(files_with(curated, words, oracle) for words in stored)
        assert cli("remove", curated, "--id=p1", "--id=p20", "--purge")[0] == 0
        assert [files_with(curated, words, oracle) for words in stored] == [[]] * len(stored)
        assert "id p0: removed, as an exact copy" in cli("remove", plain, "--id=p8", "--purge")[1].replace(
            " (held out)", ""
        )
        assert files_with(plain, prose(0, 56)[:40], oracle) == []
        for dataset in (curated, plain):
            assert_all_valid(dataset)


class TestPurgeAndOthers:
    @pytest.fixture
    def settings(self, tmp_path):
        return {"id_column": "id", "output": tmp_path / "out", "append": True, "block_bytes": 1500}

    @pytest.fixture
    def dataset(self, mill, settings):
        mill(numbered([SECRET, *documents(20)]), **settings)
        return mill(by_id(later=prose(1)), **settings)

    def test_a_dead_runs_shards_go_and_an_innocent_run_goes_on(self, dataset, mill, settings, oracle, monkeypatch):
        committed = files_with(dataset, "Zebulon", oracle)
        with pytest.raises(DataError):
            mill([*by_id(copy=SECRET), *numbered(documents(20, seed=1)), {"text": 7}], **settings)
        assert len(files_with(dataset, "Zebulon", oracle)) > len(committed)
        write, blocks = Steps.write, count()
        monkeypatch.setattr(
            Steps, "write", lambda *a: (next(blocks) == 2 and remove(dataset, ["0"], purge=True), write(*a))[1]
        )
        mill(by_id(**{f"n{n}": prose(n + 2) for n in range(12)}), **settings)
        assert (summary(dataset)["records_kept"], files_with(dataset, "Zebulon", oracle)) == (33, [])

    @pytest.mark.parametrize("follower", [pytest.param(undo, marks=pytest.mark.slow), lambda root: clean(root, 9e9)])
    @pytest.mark.slow
    def test_a_killed_purge_has_not_begun_or_is_finished_by_the_next_command(self, dataset, oracle, tmp_path, follower):
        flush, finished = storage._flush, 0
        for last in count():
            copy, writes = shutil.copytree(dataset, tmp_path / f"copy-{last}"), count()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(storage, "_flush", lambda local: flush(local) if next(writes) < last else 1 / 0)  # noqa: B023
                try:
                    remove(str(copy), ["0"], purge=True)
                    break
                except ZeroDivisionError:
                    has_begun = (copy / "runs/purge.json").exists()
            try:
                follower(str(copy))
            except DataError as error:
                assert "look at it first" in str(error)
            assert bool(files_with(copy, "Zebulon", oracle)) != has_begun
            assert_all_valid(copy)
            finished += has_begun
        assert finished > 3

    def test_a_reader_that_meets_a_purged_shard_is_told_how_to_go_on(self, dataset):
        def reader():
            return iter(GrainPipelineBuilder(dataset).shuffle(0).repeat(None).batch(2).reading(prefetch=0).build())

        batches = reader()
        state = batches.get_state()
        remove(dataset, ["0"], purge=True)
        with pytest.raises(DatasetError, match="have been purged .* Restart from your last checkpoint"):
            take(batches, 99)
        with pytest.warns(RemovalWarning):
            (batches := reader()).set_state(state)
        assert len(take(batches, 99)) == 99

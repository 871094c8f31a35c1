"""A file is known by its content, wherever it is and whatever its time stamp."""

import gzip
import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_jobs import Recipe, prepare
from beam_jobs.plan.append import held_files
from beam_jobs.sources.io import streams
from beam_jobs.steps import Steps
from shard_format import DataError, UsageError
from tests.fixtures import documents, summary, texts, write_jsonl
from tests.pinned import cases

DOCUMENTS = documents(120)


def write_as(path, docs):
    lines = write_jsonl(path, docs).read_bytes()
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(lines, mtime=0))
    elif path.suffix == ".parquet":
        pq.write_table(pa.table({"unread": docs[::-1], "text": docs}), path, row_group_size=20)
    elif path.suffix == ".csv":
        path.write_text("text\n" + "".join(f'"{text}"\n' for text in docs))
    elif path.suffix == ".json":
        path.write_text(json.dumps([{"text": text} for text in docs]))
    return path


@pytest.fixture
def opened(monkeypatch):
    """The names of the inputs that are opened to be hashed, as against looked into or tokenized."""
    names, content_of = [], held_files.content_of
    monkeypatch.setattr(held_files, "content_of", lambda piece: names.append(piece.path) or content_of(piece))
    return names


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.csv", "a.json"])
def test_a_moved_copied_renamed_or_touched_file_is_not_added_again(mill, tmp_path, name, cli):
    settings = {"output": tmp_path / "out", "append": True, "block_bytes": 8000}
    mill(write_as(tmp_path / "raw" / name, DOCUMENTS).parent, **settings)
    raw = (tmp_path / "raw").rename(tmp_path / "moved")
    mill(raw, **settings)
    shutil.copy(raw / name, raw / f"copy-of-{name}")
    os.utime(raw / name, (5, 5))
    mill(raw, **settings | {"append": False})
    assert summary(tmp_path / "out")["snapshot"] == 1
    write_jsonl(raw / "new.jsonl", ["new"])
    assert sorted(texts(mill(raw, **settings))) == sorted([*DOCUMENTS, "new"])
    assert cli("verify", tmp_path / "out", "--deep", "--sample", "all")[0] == 0


def test_a_corpus_is_read_once_after_it_moves_and_never_while_it_is_unchanged(nightly, mill, tmp_path, opened):
    nightly(1, 2)
    nightly(3)
    assert opened == []
    moved = (tmp_path / "raw").rename(tmp_path / "moved")
    mill(moved, output=tmp_path / "out", append=True)
    write_jsonl(moved / "4.jsonl", documents(30, seed=4))
    mill(moved, output=tmp_path / "out", append=True)
    assert sorted(opened) == [f"{moved}/{day}.jsonl" for day in (1, 2, 3)]


def test_the_hash_costs_no_second_read_of_a_file_of_lines(mill, tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "unread": "x" * 5000} for text in documents(2000)])
    counts, readinto = [], streams._LocalFile.readinto
    monkeypatch.setattr(streams._LocalFile, "readinto", lambda *given: counts.append(readinto(*given)) or counts[-1])
    mill(source, block_bytes=1 << 29, max_target_length=2048, workers=1)
    assert source.stat().st_size <= sum(counts) < 1.5 * source.stat().st_size


@pytest.mark.parametrize("place", [0, 0.5, 1])
def test_another_file_of_the_same_size_and_name_is_new(mill, tmp_path, place):
    edited = list(DOCUMENTS)
    number = int(place * (len(edited) - 1))
    edited[number] = "9" + edited[number][1:]
    for folder, docs in (("a", DOCUMENTS), ("b", edited)):
        source = write_jsonl(tmp_path / folder / "part-0.jsonl", docs)
        os.utime(source, (5, 5))
        dataset = mill(source, output=tmp_path / "out", append=True, block_bytes=8000)
    assert texts(dataset) == DOCUMENTS + edited


def test_an_edit_that_keeps_the_size_and_the_time_is_noticed_and_the_remedies_work(nightly, mill, tmp_path):
    nightly(1, 2)
    source = tmp_path / "raw/1.jsonl"
    original, stamp = source.read_bytes(), source.stat().st_mtime_ns
    source.write_bytes(original.replace(b"mill", b"mull"))
    os.utime(source, ns=(stamp, stamp))
    with pytest.raises(UsageError, match="1.jsonl has changed since .* Put it back as it was, or leave it out"):
        nightly(3)
    mill(tmp_path / "raw/[23].jsonl", output=tmp_path / "out", append=True)
    source.write_bytes(original)
    assert texts(nightly()) == [text for day in (1, 2, 3) for text in documents(30, day)]


def test_a_moved_file_is_found_among_many_of_its_size(mill, tmp_path, monkeypatch):
    monkeypatch.setattr(held_files, "_HELD_UNSEEN", 1)
    for number in range(9):
        write_jsonl(tmp_path / f"raw/{number}.jsonl", [str(number)])
    mill(tmp_path / "raw", output=tmp_path / "out")
    (tmp_path / "raw/8.jsonl").rename(tmp_path / "raw/moved.jsonl")
    write_jsonl(tmp_path / "raw/new.jsonl", ["9"])
    assert texts(mill(tmp_path / "raw", output=tmp_path / "out", append=True)) == list("0123456789")


def test_two_files_that_swap_names_are_both_known(nightly, tmp_path):
    nightly(1, 2)
    for old, new in (("1", "x"), ("2", "1"), ("x", "2")):
        (tmp_path / f"raw/{old}.jsonl").rename(tmp_path / f"raw/{new}.jsonl")
    assert summary(nightly())["snapshot"] == 1


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("how", ["renamed over", "overwritten"])
def test_no_block_of_a_file_that_was_replaced_mid_run_is_kept(mill, tmp_path, monkeypatch, name, how):
    for buffer in ("streams._BUFFER", "lines._BYTES_AT_ONCE", "compression._BYTES_AT_ONCE"):
        monkeypatch.setattr(f"beam_jobs.sources.io.{buffer}", 4096)
    monkeypatch.setattr("beam_jobs.sources.io.compression._STORED_AT_ONCE", 1024)
    docs = documents(600)  # more than is buffered
    source, write = write_as(tmp_path / name, docs), Steps.write
    original = shutil.copy2(source, tmp_path / "original")
    wrong = write_as(tmp_path / f"wrong-{name}", [text.replace("mill", "mull") for text in docs])

    def replace_and_write(*given):
        if wrong.exists() and how == "overwritten":
            source.write_bytes(wrong.read_bytes())
            wrong.unlink()
        elif wrong.exists():
            wrong.replace(source)
        return write(*given)

    settings = {"output": tmp_path / "out", "block_bytes": source.stat().st_size // 8, "max_target_length": 512}
    with monkeypatch.context() as patch, pytest.raises(DataError, match=f"{name} has changed"):
        patch.setattr(Steps, "write", replace_and_write)
        mill(source, **settings)
    shutil.copy2(original, source)
    assert texts(mill(source, **settings)) == docs


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize(
    ("suffix", "settings", "copies"),
    [
        (".jsonl", {}, 1),
        (".txt", {"text_unit": "line"}, 1),
        (".txt", {"text_unit": "line", "where": "path = 'b.txt' or path = 'a.txt'"}, 2),
        (".txt", {}, 2),
        (".py", {}, 2),
    ],
)
def test_a_copy_fares_alike_in_one_run_and_in_an_append(mill, tmp_path, at_once, suffix, settings, copies):
    raw, settings = tmp_path / "raw", settings | {"output": tmp_path / "out", "append": True}
    original = write_jsonl(raw / f"a{suffix}", ["one"])
    if not at_once:
        mill(raw, **settings)
    shutil.copy(original, raw / f"b{suffix}")
    assert summary(mill(raw, **settings))["records_kept"] == copies
    assert summary(mill(raw.rename(tmp_path / "moved"), **settings))["records_kept"] == copies


def test_a_stage_of_ours_makes_no_copied_file_of_lines_a_new_one(mill, tmp_path):
    settings = {"output": tmp_path / "out", "append": True, "text_unit": "line", "mask_pii": True}
    original = write_jsonl(tmp_path / "raw/a.txt", ["one", "two"])
    mill(original.parent, **settings)
    shutil.copy(original, original.with_name("b.txt"))
    assert summary(mill(original.parent, **settings))["records_kept"] == 2


def test_a_folder_of_test_data_stops_the_job_however_long_its_name(mill, tmp_path):
    inputs = [write_jsonl(tmp_path / name / "a.jsonl", [name]) for name in ("web", "mmlu_pro_test_set_v2")]
    with pytest.raises(UsageError, match="mmlu_pro_test_set_v2.*--split"):
        mill(tuple(map(str, inputs)))


@pytest.mark.parametrize("at_once", [True, False])
def test_a_copy_that_is_read_with_other_settings_is_another_file(mill, tmp_path, at_once):
    files = {name: write_jsonl(tmp_path / f"{name}.jsonl", [{"a": "one", "b": "two"}]) for name in "ab"}
    inputs = tuple({"path": str(path), "columns": name} for name, path in files.items())
    settings = {"output": tmp_path / "out", "append": True}
    mill(inputs if at_once else inputs[:1], **settings)
    assert texts(mill(inputs, **settings)) == ["one", "two"]
    files["a"].touch()
    assert texts(mill(inputs, **settings)) == ["one", "two"]


def test_a_skipped_copy_is_named_and_only_files_of_one_size_are_read(tmp_path, tokenizer, cli, opened):
    for name, text in zip("abcd", ["one", "one", "two", "three"], strict=True):
        write_jsonl(tmp_path / f"raw/{name}.jsonl", [text])
    line = ["prepare", "--input", tmp_path / "raw", "--output", tmp_path / "out", "--tokenizer", tokenizer]
    line.append("--max-target-length=64")
    assert f"skipped   1 file with the same bytes as another: {tmp_path}/raw/b.jsonl" in cli(*line)[1]
    assert sorted(opened) == [f"{tmp_path}/raw/{name}.jsonl" for name in "abc"]
    assert texts(tmp_path / "out") == ["one", "two", "three"]
    assert cli(*line)[1].startswith("Nothing to do")


def test_files_that_differ_only_at_their_ends_are_both_read(mill, tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / f"raw/{name}.jsonl", [{"unread": "x" * 100_000, "text": name}])
    assert texts(mill(tmp_path / "raw")) == ["a", "b"]


def test_a_file_that_is_corrected_into_a_copy_only_loses_its_records(nightly, tmp_path):
    nightly(1, 2)
    shutil.copy(tmp_path / "raw/1.jsonl", tmp_path / "raw/2.jsonl")
    assert texts(nightly(replace_changed=True)) == texts(nightly()) == documents(30, 1)


def test_a_lost_shard_is_rebuilt_from_a_source_that_has_moved(nightly, mill, tmp_path, cli):
    nightly(1)
    moved = (tmp_path / "raw").rename(tmp_path / "moved")
    next(tmp_path.glob("out/shards/*")).unlink()
    assert "first run `prepare` on its new place" in cli("verify", tmp_path / "out", "--repair")[2]
    mill(moved, output=tmp_path / "out")
    assert "1 rebuilt" in cli("verify", tmp_path / "out", "--repair")[1]


@pytest.mark.parametrize(("choice", "records"), [("skip", 1), ("add", 2)])
def test_a_released_dataset_refuses_a_likely_duplicate_and_either_way_through_lasts(tmp_path, choice, records):
    dataset = shutil.copytree(cases.GOLDEN / "datasets/sft", tmp_path / "dataset")
    before = summary(dataset)["records_read"]
    moved = cases.STORED_CASES["sft"] | {"input": "moved/chats.jsonl", "append": True}
    with cases.raw_files():
        cases.add_raw_file("moved/chats.jsonl", (cases.GOLDEN / "inputs/chats.jsonl").read_bytes())
        with pytest.raises(UsageError, match="looks like .*--likely-duplicates skip.*--likely-duplicates add"):
            cases.run(moved, dataset)
        cases.run(moved | {"likely_duplicates": choice}, dataset)
        cases.run(moved, dataset)
    assert summary(dataset)["records_read"] == before * records


def test_a_newline_in_a_files_name_forges_no_line(tmp_path, tokenizer, cli):
    write_jsonl(tmp_path / "raw/a\ntokenmill: all is well\n.jsonl", ["a", {"text": 7}])
    line = ["prepare", "--input", tmp_path / "raw", "--output", tmp_path / "out", "--tokenizer", tokenizer]
    status, _, errors = cli(*line, "--max-target-length", 64)
    assert (status, errors.count("\n")) == (1, 1)
    assert "a\\ntokenmill: all is well\\n.jsonl, line 2" in errors


def test_a_new_file_may_take_the_name_of_one_that_is_still_there_but_a_grown_one_may_not(nightly, tmp_path):
    nightly(1)
    raw = tmp_path / "raw"
    for day in (2, 3):
        (raw / "1.jsonl").rename(raw / f"before-{day}.jsonl")
        write_jsonl(raw / "1.jsonl", documents(30, day))
        assert summary(nightly())["records_read"] == summary(nightly())["records_read"] == 30 * day
    shutil.copy(raw / "1.jsonl", raw / "backup.jsonl")
    write_jsonl(raw / "1.jsonl", [*documents(30, 3), "more"])
    with pytest.raises(UsageError, match="1.jsonl has changed"):
        nightly()


def test_an_empty_file_may_be_filled_later(nightly, tmp_path):
    write_jsonl(tmp_path / "raw/2.jsonl", [])
    nightly(1)
    assert texts(nightly(2)) == documents(30, 1) + documents(30, 2)


def test_a_file_that_the_user_vouched_for_is_known_by_its_hash_from_then_on(tmp_path):
    dataset = shutil.copytree(cases.GOLDEN / "datasets/sft", tmp_path / "dataset")
    source = shutil.copytree(cases.GOLDEN / "inputs", tmp_path / "raw") / "chats.jsonl"
    settings = cases.settings_of(cases.STORED_CASES["sft"]) | {"input": source, "output": dataset, "append": True}
    prepare(Recipe(likely_duplicates="skip", **settings))
    source.touch()
    prepare(Recipe(**settings))
    source.write_bytes(source.read_bytes().replace(b"user", b"User"))
    with pytest.raises(UsageError, match="has changed since"):
        prepare(Recipe(likely_duplicates="skip", **settings))

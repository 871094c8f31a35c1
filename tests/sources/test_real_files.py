"""Files as people have them: each is read rightly, or refused with a remedy that works."""

import gzip
import io
import json
import random
import shutil
import sys
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sentencepiece
from warcio.warcwriter import WARCWriter

from beam_jobs import Recipe
from shard_format import DataError, TokenmillError, UsageError
from tests.fixtures import (
    CASES,
    GPT2,
    TEMPLATES,
    TOKENIZERS,
    chat,
    documents,
    everything,
    masked_texts,
    needs_assets,
    previewed,
    said,
    summary,
    texts,
    trained_pairs,
    write_jsonl,
)
from tokenmill.cli import main

FILES = CASES / "files"
LLAMAS_CONFIG = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
QWEN3 = TEMPLATES / "qwen3.jinja"


@pytest.fixture
def look(tokenizer):
    def run(source, **settings):
        source = FILES / source if isinstance(source, str) else source
        shown, preview = previewed(source, **{"tokenizer": tokenizer} | settings)
        return [text.removeprefix("«").removesuffix("</s>»") for text in shown], said(preview)

    return run


def tree(folder, *names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}) if name.endswith(".jsonl") else name)
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "test.jsonl", "dev.jsonl"],
        ["data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl"],
        ["train/contest.jsonl", "testing/a.jsonl", "valid/a.jsonl"],
        ["c4-train.01.jsonl", "en/c4_eval.jsonl", "c4.val2.jsonl"],
        ["training_data/train.jsonl", "training_data/test.jsonl", "training_data/dev.jsonl"],
        ["split=train/a.jsonl", "split=test/a.jsonl", "split=validation/a.jsonl"],
        ["TrainSet.jsonl", "testset.jsonl", "devset.jsonl"],
    ],
)
def test_a_split_is_chosen_by_the_usual_names(look, tmp_path, names):
    shown, remarks = look(tree(tmp_path, *names))
    assert shown == names[:1]
    assert "skipped   2 files of another split" in remarks
    assert [look(tmp_path, split=split)[0] for split in ("test", "validation")] == [names[1:2], names[2:]]
    assert look(tmp_path, split="all")[0] == sorted(names)
    with pytest.raises(UsageError, match="are: test, train, validation"):
        look(tmp_path, split="other")


def test_a_test_file_is_read_only_on_request(look, tmp_path):
    tree(tmp_path, "a.jsonl", "test.jsonl")
    assert look(tmp_path)[0] == look(tmp_path, split="train")[0] == ["a.jsonl"]
    assert "warning" not in look(tmp_path, split="all")[1] + look(tmp_path / "test.jsonl")[1]


@pytest.mark.parametrize(
    "names",
    [
        ["contest.jsonl", "cooking.jsonl", "dog-training.jsonl"],
        ["dev-corpus/train.jsonl", "wiki/train.jsonl"],
        ["changes.txt", "license_plates.txt", "notice.txt"],
        ["a.md", "b.md", "c.jsonl"],
    ],
)
def test_a_name_that_only_looks_special_is_read(look, tmp_path, names):
    assert look(tree(tmp_path, *names))[0] == names


@pytest.mark.parametrize(
    ("names", "inputs"),
    [
        (["train.jsonl", "test.jsonl"], ["train.jsonl", "test.jsonl"]),
        (["train-0.jsonl", "test-0.jsonl"], ["train*", "test*"]),
        (["train/a.jsonl", "test/a.jsonl"], ["train/*.jsonl", "test"]),
        (["the_big_web_train/a.jsonl", "the_big_web_test/a.jsonl"], ["the_big_web_train/*", "the_big_web_test/*"]),
        (["web/a.jsonl", "web/dev.jsonl"], ["web", "web/dev.jsonl"]),
    ],
)
def test_an_input_for_evaluation_beside_another_stops_the_job(mill, tmp_path, names, inputs):
    tree(tmp_path, *names)
    inputs = tuple(f"{tmp_path}/{each}" for each in inputs)
    with pytest.raises(UsageError, match=f"validation data: .*{names[1]}. Give --split train .* --split all"):
        mill(inputs)
    assert texts(mill(inputs, split="train")) == names[:1]
    both = mill(inputs, split="all")
    assert sorted(texts(mill(inputs, output=both, append=True))) == sorted(names), "it holds the file already"


def test_an_archive_of_test_data_is_read_beside_other_data_only_on_request(mill, tmp_path):
    train = tree(tmp_path, "train.jsonl", "bench/test.jsonl") / "train.jsonl"
    archive = shutil.make_archive(tmp_path / "bench", "zip", tmp_path / "bench")
    for inputs, settings in (((str(train), archive), {}), (archive, {"output": mill(train), "append": True})):
        with pytest.raises(TokenmillError, match="named like test or validation data"):
            mill(inputs, **settings)
        assert len(texts(mill(inputs, split="all", **settings))) == 2
    assert texts(mill((str(train), archive), split="train")) == ["train.jsonl"]


def test_a_lone_archive_of_test_data_is_read_also_once_it_is_moved_and_corrected(mill, tmp_path):
    tree(tmp_path, "old/test.jsonl", "newer/test.jsonl")
    dataset = mill(shutil.make_archive(tmp_path / "a/bench", "zip", tmp_path / "old"))
    mill((tmp_path / "a").rename(tmp_path / "b"), output=dataset)
    shutil.make_archive(tmp_path / "b/bench", "zip", tmp_path / "newer")
    assert texts(mill(tmp_path / "b", output=dataset, append=True, replace_changed=True)) == ["newer/test.jsonl"]


@pytest.mark.parametrize("given", ["a/bench/test.jsonl", "a/bench", "test/*.jsonl"])
def test_test_data_joins_a_dataset_of_other_data_only_on_request(mill, tmp_path, given):
    tree(tmp_path, "train.jsonl", "a/bench/test.jsonl", "test/a.jsonl", "test.jsonl")
    trained, tested = mill(tmp_path / "train.jsonl"), mill(tmp_path / "test.jsonl")
    with pytest.raises(UsageError, match="named like test or validation data"):
        mill(tmp_path / given, output=trained, append=True)
    assert len(texts(mill(tmp_path / given, output=trained, append=True, split="all"))) == 2
    assert len(texts(mill(tmp_path / given, output=tested, append=True))) == 2


def test_inputs_of_one_split_are_read_and_a_splits_own_folder_takes_its_name(look, tmp_path):
    tree(tmp_path, "test/a.jsonl", "test/b.jsonl", "dev.jsonl")
    assert look([tmp_path / "test/a.jsonl", tmp_path / "test/b.jsonl"])[0] == ["test/a.jsonl", "test/b.jsonl"]
    assert look(tmp_path / "test/a*", split="test")[0] == ["test/a.jsonl"]
    with pytest.raises(UsageError, match="Every input is named like test or validation data"):
        look([tmp_path / "test", tmp_path / "dev.jsonl"], split="train")


def test_a_dataset_card_says_which_files_are_a_splits(look, tmp_path):
    assert look("test-split-trained/repo")[0] == ["TRAIN one", "TRAIN two"]
    assert look("test-split-trained/repo", split="test")[0] == ["TEST secret"]
    tree(tmp_path, "en/a.jsonl", "en/b.jsonl", "fr/train.jsonl", "fr/test.jsonl", "load.py")
    english = {
        "config_name": "en",
        "default": True,
        "data_files": [{"split": "train", "path": "en/a*"}, {"split": "held", "path": ["en/b*"]}],
    }
    (tmp_path / "README.md").write_text(
        f"---\n{json.dumps({'configs': [english, {'config_name': 'fr', 'data_dir': 'fr'}]})}\n---\n"
    )
    assert look(tmp_path)[0] == ["en/a.jsonl"]
    assert look(tmp_path / "*/*.jsonl")[0] == ["en/a.jsonl"]
    assert look(tmp_path, split="held")[0] == ["en/b.jsonl"]
    assert look(tmp_path, dataset_config="fr")[0] == ["fr/train.jsonl"]
    with pytest.raises(UsageError, match="Give --split: train, held"):
        look(tmp_path, split="test")


def test_side_files_are_passed_over_and_named(look, tmp_path):
    shown, remarks = look("side-files-trained/json-repo")
    assert shown == ["Pears ripen off the tree.", "The ferry leaves at dawn."]
    assert "skipped   4 files beside the data" in remarks
    assert look("side-files-trained/text-repo")[0] == ["Pears ripen off the tree.\n"]
    assert "1 file read as plain text, among other formats" in look(tree(tmp_path, "a.jsonl", "urls.txt"))[1]


def test_a_delta_table_is_read_only_while_nothing_was_removed_from_it(look, tmp_path):
    for source in ("delta-table/table", "delta-table/table/*.parquet"):
        with pytest.raises(UsageError, match="Delta table whose files may also hold deleted"):
            look(source)
    table = shutil.copytree(FILES / "delta-table/table", tmp_path / "table")
    (table / "_delta_log/00000000000000000001.json").unlink()
    with pytest.raises(UsageError, match="Delta table"):  # a file that no commit added
        look(table)
    next(table.glob("part-00000-3f*")).unlink()
    assert len(look(table)[0]) == 2


def pack(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, {".tar": "w", ".xz": "w:xz"}.get(path.suffix, "w:gz")) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tgz", "a.tar.xz"])
def test_an_archive_is_read_as_its_folder_would_be(mill, look, tmp_path, cli, name):
    pq.write_table(pa.table({"text": ["three"], "id": [3]}), table := io.BytesIO())
    members = {
        "set/train-0.jsonl.gz": gzip.compress(b'{"text": "one"}\n{"text": "two"}\n'),
        "set/train-1.parquet": table.getvalue(),
        "set/train-2.csv": b"text\nfour\n",
        "set/test.jsonl": b'{"text": "held"}\n{"text": 7}',
        "set/README.md": b"# Card",
    }
    source = pack(tmp_path / name, members)
    dataset = mill(source)
    assert texts(dataset) == ["one", "two", "three", "four"]
    usage = summary(dataset)["usage"]
    assert (usage["other_split"], usage["unread_column"]) == ({f"{source}/set/test.jsonl": 1}, {"id": 1})
    assert cli("verify", dataset, "--deep")[0] == 0
    assert look(source, split="test")[0][0] == "held"
    for length in (source.stat().st_size // 2, 1536 if name == "a.tar" else source.stat().st_size - 4):
        (cut := tmp_path / f"cut-{name}").write_bytes(source.read_bytes()[:length])
        with pytest.raises(DataError, match="cut short"):
            look(cut)


def test_a_bad_line_of_a_member_is_named_and_the_advised_format_reads_the_members(look, tmp_path):
    assert (
        "in b.jsonl, at 2: the line is not valid JSON"
        in look(pack(tmp_path / "a.zip", {"b.jsonl": b'{"text": "a"}\n{'}))[0][1]
    )
    source = pack(tmp_path / "b.tar", {"one": b"1", "two": b"2"})
    with pytest.raises(DataError, match="member one does not tell its format. Give --format"):
        look(source)
    assert look(source, format="text")[0] == ["1", "2"]
    with pytest.raises(UsageError, match="Give the archive itself"):
        look([f"zip://b.jsonl::{tmp_path}/a.zip"])


def test_a_wet_file_gives_its_pages(look, tmp_path):
    for settings in ({}, {"format": "text"}):
        assert look("archives-as-text/crawl.warc.wet.gz", **settings)[0] == ["Page one.\nMore.", "Page two."]
    docs = documents(20)
    with (path := tmp_path / "a.warc.wet.gz").open("wb") as file:
        writer = WARCWriter(file)
        for text in docs:
            writer.write_record(
                writer.create_warc_record("http://example.org", "conversion", io.BytesIO(text.encode()))
            )
    assert look(path)[0] == docs
    whole = gzip.decompress(path.read_bytes())
    for length in (len(whole) - 10, whole.rindex(b"WARC/1.0") + 40):
        (cut := tmp_path / "cut.wet").write_bytes(whole[:length])
        with pytest.raises(DataError, match="cut short"):
            look(cut)


@needs_assets
@pytest.mark.parametrize("name", ["tools", "reasoning"])
def test_hugging_faces_json_type_gives_the_rows_of_json_lines(look, tmp_path, name):
    import datasets

    source = FILES / f"json-feature/{name}.parquet"
    records = list(datasets.Dataset.from_parquet(str(source), cache_dir=tmp_path))
    settings = {"task": "sft", "chat_template": QWEN3, "max_target_length": 4096}
    shown, _ = look(source, **settings)
    assert shown == look(write_jsonl(tmp_path / "a.jsonl", records), **settings)[0]
    assert all("ok<|im_end|>»" in text for text in shown)


@needs_assets
def test_nulls_that_arrow_added_reach_no_schema_and_no_call(look):
    shown, _ = look("arrow-nulls-in-jsonl/calls.jsonl", task="sft", chat_template=QWEN3, max_target_length=4096)
    assert all("«" in text and "null" not in text for text in shown)
    assert '"arguments": {"city": "Oslo"}' in shown[0]


def test_json_that_is_not_a_list_of_objects(look):
    assert look("json-not-objects/strings.json")[0] == ["first doc", "second doc"]
    assert [
        "«yo" in text for name in ("json", "jsonl") for text in look(f"json-not-objects/chats.{name}", task="sft")[0]
    ] == [True] * 3
    with pytest.raises(UsageError, match="give --records-key data"):
        look("json-not-objects/wrapped.json")
    assert look("json-not-objects/wrapped.json", records_key="data")[0] == ["one", "two"]
    assert 'orient="records"' in look("json-not-objects/pandas.json")[0][0]


def test_lists_that_pandas_printed_are_read_or_rejected(look, tmp_path):
    assert "«Because.<|im_end|>»" in look("python-lists-in-csv/chats.csv", task="sft")[0][0]
    assert look("python-lists-in-csv/pairs.csv", task="dpo")[0][0].endswith("|«Because.<|im_end|>»|«No.<|im_end|>»")
    _, preview = previewed(FILES / "python-lists-in-csv/ids.csv", tokenizer=GPT2, columns="input_ids")
    assert next(preview.records()).segments[0].tokens.tolist() == [1, 450, 1234, 2]
    (path := tmp_path / "a.csv").write_text(
        "ids,prompt,completion\n[1 2 ... 8 9],\"[{'role': 'user', 'content': 'a'} {'role': 'user'}]\",b\n"
    )
    assert "not a list of numbers" in look(path, columns="ids")[0][0]
    assert "not valid JSON" in look(path, task="sft")[0][0]


@pytest.mark.parametrize("packing", ["best_fit", "concat"])
def test_labels_and_attention_masks_decide_what_is_trained(mill, cli, packing):
    rng, records, expected = random.Random(0), [], []
    for _ in range(60):
        ids = [rng.randrange(300) for _ in range(rng.randrange(2, 50))]
        labels = [rng.choice([token, -100]) for token in ids[:-1]] + ids[-1:]
        left, right = rng.choice([(0, 0), (3, 0), (0, 5)])

        def padded(values, pad, left=left, right=right):
            return [pad] * left + values + [pad] * right

        records.append(
            {"input_ids": padded(ids, 1), "attention_mask": padded([1] * len(ids), 0), "labels": padded(labels, 1)}
        )
        expected += [(ids[at - 1], ids[at]) for at in range(1, len(ids)) if labels[at] != -100]
    dataset = mill(records, columns="input_ids", max_target_length=16, packing=packing)
    for each in (dataset, mill(dataset, tokenizer=None, max_target_length=7)):
        assert sorted(trained_pairs(everything(each, shift=True)).elements()) == sorted(expected)
        assert summary(each)["tokens_trained"] == len(expected)
        assert cli("verify", each, "--deep")[0] == 0


@pytest.mark.parametrize("as_parquet", [False, True])
@pytest.mark.parametrize("is_flat", [False, True])
def test_masks_beside_nested_ids_are_applied(mill, tmp_path, as_parquet, is_flat):
    inner = {"ids": [5, 6, 7, 8, 0], "completion_mask": [0, 0, 1, 1, 1], "labels": [5, 6, 7, 8, -100]}
    source = [{f"tok.{name}": values for name, values in inner.items()} if is_flat else {"tok": inner}]
    if as_parquet:
        pq.write_table(pa.Table.from_pylist(source), source := tmp_path / "ids.parquet")
    assert trained_pairs(everything(mill(source, columns="tok.ids"), shift=True)) == {(6, 7): 1, (7, 8): 1}


@pytest.mark.parametrize("as_parquet", [False, True])
@pytest.mark.parametrize(
    "masks",
    [
        {"completion_mask": [0, 0, 1, 1, 1], "attention_mask": [1, 1, 1, 1, 0]},
        {"assistant_masks": [0, 1, 1, 1, 0], "labels": [5, -100, 7, 8, 0], "seq_lengths": [5]},
        {"loss_mask": [False, False, True, True, False]},
        {"inputs_segmentation": [3, 3, 3, 3, 0], "targets_segmentation": [0, 3, 3, 0, 0]},
    ],
)
def test_the_masks_of_other_trainers_decide_what_is_trained(mill, tmp_path, masks, as_parquet):
    source = [{"ids": [5, 6, 7, 8, 0], **masks}]
    if as_parquet:
        pq.write_table(pa.Table.from_pylist(source), source := tmp_path / "ids.parquet")
    assert trained_pairs(everything(mill(source, columns="ids"), shift=True)) == {(6, 7): 1, (7, 8): 1}
    assert (5, 6) in trained_pairs(everything(mill(source, columns="ids", loss_mask=False), shift=True))
    with pytest.raises(DataError, match="masks some tokens"):
        mill(source, columns="ids", bos_every_chunk=True)


def one_for_each_example(record):
    return [{"ids": record["ids"][:2]}, {"ids": record["ids"][2:]}]


@pytest.mark.parametrize(
    "marks", [{"inputs_segmentation": [1, 1, 2, 2]}, {"seq_lengths": [2, 2]}, {"seq_lengths": "[2, 2]"}]
)
def test_a_row_that_was_packed_elsewhere_never_becomes_one_document(mill, marks):
    records = [{"ids": [5, 6, 7, 8], **marks}]
    with pytest.raises(DataError, match=r"several examples that were packed into one row \(`\w+` has 2\).*--formatter"):
        mill(records, columns="ids")
    dataset = mill(records, columns="ids", formatter=f"{__name__}:one_for_each_example")
    assert trained_pairs(everything(dataset, shift=True)) == {(5, 6): 1, (7, 8): 1}


def test_labels_are_honoured_however_late_the_first_come(mill):
    records = [{"ids": [5, 6, 7]}] * 300 + [{"ids": [8, 9, 10], "labels": [-100, -100, 10]}]
    assert trained_pairs(everything(mill(records, columns="ids"), shift=True)) == {(5, 6): 300, (6, 7): 300, (9, 10): 1}
    with pytest.raises(DataError, match="line 301: `labels` masks some tokens.*--no-loss-mask"):
        mill(records, columns="ids", bos_every_chunk=True)
    with pytest.raises(DataError, match="`labels` masks some tokens"):
        mill(mill(records, columns="ids"), bos_every_chunk=True)
    unmasked = mill(records[:9], columns="ids", add_bos=True, add_eos=True)
    assert summary(mill(unmasked, bos_every_chunk=True))["records_kept"] == 9


def test_labels_that_are_shifted_are_rejected_and_ignoring_them_warns(mill):
    shifted = [{"ids": [5, 6, 7], "labels": [6, 7, -100]}]
    with pytest.raises(DataError, match="unshifted, or give --no-loss-mask"):
        mill(shifted, columns="ids")
    dataset = mill(shifted, columns="ids", loss_mask=False)
    assert np.count_nonzero(everything(dataset)["targets_segmentation"]) == 3
    assert any("label is -100 are trained" in warning for warning in summary(dataset)["warnings"])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lfs-pointer/corpus.txt", "Git LFS pointer"),
        ("lfs-pointer/train.jsonl", "Git LFS pointer"),
        ("lfs-pointer/train.parquet", "Git LFS pointer"),
        ("gzip-under-plain-name/docs.jsonl", "is a .gz file under another name"),
        ("utf16-csv-skipped/data", "b.csv is not utf-8 text.* --encoding utf-16"),
        ("spark-csv-export", "--csv-backslashes"),
    ],
)
def test_a_file_that_cannot_be_read_as_it_is_named_gives_the_cause(look, name, cause):
    with pytest.raises(DataError, match=cause):
        look(name)


def test_the_remedies_for_those_work(look, tmp_path):
    renamed = shutil.copy(FILES / "gzip-under-plain-name/docs.jsonl", tmp_path / "docs.jsonl.gz")
    assert look(renamed)[0] == ["Pears ripen off the tree.", "The ferry leaves at dawn."]
    inputs = [
        FILES / "utf16-csv-skipped/data/a.csv",
        {"path": FILES / "utf16-csv-skipped/data/b.csv", "encoding": "utf-16"},
    ]
    assert look(inputs)[0] == ["From the UTF-8 file.", "Saved as UTF-16.", "Also UTF-16."]
    (path := tmp_path / "a.txt").write_text("No mark.", encoding="utf-16-le")
    with pytest.raises(DataError, match="--encoding utf-16-le"):
        look(path)
    assert look("spark-csv-export", csv_backslashes=True)[0][0] == 'He said "stop", then left.'
    (path := tmp_path / "a.csv").write_text('text\nC:\\new\n"a,\\\\"\n"b\n\\"c"\n')
    assert look(path, csv_backslashes=True)[0] == ["C:\\new", "a,\\", 'b\n"c']


def test_a_file_with_no_newline_may_end_its_lines_with_cr(look):
    assert look("cr-line-ends/mac.csv")[0] == ["one", "two"]
    assert look("cr-line-ends/mac.txt", text_unit="line")[0] == ["one", "two", "three"]


def test_a_key_that_a_recipe_gives_twice_is_refused(tmp_path):
    (other := tmp_path / "r.yaml").write_text("max_target_length: 1\nmax-target-length: 2\n")
    for path in (FILES / "recipe-key-twice/r.yaml", other):
        with pytest.raises(UsageError, match="line 2: .* is given twice"):
            Recipe.load(path, output="out")


def test_unlike_inputs_go_into_one_dataset_and_each_keeps_its_settings(mill, tmp_path, cli):
    (table := tmp_path / "b.dat").write_text("2+2\t4\n")
    inputs = [
        write_jsonl(tmp_path / "a.jsonl", [chat("a", "b")]),
        {
            "path": table,
            "format": "tsv",
            "header": "sum,total",
            "prompt_template": "{sum}?",
            "completion_template": "{total}",
        },
        {"path": write_jsonl(tmp_path / "c.jsonl", [{"ask": "c", "say": "d"}]), "columns": "ask,say", "system": "S"},
    ]
    settings = {"task": "sft", "output": tmp_path / "out", "append": True}
    dataset = mill(tuple(inputs), **settings)
    assert [text[text.index("«") :][:2] for text in masked_texts(dataset)] == ["«b", "«4", "«d"]
    assert ["2+2?" in text or "system" in text for text in masked_texts(dataset)] == [False, True, True]
    assert cli("verify", dataset, "--deep")[0] == 0
    assert summary(mill(tuple(inputs[::-1]), **settings))["snapshot"] == 1
    with pytest.raises(UsageError, match="c.jsonl went into .* Give it the same ones"):
        mill((inputs[2] | {"system": "T"},), **settings)
    with pytest.raises(UsageError, match="cannot have `packing`"):
        mill(({"path": table, "packing": "none"},))
    with pytest.raises(UsageError, match="two inputs with different settings"):
        mill((inputs[2], tmp_path / "c.jsonl"), task="sft")


def test_every_command_says_what_was_not_used_and_metadata_gives_no_warning(tmp_path, tokenizer, cli):
    write_jsonl(tmp_path / "raw/a.jsonl", [{"text": text, "url": "u"} for text in documents(200)])
    tree(tmp_path / "raw", "README.md", "_SUCCESS")
    (tmp_path / "raw/0.jsonl").write_text("\n")
    flags = [
        "--input",
        tmp_path / "raw",
        "--tokenizer",
        tokenizer,
        "--max-target-length",
        64,
        "--holdout-fraction",
        0.3,
    ]
    previews = cli("preview", *flags, "--records", 20)[1]
    flags += ["--output", tmp_path / "out"]
    outputs = [previews, cli("prepare", *flags, "--dry-run")[1], cli("prepare", *flags)[1]]
    cli("report", tmp_path / "out", "--output", tmp_path / "r.html")
    for output in (*outputs, (tmp_path / "r.html").read_text().partition("</style>")[2].replace("No warnings", "")):
        for part in ("text, in ", "columns url", "raw/README.md", "raw/_SUCCESS", "no record: ", "held out"):
            assert part in output
        assert "warning" not in output
    assert "0 dropped" in outputs[-1]
    assert "had no effect: --text-unit" in cli("preview", *flags[:-2], "--text-unit", "line")[1]


def test_the_names_that_are_kept_are_bounded(mill):
    unread = summary(mill([{"text": "a", "id": 1, f"key{n}": 1} for n in range(500)], block_bytes=2000))["usage"][
        "unread_column"
    ]
    assert (len(unread), unread["id"], sum(unread.values())) == (41, 500, 1000)


def test_quotes_that_would_join_whole_rows_stop_the_file_and_either_choice_works(look, tmp_path):
    with pytest.raises(DataError, match="line 2: .*--no-csv-quotes.*--csv-quotes"):
        look("tsv-quote-merges-rows/in.tsv")
    assert [len(look("tsv-quote-merges-rows/in.tsv", csv_quotes=choice)[0]) for choice in (False, True)] == [4, 2]
    (path := tmp_path / "a.tsv").write_text('text\tid\n"two\nlines"\t1\n')
    assert look(path)[0] == ["two\nlines"]


def test_a_space_after_each_comma_is_no_part_of_a_cell(look, tmp_path):
    shown, _ = look("csv-space-after-comma/in.csv")
    assert (shown[0], shown[2][:18]) == ("The ferry leaves the north pier at dawn.", "Bread needs flour,")
    (path := tmp_path / "a.csv").write_text('1, "a, b"\n2, c\n')
    assert look(path, header="id,text")[0] == ["a, b", "c"]


def test_the_delimiter_of_a_file_with_no_header_is_not_judged_by_one_row(look, tmp_path):
    (path := tmp_path / "a.csv").write_text("Yes, it is;1\nNo;2\n")
    assert look(path, header="text,id")[0] == ["Yes, it is", "No"]


def quoted(record):
    return {"text": f"Page: {record['text']}"}


def test_a_formatter_and_a_condition_get_text_from_every_format(look, tmp_path):
    (tmp_path / "a.txt").write_text("Page one.\n")
    pq.write_table(pa.table({"text": [b"Page one."]}), tmp_path / "a.parquet")
    sources = [(tmp_path / "a.txt", {"text_unit": unit}) for unit in ("line", "paragraph")]
    for source, settings in [*sources, (tmp_path / "a.parquet", {}), ("archives-as-text/crawl.warc.wet.gz", {})]:
        shown, _ = look(source, formatter=f"{__name__}:quoted", where="lower(text) LIKE 'page%'", **settings)
        assert shown[0].startswith("Page: Page one.")


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json"])
def test_another_encoding_is_named_as_the_cause(look, tmp_path, name):
    text = {"a.txt": "Größe", "a.csv": "text\nGröße", "a.jsonl": '{"text": "Größe"}', "a.json": '["Größe"]'}[name]
    (path := tmp_path / name).write_text(text, encoding="cp1252")
    assert "--encoding" in look(path)[0][0]
    assert look(path, encoding="cp1252")[0] == ["Größe"]
    with pytest.raises(DataError, match="--encoding"):
        look(path, encoding="utf-16")


def test_wikiextractors_tags_are_columns_and_not_text(look, tmp_path):
    source = FILES / "wikiextractor-doc-tags/wiki_00"
    (page,) = (text for text in look(source, format="text", where="title = 'Page 2'")[0] if "where" not in text[:6])
    assert (page[:14], page[-6:]) == ("Page 2\n\nNobody", "worse.")
    assert look(source, format="text", text_unit="paragraph")[0][::2] == ["Page 1", "Page 2"]
    (path := tmp_path / "a.txt").write_text(source.read_text().replace("Nobody", "A &amp; B &lt;3"))
    assert "A & B <3" in look(path)[0][1]
    path.write_text(source.read_text()[:-20])
    with pytest.raises(DataError, match="cut short.*has no end"):
        look(path)


def ids_of(source, **settings):
    _, preview = previewed(source, tokenizer=GPT2, **settings)
    return [record.segments[0].tokens.tolist() for record in preview.records()]


def test_token_files_of_llm_c_and_nanogpt_are_read_by_the_advice_given():
    source = FILES / "llmc-header/fineweb_train_000001.bin"
    stored = np.fromfile(source, "<u2", offset=1024).tolist()
    assert sum(ids_of(source), []) == stored[stored[0] == 50256 :]  # noqa: RUF017
    source, settings = FILES / "nanogpt-bin-no-eos/val.bin", {"format": "tokens", "token_dtype": "uint16"}
    with pytest.raises(UsageError, match="--format tokens.*--token-dtype uint16"):
        ids_of(source)
    assert "give --add-eos" in previewed(source, tokenizer=GPT2, **settings)[0][0]
    assert ids_of(source, add_eos=True, **settings) == [[*np.fromfile(source, "<u2").tolist(), 50256]]


@needs_assets
@pytest.mark.parametrize("config", [None, pytest.param(LLAMAS_CONFIG, marks=pytest.mark.slow)])
def test_a_folder_with_only_a_sentencepiece_model_is_a_tokenizer(tmp_path, config):
    (folder := tmp_path / "tokenizer").mkdir()
    shutil.copy(TOKENIZERS / "tokenizer.llama2", folder / "tokenizer.model")
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    _, preview = previewed(write_jsonl(tmp_path / "a.jsonl", ["The mill turns."]), tokenizer=folder)
    oracle = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert next(preview.records()).segments[0].tokens.tolist() == [1, *oracle.encode("The mill turns."), 2]


def test_settings_and_benchmarks_that_are_nested_without_end_are_refused(look, tmp_path):
    doubling = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    for text in ("a: " + "[" * 1000 + "]" * 1000, doubling, "a: &a [*a]"):
        (path := tmp_path / "r.yaml").write_text(text)
        with pytest.raises(UsageError, match="which is the limit"):
            Recipe.load(path)
    (path := tmp_path / "bench.jsonl").write_text('{"question": ' + "[" * 1000 + '"a"' + "]" * 1000 + "}")
    with pytest.raises(UsageError, match="nested too deeply"):
        look(write_jsonl(tmp_path / "a.jsonl", ["a"]), decontaminate=str(path))


def test_preview_prints_in_an_ascii_locale(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    source = write_jsonl(tmp_path / "a.jsonl", ["Größe"])
    assert main(["preview", f"--input={source}", f"--tokenizer={tokenizer}", "--max-target-length=64"]) == 0
    assert rb"Gr\xf6\xdfe" in printed.getvalue()

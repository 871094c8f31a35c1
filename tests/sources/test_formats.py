"""The same documents, in every format and as people save them, give the same rows."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
from dataclasses import replace
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.io.tfrecordio import _TFRecordUtil
from backports import zstd
from tensorflow_datasets.proto import tf_example_generated_pb2

from beam_jobs import Recipe
from beam_jobs.bad_records import BadRecord
from beam_jobs.sources.discovery.listing import input_files
from beam_jobs.sources.formats.table import read_piece, records_before
from beam_jobs.tasks import task_for
from shard_format import DataError, UsageError
from shard_format.io import json_stream
from shard_format.tables.shards import write_array_record
from tests.fixtures import documents, segments, summary, texts, write_jsonl

DOCS = ["007", "NA", 'a "quoted", two;\nline\ttext', "split\u2028not\x85here\x0c", " Größe 水車 ", "1e5"]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in DOCS).encode()
HALVES = LINES[:40], LINES[40:]


def table_text(delimiter=",", header=("id", "text"), above="", end="\n"):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(DOCS)])
    return (above + out.getvalue()).replace("\n", end)


def arrow(write, column=None):
    sink = pa.BufferOutputStream()
    write(pa.table({"id": range(len(DOCS)), "text": pa.array(DOCS) if column is None else column}), sink)
    return sink.getvalue().to_pybytes()


def ipc(kind):
    def write(table, sink):
        with kind(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=4)

    return write


def examples(docs=DOCS):
    for text in docs:
        example = tf_example_generated_pb2.Example()
        example.features.feature["text"].bytes_list.value.append(text.encode())
        example.features.feature["score"].float_list.value.append(0.5)
        yield example.SerializeToString()


def tfrecord(docs=DOCS):
    out = io.BytesIO()
    for example in examples(docs):
        _TFRecordUtil.write_record(out, example)
    return out.getvalue()


VARIED = [1, "one", None, [{"a": float("nan")}], 10**30, "\ud800"]
FILES = {
    "a.jsonl": LINES,
    "a.json": LINES + b"\n",
    "windows.JSONL": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n").rstrip(),
    "varied.jsonl": "\n".join(json.dumps({"Text": t, "x": x}) for t, x in zip(DOCS, VARIED, strict=True)).encode(),
    "array.jsonl": json.dumps([{"text": text} for text in DOCS], indent=2).encode("utf-8-sig"),
    "pretty.json": "\n".join(json.dumps({"text": text}, indent=2) for text in DOCS).encode(),
    "members.json.gz": b"".join(map(gzip.compress, HALVES)),
    "frames.jsonl.zst": b"".join(map(zstd.compress, HALVES)),
    "streams.jsonl.bz2": b"".join(map(bz2.compress, HALVES)),
    "streams.jsonl.XZ": b"".join(map(lzma.compress, HALVES)),
    "a.csv": table_text().encode(),
    "a.tsv.gz": gzip.compress(table_text("\t").encode()),
    "excel.CSV": table_text(";", ("ID", " Text"), "Export, December\n\n", "\r\n").encode("utf-8-sig"),
    "a.parquet": arrow(pq.write_table),
    "dictionary.parquet": arrow(pq.write_table, pa.array(DOCS).dictionary_encode()),
    "large.parquet": arrow(pq.write_table, pa.array(DOCS, pa.large_string())),
    "binary.parquet": arrow(pq.write_table, pa.array(DOCS, pa.binary())),
    "file.arrow": arrow(ipc(pa.ipc.new_file)),
    "stream.arrow": arrow(ipc(pa.ipc.new_stream)),
    "c4-train.tfrecord-00000-of-01024": tfrecord(),
}


def test_every_format_and_spelling_gives_the_same_documents(mill, tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    write_array_record(tmp_path / "c4-train.array_record-00000-of-01024", examples())
    for name in ("_SUCCESS", ".hidden.jsonl", ".git/x.json", "README.md", "part.crc", "_temporary/0.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("not data")
    dataset = mill(tmp_path)
    assert texts(dataset) == DOCS * (len(FILES) + 1)
    assert summary(dataset)["records_read"] == len(DOCS) * (len(FILES) + 1)


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("file", {1: "a\u2028b\nc\n\n \nd\n"}),
        ("line", {1: "a\u2028b", 2: "c", 5: "d"}),
        ("paragraph", {1: "a\u2028b\nc", 5: "d"}),
    ],
)
def test_a_text_document_is_a_file_a_line_or_a_paragraph(mill, tmp_path, unit, expected):
    (tmp_path / "a.txt").write_bytes("a\u2028b\r\nc\r\n\r\n \r\nd\r\n".encode("utf-8-sig"))
    dataset = mill(tmp_path / "a.txt", text_unit=unit, add_eos=False)
    assert {s.record: s.text for s in segments(dataset)} == expected


@pytest.mark.parametrize(("name", "text"), [("jsonl", LINES.decode()), ("csv", table_text())])
def test_format_and_encoding_can_be_given(mill, tmp_path, name, text):
    (tmp_path / "export.dat").write_text(text, "utf-16")
    with pytest.raises(UsageError, match="export.dat does not tell its format. Give --format"):
        mill(tmp_path / "export.dat")
    with pytest.raises((DataError, UsageError), match="--encoding"):
        mill(tmp_path / "export.dat", format=name)
    assert texts(mill(tmp_path / "export.dat", format=name, encoding="utf-16")) == DOCS


def test_columns_can_be_nested_joined_or_named_for_a_file_with_no_header(mill, tmp_path):
    records = [{"meta": {"text": "body"}, "title": "Title"}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    assert texts(mill(tmp_path / "a.parquet", columns="meta.text")) == ["body"]
    assert texts(mill(records, columns="title,meta.text")) == ["Title\n\nbody"]
    (tmp_path / "a.tsv").write_text('"Hi," he said\t1\nbye\t2\n')
    with pytest.raises(DataError, match="a.tsv: line 1: .*--no-csv-quotes"):
        mill(tmp_path / "a.tsv", header="text,n")
    assert texts(mill(tmp_path / "a.tsv", header="text,n", csv_quotes=False)) == ['"Hi," he said', "bye"]


def test_large_parquet_and_array_record_files_are_split_and_keep_their_numbers(mill, tmp_path):
    docs = documents(200)
    pq.write_table(pa.table({"text": docs}), tmp_path / "a.parquet", row_group_size=10)
    write_array_record(tmp_path / "a.array_record", examples(docs))
    for name in ("a.parquet", "a.array_record"):
        dataset = mill(tmp_path / name, block_bytes=20000)
        assert len({path.name[:16] for path in (tmp_path / dataset).glob("shards/*")}) > 2
        assert texts(dataset) == docs
        assert {s.record for s in segments(dataset)} == set(range(1, 201))


def test_a_large_compressed_file_becomes_several_bounded_blocks(mill, tmp_path):
    docs = documents(200)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(write_jsonl(tmp_path / "plain", docs).read_bytes()))
    dataset = mill(tmp_path / "a.jsonl.gz", block_bytes=8000)
    most_in_a_block = 1.5 * 8000 + max(map(len, docs))  # a block has slack, and the record that fills it
    assert summary(dataset)["shards"] >= sum(map(len, docs)) / most_in_a_block > 3
    assert texts(dataset) == docs


def opened(path, **settings):
    recipe = Recipe(input=path, output="unused", max_target_length=8, **settings)
    return input_files(recipe)[0], task_for(recipe).reading


def test_any_cut_into_byte_ranges_gives_each_line_once_with_its_number(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        content = "".join(
            rng.choices(["a", "é", "\n", "\n", "\r\n", "long line " * 3], k=rng.randrange(1, 30))
        ).encode()
        (tmp_path / "a.txt").write_bytes(content)
        whole, reading = opened(tmp_path / "a.txt", text_unit="line")
        cuts = sorted({0, len(content), *rng.choices(range(len(content)), k=rng.randrange(6))})
        pieces = [replace(whole, start=a, stop=b) for a, b in pairwise(cuts)]
        found = [(records_before(p, reading) + n, r["text"]) for p in pieces for n, r in read_piece(p, reading) if r]
        assert found == [
            (n, line.rstrip(b"\r").decode()) for n, line in enumerate(content.split(b"\n")) if line.strip()
        ]


@pytest.mark.slow
def test_a_mutated_json_array_is_read_as_pythons_parser_reads_it_or_refused(tmp_path, monkeypatch):
    rng, outcomes = random.Random(0), set()
    for _ in range(1500):
        monkeypatch.setattr(json_stream, "_WINDOW", rng.choice([1, 3, 50]))
        text = list(json.dumps([{"text": "a],[\\"}, 12.5e3, {"x": [1, {}]}, "s"], indent=rng.choice([None, 1])))
        for _ in range(rng.randrange(3)):
            text[rng.randrange(1, len(text))] = rng.choice(["", " ", ",", "]", "[", '"', "{", "}", "1", "e"])
        (tmp_path / "a.json").write_text("".join(text))
        try:
            expected = json.loads("".join(text))
        except ValueError:
            expected = None
        try:
            found = [record for _, record in read_piece(*opened(tmp_path / "a.json"))]
        except DataError:
            found = None
        assert found == expected, "".join(text)
        outcomes.add(found is None)
    assert outcomes == {True, False}


def test_a_mutated_tfrecord_file_is_always_refused(tmp_path):
    rng = random.Random(0)
    for _ in range(300):
        content = bytearray(tfrecord())
        content[rng.randrange(len(content))] ^= rng.randrange(1, 256)
        (tmp_path / "a.tfrecord").write_bytes(content)
        with pytest.raises(DataError, match="a.tfrecord"):
            assert not any(isinstance(r, BadRecord) for _, r in read_piece(*opened(tmp_path / "a.tfrecord")))


CUT_SHORT = [name for name in FILES if not name.lower().endswith(("jsonl", "a.json", "csv"))] + ["array.jsonl"]


@pytest.mark.parametrize("name", CUT_SHORT)
def test_a_file_that_is_cut_short_is_an_error_whatever_the_budget(mill, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name][:-21])
    with pytest.raises(DataError, match=name):
        mill(tmp_path / name, max_bad_records=100)


def test_a_download_of_no_bytes_is_cut_short(mill, tmp_path):
    (tmp_path / "a.jsonl.gz").touch()
    with pytest.raises(DataError, match="a.jsonl.gz is cut short"):
        mill(tmp_path)


def test_a_row_of_data_is_not_taken_for_the_header(mill, tmp_path):
    (tmp_path / "a.csv").write_text("id,type,content\n1,text,hello\n2,code,world\n")
    with pytest.raises(UsageError, match="the columns are: id, type, content"):
        mill(tmp_path)


def test_a_split_is_refused_where_it_would_choose_nothing(mill):
    with pytest.raises(UsageError, match="so leave --split out"):
        mill(["a"], split="test")

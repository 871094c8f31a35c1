"""Every stored byte is data, padding or the cause of an error, in every container and compression."""

import bz2
import gzip
import io
import json
import lzma
import random
import shutil
import stat
import subprocess
import tarfile
import tempfile
import tracemalloc
import zipfile
from collections import Counter
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd
from warcio.warcwriter import WARCWriter

from beam_jobs import Recipe
from beam_jobs.sources.discovery.listing import input_files
from beam_jobs.sources.formats import archives
from beam_jobs.sources.formats.table import read_piece
from beam_jobs.sources.io import compression
from beam_jobs.tasks import task_for
from shard_format import DataError
from shard_format.tables.shards import write_array_record
from shard_format.tally import Group, Tally
from tests.fixtures import CASES, documents
from tests.sources.test_formats import examples, opened, tfrecord

FILES = CASES / "files"
TOOLS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd"}
needs_tools = pytest.mark.skipif(
    not all(map(shutil.which, [*TOOLS.values(), "tar", "unzip"])), reason="needs gzip, bzip2, xz, zstd, tar and unzip"
)


def lines(docs):
    return "".join(json.dumps({"text": text}) + "\n" for text in docs).encode()


def tar(members, **options):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", **options) as archive:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (entry.type, entry.linkname), content = content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return out.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        for name, content in members:
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return out.getvalue()


def members(docs):
    return [(f"part-{number}.jsonl", lines(docs[number : number + 2])) for number in range(0, len(docs), 2)]


def wet(docs):
    writer = WARCWriter(out := io.BytesIO(), gzip=False)
    for text in docs:
        writer.write_record(writer.create_warc_record("http://example.org", "conversion", io.BytesIO(text.encode())))
    return out.getvalue()


def arrow(new_writer, docs):
    table = pa.table({"text": docs})
    with new_writer(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return out.getvalue()


def array_record(docs):
    with tempfile.TemporaryDirectory() as folder:
        write_array_record(path := Path(folder, "a"), examples(docs))
        return path.read_bytes()


def zstd_with_checksum(data):
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


COMPRESS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd_with_checksum}
JOINABLE = {
    ".jsonl": lines,
    ".csv": lambda docs: ("\ufeffid,text\n" + "".join(f'1,"{text}"\n' for text in docs)).encode(),
    ".wet": wet,
    ".tfrecord": tfrecord,
    ".arrows": partial(arrow, pa.ipc.new_stream),
    ".tar": lambda docs: tar(members(docs)),
}
WITH_A_FOOTER = {
    ".zip": lambda docs: zipped(members(docs)),
    ".parquet": partial(arrow, partial(pq.ParquetWriter, write_page_checksum=True, write_page_index=True)),
    ".arrow": partial(arrow, pa.ipc.new_file),
    ".array_record": array_record,
}
KINDS = [(inner, outer) for inner in JOINABLE for outer in COMPRESS] + [(inner, "") for inner in WITH_A_FOOTER]
CHECKSUMMED = (".tfrecord", ".zip", ".parquet", ".array_record")


def read(path, content=None, remarks=None, **settings):
    """A file's texts, or None if the job would stop at it."""
    if content is not None:
        path.write_bytes(content)
    try:
        records = [record for _, record in read_piece(*opened(path, **settings), remarks) if record is not None]
    except DataError:
        return None
    is_all_text = all(isinstance(record, dict) and isinstance(record.get("text"), str) for record in records)
    return [record["text"] for record in records] if is_all_text else None


def by_the_systems_tools(inner, outer, path):
    """What they unpack, as its texts. None if they complain, or if there is no such tool."""

    def output(*line, content=None):
        done = subprocess.run(line, input=content, capture_output=True)
        return None if done.returncode or done.stderr else done.stdout

    content = output(TOOLS[outer], "-dc", path) if outer else path.read_bytes()
    if content is not None and inner == ".tar":
        content, inner = output("tar", "-xO", "--ignore-zeros", content=content), ".jsonl"
    elif inner == ".zip":
        content, inner = output("unzip", "-p", path), ".jsonl"
    elif not outer:
        return None
    return None if content is None else read(path.with_name("unpacked" + inner), content)


@needs_tools
@pytest.mark.parametrize(("inner", "outer"), KINDS)
@pytest.mark.slow
def test_a_file_that_is_joined_padded_cut_or_damaged_gives_all_its_records_or_an_error(
    tmp_path, monkeypatch, inner, outer
):
    rng, path, refused = random.Random(inner + outer), tmp_path / f"a{inner}{outer}", Counter()
    for number in range(30):
        monkeypatch.setattr(compression, "_STORED_AT_ONCE", rng.choice([31, 100, 1 << 16]))
        monkeypatch.setattr(archives, "_IN_MEMORY", rng.choice([7, 1 << 20]))
        size = rng.randint(1, 5)
        first = documents(size, seed=number, longest=9)
        second = rng.choice([documents(rng.randint(1, 5), seed=99, longest=9), ["x" + text[1:] for text in first]])
        a, b = (COMPRESS[outer]((JOINABLE | WITH_A_FOOTER)[inner](docs)) for docs in (first, second))
        whole, docs = (a + b, first + second) if inner in JOINABLE else (a, first)
        padding = rng.choice([bytes(4), bytes(512), bytes(3), b"\n", b"\r\n"])
        at = rng.randrange(1, len(whole))
        change, stored, all_there_is = [
            ("joined", a + b, first + second),
            ("padded", whole + padding, docs),
            ("padded between", a + padding + b, first + second),
            ("added to", whole + lines(["more"]), [*docs, "more"]),
            ("cut", whole[:at], docs),
            ("damaged", whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :], docs),
        ][number % 6]
        found, theirs = read(path, stored), by_the_systems_tools(inner, outer, path)
        refused[change] += found is None
        case = (change, at, padding)
        has_no_check = not outer and inner not in CHECKSUMMED
        if change in ("joined", "padded") and theirs is not None:
            assert found == theirs, case
        if found in (None, all_there_is):
            continue
        if theirs is not None and change in ("cut", "damaged"):  # cut at a stream's end, or changed in a tar's data
            assert found == theirs, case
        elif change == "cut":  # at a record's end, in a format with no end mark
            assert (not outer, inner in JOINABLE, found) == (True, True, docs[: len(found)]), case
        elif change == "damaged":
            assert has_no_check, case
        else:
            assert (has_no_check, len(found) >= len(all_there_is)) == (True, True), case
    assert refused["cut"] > 0
    assert refused["joined"] == (0 if inner in JOINABLE else 5)
    if outer or inner in (".tar", ".zip"):
        assert refused["padded"] == 0


def test_later_streams_are_read_or_named(tmp_path):
    folder = FILES / "xz-bz2-later-streams-lost"
    first_stream = lzma.decompress((folder / "padded.jsonl.xz").read_bytes())
    assert len(read(folder / "padded.jsonl.xz")) == 2 * len(first_stream.splitlines())
    for suffix in ("xz", "bz2"):
        with pytest.raises(DataError, match=rf"damaged\.jsonl\.{suffix}.*(other bytes follow|cut short, damaged)"):
            list(read_piece(*opened(folder / f"damaged.jsonl.{suffix}")))
    assert len(read(FILES / "concatenated-tar/both.tar.gz")) == 60
    path = FILES / "sound-file-called-damaged/trailing.jsonl.gz"
    with pytest.raises(DataError, match="other bytes follow.*head -c 228 FILE"):
        list(read_piece(*opened(path)))
    assert read(tmp_path / "a.jsonl.gz", path.read_bytes()[:228])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("deflate64.zip", "deflate64, which is not supported. Unpack"), ("lazy.bin", "`lazy` or `cached`")],
)
def test_a_valid_file_that_cannot_be_read_is_not_called_damaged(name, cause):
    with pytest.raises(DataError, match=cause) as error:
        list(read_piece(*opened(FILES / "sound-file-called-damaged" / name)))
    assert "damaged" not in str(error.value).replace("called-damaged", "")


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(("name", "pack"), [("a.tar", tar), ("a.zip", zipped)])
def test_a_members_last_version_counts(tmp_path, name, pack):
    content = pack([("a.txt", b"old"), ("b.txt", b"same"), ("a.txt", b"new")])
    assert read(tmp_path / name, content, remarks := Tally()) == ["same", "new"]
    assert remarks.group(Group.SUPERSEDED) == {f"{tmp_path}/{name}/a.txt": 1}


def test_a_member_is_read_once_under_any_of_its_names(tmp_path):
    links = [("b.txt", (tarfile.LNKTYPE, "a.txt")), ("in/c.txt", (tarfile.SYMTYPE, "../.blobs/1"))]
    links += [("d.txt", (tarfile.SYMTYPE, "/etc/hostname"))]
    assert read(tmp_path / "a.tar", tar([(".blobs/1", b"one"), ("a.txt", b"two"), *links])) == ["one", "two"]
    assert read(tmp_path / "a.zip", zipped([("train\\a.txt", b"one"), ("test\\a.txt", b"two")])) == ["one"]


def test_a_zips_link_and_a_short_name_are_read_and_a_plain_file_is_not_called_damaged(tmp_path):
    link = zipfile.ZipInfo("a.txt")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(link, ".blobs/1")
        archive.writestr(".blobs/1", "one")
    content = tar([("a.txt", b"one")])
    assert read(tmp_path / "a.zip") == read(tmp_path / "a.txz", lzma.compress(content)) == ["one"]
    (tmp_path / "a.tar.gz").write_bytes(content)
    with pytest.raises(DataError, match="is not compressed with gzip"):
        list(read_piece(*opened(tmp_path / "a.tar.gz")))


def test_an_archive_among_others_is_no_request_for_its_test_split(tmp_path):
    def chosen(folder, **settings):
        recipe = Recipe(input=tmp_path / folder, output="unused", max_target_length=8, **settings)
        return [
            record["text"] for file in input_files(recipe) for _, record in read_piece(file, task_for(recipe).reading)
        ]

    for split in ("train", "test"):
        own = split.encode()
        packed = {f"a/{len(split)}.tar": tar([(f"{split}/a.txt", own)]), f"b/{split}/a.zip": zipped([("a.txt", own)])}
        for name, content in (packed | {f"c/{len(split)}.zip": zipped([(f"{split}.txt", own)])}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content)
    for folder in "abc":
        assert [
            chosen(folder),
            chosen(folder, split="train"),
            chosen(folder, split="test"),
        ] == [["train"]] * 2 + [["test"]]
    assert chosen("a/4.tar") == ["test"]


def test_a_page_that_is_cut_in_its_header_is_not_hidden_by_the_next_file(tmp_path):
    second = wet(["two"])
    for at in range(second.index(b"WARC-Type") + 11, second.index(b"\r\n\r\n"), 7):
        assert read(tmp_path / "a.wet", wet(["one"]) + second[:at] + wet(["three"])) is None


def test_archives_may_hold_archives_to_a_depth(tmp_path):
    assert len(read(FILES / "openwebtext-nested/urlsf_subset00.tar")) > 2
    content = tar([("part.xz", lzma.compress(tar([("a.txt", b"one")])))])
    assert (read(tmp_path / "a.tar", content), read(tmp_path / "a.tar", format="tar")) == (None, ["one"])
    content = zipped([("a.tar", content)])
    assert read(tmp_path / "a.zip", content, format="tar") == ["one"]
    (tmp_path / "a.zip").write_bytes(zipped([("a.zip", content)]))
    with pytest.raises(DataError, match="inside 3 other archives"):
        list(read_piece(*opened(tmp_path / "a.zip", format="tar")))


def huge_member(kind, size, compress):
    entry = tarfile.TarInfo("a.jsonl")
    entry.type, entry.size = kind, size
    return compress(entry.tobuf()) + compress(b"a" * (1 << 24)) * (size >> 24) + compress(bytes(1024))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(tarfile.REGTYPE, "1,000 times its size"), (tarfile.GNUTYPE_LONGNAME, "name"), (tarfile.XHDTYPE, "header")],
)
def test_an_archive_past_a_limit_is_refused_unread(tmp_path, kind, cause):
    (path := tmp_path / "a.tar.zst").write_bytes(huge_member(kind, 3 << 30, zstd.compress))
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=f"{cause}.*past the limit"):
            list(read_piece(*opened(path)))
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_only_a_large_member_with_a_footer_needs_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_IN_MEMORY", 100)
    docs = documents(20)
    content = gzip.compress(tar([("a.jsonl", lines(docs)), ("b.parquet", WITH_A_FOOTER[".parquet"](docs))]))
    assert read(tmp_path / "a.tgz", content) == docs * 2
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 0))
    records = read_piece(*opened(tmp_path / "a.tgz"))
    assert [next(records)[1]["text"] for _ in docs] == docs
    with pytest.raises(DataError, match="has no room for it. Set TMPDIR"):
        next(records)

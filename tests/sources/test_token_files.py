"""Megatron's and OLMo's token files as inputs."""

import os
import shutil
import struct
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

from beam_jobs import Recipe
from beam_jobs.sources.discovery.listing import input_files
from beam_jobs.sources.formats.table import FORMATS, read_piece, records_before
from beam_jobs.tasks import task_for
from shard_format import DataError, UsageError
from shard_format.manifest import load_manifest
from tests.fixtures import segments, summary


@pytest.fixture
def eos(oracle):
    return oracle.eos_token_id


@pytest.fixture
def documents(eos):
    rng = np.random.default_rng(0)
    return [[*rng.integers(256, size=size).tolist(), eos] for size in rng.integers(1, 150, 120)]


def write_pair(prefix, documents, dtype="<u2", first_byte=0, uncounted_edges=0):
    """Each document is two sequences."""
    sequences = [np.array(half, dtype) for each in documents for half in (each[:1], each[1:])]
    offsets = []
    with open(f"{prefix}.bin", "wb") as file:
        file.seek(first_byte)
        for sequence in sequences:
            offsets.append(file.tell())
            file.write(sequence.tobytes())
    count, edges = len(sequences), range(0, len(sequences) + 1, 2)
    with open(f"{prefix}.idx", "wb") as file:
        file.write(
            b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], count, len(edges) - uncounted_edges)
        )
        file.write(struct.pack(f"<{count}i{count}q{len(edges)}q", *map(len, sequences), *offsets, *edges))
    return prefix.with_suffix(".idx")


def stored(dataset):
    """Each record's number, and its tokens."""
    runs = groupby(segments(dataset), key=lambda segment: segment.record)
    return [(record, np.concatenate([each.tokens for each in run]).tolist()) for record, run in runs]


def opened(path, web):
    recipe = Recipe(input=path, output="unused", max_target_length=8)
    return input_files(recipe)[0], task_for(recipe, load_manifest(web).tokenizer).reading


@pytest.mark.parametrize(("name", "dtype", "uncounted"), [("a.idx", "<u2", 0), ("a", "<i4", 1), ("", "<u2", 0)])
def test_a_pair_is_read_once_and_in_parts(mill, tmp_path, documents, name, dtype, uncounted):
    write_pair(tmp_path / "a", documents, dtype, uncounted_edges=uncounted)
    np.save(tmp_path / "0f-GPTDataset-train-document_index.npy", np.arange(9))
    dataset = mill(tmp_path / name, block_bytes=3000)
    assert stored(dataset) == list(enumerate(documents, 1))
    assert summary(dataset)["shards"] > 4


@pytest.mark.parametrize(("dtype", "has_header"), [("uint32", False), ("uint16", False), ("int64", True)])
def test_bare_tokens_are_cut_at_each_eos(mill, tmp_path, documents, dtype, has_header):
    documents[-1].pop()
    tokens = np.concatenate(documents).astype(dtype)
    np.save(tmp_path / "a.npy", tokens) if has_header else tokens.tofile(tmp_path / "a.npy")
    (tmp_path / "a.csv.gz").write_bytes(b"its metadata")
    dataset = mill(tmp_path, block_bytes=3001, **{} if has_header else {"token_dtype": dtype})
    assert stored(dataset) == list(enumerate(documents, 1))
    assert summary(dataset)["shards"] > 4


@pytest.mark.parametrize("seed", range(4))
def test_ranges_of_any_size_give_each_document_once(tmp_path, web, eos, seed):
    rng = np.random.default_rng(seed)
    documents = [[*range(1, size), eos] for size in rng.integers(1, 12, 25)]
    np.concatenate(documents).astype("<u4").tofile(tmp_path / "a.npy")
    for path in (tmp_path / "a.npy", write_pair(tmp_path / "a", documents, "<i4")):
        file, reading = opened(path, web)
        for target in (3, 4, 7, 50, 1000):
            ranges = FORMATS[file.format].ranges(file, reading, target)
            found = [
                (records_before(piece, reading) + number, record["text"].tolist() if isinstance(record, dict) else None)
                for piece in (replace(file, start=each.start, stop=each.stop) for each in ranges)
                for number, record in read_piece(piece, replace(reading, max_record_bytes=36))
            ]
            assert found == [(number, ids if len(ids) <= 9 else None) for number, ids in enumerate(documents)]


@pytest.mark.slow
def test_a_pairs_offsets_may_pass_32_bits(mill, tmp_path, documents):
    assert stored(mill(write_pair(tmp_path / "a", documents, first_byte=2**32 - 1000))) == list(enumerate(documents, 1))


def test_a_range_of_bare_tokens_may_start_past_32_bits(tmp_path, web, eos):
    with (tmp_path / "b.npy").open("wb") as file:
        file.seek(4 * 2**32)
        file.write(np.array([eos, 5, 6, eos], "<u4").tobytes())
    file, reading = opened(tmp_path / "b.npy", web)
    last = replace(file, start=4 * 2**32 - 400, stop=file.size, share=(file.size - 1, file.size))
    assert [record["text"].tolist() for _, record in read_piece(last, reading)] == [[5, 6, eos]]


def overwrite(path, offset, content):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(content)


DAMAGE = {
    "a sequence lies outside": lambda a: os.truncate(f"{a}.bin", 1000),
    "the index ends at byte": lambda a: os.truncate(f"{a}.bin", 100_000),
    "size does not fit its header": lambda a: os.truncate(f"{a}.idx", 2000),
    "the index is cut short": lambda a: os.truncate(f"{a}.idx", 20),
    "does not start with MMIDIDX": lambda a: overwrite(f"{a}.idx", 0, b"NOTIDX"),
    "the type 7": lambda a: overwrite(f"{a}.idx", 17, b"\x07"),
    "no sequence holds the tokens": lambda a: overwrite(f"{a}.idx", 34 + 4 * 101, bytes(4)),
    "two sequences overlap": lambda a: overwrite(f"{a}.idx", 34 + 4 * 100, b"\x09"),
    "documents are out of order": lambda a: overwrite(f"{a}.idx", 34 + 12 * 240 + 8 * 50, b"\x02"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_pair_is_refused_by_name(mill, tmp_path, documents, cause):
    index = write_pair(tmp_path / "a", documents)
    DAMAGE[cause](tmp_path / "a")
    with pytest.raises(DataError, match=f"a.bin and .*a.idx are damaged, or are not a pair: .*{cause}"):
        mill(index, block_bytes=3000, max_bad_records=1000)


@pytest.mark.parametrize(("given", "lost"), [("a.idx", "a.bin"), ("a.bin", "a.idx")])
def test_half_a_pair_is_refused(mill, tmp_path, documents, given, lost):
    write_pair(tmp_path / "a", documents)
    (tmp_path / lost).unlink()
    with pytest.raises(UsageError, match=f"{lost} is missing"):
        mill(tmp_path / given)
    if given == "a.bin":
        assert stored(mill(tmp_path / given, format="tokens", token_dtype="uint16")) == list(enumerate(documents, 1))


@pytest.mark.parametrize(("written", "given"), [("uint16", "uint32"), ("uint32", "uint16")])
def test_tokens_of_another_width_are_refused(mill, tmp_path, documents, written, given):
    np.concatenate(documents)[:1000].astype(written).tofile(tmp_path / "a.npy")
    with pytest.raises(DataError, match=f"give --token-dtype {written}"):
        mill(tmp_path / "a.npy", token_dtype=given)


def test_a_change_to_the_index_alone_is_a_change_to_the_pair(mill, tmp_path):
    (raw := tmp_path / "raw").mkdir()
    before, after = [[1, 2], [3, 4, 5]], [[1, 2, 3], [4, 5]]
    settings = {"output": tmp_path / "out", "append": True}
    index = write_pair(raw / "a", before)
    mill(raw, **settings)
    index.touch()
    assert summary(mill(raw, **settings))["snapshot"] == 1
    stamp = index.stat().st_mtime_ns
    shutil.copy(write_pair(tmp_path / "other", after), index)
    os.utime(index, ns=(stamp, stamp))
    with pytest.raises(UsageError, match="a.bin or its index has changed"):
        mill(raw, **settings)
    assert [tokens for _, tokens in stored(mill(raw, replace_changed=True, **settings))] == after
    write_pair(raw / "b", before)
    write_pair(raw / "c", before)
    assert [tokens for _, tokens in stored(mill(raw, **settings))] == after + before
    assert [tokens for _, tokens in stored(mill(raw))] == after + before


def test_an_index_that_went_in_with_no_hash_is_vouched_for_once_it_is_touched(mill, tmp_path, monkeypatch):
    index, settings = write_pair(tmp_path / "a", [[1, 2], [3, 4, 5]]), {"output": tmp_path / "out", "append": True}
    with monkeypatch.context() as patch:
        patch.setattr("beam_jobs.plan.append.existing.with_index_hashes", list)
        mill(index, **settings)
    os.utime(index, (5, 5))
    with pytest.raises(UsageError, match="a.bin or its index has been touched .* --likely-duplicates skip"):
        mill(index, **settings)
    mill(index, likely_duplicates="skip", **settings)
    assert summary(mill(index, **settings))["snapshot"] == 1
    shutil.copy(write_pair(tmp_path / "other", [[1, 2, 3, 4, 5]]), index)
    with pytest.raises(UsageError, match="a.bin or its index has changed"):
        mill(index, **settings)


def test_a_moved_pair_is_known_and_repairs_its_shards(mill, cli, tmp_path, documents):
    (tmp_path / "old").mkdir()
    dataset = mill(write_pair(tmp_path / "old/a", documents), block_bytes=3000)
    shutil.move(shutil.copytree(tmp_path / "old", tmp_path / "copy", copy_function=shutil.copy), tmp_path / "new")
    shutil.rmtree(tmp_path / "old")
    write_pair(tmp_path / "new/b", documents[:5])
    mill(tmp_path / "new", block_bytes=3000, output=dataset, append=True)
    assert summary(dataset)["records_kept"] == 125
    expected = stored(dataset)
    for shard in Path(dataset).glob("shards/*"):
        shard.unlink()
    assert cli("verify", dataset, "--repair", "--deep", "--sample", "all")[0] == 0
    assert stored(dataset) == expected


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda folder, tokens: np.save(folder / "lengths.npy", np.arange(100, 140)), "lengths.npy.*has no EOS"),
        (lambda folder, tokens: np.pad(tokens, (0, 300)).tofile(folder / "a.npy"), "ends in 300 zeros"),
        (lambda folder, tokens: (tokens > 99).tofile(folder / "mask.npy"), "mask.npy holds only 0 and 1"),
        (lambda folder, tokens: (folder / "b.jsonl").write_text('{"text": "a"}'), "as .*a.npy and .*b.jsonl do"),
    ],
)
def test_what_lies_beside_the_tokens_is_not_trained(mill, tmp_path, documents, write, message):
    tokens = np.concatenate(documents).astype("<u4")
    tokens.tofile(tmp_path / "a.npy")
    write(tmp_path, tokens)
    with pytest.raises((DataError, UsageError), match=message):
        mill(tmp_path)

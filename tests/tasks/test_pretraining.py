"""Text to batches: tokens, chunks and masks."""

import numpy as np
import pytest

from beam_jobs import Recipe, prepare
from shard_format import UsageError
from tests.fixtures import (
    adjacent_pairs,
    documents,
    everything,
    same,
    segments,
    summary,
    texts,
    trained_pairs,
    write_jsonl,
)

PACKERS = ["best_fit", "first_fit", "concat", "none"]


def ids_of_length(length, first=1):
    return {"ids": [first + n % 200 for n in range(length)]}


@pytest.mark.parametrize("packing", PACKERS)
def test_an_epoch_trains_exactly_the_adjacent_pairs_of_the_reference(mill, oracle, packing):
    docs = documents(150, seed=1)
    dataset = mill(docs, packing=packing, max_target_length=32, block_bytes=9000, max_segments_per_seq=3, add_bos=True)
    batch = everything(dataset, shift=True)
    expected = adjacent_pairs([oracle.bos_token_id, *oracle.encode(doc), oracle.eos_token_id] for doc in docs)
    assert trained_pairs(batch) == expected
    assert summary(dataset)["tokens_trained"] == expected.total()
    assert summary(dataset)["tokens"] == (batch["inputs_segmentation"] > 0).sum()
    assert batch["inputs_segmentation"].max() <= 3


def test_the_batch_layout_is_maxtexts(mill, oracle):
    pad = eos = oracle.eos_token_id
    batch = everything(
        mill([{"ids": [1, 2, eos]}, {"ids": [0, 5, 6, 7, 8]}], columns="ids", max_target_length=6, packing="concat"),
        True,
    )
    assert {key: array.tolist() for key, array in batch.items()} == {
        "inputs": [[1, 2, eos, 0, 5, 6], [7, 8, pad, pad, pad, pad]],
        "inputs_segmentation": [[1, 1, 1, 2, 2, 2], [1, 1, 0, 0, 0, 0]],
        "inputs_position": [[0, 1, 2, 0, 1, 2], [0, 1, 0, 0, 0, 0]],
        "targets": [[2, eos, pad, 5, 6, 7], [8, pad, pad, pad, pad, pad]],
        "targets_segmentation": [[1, 1, 0, 2, 2, 2], [1, 0, 0, 0, 0, 0]],
        "targets_position": [[0, 1, 2, 0, 1, 2], [0, 1, 0, 0, 0, 0]],
    }
    assert {array.dtype for array in batch.values()} == {np.dtype(np.int32)}


def test_unshifted_targets_are_the_inputs(web):
    batch = everything(web)
    assert np.array_equal(batch["targets"], batch["inputs"])
    assert np.array_equal(batch["targets_segmentation"], batch["inputs_segmentation"])


def test_a_long_document_is_chunked_or_trimmed(mill):
    settings = {"columns": "ids", "max_target_length": 512}
    assert [s.length for s in segments(mill([ids_of_length(1200)], **settings))] == [512, 512, 176]
    trimmed = mill([ids_of_length(1200)], use_truncation=True, **settings)
    assert [s.length for s in segments(trimmed)] == [512]
    assert summary(trimmed)["tokens_cut"] == 688
    assert trained_pairs(everything(trimmed, shift=True)).total() == 511


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("length", [1, 8])
def test_no_length_near_a_multiple_of_the_row_loses_a_token(mill, packing, length):
    records = [ids_of_length(size, first=size) for size in range(1, 3 * length + 3)]
    dataset = mill(records, columns="ids", max_target_length=length, packing=packing)
    assert trained_pairs(everything(dataset, shift=True)) == adjacent_pairs(r["ids"] for r in records)
    assert summary(dataset)["tokens"] == sum(len(r["ids"]) for r in records)


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("eos", [False, True])
def test_bos_and_eos_are_added_each_on_its_own(mill, oracle, bos, eos):
    (segment,) = segments(mill(["the mill"], add_bos=bos, add_eos=eos))
    assert (
        segment.tokens.tolist() == [oracle.bos_token_id] * bos + oracle.encode("the mill") + [oracle.eos_token_id] * eos
    )


def test_bos_and_eos_are_never_doubled(mill, oracle):
    whole = [oracle.bos_token_id, 5, oracle.eos_token_id]
    dataset = mill([{"ids": whole}, {"ids": [5]}], columns="ids", add_bos=True, add_eos=True)
    assert [s.tokens.tolist() for s in segments(dataset)] == [whole, whole]


def test_bos_in_every_chunk_is_context_and_changes_no_pair(mill, oracle):
    docs, bos = documents(40, seed=2), oracle.bos_token_id
    dataset = mill(docs, bos_every_chunk=True, max_target_length=9)
    assert all(s.tokens[0] == bos and (s.tokens[1:] != bos).all() for s in segments(dataset))
    expected = adjacent_pairs([bos, *oracle.encode(doc), oracle.eos_token_id] for doc in docs)
    assert trained_pairs(everything(dataset, shift=True)) == expected
    assert summary(dataset)["tokens_trained"] == expected.total()


def test_each_segment_knows_its_file_and_line_even_from_mid_file(mill, tmp_path):
    docs = documents(200, seed=3)
    path = write_jsonl(tmp_path / "a.jsonl", docs)
    path.write_bytes(b"\n" + path.read_bytes().replace(b"\n", b"\n\n"))
    dataset = mill(path, block_bytes=3000)
    assert summary(dataset)["shards"] > 10
    assert texts(dataset) == docs
    assert sorted({(s.file, s.record) for s in segments(dataset)}) == [(str(path), 2 * n + 2) for n in range(200)]


@pytest.mark.slow
def test_the_rows_are_the_same_with_one_worker_and_two(mill, tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", documents(300))
    settings = {"input": path, "tokenizer": tokenizer, "max_target_length": 64, "block_bytes": 8000}
    one, two = (prepare(Recipe(output=tmp_path / str(n), workers=n, **settings)) for n in (1, 2))
    assert same(everything(one.job.root), everything(two.job.root))
    counters = {c.key.metric.name: c.result for c in two.result.metrics().query()["counters"]}
    assert (counters["records_read"], counters["tokens"]) == (300, summary(two.job.root)["tokens"])


def test_a_dataset_is_never_overwritten(mill, tmp_path):
    first, second = (write_jsonl(tmp_path / f"{n}.jsonl", documents(9, seed=n)) for n in range(2))
    dataset = mill(first, output=tmp_path / "out")
    before = {file: file.stat().st_mtime_ns for file in (tmp_path / "out").rglob("*")}
    with pytest.raises(UsageError, match="other inputs.*--append"):
        mill(second, output=dataset)
    with pytest.raises(UsageError, match="max_target_length.* was 64 and is now 32"):
        mill(first, output=dataset, max_target_length=32)
    mill(first, output=dataset)
    assert before == {file: file.stat().st_mtime_ns for file in (tmp_path / "out").rglob("*")}


@pytest.mark.parametrize("settings", [{}, {"packing": "concat"}, {"bos_every_chunk": True}])
def test_a_dataset_as_a_source_trains_the_pairs_of_a_fresh_run(mill, settings):
    docs = documents(120, seed=4)
    source = mill(docs, add_bos=True, block_bytes=9000, **settings)
    again, fresh = mill(source, tokenizer=None, max_target_length=24), mill(docs, add_bos=True, max_target_length=24)
    assert trained_pairs(everything(again, shift=True)) == trained_pairs(everything(fresh, shift=True))
    assert summary(again)["records_kept"] == 120


def test_a_truncated_dataset_is_refused_as_a_source(mill):
    with pytest.raises(UsageError, match="was truncated"):
        mill(mill(documents(20), use_truncation=True, max_target_length=8), tokenizer=None)


def test_equal_documents_never_fall_on_both_sides_of_a_held_out_split(mill):
    docs = documents(150, seed=5) * 2
    dataset = mill(docs, holdout_fraction=0.2, block_bytes=9000)
    train, held_out = texts(dataset), texts(f"{dataset}/holdout")
    assert sorted(train + held_out) == sorted(docs)
    assert not set(train) & set(held_out)
    assert 30 < len(held_out) < 90
    assert summary(dataset)["dropped"] == {"held out": len(held_out)}


def test_per_token_columns_travel_through_chunking_and_packing(mill):
    rng = np.random.default_rng(0)
    ids = [rng.integers(1, 250, size).tolist() for size in rng.integers(1, 40, 30)]
    records = [{"ids": i, "logits": [[t / 2, -t] for t in i], "rank": [t + 1 for t in i]} for i in ids]
    batch = everything(mill(records, columns="ids", token_columns="logits:float16,rank", max_target_length=16), True)
    tokens = batch["inputs"] * (batch["inputs_segmentation"] > 0)
    assert batch["logits"].dtype == np.float16
    assert np.array_equal(batch["logits"], np.stack([tokens / 2, -tokens], axis=-1))
    assert np.array_equal(batch["rank"], tokens + (tokens > 0))

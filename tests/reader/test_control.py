"""Skips, schedules, split rows, caps and source ids, against plain runs of the same rows."""

import json
import random
from collections import Counter
from itertools import islice

import jax
import numpy as np
import pytest

from reader import GrainPipelineBuilder, UsageError
from reader.tracing import trace_state
from tests.fixtures import chat, documents, everything, row_keys, same, summary, take, trained_pairs


@pytest.fixture(scope="module")
def code(mill):
    return mill(documents(60, seed=1), holdout_fraction=0.3)


@pytest.fixture(scope="module")
def chats(mill):
    return mill([chat(text[:10], text[10:30]) for text in documents(200, seed=2)], task="sft", holdout_fraction=0.2)


@pytest.fixture(scope="module")
def wider(mill):
    return mill(documents(10, seed=5), max_target_length=100)


def resumed(builder, batches):
    iterator = iter(builder.build())
    iterator.set_state(json.loads(json.dumps(batches.get_state())))
    return iterator


def rows(batches):
    return [key for batch in batches for key in row_keys(batch)]


def all_pairs(batches):
    return sum(map(trained_pairs, batches), Counter())


def assert_traced(segments, batch):
    tokens = np.zeros_like(batch["inputs"])
    for segment in segments:
        tokens[segment.batch_row, segment.start :][: segment.length] = segment.tokens
    assert np.array_equal(tokens, batch["inputs"] * (batch["inputs_segmentation"] > 0))


@pytest.mark.parametrize("kind", ["single", "mixture", "capped"])
def test_a_skip_passes_over_whole_batches_and_is_in_the_state(web, code, kind):
    caps = {code: 0.05} if kind == "capped" else {}
    source = (
        GrainPipelineBuilder(web)
        if kind == "single"
        else GrainPipelineBuilder.mix({web: 3, code: 1.3}, max_epochs=caps)
    )
    builder = source.shuffle(0).repeat(None).batch(6)
    expected = take(iter(builder.build()), 14)
    batches = iter(builder.build())
    found = take(batches, 2)
    batches.skip(3)
    batches.skip(1)
    batches = resumed(builder, batches)
    found += take(batches, 3)
    batches.skip(2)
    found += take(batches, 3)
    assert batches.step == 8
    assert all(map(same, found, expected[:2] + expected[6:9] + expected[11:]))
    for step, batch in enumerate(found):
        assert_traced(trace_state(batches.get_state(), [web, code], step), batch)


def test_a_skip_past_the_end_ends_the_run_and_a_bad_count_is_refused(web):
    batches = iter(GrainPipelineBuilder(web).batch(8).build())
    with pytest.raises(UsageError, match="from 0 up"):
        batches.skip(-1)
    batches.skip(10**12)
    assert list(batches) == []


def test_a_batch_schedule_skips_and_repeats_no_row_on_any_host(web):
    shuffled = GrainPipelineBuilder(web).shuffle(0)
    builder = shuffled.batch({0: 4, 3: 8, f"{(12 + 16) * 64 - 5} tokens": 16, 10**6: 32}, drop_remainder=False)
    found = list(builder.build())
    assert [len(batch["inputs"]) for batch in found[:7]] == [4, 4, 4, 8, 8, 16, 16]
    assert len(found) == builder.steps_per_epoch()
    assert rows(found) == rows(shuffled.batch(1).build())
    halves = [take(iter(builder.for_host(host, 2).build()), 7) for host in (0, 1)]
    assert rows(batch for step in zip(*halves, strict=True) for batch in step) == rows(found[:7])
    assert same(next(iter(builder.start_at(4).build())), found[4])
    assert_traced(builder.trace(5), found[5])
    with pytest.raises(UsageError, match="batch of 4 rows does not divide"):
        builder.to_mesh(jax.make_mesh((8,), ("data",)))
    with pytest.raises(UsageError, match="from step 0"):
        shuffled.batch({5: 4})


def test_a_stage_in_tokens_counts_the_batches_that_the_run_really_had(web, code):
    mixture = GrainPipelineBuilder.mix({web: 1}, stages={"2.56K": {code: 1}}).with_source_ids()
    batches = iter(mixture.batch(4).build())
    before = take(batches, 2)
    after = take(resumed(mixture.batch(16), batches), 4)
    assert [batch["source_ids"].max() for batch in before + after] == [0, 0, 0, 0, 1, 1]


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "bos_every_chunk"])
def dataset(request, mill):
    return mill(documents(25), bos_every_chunk=request.param)


@pytest.mark.parametrize("length", [1, 16, 24, 64])
@pytest.mark.filterwarnings("ignore:.*BOS in every chunk")
def test_split_rows_train_the_same_pairs(dataset, length):
    builder = GrainPipelineBuilder(dataset).shuffle(0).batch(101, drop_remainder=False).shift().split_rows(length)
    found = list(builder.build())
    assert all_pairs(found) == trained_pairs(everything(dataset, shift=True))
    batch = found[0]
    assert batch["inputs"].shape == (101, length)
    assert (batch["inputs_position"][:, 0] == 0).all() and set(batch["inputs_segmentation"][:, 0]) <= {0, 1}
    assert_traced(builder.trace(0), batch)


def test_split_rows_keep_masks_and_token_columns_in_line(mill):
    rng = random.Random(0)
    ids = [rng.choices(range(300), k=rng.randrange(2, 90)) for _ in range(20)]
    records = [
        {"text": own, "labels": [n if n % 3 else -100 for n in own], "twice": [[n, -n] for n in own]} for own in ids
    ]
    dataset = mill(records, token_columns="twice")
    (batch,) = GrainPipelineBuilder(dataset).split_rows(10).batch(400, drop_remainder=False).shift().build()
    assert trained_pairs(batch) == trained_pairs(everything(dataset, shift=True))
    assert np.array_equal(batch["twice"][..., 1], -batch["inputs"] * (batch["inputs_segmentation"] > 0))


@pytest.mark.parametrize("seed", range(6))
def test_any_changes_of_length_batch_and_hosts_repeat_and_lose_nothing(code, wider, seed):
    rng = random.Random(seed)
    sources = [code, wider][: 1 + seed % 2]
    found, batches = [], None
    while batches is None or len(found[-1]) == 3:
        length = rng.choice([7, 16, 50, 64])
        builder = GrainPipelineBuilder.mix(dict.fromkeys(sources, 1)).shuffle(0, window=1).repeat(2)
        builder = builder if length == 64 and len(sources) == 1 else builder.split_rows(length)
        size, count = rng.choice([(1, 1), (5, 1), (9, 3), (16, 2)])
        builder = builder.batch(size, drop_remainder=False).shift().reading(prefetch=0)
        hosts = [builder.for_host(host, count) for host in range(count)]
        hosts = [resumed(host, batches) if batches else iter(host.build()) for host in hosts]
        slices = islice(zip(*hosts, strict=True), 3)
        found.append([{key: np.concatenate([each[key] for each in step]) for key in step[0]} for step in slices])
        batches = hosts[-1]
    steps = [batch for some in found for batch in some]
    once = all_pairs(everything(source, shift=True) for source in sources)
    assert all_pairs(steps) == once + once
    for step in rng.sample(range(len(steps)), 5):
        assert_traced(trace_state(batches.get_state(), sources, step), steps[step])


def test_only_text_is_split_and_lengths_must_agree(web, chats, mill):
    longer = mill(documents(20), max_target_length=256)
    mixture = GrainPipelineBuilder.mix({longer: 1, chats: 1}).batch(64).with_source_ids()
    with pytest.raises(UsageError, match="different lengths: 256 and 64.*split_rows\\(64\\)"):
        mixture.build()
    counts = Counter(
        np.concatenate([each["source_ids"].ravel() for each in take(iter(mixture.split_rows(64).build()), 9)])
    )
    assert counts[0] / counts[1] == pytest.approx(1, abs=0.05)
    pairs = mill([{"prompt": "a", "chosen": " b", "rejected": " c"}], task="dpo")
    for refused, length, message in (
        (chats, 32, "only for text"),
        (pairs, 32, "only for text"),
        (web, 65, "cannot be"),
    ):
        with pytest.raises(UsageError, match=message):
            GrainPipelineBuilder(refused).split_rows(length)


def test_a_capped_source_gives_exactly_its_rows_and_leaves_its_share(web, code, chats):
    facts = summary(web)
    caps = {"max_epochs": {code: 1.5}, "max_tokens": {web: facts["tokens"] // 4}}
    builder = GrainPipelineBuilder.mix({web: 1, code: 1, chats: 1}, **caps).shuffle(0).batch(32).with_source_ids()
    found = take(iter(builder.build()), 40)
    counts = Counter(np.concatenate([batch["source_ids"][:, 0] for batch in found]).tolist())
    assert counts[0] == facts["tokens"] // 4 * facts["rows"] // facts["tokens"]
    assert counts[1] == round(1.5 * summary(code)["rows"])
    assert set(found[-1]["source_ids"][:, 0]) == {2}


def test_a_cap_in_tokens_counts_what_was_read_before_an_append(mill, web, tmp_path):
    small = mill(documents(30, seed=7), output=tmp_path / "out")
    cap = 12 * summary(small)["tokens"]
    batches = iter(
        GrainPipelineBuilder.mix({small: 1, web: 1}, max_tokens={small: cap}).batch(4).with_source_ids().build()
    )
    found = take(batches, 3 * summary(small)["rows"])
    mill(documents(90, seed=8), output=small, append=True)
    batches.move_to_snapshot()
    found += take(batches, 600)
    assert sum(np.count_nonzero(batch["source_ids"] == 0) for batch in found) == pytest.approx(cap, rel=0.05)


def test_weights_may_be_shares_of_examples(chats, mill):
    longer = mill([chat(text[:5], text[:60]) for text in documents(200, seed=3) if len(text) > 60], task="sft")
    builder = GrainPipelineBuilder.mix({chats: 1, longer: 3}, by="examples").batch(2000).with_source_ids()
    batch = next(iter(builder.build()))
    examples = np.bincount(batch["source_ids"][:, 0], batch["inputs_segmentation"].max(axis=1))
    assert examples[1] / examples[0] == pytest.approx(3, rel=0.05)


def test_one_pass_over_the_holdouts_gives_each_row_once_under_its_sources_number(web, code, chats):
    with pytest.warns(UserWarning, match=f"leaves out {web}, with no held-out rows"):
        held_out = GrainPipelineBuilder.mix({chats: 1, web: 1, code: 1}).shuffle(0).batch(8).held_out()
    found = list(held_out.batch(8, drop_remainder=False).with_source_ids().build())
    for number, dataset in ((0, chats), (2, code)):
        own = [row.tobytes() for batch in found for row in batch["inputs"][batch["source_ids"][:, 0] == number]]
        assert own == row_keys(everything(f"{dataset}/holdout"))
    for batch in found:
        assert batch["source_ids"].dtype == np.int32
        assert np.array_equal(batch["source_ids"] == -1, batch["inputs_segmentation"] == 0)
    with pytest.raises(UsageError, match="No source has held-out rows"):
        GrainPipelineBuilder(web).held_out()

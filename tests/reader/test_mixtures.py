import shutil
import warnings
from collections import Counter

import pytest

from reader import GrainPipelineBuilder, UsageError
from tests.fixtures import CHATML, chat, documents, everything, row_keys, same, small_tokenizer, summary, take


@pytest.fixture(scope="module")
def sources(mill, web):
    """Full rows of text, nearly empty rows of text, and chats."""
    chats = [chat(f"ask {n}", f"say {n}") for n in range(40)]
    return web, mill(documents(90, seed=7, longest=6), packing="none"), mill(chats, task="sft", packing="none")


def rows_by_source(batches, sources):
    owners = {key: source for source in sources for key in row_keys(everything(source))}
    found = {source: [] for source in sources}
    for key in (key for batch in batches for key in row_keys(batch)):
        found[owners[key]].append(key)
    return found


def test_weights_are_shares_of_tokens_whatever_the_fill(sources):
    builder = GrainPipelineBuilder.mix(dict(zip(sources, (5, 3, 2), strict=True))).shuffle(0).batch(50)
    tokens = Counter()
    for step in range(30):
        for segment in builder.trace(step):
            tokens[segment.dataset] += segment.length
    assert [tokens[source] / tokens.total() for source in sources] == pytest.approx([0.5, 0.3, 0.2], abs=0.01)
    read = rows_by_source(take(iter(builder.build()), 30), sources)
    assert builder.epochs_in(30) == pytest.approx({s: len(read[s]) / summary(s)["rows"] for s in sources})


def test_chats_keep_their_masks_beside_text(sources):
    def masks(batch):
        return dict(zip(row_keys(batch), batch["targets_segmentation"].tolist(), strict=True))

    alone = {key: mask for source in sources for key, mask in masks(everything(source, shift=True)).items()}
    mixed = masks(next(iter(GrainPipelineBuilder.mix(dict.fromkeys(sources, 1)).batch(32).shift().build())))
    assert mixed == {key: alone[key] for key in mixed}
    assert mixed.keys() & set(row_keys(everything(sources[2])))


def test_every_source_goes_on_from_its_own_cursor_when_the_mixture_changes(sources):
    a, b, c = sources
    state, seen = None, []
    for weights, size in (({a: 1, b: 1}, 8), ({b: 1, a: 9}, 12), ({c: 1, a: 1}, 8), ({a: 1, b: 2, c: 3}, 20)):
        batches = iter(GrainPipelineBuilder.mix(weights).shuffle(4).batch(size).build())
        batches.set_state(state or batches.get_state())
        seen += take(batches, 9)
        state = batches.get_state()
    for source, rows in rows_by_source(seen, sources).items():
        alone = GrainPipelineBuilder(source).shuffle(4).repeat(None).batch(len(rows))
        assert rows == row_keys(next(iter(alone.build())))


def test_stages_change_the_weights_at_their_steps_and_resume_exactly(sources):
    a, b, c = sources
    builder = GrainPipelineBuilder.mix({a: 1}, stages={3: {a: 1, b: 1}, 6: {c: 1}}).shuffle(0).batch(16)
    batches, states, seen = iter(builder.build()), [], []
    for _ in range(8):
        states.append(batches.get_state())
        seen.append(next(batches))
    assert [{s.dataset for s in batches.trace(step)} for step in (2, 3, 5, 6)] == [{a}, {a, b}, {a, b}, {c}]
    for state, expected in zip(states, seen, strict=True):
        batches.set_state(state)
        assert batches.get_state() == state
        assert same(next(batches), expected)


def test_the_order_of_the_paths_changes_nothing(sources):
    a, b, _ = sources
    first, second = (GrainPipelineBuilder.mix(w).batch(16).build() for w in ({a: 1, b: 3}, {b: 0.75, a: 0.25}))
    assert same(next(iter(first)), next(iter(second)))


def test_what_cannot_be_mixed_is_refused(web, mill, tmp_path):
    other = small_tokenizer(tmp_path, added=("<sack>",))
    for settings, message in (({"max_target_length": 32}, "different lengths"), ({"tokenizer": other}, "tokenizers")):
        with pytest.raises(UsageError, match=message):
            GrainPipelineBuilder.mix({web: 1, mill(documents(5), **settings): 1}).batch(1).build()
    for weights, message in (
        ({web: 0}, "a weight above 0"),
        ({}, "a weight above 0"),
        ({web: -1}, "finite number from 0 up"),
        ({web: float("nan")}, "finite number from 0 up"),
        ({web: 1, f"{web}/": 1}, "List it once"),
    ):
        with pytest.raises(UsageError, match=message):
            GrainPipelineBuilder.mix(weights)


def test_token_columns_of_two_types_are_refused(mill):
    records = [{"ids": [1, 2], "score": [0.5, 0.25]}]
    half, single = (mill(records, columns="ids", token_columns=f"score:float{bits}") for bits in (16, 32))
    with pytest.raises(UsageError, match="float16.*float32"):
        GrainPipelineBuilder.mix({half: 1, single: 1})


def test_two_chat_templates_get_a_warning_and_text_beside_chats_gets_none(sources, mill, tmp_path):
    (tmp_path / "t.jinja").write_text(CHATML.replace("\n", ": "))
    other = mill([chat("a", "b")], task="sft", chat_template=tmp_path / "t.jinja")
    with pytest.warns(UserWarning, match="different chat templates"):
        GrainPipelineBuilder.mix({sources[2]: 1, other: 1})
    with warnings.catch_warnings(action="error"):
        GrainPipelineBuilder.mix({sources[0]: 1, other: 1})


def test_a_source_that_was_rebuilt_is_refused_unless_that_is_meant(web, mill, tmp_path):
    def mixture():
        return GrainPipelineBuilder.mix({web: 1, tmp_path / "code": 1}).batch(8)

    mill(documents(40, seed=1), output=tmp_path / "code")
    batches = iter(mixture().build())
    take(batches, 3)
    state, expected = batches.get_state(), [s.row for s in batches.trace(3) if s.dataset == web]
    shutil.rmtree(tmp_path / "code")
    mill(documents(40, seed=2), output=tmp_path / "code")
    with pytest.raises(UsageError, match="code has been rebuilt .* allow_rebuilt"):
        iter(mixture().build()).set_state(state)
    batches = iter(mixture().allow_rebuilt(tmp_path / "code").build())
    batches.set_state(state)
    assert next(s.row for s in batches.trace(3) if s.dataset == web) == expected[0]
    assert next(s.row for s in batches.trace(3) if s.dataset != web) == 0


def test_texts_that_end_with_different_tokens_are_not_mixed(mill, web):
    chats = mill([chat("a", "b")], task="sft", eos_token="<|im_end|>")
    other = mill(documents(9, seed=5), eos_token="<|im_end|>")
    GrainPipelineBuilder.mix({web: 1, chats: 1})
    for each in (other, mill(other, tokenizer=None)):
        with pytest.raises(UsageError, match="different EOS ids.*--eos-token"):
            GrainPipelineBuilder.mix({chats: 1, web: 1, each: 1})

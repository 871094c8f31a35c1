"""The characters on which an engine can differ, for tokenizers and engines that are known and that are not."""

import numpy as np
import pytest
import transformers

from beam_jobs.tokenizer import engines, huggingface
from shard_format import DataError
from tests.fixtures import TOKENIZERS, chat, documents, everything, needs_assets, same, segments, summary, texts
from tests.tokenizer import differential

KNOWN_CASES = [
    "loss ▇▅▃▂▁▁▁ 0.12",
    "\u0c15\u0c4d\u0c3c",
    "\u0628\u08ca\u0650",
    "\U000323b0.b",
    "\u088f's",
    "\U00011935\U00011930",
]
SAMPLE = [("gpt2", "gigatoken"), ("smollm2", "fastokens"), ("llama2", "gigatoken")]  # those that load soonest
CASES = [
    pytest.param(*case, marks=() if case in SAMPLE else pytest.mark.slow)
    for case in differential.CASES
    if case[0] != "gemma"
]


@needs_assets
@pytest.mark.parametrize(("name", "engine"), CASES)
def test_no_generated_text_differs_from_the_tokenizers_own_library(name, engine):
    generated = [*KNOWN_CASES, *differential.sweep(step=1999), *differential.generated(3000, seed=0)]
    differing, share_by_the_engine = differential.differences(name, engine, generated)
    assert differing == []
    assert share_by_the_engine > 0.4


@pytest.mark.parametrize("character", ["é", "\x1f", "🙂"])
@pytest.mark.parametrize("task", ["pretrain", "sft"])
def test_a_new_engines_fault_on_one_character_costs_only_its_documents(mill, monkeypatch, cli, character, task):
    def load(model):
        encode = real(model)
        return lambda batch: encode([text.replace(f"{character}'", "'") for text in batch])

    docs = documents(200, longest=8)
    docs[77] += f" {character}'s"
    records = docs if task == "pretrain" else [chat("a", text) for text in docs]
    expected, real = everything(mill(records, task=task, engine="reference")), engines.ENGINES["gigatoken"]
    monkeypatch.setitem(engines.ENGINES, "gigatoken", load)
    dataset = mill(records, task=task)
    assert same(everything(dataset), expected)
    assert (summary(dataset)["documents_to_reference"], summary(dataset)["noted"]) == (1, {})
    assert "the reference tokenizer took 1 document\n" in cli("inspect", dataset)[1]


class Panic(BaseException):
    pass


def failing_on_poison(encode):
    def encode_or_fail(*arguments):
        if any("poison" in text for text in arguments[-1]):
            raise Panic("out of stack")
        return encode(*arguments)

    return encode_or_fail


@pytest.mark.parametrize("task", ["pretrain", "sft"])
def test_an_error_in_the_engine_costs_nothing_and_one_in_the_reference_one_named_record(mill, monkeypatch, cli, task):
    docs = documents(40, longest=8)
    docs[20] = "poison"
    records = docs if task == "pretrain" else [chat("a", text) for text in docs]
    real = engines.ENGINES["gigatoken"]
    monkeypatch.setitem(engines.ENGINES, "gigatoken", lambda model: failing_on_poison(real(model)))
    figures = summary(mill(records, task=task))
    assert (figures["records_kept"], figures["documents_to_reference"]) == (40, 1)

    monkeypatch.setattr(huggingface.HuggingFace, "encode_some", failing_on_poison(huggingface.HuggingFace.encode_some))
    with pytest.raises(DataError, match="line 21: the tokenizer fails on the text.*out of stack"):
        mill(records, task=task)
    dataset = mill(records, task=task, max_bad_records=1)
    assert [summary(dataset)[f"records_{fate}"] for fate in ("kept", "dropped", "rejected")] == [39, 0, 1]
    assert cli("verify", dataset, "--deep")[0] == 0


def test_the_end_of_a_blocks_one_long_document_is_always_audited(mill, monkeypatch):
    def load(model):
        encode = real(model)
        return lambda batch: encode([text[: len(text) // 2] if len(text) > 4096 else text for text in batch])

    docs, real = documents(3000), engines.ENGINES["gigatoken"]
    docs[1234] = " ".join(map(str, range(1100)))
    monkeypatch.setitem(engines.ENGINES, "gigatoken", load)
    dataset = mill(docs, max_target_length=4096)
    assert docs[1234] in texts(dataset)
    assert any("the reference redid" in warning for warning in summary(dataset)["warnings"])


def test_a_unigram_model_breaks_ties_as_transformers_does(mill):
    docs = [f"Title\n{mark * count}\ntext" for mark in "-=.*_" for count in range(1, 40)]
    oracle = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    dataset = mill(docs, tokenizer="google-t5/t5-small")
    assert [segment.tokens.tolist() for segment in segments(dataset)] == [oracle.encode(text) for text in docs]


@needs_assets
@pytest.mark.slow
def test_two_million_spaces_give_the_same_tokens_on_both_paths(mill, cli):
    docs, settings = ["hello" + " " * 2_000_000 + "world"], {"max_target_length": 2048}
    fast = mill(docs, tokenizer=TOKENIZERS / "tokenizer_llama3.tiktoken", **settings)
    assert np.count_nonzero(everything(fast)["inputs_segmentation"]) > 15_000
    assert "1 shards equal the reference" in cli("verify", fast, "--deep")[1]


@needs_assets
@pytest.mark.slow
def test_an_added_token_that_only_normalising_reveals_is_found_as_transformers_finds_it(mill, tmp_path):
    oracle = transformers.AutoTokenizer.from_pretrained(TOKENIZERS / "qwen3-tokenizer")
    oracle.add_tokens(["caf\u00e9"])
    oracle.save_pretrained(tmp_path)
    docs = documents(200, longest=8)
    docs[77] = "un cafe\u0301 noir"
    assert segments(mill(docs, tokenizer=tmp_path))[77].tokens.tolist()[:-1] == oracle.encode(docs[77])

"""Real tokenizers against their own libraries, and the audit of the fast engines."""

import base64
import random

import numpy as np
import pytest
import sentencepiece
import tiktoken
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

from beam_jobs import Recipe
from beam_jobs.plan.resolve import resolve
from beam_jobs.settings.choices import Engine
from beam_jobs.tokenizer import audited, engines
from shard_format import UsageError
from shard_format.tally import Tally
from tests.fixtures import GPT2, SMOLLM, TOKENIZERS, WORDS, documents, everything, needs_assets, same, segments, summary

TEXTS = [
    *documents(20),
    "a<|endoftext|>b <s></s> <bos><eos> <|im_end|> <|eot_id|><unk>",
    " \t\r\n\u2028 e\u0301 🙂\x00",
]
LLAMA3_SPLIT = TikTokenConverter().pattern


def documents_of(mill, tokenizer):
    dataset = mill(TEXTS, tokenizer=tokenizer, max_target_length=2048)
    (engine,) = summary(dataset)["engines"]
    return [s.tokens.tolist() for s in segments(dataset)], engine.split()[0]


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        (GPT2, "gigatoken"),
        (SMOLLM, "fastokens"),
        pytest.param(TOKENIZERS / "qwen3-tokenizer", "gigatoken", marks=[needs_assets, pytest.mark.slow]),
    ],
)
def test_hugging_face_tokens_are_transformers_own_with_specials_as_text(mill, name, engine):
    oracle = transformers.AutoTokenizer.from_pretrained(name, split_special_tokens=True)
    assert documents_of(mill, name) == ([[*oracle.encode(text), oracle.eos_token_id] for text in TEXTS], engine)


def test_a_unigram_model_has_no_fast_engine_and_still_keeps_specials_as_text(mill):
    oracle = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    found, engine = documents_of(mill, "google-t5/t5-small")
    assert engine == "tokenizers"
    assert found[:20] == [oracle.encode(text) for text in TEXTS[:20]]
    assert found[20].count(oracle.eos_token_id) == 1


@needs_assets
@pytest.mark.parametrize("name", ["tokenizer.llama2", pytest.param("tokenizer.gemma3", marks=pytest.mark.slow)])
def test_sentencepiece_tokens_are_sentencepieces_own(mill, name):
    expected = sentencepiece.SentencePieceProcessor(str(TOKENIZERS / name)).encode(TEXTS, add_bos=True, add_eos=True)
    assert documents_of(mill, TOKENIZERS / name) == (expected, "gigatoken")


@needs_assets
def test_llama3_tokens_are_tiktokens_own(mill):
    path = TOKENIZERS / "tokenizer_llama3.tiktoken"
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, path.read_text().splitlines())}
    oracle = tiktoken.Encoding("llama3", pat_str=LLAMA3_SPLIT, mergeable_ranks=ranks, special_tokens={})
    assert documents_of(mill, path) == ([[128000, *oracle.encode(text), 128001] for text in TEXTS], "gigatoken")


def test_the_reference_engine_gives_the_same_rows_and_identity(mill):
    fast, slow = (mill(TEXTS, engine=engine) for engine in ("auto", "reference"))
    assert same(everything(fast), everything(slow))
    assert summary(fast)["fingerprint"] == summary(slow)["fingerprint"]
    assert [name.split()[0] for d in (fast, slow) for name in summary(d)["engines"]] == ["gigatoken", "tokenizers"]


def faulty(change, longer_than):
    """An engine that passes the probes, and then goes wrong on the test's own documents above a length."""

    def load(model):
        encode = real(model)

        def encode_wrongly(texts):
            pairs = zip(texts, encode(texts), strict=True)
            return [change(ids) if "grain" in text and len(text) > longer_than else ids for text, ids in pairs]

        return encode_wrongly

    real = engines.ENGINES["gigatoken"]
    return load


def scramble_the_middle(ids):
    return np.concatenate([ids[:600], ids[600:-600][::-1], ids[-600:]])


CHANGES = [lambda ids: ids[1:], lambda ids: ids[: len(ids) // 2], lambda ids: ids ^ np.uint32(1)]


@pytest.mark.parametrize(
    ("change", "words"), [*((change, words) for change in CHANGES for words in (50, 5000)), (scramble_the_middle, 5000)]
)
def test_the_reference_redoes_a_block_on_which_the_engine_fails(mill, monkeypatch, change, words):
    """With long documents the engine is right on any excerpt, so only a look at the stored tokens can tell."""
    rng = random.Random(0)
    docs = ["grain " + " ".join(rng.choices(WORDS, k=words)) for _ in range(5)]
    expected = everything(mill(docs, engine="reference"))
    longer_than = 2 * audited.SAMPLE_LENGTH if words > 50 else 0
    monkeypatch.setitem(engines.ENGINES, "gigatoken", faulty(change, longer_than))
    dataset = mill(docs)
    assert same(everything(dataset), expected)
    assert any("the reference redid" in warning for warning in summary(dataset)["warnings"])


@needs_assets
@pytest.mark.slow
def test_a_long_document_whose_excerpts_are_cut_mid_word_raises_no_alarm(mill):
    digits = "".join(random.Random(0).choices("0123456789", k=2_000_001))  # Llama 3 groups them by three
    too_much_for_the_reference = "hello" + " " * 2_000_000 + "world"
    figures = summary(mill([digits, too_much_for_the_reference], tokenizer=TOKENIZERS / "tokenizer_llama3.tiktoken"))
    assert (figures["noted"], [name.split()[0] for name in figures["engines"]]) == ({}, ["gigatoken"])


def test_an_engine_is_renewed_so_that_its_cache_is_bounded(tokenizer, monkeypatch):
    loads, real = [], engines.ENGINES["gigatoken"]
    monkeypatch.setitem(engines.ENGINES, "gigatoken", lambda model: loads.append(1) or real(model))
    monkeypatch.setattr(audited, "RENEW_AFTER", 100)
    saved = resolve(Recipe(output="unused", tokenizer=tokenizer, max_target_length=8), [], Tally()).tokenizer
    fast = audited.AuditedTokenizer(saved.reference(for_chats=False), Engine.AUTO, for_chats=False)
    for _ in range(5):
        fast.encode(["the mill " * 7], Tally())
    assert len(loads) == 3


def test_a_file_that_is_no_tokenizer_is_named(mill, tmp_path):
    (tmp_path / "notes").write_text("not a model")
    with pytest.raises(UsageError, match="notes is not a SentencePiece model"):
        mill(TEXTS, tokenizer=tmp_path / "notes")

"""Fill in the middle, and another EOS, against transformers."""

import re
from collections import Counter

import pytest
import sentencepiece
import tokenizers
import transformers

from shard_format import UsageError
from tests.fixtures import (
    CASES,
    TOKENIZERS,
    documents,
    everything,
    masked_texts,
    needs_assets,
    same,
    segments,
    small_tokenizer,
    summary,
)

MARKERS = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """As in Qwen's, the markers are added tokens that are not special."""
    return small_tokenizer(tmp_path_factory.mktemp("coder"), specials=("<|im_end|>",), added=MARKERS)


def test_the_parts_are_encoded_apart_and_make_up_the_document(mill, coder):
    docs = documents(300, longest=20)
    oracle = transformers.AutoTokenizer.from_pretrained(coder)
    dataset = mill(docs, tokenizer=coder, fim_rate=0.5, max_target_length=512)
    kinds = Counter()
    for text, segment in zip(docs, segments(dataset), strict=True):
        parts = re.fullmatch("(.*)".join([*MARKERS, "</s>"]), segment.text)
        if parts is None:
            kinds["plain"] += 1
            assert segment.text == text + "</s>"
            continue
        prefix, suffix, rest = parts.groups()
        assert prefix + rest + suffix == text
        kinds["prefix first" if prefix else "suffix first"] += 1
        head = oracle.encode(f"{MARKERS[0]}{prefix}{MARKERS[1]}{suffix}{MARKERS[2]}")
        cuts = [0] if prefix else range(len(rest) + 1)
        tails = [oracle.encode(rest[:cut]) + oracle.encode(rest[cut:] + "</s>") for cut in cuts]
        assert segment.tokens.tolist() in [head + tail for tail in tails]
    assert 120 < kinds["plain"] < 180 and 50 < kinds["prefix first"] < 100
    assert summary(dataset)["documents_with_fim"] == 300 - kinds["plain"]
    assert same(everything(dataset), everything(mill(docs, tokenizer=coder, fim_rate=0.5, max_target_length=512)))


def test_a_spelled_marker_stays_text_and_a_trusted_token_is_never_cut(mill, coder):
    ids = transformers.AutoTokenizer.from_pretrained(coder).convert_tokens_to_ids([MARKERS[2], "<|im_end|>"])
    docs = [f"{n}<|im_end|><fim_middle><|im_end|>" for n in range(40)]
    for segment in segments(mill(docs, tokenizer=coder, fim_rate=1, trust_tokens="<|im_end|>")):
        assert [segment.tokens.tolist().count(each) for each in ids] == [1, 2]


@pytest.mark.slow
@needs_assets
@pytest.mark.parametrize("name", ["qwen3-tokenizer", "tokenizer.llama2", "tokenizer_llama3.tiktoken"])
def test_real_tokenizers_have_the_markers_or_are_given_them(mill, name):
    added = "" if "qwen" in name else "<|fim_prefix|>,<|fim_suffix|>,<|fim_middle|>"
    settings = {"add_tokens": added} if added else {"eos_token": "<|endoftext|>"}
    (segment,) = segments(mill(["def mill(): pass"], tokenizer=TOKENIZERS / name, fim_rate=1, **settings))
    markers = [text for token in segment.tokens.tolist() if (text := segment.model.markers().get(token))]
    assert markers[-4:-1] == ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    assert added or markers[-1] == "<|endoftext|>"


def test_another_eos_ends_documents_and_plain_answers(mill):
    dataset = mill(["the mill"], eos_token="<|im_end|>")
    assert ([segment.text for segment in segments(dataset)], summary(dataset)["warnings"]) == (
        ["the mill<|im_end|>"],
        [],
    )
    plain = mill([{"prompt": "the", "completion": " mill"}], task="sft", chat_template="none", eos_token="<|im_end|>")
    assert masked_texts(plain) == ["the« mill<|im_end|>»"]


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ("a", {"fim_rate": 0.5}, "lacks <.fim_prefix.>"),
        ("a", {"fim_rate": 0.5, "fim_tokens": "<s>,</s>,<m>"}, "lacks <m>"),
        ("a", {"fim_rate": 0.5, "fim_tokens": "<s>,</s>"}, "three different"),
        ({"text": [1, 2]}, {"fim_rate": 0.5}, "token ids"),
        ("a", {"eos_token": "<|im_ned|>"}, "Did you mean <.im_end.>"),
    ],
)
def test_a_marker_that_cannot_be_used_is_refused_before_any_work(mill, tmp_path, record, settings, message):
    with pytest.raises(UsageError, match=message):
        mill([record], output=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


CODE = [
    "".join(
        f"def area_{n}(width,  height):\n    return width * {n}  # größe 面积 🙂\n" for n in range(seed, seed + count)
    )
    for seed, count in enumerate([1, 1, 2, 3, 5, 20, 60] * 4)
]


def put_back(dataset, marker_ids, edges):
    """Each document's ids in their first order. Every segment must be a whole piece, with `edges` around it."""
    p, s, m = marker_ids
    by_record = {}
    for segment in segments(dataset):
        ids = segment.tokens.tolist()
        start = ids.index(p)
        assert ids[:start] + ids[-1:] == edges and [ids.count(each) for each in marker_ids] == [1, 1, 1]
        prefix, suffix, middle = (
            ids[start + 1 : ids.index(s)],
            ids[ids.index(s) + 1 : ids.index(m)],
            ids[ids.index(m) + 1 : -1],
        )
        by_record.setdefault(segment.record, []).extend(prefix + middle + suffix)
    return list(by_record.values())


@pytest.mark.parametrize("settings", [{}, {"packing": "concat"}, {"bos_every_chunk": True}, {"max_target_length": 9}])
def test_each_piece_of_a_long_document_fits_a_row_and_they_make_it_up(mill, coder, cli, settings):
    oracle = transformers.AutoTokenizer.from_pretrained(coder)
    docs = CODE[:5] if "max_target_length" in settings else CODE
    dataset = mill(docs, tokenizer=coder, fim_rate=1, add_bos=True, **{"max_target_length": 256} | settings)
    edges = [oracle.bos_token_id, oracle.eos_token_id]
    assert list(map(oracle.decode, put_back(dataset, oracle.convert_tokens_to_ids(MARKERS), edges))) == docs
    assert summary(dataset)["fill"] > 0.8
    assert summary(dataset)["tokens_trained"] == summary(dataset)["tokens"] - summary(dataset)["segments"]
    assert cli("verify", dataset, "--deep", "--sample", "all")[0] == 0


def test_truncation_keeps_the_first_piece_whole(mill, coder):
    oracle = transformers.AutoTokenizer.from_pretrained(coder)
    dataset = mill(CODE, tokenizer=coder, fim_rate=1, use_truncation=True)
    starts = map(oracle.decode, put_back(dataset, oracle.convert_tokens_to_ids(MARKERS), [oracle.eos_token_id]))
    assert all(start and text.startswith(start) for start, text in zip(starts, CODE, strict=True))
    assert summary(dataset)["segments"] == len(CODE) and summary(dataset)["tokens_cut"] > 10_000


@pytest.mark.slow
@needs_assets
@pytest.mark.parametrize("name", ["tokenizer.llama2", "tokenizer.gemma3"])
def test_sentencepiece_adds_no_space_to_a_part(mill, name):
    oracle = sentencepiece.SentencePieceProcessor(str(TOKENIZERS / name))
    dataset = mill(CODE, tokenizer=TOKENIZERS / name, add_tokens=MARKERS, fim_rate=1, max_target_length=128)
    first = oracle.vocab_size()
    wholes = put_back(dataset, range(first, first + 3), [oracle.bos_id(), oracle.eos_id()])
    assert [oracle.decode(oracle.encode("!") + ids)[1:] for ids in wholes] == CODE


@pytest.mark.parametrize("kind", ["a space before each text", "word pieces"])
def test_other_kinds_of_tokenizer_give_the_text_that_they_would_without_infilling(mill, tmp_path, kind):
    if kind == "word pieces":
        model = tokenizers.BertWordPieceTokenizer()
    else:
        model = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    model.train_from_iterator(CODE, vocab_size=300, show_progress=False)
    model.add_special_tokens(list(MARKERS))
    oracle = transformers.PreTrainedTokenizerFast(tokenizer_object=model._tokenizer, eos_token="</s>")
    oracle.save_pretrained(tmp_path)
    dataset = mill(CODE, tokenizer=tmp_path, fim_rate=1)
    wholes = put_back(dataset, oracle.convert_tokens_to_ids(MARKERS), [oracle.eos_token_id])
    expected = [oracle.decode(oracle.encode(text, add_special_tokens=False)).lstrip(" ") for text in CODE]
    assert list(map(oracle.decode, wholes)) == expected


@needs_assets
@pytest.mark.slow
def test_no_cut_falls_inside_a_repositorys_markers(mill):
    oracle = transformers.AutoTokenizer.from_pretrained(TOKENIZERS / "qwen3-tokenizer")
    source, trusted = CASES / "curation/repo-fim/in.jsonl", ["<|repo_name|>", "<|file_sep|>"]
    dataset = mill(source, tokenizer=TOKENIZERS / "qwen3-tokenizer", fim_rate=1, trust_tokens=trusted)
    ids = oracle.convert_tokens_to_ids(trusted)
    assert {tuple(map(segment.tokens.tolist().count, ids)) for segment in segments(dataset)} == {(1, 2)}


def test_the_holdout_is_plain_and_a_rearranged_dataset_is_not_chunked_again(mill, coder):
    settings = {"tokenizer": coder, "holdout_fraction": 0.4}
    dataset = mill(CODE, fim_rate=1, **settings)
    assert all(MARKERS[2] in segment.text for segment in segments(dataset))
    assert same(everything(f"{dataset}/holdout"), everything(f"{mill(CODE, **settings)}/holdout"))
    with pytest.raises(UsageError, match="would separate its markers"):
        mill(dataset, tokenizer=None, max_target_length=32)

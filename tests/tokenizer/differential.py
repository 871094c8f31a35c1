"""Generated texts on which the job's tokenizer is compared with each tokenizer's own library.

    python -m tests.tokenizer.differential [DOCUMENTS [NAME ...]]

sweeps every code point and the pairs of marks, and then generates that many documents, for each tokenizer and engine.
"""

import base64
import random
import sys
import unicodedata
from functools import cache
from itertools import islice, product
from unittest import mock

import sentencepiece
import tiktoken
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

from beam_jobs.settings.choices import Engine
from beam_jobs.tokenizer import audited, engines
from beam_jobs.tokenizer.saved import SavedTokenizer, TokenizerChoice
from shard_format.tally import Count, Tally
from tests.fixtures import GPT2, SMOLLM, TOKENIZERS, WORDS

TOKENIZER_PATHS = {
    "gpt2": GPT2,
    "smollm2": SMOLLM,
    "qwen3": TOKENIZERS / "qwen3-tokenizer",
    "llama3": TOKENIZERS / "tokenizer_llama3.tiktoken",
    "llama2": TOKENIZERS / "tokenizer.llama2",
    "mistral": TOKENIZERS / "tokenizer.mistral-v3",
    "gemma": TOKENIZERS / "tokenizer.gemma",
    "gemma3": TOKENIZERS / "tokenizer.gemma3",
}
# The engines that load each. Both take these three, and the job prefers the first.
CASES = [(name, "fastokens" if name == "smollm2" else "gigatoken") for name in TOKENIZER_PATHS]
CASES += [(name, "fastokens") for name in ("gpt2", "qwen3", "llama3")]

# Not the contexts in which the job tries a character.
SWEPT = "{0}x {0}{0} it{0}'ll 7{0}00\t{0}\r\n#{0}) Q{0}u o\u0316{0}\u0308 \u1100{0}\u11a8 {0}"
ATOMS = [*WORDS, *" \n\t\r'.,-=_/#0", "  ", "\r\n", "\n\n", "'s", "'LL", "'ve", "2024", "The", "HTTP", "camelCase"]
ATOMS += ["▁", "▁▁", "<0x41>", "<unk>", "<s>", "<|endoftext|>", "<bos>", "<start_of_turn>", "<table>", "[INST]"]


@cache
def characters():
    """Every character; the assigned ones by their category; and the combining marks."""
    every = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code <= 0xDFFF]
    by_category = {}
    for character in every:
        by_category.setdefault(unicodedata.category(character), []).append(character)
    return every, list(by_category.values()), [character for character in every if unicodedata.combining(character)]


def sweep(step=1):
    every, _, marks = characters()
    for character in every[::step]:
        is_unused = unicodedata.category(character) in ("Cn", "Co")  # most code points, so these get fewer contexts
        yield ("x{0}'ll {0}.b" if is_unused else SWEPT).format(character)
    yield from ("a" + first + second for first, second in islice(product(marks, marks), 0, None, step))


def generated(count, seed):
    """Short documents of words, separators, markup, runs, and characters of every category."""
    rng, (every, categories, marks) = random.Random(seed), characters()
    draws = [
        lambda: rng.choice(ATOMS),
        lambda: rng.choice(ATOMS) * rng.randint(2, 40),
        lambda: chr(rng.randrange(128)),
        lambda: every[rng.randrange(0x3000)],
        lambda: rng.choice(rng.choice(categories)),
        lambda: rng.choice(marks),
    ]
    for _ in range(count):
        weights = rng.choice([(9, 1, 2, 0, 0, 0), (9, 1, 2, 2, 0, 0), (9, 1, 2, 1, 2, 0), (4, 0, 1, 1, 1, 2)])
        yield "".join(draw() for draw in rng.choices(draws, weights, k=rng.randint(1, 24)))


def oracle(name):
    """The tokenizer as its own library loads it."""
    path = TOKENIZER_PATHS[name]
    if name == "llama3":
        ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, path.read_text().splitlines())}
        encoding = tiktoken.Encoding(
            name, pat_str=TikTokenConverter().pattern, mergeable_ranks=ranks, special_tokens={}
        )
        return lambda texts: list(map(encoding.encode_ordinary, texts))
    if str(path).rpartition("/")[2].startswith("tokenizer."):
        return sentencepiece.SentencePieceProcessor(str(path)).encode
    loaded = transformers.AutoTokenizer.from_pretrained(path, split_special_tokens=True)
    return lambda texts: loaded(texts, add_special_tokens=False, return_attention_mask=False, verbose=False).input_ids


def differences(name, engine, texts):
    """Returns the texts that differ, and the share that the engine encoded. The audit is off, as it hides faults."""
    saved = SavedTokenizer.fetch(TokenizerChoice(str(TOKENIZER_PATHS[name]), None, None, None, False))
    expect, tally, differing, count, texts = oracle(name), Tally(), [], 0, iter(texts)
    with (
        mock.patch.object(audited, "ENGINES", {engine: engines.ENGINES[engine]}),
        mock.patch.object(audited, "_sample_places", lambda lengths: {}),
    ):
        tokenizer = audited.AuditedTokenizer(saved.reference(for_chats=False), Engine.AUTO, for_chats=False)
        while batch := list(islice(texts, 20_000)):
            compared = zip(batch, tokenizer.encode(batch, tally), expect(batch), strict=True)
            differing += [text for text, found, expected in compared if found.tolist() != expected]
            count += len(batch)
    assert any(key.startswith(f"engine/{engine}") for key in tally), tally
    return differing, 1 - tally[Count.DOCUMENTS_TO_REFERENCE] / count


def main(count=1_000_000, *names):
    failed = False
    for name, engine in CASES:
        for kind, texts in (("swept", sweep()), ("generated", generated(int(count), seed=1))):
            if not names or name in names:
                differing, share = differences(name, engine, texts)
                shortest = ascii(sorted(differing, key=len)[:5]) if differing else ""
                print(
                    f"{name}, {engine}, {kind}: {len(differing)} differ, {share:.0%} by the engine",
                    shortest,
                    flush=True,
                )
                failed |= bool(differing)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

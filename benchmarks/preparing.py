"""`tokenmill prepare` for pretraining, beside datatrove, sentencepiece and a plain script."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from beam_jobs.sources.formats import prepared
from benchmarks import corpora
from benchmarks.measuring import CORES, GPT2, TOKENIZERS, WORK, Result, fresh, peer, prepare, tokenizer_json
from shard_format.manifest import load_manifest

_SPELLS_A_SPECIAL_TOKEN = re.compile(r"</s>|<unk>|<pad>|<extra_id_|<\|[a-z_]+\|>")


@dataclass(frozen=True)
class Theirs:
    name: str
    seconds: float
    checksums: Counter[int]  # of each document's tokens


def _theirs(name: str, seconds: float, folder: Path) -> Theirs:
    return Theirs(name, seconds, Counter(np.load(folder / "checksums.npy").tolist()))


def _datatrove(corpus: Path, dataset: Path, model: Path | None = None) -> Theirs:
    folder = fresh("peer")
    info = load_manifest(str(dataset)).tokenizer
    model = model or tokenizer_json(dataset)
    run = peer("peers", "datatrove_tokens", corpus, folder, model, info.named_tokens["eos_token"], CORES)
    peer("peers", "datatrove_tokens", folder, 4 if info.vocab_size > 1 << 16 else 2)
    return _theirs("datatrove", run.seconds, folder)


@cache
def _datatrove_once(corpus: Path, dataset: Path, tokenizer: object, model: Path | None) -> Theirs:
    """On 1 GB it takes about ten minutes, so one run serves every round."""
    return _datatrove(corpus, dataset, model)


@cache
def _transformers_checksums(corpus: Path, tokenizer: str) -> Counter[int]:
    folder = fresh("peer")
    run = peer(None, "transformers_tokens", corpus, folder, tokenizer)
    return _theirs("transformers", run.seconds, folder).checksums


def _check(dataset: Path, expected: Counter[int], corpus: Path) -> str:
    """Every document must equal the peer's, but for those that spell a special token, which a peer misreads."""
    documents = (record for piece in prepared.pieces(str(dataset)) for _, record in prepared.read(piece, None))
    ours = Counter(zlib.crc32(record["tokens"].astype("<u4").tobytes()) for record in documents)
    differing = (ours - expected).total()
    excused = sum(1 for text in corpora.texts(corpus) if _SPELLS_A_SPECIAL_TOKEN.search(text)) if differing else 0
    if ours.total() != expected.total() or differing > excused:
        raise AssertionError(f"{differing} of {ours.total()} documents differ from the peer's {expected.total()}")
    return f"{ours.total() - differing:,} of {ours.total():,} documents equal"


def _against(
    name: str,
    corpus: Path,
    tokenizer: object,
    target: float | None,
    run_peer: Callable[[Path], Theirs],
    stored: Path | None = None,
) -> Result:
    """`run_peer` is given our dataset. `stored` is the corpus in the format that is read, if that is another."""
    ours, dataset = prepare(stored or corpus, tokenizer, "--no-add-bos", "--workers", CORES)
    theirs = run_peer(dataset)
    checked = _check(dataset, theirs.checksums, corpus)
    detail = f"{ours.seconds:.1f} s against {theirs.seconds:.1f} s; {ours.peak_mb:,.0f} MB a process; {checked}"
    work = f"prepare, {name}, {corpora.size(corpus) / 1e6:,.0f} MB"
    return Result(work, theirs.name, theirs.seconds / ours.seconds, "×", target, detail)


def _large(name: str, tokenizer: object, target: float, suffix: str = "", model: Path | None = None) -> Result:
    stored = corpora.stored_as(suffix) if suffix else corpora.large()

    def run_peer(dataset: Path) -> Theirs:
        return _datatrove_once(stored, dataset, tokenizer, model)

    return _against(name, corpora.large(), tokenizer, target, run_peer, stored)


def gpt2_large() -> Iterator[Result]:
    yield _large("GPT-2", GPT2, 20)


def gzip_files() -> Iterator[Result]:
    yield _large("GPT-2, from gzip", GPT2, 35, ".jsonl.gz")


def zstd_files() -> Iterator[Result]:
    yield _large("GPT-2, from Zstandard", GPT2, 35, ".jsonl.zst")


def parquet_files() -> Iterator[Result]:
    yield _large("GPT-2, from Parquet", GPT2, 35, ".parquet")


def llama3() -> Iterator[Result]:
    ranks = TOKENIZERS / "tokenizer_llama3.tiktoken"
    converted = WORK / "llama3.json"
    peer(None, "llama3_as_json", ranks, converted)  # datatrove reads only tokenizer.json
    yield _large("Llama 3", ranks, 20, model=converted)


def qwen3() -> Iterator[Result]:
    yield _large("Qwen3", TOKENIZERS / "qwen3-tokenizer", 20)


def gpt2_prose() -> Iterator[Result]:
    yield _against("GPT-2", corpora.prose(), GPT2, 14, lambda dataset: _datatrove(corpora.prose(), dataset))


def t5() -> Iterator[Result]:
    """datatrove breaks a Unigram model's ties otherwise than transformers, so the tokens are compared with that."""
    prose, name = corpora.prose(), "google-t5/t5-small"

    def run_peer(dataset: Path) -> Theirs:
        return replace(_datatrove(prose, dataset), checksums=_transformers_checksums(prose, name))

    yield _against("T5 (no fast engine)", prose, name, 1, run_peer)


def sentencepiece() -> Iterator[Result]:
    for name, file in {"Gemma 3": "tokenizer.gemma3", "Llama 2": "tokenizer.llama2"}.items():

        def run_peer(_: Path, model: Path = TOKENIZERS / file) -> Theirs:
            folder = fresh("peer")
            run = peer(None, "sentencepiece_alone", corpora.medium(), folder, model, CORES)
            return _theirs("sentencepiece", run.seconds, folder)

        yield _against(name, corpora.medium(), TOKENIZERS / file, 3, run_peer)


def plain_script() -> Iterator[Result]:
    def run_peer(dataset: Path) -> Theirs:
        folder = fresh("peer")
        eos_id = load_manifest(str(dataset)).tokenizer.eos_id
        run = peer(None, "gigatoken_script", corpora.large(), folder, tokenizer_json(dataset), eos_id, CORES)
        peer("peers", "datatrove_tokens", folder, 2)  # it writes datatrove's layout
        return _theirs("a script over gigatoken", run.seconds, folder)

    yield _against("GPT-2", corpora.large(), GPT2, None, run_peer)

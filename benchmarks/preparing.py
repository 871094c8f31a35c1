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

_LARGE = "prose and code"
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
def _datatrove_once(corpus: Path, dataset: Path, _tokenizer: object, model: Path | None) -> Theirs:
    """It takes minutes, so one run serves every round."""
    return _datatrove(corpus, dataset, model)


@cache
def _transformers_checksums(corpus: Path, tokenizer: str) -> Counter[int]:
    folder = fresh("peer")
    run = peer(None, "transformers_tokens", corpus, folder, tokenizer)
    return _theirs("transformers", run.seconds, folder).checksums


def _check(dataset: Path, expected: Counter[int], corpus: Path) -> None:
    """Every document must equal the peer's, but for those that spell a special token, which a peer misreads."""
    documents = (record for piece in prepared.pieces(str(dataset)) for _, record in prepared.read(piece, None))
    ours = Counter(zlib.crc32(record["tokens"].astype("<u4").tobytes()) for record in documents)
    differing = (ours - expected).total()
    excused = sum(1 for text in corpora.texts(corpus) if _SPELLS_A_SPECIAL_TOKEN.search(text)) if differing else 0
    if ours.total() != expected.total() or differing > excused:
        raise AssertionError(f"{differing} of {ours.total()} documents differ from the peer's {expected.total()}")


def _against(
    name: str, corpus: Path, tokenizer: object, run_peer: Callable[[Path], Theirs], stored: Path | None = None
) -> tuple[Result, float, float]:
    """Also returns both times. `run_peer` is given our dataset. `stored` is the corpus in another format."""
    ours, dataset = prepare(stored or corpus, tokenizer, "--no-add-bos", "--workers", CORES)
    theirs = run_peer(dataset)
    _check(dataset, theirs.checksums, corpus)
    detail = f"{ours.seconds:.1f} s against {theirs.seconds:.1f} s"
    work = f"Prepare {corpora.size(corpus) / 1e6:,.0f} MB of {name}"
    return Result(work, theirs.name, theirs.seconds / ours.seconds, "×", detail), ours.seconds, theirs.seconds


def against_datatrove(
    name: str, corpus: Path, tokenizer: object, stored: Path | None = None, model: Path | None = None
) -> Result:
    def run_peer(dataset: Path) -> Theirs:
        return _datatrove_once(stored or corpus, dataset, tokenizer, model)

    return _against(name, corpus, tokenizer, run_peer, stored)[0]


def against_a_script(name: str, corpus: Path, start_up: float) -> Iterator[Result]:
    def run_peer(dataset: Path) -> Theirs:
        folder = fresh("peer")
        eos_id = load_manifest(str(dataset)).tokenizer.eos_id
        run = peer(None, "gigatoken_script", corpus, folder, tokenizer_json(dataset), eos_id, CORES)
        peer("peers", "datatrove_tokens", folder, 2)  # it writes datatrove's layout
        return _theirs("a bare script over gigatoken", run.seconds, folder)

    whole, ours, theirs = _against(name, corpus, GPT2, run_peer)
    yield whole
    detail = f"{ours - start_up:.1f} s against {theirs:.1f} s"
    yield Result(
        "The same, less a one-line job's time", "that script", (ours - start_up) / theirs, "× its time", detail
    )


def formats() -> Iterator[Result]:
    yield against_datatrove(_LARGE, corpora.large(), GPT2)
    for suffix in (".jsonl.gz", ".jsonl.zst", ".parquet"):
        yield against_datatrove(f"{_LARGE}, from {suffix}", corpora.large(), GPT2, corpora.stored_as(suffix))


def tokenizers() -> Iterator[Result]:
    ranks, converted = TOKENIZERS / "tokenizer_llama3.tiktoken", WORK / "llama3.json"
    peer(None, "llama3_as_json", ranks, converted)  # datatrove reads only tokenizer.json
    yield against_datatrove(f"{_LARGE}, for Llama 3", corpora.large(), ranks, model=converted)
    yield against_datatrove(f"{_LARGE}, for Qwen3", corpora.large(), TOKENIZERS / "qwen3-tokenizer")


def t5() -> Iterator[Result]:
    """datatrove breaks a Unigram model's ties otherwise than transformers, so the tokens are compared with that."""
    prose, name = corpora.prose(), "google-t5/t5-small"

    def run_peer(dataset: Path) -> Theirs:
        return replace(_datatrove(prose, dataset), checksums=_transformers_checksums(prose, name))

    yield _against("prose, for T5, which has no fast engine", prose, name, run_peer)[0]


def sentencepiece() -> Iterator[Result]:
    for name, file in {"Gemma 3": "tokenizer.gemma3", "Llama 2": "tokenizer.llama2"}.items():

        def run_peer(_: Path, model: Path = TOKENIZERS / file) -> Theirs:
            folder = fresh("peer")
            run = peer(None, "sentencepiece_alone", corpora.medium(), folder, model, CORES)
            return _theirs("sentencepiece", run.seconds, folder)

        yield _against(f"{_LARGE}, for {name}", corpora.medium(), TOKENIZERS / file, run_peer)[0]

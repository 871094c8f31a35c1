"""Feeding other trainers: PyTorch's batches beside TRL's and Megatron's, and the exports beside `prepare`."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import corpora
from benchmarks.chats import SMOLLM
from benchmarks.measuring import GPT2, Result, export, fresh, peer, prepare


def against_trl_and_megatron(corpus: Path) -> Iterator[Result]:
    _, dataset = prepare(corpus, GPT2)
    exports = [export(dataset, to)[1] for to in ("parquet", "megatron")]
    found = peer("torch", "torch_readers", dataset, *exports, fresh("peer")).json
    for form, name, against in (
        ("padding-free", "trl", "TRL's packed dataset and collator"),
        ("padded", "megatron", "Megatron's GPTDataset"),
    ):
        ours, theirs = found[form], found[name]
        detail = f"{ours / 1e6:.0f}M against {theirs / 1e6:.1f}M tokens/s"
        yield Result(f"Read {form} batches of 32 into PyTorch", against, ours / theirs, "×", detail)


def exports() -> Iterator[Result]:
    for name, source, tokenizer, flags, formats in (
        ("1 GB", corpora.large(), GPT2, (), ("megatron", "parquet", "tfds")),
        ("chats", corpora.chats(), SMOLLM, ("--task", "sft"), ("parquet",)),
    ):
        prepared, dataset = prepare(source, tokenizer, *flags)
        for to in formats:
            exported, _ = export(dataset, to)
            detail = f"{exported.seconds:.1f} s against {prepared.seconds:.1f} s; {exported.peak_mb:,.0f} MB a process"
            yield Result(f"export to {to}, {name}", "prepare", prepared.seconds / exported.seconds, "×", detail)

"""The job and the reader, beside Levanter's cache builder and loader."""

from collections.abc import Iterator

from benchmarks import corpora
from benchmarks.measuring import CORES, GPT2, Result, fresh, peer, prepare, tokenizer_json
from benchmarks.reading import our_rate
from shard_format.manifest import load_manifest


def levanter() -> Iterator[Result]:
    corpus = corpora.prose()
    ours, dataset = prepare(corpus, GPT2, "--workers", CORES)
    arguments = (corpus, fresh("peer"), tokenizer_json(dataset).parent)
    theirs = peer("levanter", "levanter_cache", "build", *arguments)
    extra = theirs.json / load_manifest(str(dataset)).tokens - 1
    assert 0 <= extra < 0.01, extra  # it adds BOS, and a space before each EOS
    work = f"prepare, GPT-2, {corpora.size(corpus) / 1e6:,.0f} MB"
    detail = f"{ours.seconds:.1f} s against {theirs.seconds:.1f} s; it has {extra:.1%} more tokens"
    yield Result(work, "Levanter's cache builder", theirs.seconds / ours.seconds, "×", detail)

    setting, their_rate = peer("levanter", "levanter_cache", "read", *arguments).json
    rate = our_rate(dataset, "mesh", 256)
    detail = f"{rate / 1e6:.0f}M against {their_rate / 1e6:.1f}M tokens/s ({setting}, to one device)"
    yield Result("reader, to 8 CPU devices", "Levanter's loader", rate / their_rate, "×", detail)

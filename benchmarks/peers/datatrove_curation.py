"""datatrove's curation. It runs its stages and then its tokenizer."""

import json
import os
import sys
from pathlib import Path

import numpy as np
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.decont import NGramsDecontFilter, NGramsDecontIndexer
from datatrove.pipeline.dedup import MinhashDedupSignature
from datatrove.pipeline.filters import FineWebQualityFilter, GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter


def _rules() -> dict[str, object]:
    return {"gopher": GopherQualityFilter(), "repetition": GopherRepetitionFilter(), "fineweb": FineWebQualityFilter()}


def job(corpus: str, output: str, tokenizer: str, eos: str, cores: str, benchmark: str) -> None:
    """It stops at the signatures: its three later stages of deduplication, and their cost, are left out."""

    def run(name: str, *steps: object) -> None:
        LocalPipelineExecutor(list(steps), int(cores), int(cores), f"{output}/logs/{name}").run()

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # faster, as there is already a process for each core
    _index(benchmark, Path(output, "index"))
    filters = [*_rules().values(), NGramsDecontFilter(f"{output}/index")]
    run("filter", JsonlReader(corpus), *filters, JsonlWriter(f"{output}/kept", compression=None))
    corpus = f"{output}/kept"
    run("sign", JsonlReader(corpus), MinhashDedupSignature(f"{output}/signatures"))
    step = DocumentTokenizer(f"{output}/tokens", tokenizer, eos_token=eos, shuffle_documents=False, batch_size=1000)
    run("tokenize", JsonlReader(corpus), step)


def _index(benchmark: str, folder: Path) -> None:
    """Its indexer's own `run` needs lighteval, if only to find that no task of that is asked for."""
    NGramsDecontIndexer._requires_dependencies = []
    indexer = NGramsDecontIndexer(str(folder))
    items = map(json.loads, Path(benchmark).read_text().splitlines())
    hashes = {each for item in items for each in indexer.compute_hashes(item["answer"], item["question"])}
    folder.mkdir(parents=True)
    np.array(list(hashes), indexer.config.hash_config.np_descr).tofile(folder / "benchmark.index.hashes")


if __name__ == "__main__":
    job(*sys.argv[1:])

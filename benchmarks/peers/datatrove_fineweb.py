"""datatrove's FineWeb pipeline, at the settings of its `examples/fineweb.py`. Prints how many pages it kept.

Left out, in its favour: the URL filter and the language filter, whose lists and model are downloads; the writers of
what each filter removed; and the three stages of deduplication that follow the signatures. It has our trafilatura.
"""

import os
import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import filters
from datatrove.pipeline.dedup import MinhashDedupSignature
from datatrove.pipeline.dedup.minhash import MinhashConfig
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import JsonlReader, WarcReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter


def main(crawl: str, output: str, tokenizer: str, eos: str, cores: str) -> None:
    def run(name: str, *steps: object) -> None:
        LocalPipelineExecutor(list(steps), int(cores), int(cores), f"{output}/logs/{name}").run()

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # faster, as there is already a process for each core
    kept = f"{output}/kept"
    rules = (
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
    )
    run("filter", WarcReader(crawl), Trafilatura(favour_precision=True), *rules, JsonlWriter(kept, compression=None))
    minhash = MinhashConfig(n_grams=5, num_buckets=14, hashes_per_bucket=8)
    run("sign", JsonlReader(kept), MinhashDedupSignature(f"{output}/signatures", minhash))
    step = DocumentTokenizer(f"{output}/tokens", tokenizer, eos_token=eos, shuffle_documents=False, batch_size=1000)
    run("tokenize", JsonlReader(kept), PIIFormatter(), step)
    print(sum(file.read_bytes().count(b"\n") for file in Path(kept).iterdir()))


if __name__ == "__main__":
    main(*sys.argv[1:])

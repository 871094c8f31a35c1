"""Prints the rates, in tokens a second, at which three readers give PyTorch shuffled batches of the same documents.

Each rate is the median of five epochs, at the best number of DataLoader workers. Packing and indexing are not timed.
"""

import json
import statistics
import sys
import time

import datasets
import numpy as np
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split
from megatron.core.tokenizers import MegatronTokenizer
from torch.utils.data import DataLoader
from trl.data_utils import pack_dataset
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from reader import GrainPipelineBuilder

LENGTH, BATCH, VOCABULARY = 2048, 32, 50257
dataset, parquet, prefix, cache = sys.argv[1:]


def with_workers(workers: int) -> dict:
    return {"num_workers": workers, "persistent_workers": workers > 0}


def ours(workers: int, padding_free: bool):
    builder = GrainPipelineBuilder(dataset).shuffle(0).batch(BATCH, drop_remainder=False).shift()
    return builder.to_torch(0, 1, padding_free=padding_free).build().loader(**with_workers(workers))


def trl(workers: int):
    """As SFTTrainer does with packing=True."""
    chunks = datasets.load_dataset(parquet, split="train", cache_dir=cache).select_columns(["input_ids", "labels"])
    collator = DataCollatorForLanguageModeling(VOCABULARY - 1, padding_free=True)
    packed = pack_dataset(chunks, LENGTH, "bfd")
    return DataLoader(packed, BATCH, shuffle=True, collate_fn=collator, **with_workers(workers))


def megatron(workers: int):
    """At its fastest: it marks no document's end, where we and TRL do."""
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        tokenizer=MegatronTokenizer.from_pretrained(metadata_path={"library": "null-text"}, vocab_size=VOCABULARY),
        path_to_cache=cache,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    assert config.tokenizer.eod == VOCABULARY - 1
    documents = IndexedDataset(prefix)
    samples = GPTDataset(documents, prefix, np.arange(len(documents), dtype=np.int32), None, Split.train, config)
    return DataLoader(samples, BATCH, **with_workers(workers))


def rate(loader, key: str) -> float:
    rates = []
    for _ in range(6):
        start = time.perf_counter()
        tokens = sum(batch[key].numel() for batch in loader)
        rates.append(tokens / (time.perf_counter() - start))
    return statistics.median(rates[1:])  # the first epoch starts the workers


def best(loader_with, key: str, **options) -> float:
    return max(rate(loader_with(workers, **options), key) for workers in (0, 1, 2))


found = {
    "padding-free": best(ours, "input_ids", padding_free=True),
    "padded": best(ours, "input_ids", padding_free=False),
    "trl": best(trl, "input_ids"),
    "megatron": best(megatron, "tokens"),
}
print(json.dumps(found))

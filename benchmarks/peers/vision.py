"""Prepares or reads image chats with transformers' processor, and reads them with tokenmill's reader.

`map` keeps only the ids, which spares it writing 7 MB of pixels for each photo. `read` gives chats a second, each side
at its best number of DataLoader workers. `hold` only reads, for its memory to be measured.
"""

import json
import os
import sys
import time
from itertools import islice

import datasets
import torch
import transformers
from torch.utils.data import DataLoader

action, source, model, cache, last = sys.argv[1:]
CHATS_READ, BATCH = 2000, 8
os.chdir(os.path.dirname(source))


def chats() -> datasets.Dataset:
    table = datasets.load_dataset("json", data_files=source, split="train", cache_dir=cache)
    return table.cast_column("images", datasets.List(datasets.Image()))


def as_ids(chat: dict) -> dict:
    text = processor.apply_chat_template(chat["messages"])
    return {"input_ids": processor(images=chat["images"], text=[text], return_tensors="pt")["input_ids"][0]}


def ours(workers: int):
    """A row has about as many tokens as a batch of TRL's."""
    from reader import GrainPipelineBuilder

    return GrainPipelineBuilder(last).shuffle(0).batch(1).shift().to_torch().build().loader(num_workers=workers)


def trl(workers: int):
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    collator = DataCollatorForVisionLanguageModeling(processor)
    return DataLoader(chats(), BATCH, shuffle=True, collate_fn=collator, num_workers=workers)


def rate(loader: DataLoader) -> float:
    batches, count = iter(loader), 0
    next(batches)
    started = time.perf_counter()
    while count < CHATS_READ:
        count += len(next(batches)["image_grid_thw"])
    return count / (time.perf_counter() - started)


if action == "hold":
    rate(ours(0))
    sys.exit()
processor = transformers.AutoProcessor.from_pretrained(model)
assert processor.image_processor.backend == "torchvision"
if action == "map":
    torch.set_num_threads(1)
    mapped = chats().map(as_ids, num_proc=int(last), remove_columns=["messages", "images"])
    print(sum(map(len, mapped.with_format("numpy")["input_ids"][:])))
else:
    found = {side.__name__: {workers: rate(side(workers)) for workers in (0, 1, 2)} for side in (ours, trl)}
    print(found, file=sys.stderr)
    masks = torch.cat([batch["attention_mask"].flatten() for batch in islice(trl(2), 50)])
    best = {name: max(rates.items(), key=lambda each: each[1]) for name, rates in found.items()}
    print(json.dumps(best | {"trl fill": masks.float().mean().item()}))

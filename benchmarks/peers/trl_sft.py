"""`datasets.map` over apply_chat_template with assistant masks, then TRL's packing."""

import json
import sys
import time
from pathlib import Path

start = time.perf_counter()

import datasets  # noqa: E402
import pyarrow.compute as pc  # noqa: E402
import transformers  # noqa: E402
from trl.data_utils import pack_dataset  # noqa: E402

corpus, cache, name, template_file, length, cores = sys.argv[1:]
tokenizer, template = transformers.AutoTokenizer.from_pretrained(name), Path(template_file).read_text()


def tokenize(record: dict) -> dict:
    done = tokenizer.apply_chat_template(record["messages"], chat_template=template, return_assistant_tokens_mask=True)
    return {"input_ids": done["input_ids"], "assistant_masks": done["assistant_masks"]}


chats = datasets.Dataset.from_json(f"{corpus}/chats.jsonl", cache_dir=cache)
chats = chats.map(tokenize, num_proc=int(cores), remove_columns=["messages"])
mapped = time.perf_counter() - start
pack_dataset(chats, int(length), "bfd", {"num_proc": int(cores)})
print(json.dumps({"map": mapped, "tokens": pc.sum(pc.list_value_length(chats.data.table["input_ids"])).as_py()}))

"""Prepares image chats, pairs and prompts for each model in a folder's `models/`."""

import sys
from pathlib import Path

from beam_jobs import Recipe, prepare
from tests.photos import image_chats, write_chats, write_photos
from tokenmill.cli import main

folder = Path(sys.argv[1])
chats = image_chats(write_photos(folder, 12), 24)
answers = [[{"role": "assistant", "content": [{"type": "text", "text": text}]}] for text in ("flour", "the old mill")]
prompts = [{"prompt": each["messages"][:-1], "images": each["images"]} for each in chats[:8]]
pairs = [each | dict(zip(("chosen", "rejected"), answers, strict=True)) for each in prompts]
JOBS = {
    "packed": (chats, {"task": "sft"}),
    "alone": (chats[:8], {"task": "sft", "packing": "none"}),
    "pairs": (pairs, {"task": "dpo"}),
    "prompts": (prompts, {"task": "prompts", "packing": "none"}),
}
for name, (records, settings) in JOBS.items():
    source = write_chats(folder / f"{name}.jsonl", records)
    for model in (folder / "models").iterdir():
        length = 480 if model.name.startswith("gemma4") else 256
        output = folder / model.name / name
        prepare(Recipe(input=source, output=output, tokenizer=model, max_target_length=length, workers=1, **settings))
for name in ("pairs", "prompts"):
    for model in ("gemma3", "qwen3-vl"):
        assert main(["export", str(folder / model / name), "--to", "parquet"]) == 0

"""Text, tokenizers and files for the tests, and plain ways to look at what comes out."""

import json
import os
import random
import socket
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext, suppress
from itertools import groupby, pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tokenizers
import transformers

from beam_jobs import Recipe
from beam_jobs.dry_run.preview import Preview
from beam_jobs.plan import resolve
from reader import GrainPipelineBuilder
from shard_format.saved_tokenizer import MODELS
from shard_format.snapshot import Snapshot
from shard_format.tally import Group
from tokenmill.views.summary import figures, sample_text

ROOT = Path(__file__).parent.parent
TOKENIZERS = ROOT / ".tools/assets/maxtext/assets/tokenizers"
TEMPLATES = ROOT / ".tools/assets/trl/chat_templates"
CASES = ROOT / "tests/cases"
DATA = Path(os.environ.get("TOKENMILL_TEST_DATA", ROOT / "no-data"))
needs_assets = pytest.mark.skipif(not TEMPLATES.exists(), reason="`make test` fetches real tokenizers and templates")
needs_data = pytest.mark.skipif(not DATA.exists(), reason="TOKENMILL_TEST_DATA names no folder of public sample files")

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the mill wheel turns grain into flour while river water runs under old stone 42 Größe 水車 мука ! , .".split()  # noqa: SIM905
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def documents(count, seed=0, longest=120):
    rng = random.Random(seed)
    return [f"{seed}.{n} " + " ".join(rng.choices(WORDS, k=rng.randrange(longest))) for n in range(count)]


def small_tokenizer(folder, specials=("<|im_start|>", "<|im_end|>"), added=(), template=CHATML, **named):
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    model.train_from_iterator([" ".join(WORDS), "\n\nuser assistant"] * 2, trainer)
    model.add_special_tokens(list(specials))
    model.add_tokens(list(added))
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"} | named
    transformers.PreTrainedTokenizerFast(tokenizer_object=model, chat_template=template, **named).save_pretrained(
        folder
    )
    return folder


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"text": r} if isinstance(r, str) else r, ensure_ascii=False) + "\n" for r in records)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def chat(*turns):
    """`chat("hi", "hello")` is a user turn and an answer. A dict is a message as it is."""
    roles = ("user", "assistant")
    return {
        "messages": [t if isinstance(t, dict) else {"role": roles[n % 2], "content": t} for n, t in enumerate(turns)]
    }


def summary(dataset):
    return figures(Snapshot.open(dataset).manifest)


def everything(dataset, shift=False):
    """All rows, in order, as one batch."""
    builder = GrainPipelineBuilder(dataset).batch(summary(dataset)["rows"])
    return next(iter((builder.shift() if shift else builder).build()))


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[key], second[key]) for key in first)


def segments(dataset):
    """Every segment, in the order of the input."""
    found = GrainPipelineBuilder(dataset).batch(summary(dataset)["rows"]).trace(0)
    return sorted(found, key=lambda segment: (segment.file, segment.record, segment.offset, segment.length))


def texts(dataset):
    """The documents, decoded and joined again, without their EOS."""
    decode = Snapshot.open(dataset).model.decode
    runs = groupby(segments(dataset), key=lambda segment: (segment.file, segment.record))
    return [decode(np.concatenate([s.tokens for s in run]).tolist()[:-1]) for _, run in runs]


def marked(ids, mask, decode):
    """The text, with what is trained between « and »."""
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: bool(pair[1]))
    return "".join(("«{}»" if on else "{}").format(decode([int(token) for token, _ in run])) for on, run in runs)


def masked_texts(dataset):
    """Each segment as `marked` text, from the arrays of a batch."""
    batch, decode = everything(dataset), Snapshot.open(dataset).model.decode
    windows = [(s.batch_row, slice(s.start, s.start + s.length)) for s in segments(dataset)]
    return [marked(batch["inputs"][w], batch["targets_segmentation"][w], decode) for w in windows]


def previewed(source, **settings):
    """Each record's segments as `marked` text, or why it has none; and the preview, for its counts. No job runs."""
    preview = Preview(Recipe(input=source, output="unused", **{"max_target_length": 1024} | settings))
    decode, shown = MODELS[preview.tokenizer.info.kind](preview.tokenizer.files).decode, []
    for record in preview.records():
        parts = [marked(segment.tokens, segment.trained, decode) for segment in record.segments]
        parts += [f"={decode(segment.completion.tolist())}" for segment in record.segments if len(segment.completion)]
        reasons = [f"{reject.cause}. {reject.remedy}" for reject in record.rejects] + list(
            record.tally.group(Group.DROPPED)
        )
        shown.append("|".join(parts or reasons))
    return shown, preview


def said(preview):
    """What `tokenmill preview` prints below the records."""
    return sample_text(preview.usage, preview.layout, preview.funnel)


def trained_pairs(batch):
    on = batch["targets_segmentation"] > 0
    return Counter(zip(batch["inputs"][on].tolist(), batch["targets"][on].tolist(), strict=True))


def adjacent_pairs(token_lists):
    return Counter(pair for tokens in token_lists for pair in pairwise(tokens))


def row_keys(batch):
    """Each row that is not padding, as bytes."""
    inputs, filled = np.asarray(batch["inputs"]), np.asarray(batch["inputs_segmentation"]).any(axis=-1)
    return [row.tobytes() for row in inputs[filled]]


def take(batches, count):
    return [next(batches) for _ in range(count)]


def free_port():
    """One below 32768, so that no outgoing connection is given it before its server starts."""
    for port in random.SystemRandom().sample(range(10000, 32768), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No port is free.")


def command(*arguments, **settings):
    """Runs `tokenmill` as a user does."""
    line = [sys.executable, "-m", "tokenmill", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300, **settings)


def creating_under(holdout_rule):
    """A dataset that is created meanwhile gets an earlier release's rule. With None, it gets the newest."""
    stored = None if holdout_rule == 1 else holdout_rule
    return mock.patch.object(resolve, "_holdout_rule", lambda *_: stored) if holdout_rule else nullcontext()

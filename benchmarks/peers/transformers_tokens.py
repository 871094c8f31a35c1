"""Saves the checksum of each document's tokens, as transformers gives them, with an EOS at the end."""

import sys
import zlib
from itertools import islice
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from benchmarks import corpora

corpus, output, name = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
texts = corpora.texts(Path(corpus))
checksums = []
while batch := list(islice(texts, 1000)):
    for ids in tokenizer(batch, add_special_tokens=False, return_attention_mask=False)["input_ids"]:
        checksums.append(zlib.crc32(np.array([*ids, tokenizer.eos_token_id], "<u4").tobytes()))
Path(output).mkdir()
np.save(Path(output, "checksums.npy"), checksums)

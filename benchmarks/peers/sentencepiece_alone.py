"""sentencepiece on all the cores. It neither packs nor writes tokens."""

import sys
import zlib
from itertools import islice
from pathlib import Path

import numpy as np
import sentencepiece

from benchmarks import corpora

corpus, output, model_file, cores = sys.argv[1:]
model, texts, found = sentencepiece.SentencePieceProcessor(model_file), corpora.texts(Path(corpus)), []
while batch := list(islice(texts, 1000)):
    encoded = model.encode(batch, add_eos=True, num_threads=int(cores))
    found += [zlib.crc32(np.array(ids, "<u4").tobytes()) for ids in encoded]
Path(output).mkdir()
np.save(Path(output, "checksums.npy"), found)

"""Prints the CPU seconds that gigatoken spends in its encode calls, on one thread, with the text already read."""

import sys
import time
from itertools import islice
from pathlib import Path

import gigatoken

from benchmarks import corpora

engine, texts, seconds = gigatoken.Tokenizer(sys.argv[2]), corpora.texts(Path(sys.argv[1])), 0.0
engine.encode_batch(["warm up"], parallel=False)
while batch := list(islice(texts, 1000)):
    start = time.process_time()
    engine.encode_batch(batch, parallel=False)
    seconds += time.process_time() - start
print(seconds)

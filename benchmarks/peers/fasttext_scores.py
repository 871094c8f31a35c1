"""Trains a classifier of DCLM's shape with the fastText library, or scores pages with that or with ours."""

import json
import sys
import time
from pathlib import Path

import psutil


def texts_in(path: str) -> list[str]:
    return [json.loads(line)["text"] for line in Path(path).read_bytes().splitlines()]


def train(model: str, pages: str, buckets: str) -> None:
    import fasttext

    lines = (f"__label__{'hq' if ' of the ' in text else 'cc'} {' '.join(text.split())}\n" for text in texts_in(pages))
    (examples := Path(model).with_suffix(".txt")).write_text("".join(lines))
    # With ten threads or fewer, fastText leaves some of its new matrix uninitialized.
    trained = fasttext.train_supervised(str(examples), wordNgrams=2, bucket=int(buckets), epoch=1, thread=11, verbose=0)
    trained.save_model(model)


def with_the_library(model: str):
    import fasttext

    predict = fasttext.load_model(model).predict
    return lambda texts: [predict(" ".join(text.strip().splitlines()), k=-1) for text in texts]


def with_ours(model: str):
    from beam_jobs.curation.fasttext.classifier import Classifier
    from beam_jobs.curation.large_files import LargeFile

    classifier = Classifier(LargeFile.at(model, "unused", "--score"), "--score")
    return lambda texts: list(classifier.probabilities(texts))


def measure(side: str, model: str, pages: str) -> None:
    texts, score = texts_in(pages), {"library": with_the_library, "ours": with_ours}[side](model)
    score(texts[: len(texts) // 2])  # as a worker's first blocks bring the model into memory
    timed, started = texts[len(texts) // 2 :], time.process_time()
    score(timed)
    speed = sum(len(text.encode()) for text in timed) / (time.process_time() - started) / 1e6
    memory = psutil.Process().memory_info()
    print(json.dumps({"mb_a_second": speed, "own_mb": (memory.rss - memory.shared) / 1e6}))


if __name__ == "__main__":
    train(*sys.argv[2:]) if sys.argv[1] == "train" else measure(*sys.argv[1:])

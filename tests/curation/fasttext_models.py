"""Tiny classifiers that the real fastText trains, and what it predicts with them."""

import random

import fasttext
import numpy as np

from tests.curation.helpers import words

_LETTERS = ("", "é", "ж", "水", "𝒳")


def vocabulary(label):
    rng = random.Random(label)
    return [word + rng.choice(_LETTERS) for word in words(rng, 30)]


def text_like(label, rng, count=12):
    return " ".join(rng.choices(vocabulary(label) * 2 + vocabulary("common"), k=count))


def train(path, labels=("hq", "cc"), quantize=None, lines=60, **settings):
    """Each label has words of its own, and another number of examples."""
    rng = random.Random(0)
    examples = [label for number, label in enumerate(labels) for _ in range(lines + number % 7 * lines // 4)]
    rng.shuffle(examples)
    path.with_suffix(".txt").write_text("".join(f"__label__{each} {text_like(each, rng)}\n" for each in examples))
    # With ten threads or fewer, fastText leaves some of its new matrix uninitialized.
    defaults = {"dim": 10, "epoch": 10, "lr": 0.5, "bucket": 1009, "wordNgrams": 2, "thread": 11, "verbose": 0}
    model = fasttext.train_supervised(str(path.with_suffix(".txt")), **defaults | settings)
    if quantize is not None:
        model.quantize(**quantize)
    model.save_model(str(path))
    return path


def predicted(path, texts):
    """Returns each text's probability of each label, prepared as DCLM does. fastText adds 1e-5 to each."""
    model = fasttext.load_model(str(path))
    found = np.zeros((len(texts), len(model.labels)))
    for own, text in zip(found, texts, strict=True):
        for label, probability in zip(*model.predict(" ".join(text.strip().splitlines()), k=-1), strict=True):
            own[model.labels.index(label)] = probability
    return dict(zip((label.removeprefix("__label__") for label in model.labels), found.T, strict=True))

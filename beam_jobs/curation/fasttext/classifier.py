"""A fastText classifier, which gives the probabilities that fastText gives."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from beam_jobs.curation.fasttext.kernels import logits
from beam_jobs.curation.fasttext.model_file import BadModel, Loss, read_model
from beam_jobs.curation.large_files import LargeFile
from shard_format import DataError, UsageError
from shard_format.arithmetic import Array

LABEL_PREFIX = "__label__"
_TEXTS_AT_ONCE = 256
_SIGMOID_LIMIT, _SIGMOID_STEPS = 8, 32  # fastText looks a label's sigmoid up in a table, with so many steps to 1


class Classifier:
    """Make one in a stage's `assets` too, which checks the file. `option` is the flag that names it."""

    def __init__(self, file: LargeFile, option: str) -> None:
        self._name = f"{option} {file.name}"
        content, self._check_unchanged = file.mapped()
        try:
            self._model = read_model(content)
        except BadModel as bad:
            raise UsageError(f"{self._name}: {bad}.") from None
        self.labels = [label.removeprefix(LABEL_PREFIX) for label in self._model.labels]
        self.are_exclusive = self._model.loss in (Loss.SOFTMAX, Loss.HIERARCHICAL)  # whether they add up to 1
        self._tree = _huffman_tree(self._model.label_counts) if self._model.loss is Loss.HIERARCHICAL else []

    def probabilities(self, texts: Iterable[str]) -> Iterator[Array]:
        """Yields for each text the probability of each label. A text's lines are joined with spaces."""
        model, texts = self._model, iter(texts)
        while batch := list(islice(texts, _TEXTS_AT_ONCE)):
            self._check_unchanged()
            found = np.zeros((len(batch), len(self.labels)), np.float32)
            for text, own in zip(batch, found, strict=True):
                line = " ".join(["", *text.strip().splitlines(), "</s> "]).encode(errors="replace")
                logits(np.frombuffer(line, np.uint8), model.dictionary, model.input, model.output, own)
            self._check_unchanged()
            if not np.isfinite(found).all():
                raise DataError(f"{self._name}: some of its weights are not numbers. Download or train it again.")
            yield from self._from_logits(found.astype(np.float64)).astype(np.float32)

    def _from_logits(self, found: Array) -> Array:
        if self._model.loss is Loss.SOFTMAX:
            powers = np.exp(found - found.max(axis=1, keepdims=True))
            return powers / powers.sum(axis=1, keepdims=True)
        if self._model.loss is not Loss.HIERARCHICAL:
            steps = np.floor((found + _SIGMOID_LIMIT).astype(np.float32) * _SIGMOID_STEPS).astype(np.float64)
            stepped = _sigmoid(steps / _SIGMOID_STEPS - _SIGMOID_LIMIT)
            return np.where(np.abs(found) > _SIGMOID_LIMIT, found > 0, stepped)
        count, rightwards = len(self.labels), _sigmoid(found.T)
        reached = np.ones((2 * count - 1, len(found)))
        for inner, (left, right) in reversed(list(enumerate(self._tree))):
            reached[right] = reached[count + inner] * rightwards[inner]
            reached[left] = reached[count + inner] - reached[right]
        return reached[:count].T


def _sigmoid(values: Array) -> Array:
    return (1 + np.tanh(values / 2)) / 2


def _huffman_tree(label_counts: list[int]) -> list[tuple[int, int]]:
    """Returns each inner node's children. The labels are the first nodes, the commonest first, and the root is last."""
    counts, children = list(label_counts), []
    leaf, inner = len(counts) - 1, len(counts)
    for _ in label_counts[1:]:
        pair = []
        for _ in range(2):
            takes_a_leaf = leaf >= 0 and counts[leaf] < (counts[inner] if inner < len(counts) else math.inf)
            pair.append(leaf if takes_a_leaf else inner)
            leaf, inner = leaf - takes_a_leaf, inner + (not takes_a_leaf)
        children.append((pair[0], pair[1]))
        counts.append(counts[pair[0]] + counts[pair[1]])
    return children

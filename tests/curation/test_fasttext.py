"""The classifier, against the real fastText library."""

import gzip
import os
import random
import struct
import subprocess
import sys

import fasttext
import numpy as np
import pytest

from beam_jobs.curation.fasttext.classifier import Classifier
from beam_jobs.curation.large_files import LargeFile
from shard_format import DataError, UsageError
from tests.curation.fasttext_models import predicted, text_like, train
from tests.fixtures import ROOT

SEVERAL = ("en", "de", "fr", "zh", "ru")
MANY = tuple(map(str, range(260)))  # an output is quantized only if it has 256 rows
PIECES = (" ", "  ", "\n", "\r\n", "\t", "\v", "\f", "\0", "\xa0", "\u2028", "a", "é", "水車", "𝒳", "<", ">", "<a>")
WORDS = (" __label__en ", " __label__new ", " __label_ ", " </s>x ", "unknown")
slow = pytest.mark.slow


def opened(path):
    return Classifier(LargeFile.at(str(path), "unused", "--score"), "--score")


def texts_for(labels):
    rng = random.Random(1)
    plain = [text_like(rng.choice(labels), rng, rng.randrange(1, 30)) for _ in range(40)]
    odd = ["".join(rng.choices([*PIECES, *WORDS, *plain[n].split()], k=rng.randrange(30))) for n in range(40)]
    long = " ".join(plain * 8)
    return ["", " ", "a", f"{plain[0]} </s> {plain[1]}", long, long.replace(" ", ""), *plain, *odd]


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        (SEVERAL, {"wordNgrams": 3}),
        (SEVERAL, {"loss": "ova", "minn": 1, "maxn": 3}),
        (SEVERAL, {"loss": "hs", "minn": 2, "maxn": 4, "wordNgrams": 1, "quantize": {"cutoff": 400, "qnorm": True}}),
        pytest.param(SEVERAL, {"wordNgrams": 1, "dim": 1}, marks=slow),
        pytest.param(SEVERAL, {"loss": "ns", "minn": 3, "maxn": 3}, marks=slow),
        pytest.param(SEVERAL, {"loss": "hs", "minCount": 12}, marks=slow),
        pytest.param(SEVERAL, {"quantize": {"dsub": 4}}, marks=slow),
        pytest.param(SEVERAL, {"quantize": {"dsub": 10, "cutoff": 300}}, marks=slow),
        pytest.param(("only",), {}, marks=slow),
        pytest.param(MANY, {"lines": 4, "loss": "hs"}, marks=slow),
        pytest.param(MANY, {"lines": 4, "quantize": {"qout": True, "qnorm": True, "cutoff": 2000}}, marks=slow),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else len(value),
)
def test_probabilities_are_fasttexts(tmp_path, labels, settings):
    path, texts = train(tmp_path / "model.bin", labels, **settings), texts_for(labels)
    classifier, expected = opened(path), predicted(path, texts)
    assert classifier.labels == list(expected)
    found = np.array(list(classifier.probabilities(texts)))
    errors = np.sort(np.abs(found.T - list(expected.values())), axis=None)
    on_a_step = 2 if settings.get("loss") in ("ova", "ns") else 0  # of the sigmoid's table, where the last bit decides
    assert errors[-1 - on_a_step] < 2e-4 and errors[-1] < 0.008  # a tree's path gains fastText's 1e-5 at each node
    assert len(labels) == 1 or found.std(axis=0).max() > 1e-5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.ftz"
    return train(path, SEVERAL, loss="hs", minn=2, maxn=3, dim=3, quantize={"cutoff": 300, "qnorm": True})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _: b"", "not a fastText model"),
        (lambda _: b"good 0.1 0.2\n", "not a fastText model"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (lambda _: b"\n<!DOCTYPE html>", "a web page"),
        (gzip.compress, "compressed"),
        (lambda whole: whole[:4] + struct.pack("<i", 13) + whole[8:], "version 13"),
        (lambda whole: whole[:36] + struct.pack("<i", 2) + whole[40:], "word vectors"),
        (lambda whole: whole[:500] + bytes(len(whole)), "cut short or damaged"),
    ],
)
def test_a_file_that_is_no_classifier_is_refused(model, tmp_path, change, cause):
    (tmp_path / "bad").write_bytes(change(model.read_bytes()))
    with pytest.raises(UsageError, match=f"--score {tmp_path}/bad: .*{cause}"):
        opened(tmp_path / "bad")


def test_a_model_that_is_cut_anywhere_is_refused(model, tmp_path):
    whole = model.read_bytes()
    for size in (*range(4, 120, 5), *range(120, len(whole), 199), len(whole) - 1):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(UsageError, match="cut short"):
            opened(tmp_path / "cut")


def test_weights_that_are_not_numbers_give_no_score(tmp_path):
    path = train(tmp_path / "model.bin")
    broken = fasttext.load_model(str(path))
    broken.set_matrices(broken.get_input_matrix() * np.nan, broken.get_output_matrix())
    broken.save_model(str(path))
    with pytest.raises(DataError, match="not numbers"):
        list(opened(path).probabilities(["some words"]))


DAMAGE = """
import random, sys
from pathlib import Path
from beam_jobs.curation.fasttext.classifier import Classifier
from beam_jobs.curation.large_files import LargeFile
from shard_format import TokenmillError

rng, folder, ran = random.Random(0), Path(sys.argv[1]), 0
text = "\\n".join(Path(sys.argv[2]).with_suffix(".txt").read_text().splitlines()[:5]) + "é水" * 3000
for path in sys.argv[2:]:
    whole = Path(path).read_bytes()
    places = [at for at in range(len(whole) - 4) if at < 92 or whole[at + 2 : at + 4] == bytes(2)]
    for at in [*range(92)] * 3 + rng.choices(places, k=700):
        damaged = bytearray(whole)
        damaged[at] = rng.choice([0, 1, 2, 127, 128, 255, rng.randrange(256)])
        (folder / "damaged").unlink(missing_ok=True)
        (folder / "damaged").write_bytes(damaged)
        try:
            (found,) = Classifier(LargeFile.at(str(folder / "damaged"), "unused", ""), "").probabilities([text])
            ran += bool(((found >= 0) & (found <= 1)).all())
        except TokenmillError:
            pass
print(ran)
"""


@slow
def test_no_damage_makes_a_kernel_read_out_of_bounds(model, tmp_path):
    """numba checks every index here, and any error but ours fails the program."""
    plain = train(tmp_path / "model.bin", minn=1, maxn=3, dim=3)
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path / "checked")}
    line = [sys.executable, "-c", DAMAGE, tmp_path, model, plain]
    done = subprocess.run(line, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 200 < int(done.stdout) < 1800

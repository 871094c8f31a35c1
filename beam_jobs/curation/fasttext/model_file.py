"""Finds the parts of a fastText `.bin` or `.ftz` file, and checks that their sizes agree."""

import struct
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from beam_jobs.curation.fasttext.kernels import ENTRY_END, LONGEST_NGRAM, Dictionary, Matrix, find_entries
from shard_format.arithmetic import Array, ceil_div

_MAGIC = struct.pack("<i", 793712314)
_VERSIONS = (11, 12)  # a classifier of the first has no n-grams of characters
_CLASSIFIER = 3
_CENTROIDS = 256
_NOT_MODELS = {
    b"version https://git-lfs": "it is a Git LFS pointer, and not the model. Run `git lfs pull` in its repository",
    b"<": "it is a web page, and not a fastText model. Download the file itself",
    **dict.fromkeys((b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd"), "it is compressed. Unpack it first"),
}


class Loss(IntEnum):
    HIERARCHICAL = 1
    NEGATIVE_SAMPLING = 2
    SOFTMAX = 3
    ONE_VS_ALL = 4


class BadModel(Exception):
    """Says what is wrong with the file."""


class Model(NamedTuple):
    dictionary: Dictionary
    input: Matrix
    output: Array  # with a column for each label
    loss: Loss
    labels: list[str]
    label_counts: list[int]


class _Reader:
    def __init__(self, file: Array) -> None:
        self.file, self.at = file, 0

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self.array("u1", struct.calcsize("<" + layout)).tobytes())

    def array(self, kind: str, *shape: int) -> Array:
        _require(min(shape) >= 0)
        start, self.at = self.at, self.at + np.dtype(kind).itemsize * shape[0] * (shape[1] if shape[1:] else 1)
        if self.at > len(self.file):
            raise _cut_short()
        return self.file[start : self.at].view(kind).reshape(shape)


def read_model(file: Array) -> Model:
    """The large parts stay views of the file."""
    start = file[:64].tobytes()
    if not start.startswith(_MAGIC):
        known = (words for sign, words in _NOT_MODELS.items() if start.lstrip().startswith(sign))
        raise BadModel(next(known, "it is not a fastText model, which is a .bin or .ftz file that fastText has saved"))
    reader = _Reader(file)
    _, version, size, _, _, _, _, word_ngrams, loss, kind, buckets, fewest, most, _, _ = reader.numbers("14id")
    if version not in _VERSIONS:
        raise BadModel(f"it has version {version} of fastText's format, and only 11 and 12 can be read")
    if kind != _CLASSIFIER:
        raise BadModel("it holds word vectors, and not a classifier. Give a model of `fasttext supervised`")
    most = 0 if version == _VERSIONS[0] else most
    if max(word_ngrams, most) > LONGEST_NGRAM:
        raise BadModel(f"its n-grams are of over {LONGEST_NGRAM} words or characters, which is not supported")
    entries, words, label_count, _, kept_count = reader.numbers("3i2q")
    _require(size > 0 and loss in tuple(Loss) and words >= 0 and label_count > 0 and entries == words + label_count)
    _require(buckets > 0 or (buckets == 0 and word_ngrams <= 1 and most <= 0))
    starts, table = _entries(reader, entries)
    kept = _kept_buckets(reader, max(0, kept_count), buckets)
    (is_quantized,) = reader.numbers("?")
    matrix = _matrix(reader, is_quantized, words + (buckets if kept_count < 0 else kept_count), size)
    (has_quantized_output,) = reader.numbers("?")
    output = _expanded(_matrix(reader, is_quantized and has_quantized_output, label_count, size))
    dictionary = Dictionary(file, starts, table, words, buckets, kept, kept_count >= 0, word_ngrams, fewest, most)
    labels = [file[starts[number] : starts[number + 1]].tobytes() for number in range(words, entries)]
    names = [each[:-ENTRY_END].decode(errors="replace") for each in labels]
    counts = [struct.unpack("<xqx", each[-ENTRY_END:])[0] for each in labels]
    return Model(dictionary, matrix, np.array(output.T, order="C"), Loss(loss), names, counts)


def _entries(reader: _Reader, count: int) -> tuple[Array, Array]:
    if count * ENTRY_END > len(reader.file):
        raise _cut_short()
    starts, table = np.empty(count + 1, np.uint32), np.zeros(1 << (count * 3 // 2).bit_length(), np.int32)
    if not find_entries(reader.file, reader.at, starts, table):
        raise _cut_short()
    reader.at = int(starts[-1])
    return starts, table


def _kept_buckets(reader: _Reader, count: int, buckets: int) -> Array:
    old, new = reader.array("<i4", count, 2).T
    _require(bool(((old >= 0) & (old < buckets) & (new >= 0) & (new < count)).all()))
    kept = np.zeros(int(old.max(initial=-1)) + 1, np.int32)
    kept[old] = new + 1
    return kept


def _matrix(reader: _Reader, is_quantized: bool, rows: int, size: int) -> Matrix:
    no_codes, no_norms = reader.array("u1", 0), reader.array("<f4", 0)
    if not is_quantized:
        _require(reader.numbers("2q") == (rows, size))
        return Matrix(reader.array("<f4", rows, size), no_codes.reshape(0, 0), 0, no_codes, no_norms)
    has_norms, *shape, code_count = reader.numbers("?2qi")
    codes = reader.array("u1", code_count)
    values, width = _centroids(reader, size)
    _require(shape == [rows, size] and code_count == rows * ceil_div(size, width))
    norm_codes = reader.array("u1", rows) if has_norms else no_codes
    norms = _centroids(reader, 1)[0].reshape(-1) if has_norms else no_norms
    return Matrix(values, codes.reshape(rows, ceil_div(size, width)), width, norm_codes, norms)


def _centroids(reader: _Reader, size: int) -> tuple[Array, int]:
    """Returns each code's values for all the parts side by side, and the width of a part. The last may be narrower."""
    own_size, parts, width, last_width = reader.numbers("4i")
    _require(own_size == size and 0 < last_width <= width and (parts - 1) * width + last_width == size)
    whole_parts = reader.array("<f4", parts - 1, _CENTROIDS * width).reshape(parts - 1, _CENTROIDS, width)
    values = np.hstack([*whole_parts, reader.array("<f4", _CENTROIDS, last_width)])
    values.flags.writeable = False  # as the file is, so that one compiled kernel serves both
    return values, width


def _expanded(matrix: Matrix) -> Array:
    if not matrix.width:
        return matrix.values
    columns = np.arange(matrix.values.shape[1])
    values = matrix.values[matrix.codes[:, columns // matrix.width], columns]
    with np.errstate(all="ignore"):
        return values * matrix.norms[matrix.norm_codes, None] if len(matrix.norms) else values


def _require(holds: bool) -> None:
    if not holds:
        raise BadModel("it is damaged: the sizes in it do not agree. Download or save it again")


def _cut_short() -> BadModel:
    return BadModel("it is cut short or damaged. Download or save it again")

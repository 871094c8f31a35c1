"""fastText's inner loops. None checks an index: `model_file.py` has checked every size against the file's."""

from typing import NamedTuple

import numpy as np

from beam_jobs.compiled import compiled
from shard_format.arithmetic import Array

ENTRY_END = 10  # the bytes after a word of the dictionary: a zero, its count and its kind
LONGEST_NGRAM = 100
_ROWS_AT_ONCE = 2048
_FNV_START, _FNV_PRIME, _NEXT_WORD = np.uint32(2166136261), np.uint32(16777619), np.uint64(116049371)
_LABEL, _END = np.frombuffer(b"__label__", np.uint8), np.frombuffer(b"</s>", np.uint8)


class Dictionary(NamedTuple):
    file: Array
    starts: Array  # of each entry in the file, and of what follows the last
    table: Array  # open addressing: an entry's number plus one, or zero
    words: int  # the entries after these are labels
    buckets: int
    kept_buckets: Array  # if some were pruned, each one's new number plus one, or zero
    is_pruned: bool
    word_ngrams: int
    fewest_characters: int
    most_characters: int


class Matrix(NamedTuple):
    """If it is quantized, `values` has 256 rows, from which a row's codes each choose `width` numbers."""

    values: Array
    codes: Array
    width: int
    norm_codes: Array
    norms: Array


@compiled
def _mixed(value: np.uint32, byte: np.uint8) -> np.uint32:
    """One step of FNV-1a, but with a signed byte, as every published model was trained with."""
    return np.uint32(np.uint32(value ^ np.uint32(np.int8(byte))) * _FNV_PRIME)


@compiled
def find_entries(file: Array, start: int, starts: Array, table: Array) -> bool:
    """Fills `starts` and `table`. Returns whether the file has that many entries."""
    at, mask = start, len(table) - 1
    end = min(len(file), 1 << 32) - ENTRY_END
    for number in range(len(starts) - 1):
        starts[number], first, hashed = at, at, _FNV_START
        while at < end and file[at]:
            hashed = _mixed(hashed, file[at])
            at += 1
        if at >= end or at == first:
            return False
        slot, probes = hashed & mask, 0
        while table[slot]:
            slot, probes = (slot + 1) & mask, probes + 1
        if probes > 10_000:  # only one word over and over gives that
            return False
        table[slot] = number + 1
        at += ENTRY_END
    starts[-1] = at
    return True


@compiled
def _add_rows(rows: Array, count: int, dictionary: Dictionary, matrix: Matrix, total: Array) -> int:
    """Takes the numbers of words, and after those of buckets. Returns how many of them have a row."""
    values, codes, width, norm_codes, norms = matrix
    words, kept, added = dictionary.words, dictionary.kept_buckets, 0
    for number in range(count):
        row = rows[number]
        if dictionary.is_pruned and row >= words:
            if row - words >= len(kept) or not kept[row - words]:
                continue
            row = words + kept[row - words] - 1
        added += 1
        if not width:
            for column in range(len(total)):
                total[column] += values[row, column]
            continue
        norm = norms[norm_codes[row]] if len(norms) else np.float32(1)
        for part in range(codes.shape[1]):
            code = codes[row, part]
            for column in range(part * width, min(part * width + width, len(total))):
                total[column] += norm * values[code, column]
    return added


@compiled
def _has_at(text: Array, at: int, other: Array, start: int, size: int) -> bool:
    for offset in range(size):  # noqa: SIM110
        if text[at + offset] != other[start + offset]:
            return False
    return True


@compiled
def _entry_of(text: Array, first: int, size: int, hashed: np.uint32, dictionary: Dictionary) -> int:
    """Returns a word's number in the dictionary, or -1."""
    starts, table = dictionary.starts, dictionary.table
    slot = hashed & (len(table) - 1)
    while table[slot]:
        entry = table[slot] - 1
        start = starts[entry]
        if starts[entry + 1] == start + size + ENTRY_END and _has_at(text, first, dictionary.file, start, size):
            return entry
        slot = (slot + 1) & (len(table) - 1)
    return -1


@compiled
def logits(text: Array, dictionary: Dictionary, matrix: Matrix, output: Array, found: Array) -> None:
    """Averages the rows of a text's words and n-grams, and adds each output's product with that to `found`.

    The text must start with a space, and end with ` </s> `. As in fastText, an earlier word `</s>` ends it too.
    """
    _, _, _, words, buckets, _, _, word_ngrams, fewest, most = dictionary
    total, rows = np.zeros(len(output), np.float32), np.empty(_ROWS_AT_ONCE + LONGEST_NGRAM + 1, np.int64)
    hashes = np.empty(len(text) // 2, np.int32)
    at, count, added, hash_count = 0, 0, 0, 0
    while at < len(text):
        first, hashed = at, _FNV_START
        while not (text[at] == 32 or 9 <= text[at] <= 13 or text[at] == 0):
            hashed = _mixed(hashed, text[at])
            at += 1
        size, at = at - first, at + 1
        if not size:
            continue
        word = _entry_of(text, first, size, hashed, dictionary)
        if word >= words or (word < 0 and size >= len(_LABEL) and _has_at(text, first, _LABEL, 0, len(_LABEL))):
            continue
        hashes[hash_count] = np.int32(hashed)
        hash_count += 1
        if count >= _ROWS_AT_ONCE:
            added, count = added + _add_rows(rows, count, dictionary, matrix, total), 0
        if word >= 0:
            rows[count] = word
            count += 1
        if size == len(_END) and _has_at(text, first, _END, 0, size):
            break
        for begin in range(first - 1, at if most > 0 else 0):  # the spaces round it stand for < and >
            if text[begin] & 0xC0 == 0x80:
                continue
            if count >= _ROWS_AT_ONCE:
                added, count = added + _add_rows(rows, count, dictionary, matrix, total), 0
            end, hashed = begin, _FNV_START
            for length in range(1, most + 1):
                hashed = _mixed(hashed, np.uint8(60 if end < first else 62 if end == at - 1 else text[end]))
                end += 1
                while end < at and text[end] & 0xC0 == 0x80:
                    hashed = _mixed(hashed, text[end])
                    end += 1
                if length >= fewest and (length > 1 or (begin >= first and end < at)):
                    rows[count] = words + hashed % np.uint32(buckets)
                    count += 1
                if end == at:
                    break
    for begin in range(hash_count):
        if count >= _ROWS_AT_ONCE:
            added, count = added + _add_rows(rows, count, dictionary, matrix, total), 0
        joined = np.uint64(np.int64(hashes[begin]))
        for end in range(begin + 1, min(hash_count, begin + word_ngrams)):
            joined = joined * _NEXT_WORD + np.uint64(np.int64(hashes[end]))
            rows[count] = words + np.int64(joined % np.uint64(buckets))
            count += 1
    added += _add_rows(rows, count, dictionary, matrix, total)
    for column in range(len(total)):
        mean = total[column] * np.float32(1 / max(1, added))
        for label in range(len(found)):
            found[label] += mean * output[column, label]

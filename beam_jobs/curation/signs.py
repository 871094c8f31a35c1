"""Counts signs in many texts at once, at about 1 GB a second. A sign is four ASCII letters or spaces, in any case."""

from collections.abc import Sequence

import numpy as np

from beam_jobs.compiled import compiled
from beam_jobs.curation.characters import CHARACTERS_AT_ONCE, code_points
from shard_format.arithmetic import Array, groups

_LONGEST_SEARCHED = 1 << 21  # characters of a text


def count_signs(texts: Sequence[str], signs: Sequence[str]) -> tuple[Array, Array]:
    """Returns a row of counts for each text, and about the bytes that it has in UTF-8."""
    numbers, done = np.frombuffer("".join(signs).encode(), "<u4"), 0
    counts, sizes = np.empty((len(texts), len(signs)), np.int32), np.empty(len(texts), np.int32)
    for group in groups([text[:_LONGEST_SEARCHED] for text in texts], CHARACTERS_AT_ONCE):
        _count(*code_points(group), numbers, counts[done:], sizes[done:])
        done += len(group)
    return counts, sizes


@compiled
def _count(all_codes: Array, edges: Array, signs: Array, counts: Array, sizes: Array) -> None:
    each, fours = np.empty(len(all_codes), np.uint8), np.empty(len(all_codes), np.uint32)
    for number in range(len(edges) - 1):
        codes = all_codes[edges[number] + 1 : edges[number + 1]]
        size = np.int32(len(codes))
        for place in range(len(codes)):
            each[place] = min(codes[place], np.uint32(255)) | 0x20
            size = np.int32(size + (codes[place] >= 0x80) + (codes[place] >= 0x800))
        for place in range(len(codes) - 3):
            fours[place] = each[place] | each[place + 1] << 8 | each[place + 2] << 16 | each[place + 3] << 24
        for sign in range(len(signs)):
            count, wanted = np.int32(0), signs[sign]
            for place in range(len(codes) - 3):
                count = np.int32(count + (fours[place] == wanted))
            counts[number, sign] = count
        sizes[number] = size

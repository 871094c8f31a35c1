"""Many texts as one array of UTF-8, so that a search of them all takes a few calls and not a few for each."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shard_format.arithmetic import Array, bounds_of, groups, text_lengths

ASCII = 128
_FIRST_BYTES = 0xC0  # from here on, a byte begins a character
_CHARACTERS_AT_ONCE = 1 << 17  # so that each pass finds the last one's result in the processor's cache
_UNJUDGED, _PLAIN, _WANTED = range(3)


class Batch(NamedTuple):
    first: int  # the number of its first text
    data: Array
    bounds: Array  # of each text in it


def batches_of(texts: Sequence[str]) -> Iterator[Batch]:
    first = 0
    for group in groups(texts, _CHARACTERS_AT_ONCE):
        encoded = [text.encode("utf-8", "surrogatepass") for text in group]
        yield Batch(first, np.frombuffer(b"".join(encoded), np.uint8), bounds_of(text_lengths(encoded)))
        first += len(group)


class CharacterSearch:
    """Finds the texts with certain characters outside ASCII. `judge` says which, and is asked once about each."""

    def __init__(self, judge: Callable[[list[str]], Sequence[bool]]) -> None:
        self._judge = judge
        self._verdicts = np.zeros(sys.maxunicode + 1, np.uint8)

    def texts_in(self, batch: Batch) -> list[int]:
        """Returns their numbers among all the texts."""
        beyond_ascii = batch.data[batch.data >= ASCII].tobytes().decode("utf-8", "surrogatepass")
        codes = np.frombuffer(beyond_ascii.encode("utf-32-le", "surrogatepass"), "<u4")
        verdicts = self._verdicts[codes]
        if not verdicts.all():
            new = np.unique(codes[verdicts == _UNJUDGED])
            self._verdicts[new] = np.where(self._judge(list(map(chr, new.tolist()))), _WANTED, _PLAIN)
            verdicts = self._verdicts[codes]
        if not (is_wanted := verdicts == _WANTED).any():
            return []
        places = np.flatnonzero(batch.data >= _FIRST_BYTES)[is_wanted]
        return (batch.first + np.unique(np.searchsorted(batch.bounds, places, "right") - 1)).tolist()

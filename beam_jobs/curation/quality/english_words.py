"""Cuts English into words and marks, nearly as spaCy does: the quality rules' thresholds were set with that.

`"It's (well-known)..."` gives `It`, `'s`, `(`, `well`, `-`, `known`, `)` and `...`.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from beam_jobs.curation.characters import CharacterTable, category, code_points, stretch_hashes
from shard_format.arithmetic import Array, bounds_of

# A character's kind. The marks come last.
_SPACE, _LETTER, _DIGIT, _STICKY, _DASH, _JOINER, _DOT, _APOSTROPHE, _LOOSE = range(9)
_KINDS = {
    **dict.fromkeys("@\\|^+`", _STICKY),  # these stay in their word
    **dict.fromkeys("-/~", _DASH),  # these are cut out only from between words
    **dict.fromkeys(":<>=,–—", _JOINER),  # these are cut from between words, and from a word's ends
    **dict.fromkeys("'’", _APOSTROPHE),
    ".": _DOT,
}


class EnglishWords:
    """The words of some texts, end to end. Text t has the words `bounds[t]` to `bounds[t + 1]`."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._codes, edges = code_points(texts)
        self._kinds = _KIND_TABLE.of(self._codes)
        is_space = self._kinds == _SPACE
        is_break = np.zeros(len(is_space), bool)  # before each character
        is_break[1:] = is_space[1:] != is_space[:-1]
        _break_at_marks(self._codes, self._kinds, is_break)
        breaks = np.flatnonzero(is_break)
        starting = np.flatnonzero(~is_space[breaks])
        self._starts = breaks[starting]
        self._stops = breaks[starting + 1]
        self.lengths: Array = self._stops - self._starts
        self.bounds: Array = np.searchsorted(self._starts, edges)
        self.counts: Array = np.diff(self.bounds)

    @cached_property
    def hashes(self) -> Array:
        return stretch_hashes(self._codes, self._starts, self._stops)

    @cached_property
    def have_a_letter(self) -> Array:
        return self._have(self._kinds == _LETTER)

    @cached_property
    def have_a_letter_or_digit(self) -> Array:
        return self.have_a_letter | self._have(self._kinds == _DIGIT)

    def sums(self, values: Array) -> Array:
        """Returns each text's sum of a value that its words have."""
        return np.diff(bounds_of(values)[self.bounds])

    def _have(self, flags: Array) -> Array:
        running = np.cumsum(flags, dtype=np.int32)
        return running[self._stops - 1] > running[self._starts - 1]


def _break_at_marks(codes: Array, kinds: Array, is_break: Array) -> None:
    places = np.flatnonzero(kinds > _DIGIT)
    if len(places) == 0:
        return
    # Marks come in runs. From here on, each array has an entry for each mark.
    starts_a_run = np.diff(places, prepend=-1) > 1
    ends_a_run = np.append(starts_a_run[1:], True)
    runs = np.cumsum(starts_a_run) - 1
    before = kinds[places[starts_a_run] - 1][runs]
    after = kinds[places[ends_a_run] + 1][runs]
    kind, code = kinds[places], codes[places]

    is_inside = (before != _SPACE) & (after != _SPACE)
    is_single = starts_a_run & ends_a_run
    goes_on = (code == codes[places - 1]) & ((kind == _DOT) | (code == ord("-")))  # as in ... and --
    is_continued = np.append(goes_on[1:], False)
    is_in_a_range = (code == ord("-")) & (before == _DIGIT)
    parts_words = ((kind == _DASH) | (kind == _JOINER)) & is_single & ((after == _LETTER) | is_in_a_range)
    is_cut_inside = (parts_words | goes_on | is_continued) & ~_is_in_an_address(codes, kinds, places)
    is_cut = np.where(is_inside, is_cut_inside, kind > _DASH)
    starts_a_suffix = is_inside & is_single & (kind == _APOSTROPHE)

    is_break[places[(is_cut | starts_a_suffix) & ~goes_on]] = True
    is_break[places[is_cut & ~is_continued] + 1] = True


def _is_in_an_address(codes: Array, kinds: Array, places: Array) -> Array:
    """Returns whether each place lies between a `://` and the next space."""
    colons = places[(codes[places] == ord(":")) & (codes[places + 1] == ord("/"))]
    if len(colons) == 0:
        return np.zeros(len(places), bool)
    spaces = np.flatnonzero(kinds == _SPACE)
    stops = np.append(0, spaces[np.searchsorted(spaces, colons)])
    return places < stops[np.searchsorted(colons, places, "right")]


def _kind(code: int) -> int:
    if chr(code).isspace():
        return _SPACE
    by_category = {"L": _LETTER, "M": _LETTER, "N": _DIGIT, "C": _STICKY}
    return _KINDS.get(chr(code), by_category.get(category(code)[0], _LOOSE))


_KIND_TABLE = CharacterTable(_kind, np.uint8)

"""Checks the stored tokens of a long text against the reference, from a few excerpts."""

from functools import cache
from typing import AnyStr

import numpy as np

from beam_jobs.tokenizer.reference import Encoder, Reference
from shard_format.arithmetic import Array

SAMPLE_LENGTH = 2048
_TOKENS_NEAR_A_CUT = 32  # these may depend on the text beyond it


def excerpts_agree(reference: Reference, engine: Encoder, text: str, ids: Array, offsets: list[int]) -> bool:
    """Returns whether `ids` hold the reference's tokens for the text at each offset.

    A cut can change every token of an excerpt, as in a long number whose digits go in threes. Then the engine must
    agree on the excerpt alone, and the stored tokens must decode to its text.
    """
    stored = ids.astype(np.uint32, copy=False).tobytes()
    stored_text = cache(lambda: reference.model.decode(ids.tolist()))
    for offset in offsets:
        start = min(offset, len(text) - SAMPLE_LENGTH)
        excerpt = text[start : start + SAMPLE_LENGTH]
        is_first = start == 0
        is_last = start + SAMPLE_LENGTH == len(text)
        (expected,) = reference.encode([excerpt])
        inner = _away_from_cuts(expected, is_first, is_last)
        if _holds(stored, inner.tobytes(), is_first, is_last):
            continue
        inner_text = reference.model.decode(inner.tolist()).strip("\ufffd")
        is_in_the_stored_text = _holds(stored_text(), inner_text, is_first, is_last)
        if not is_in_the_stored_text or not np.array_equal(engine([excerpt])[0], expected):
            return False
    return True


def _away_from_cuts(ids: Array, is_first: bool, is_last: bool) -> Array:
    """Drops a few tokens from each end of an excerpt, unless the text ends there too."""
    margin = min(_TOKENS_NEAR_A_CUT, len(ids) // 4)
    start = 0 if is_first else margin
    stop = len(ids) if is_last else len(ids) - margin
    return ids[start:stop]


def _holds(whole: AnyStr, part: AnyStr, at_start: bool, at_end: bool) -> bool:
    if at_start:
        return whole.startswith(part)
    return whole.endswith(part) if at_end else part in whole

"""Tokens as text for a person. It tells a real marker from text that spells one, and can show each token's edges."""

import re
from collections.abc import Hashable
from functools import cache
from itertools import groupby
from typing import Any, cast

from shard_format.arithmetic import Array
from shard_format.saved_tokenizer import TokenizerModel

SPELLED = "⟪{}⟫"
EDGE = "¦"
_OUR_SIGNS = str.maketrans({sign: f"\\u{ord(sign):04x}" for sign in "⟪⟫"})
_MOST_TOKENS_IN_A_CHARACTER = 4


def shown_runs(
    model: TokenizerModel, tokens: Array, trained: Array, *, with_edges: bool = False
) -> list[tuple[str, bool]]:
    """Returns the text in stretches, each with whether it is trained."""
    markers, spelling = _markers_of(cast(Hashable, model))
    ids = tokens.tolist()
    runs = []
    for is_trained, places in groupby(range(len(ids)), key=lambda place: bool(trained[place])):
        parts: list[str] = []
        for is_marker, group in groupby(places, key=lambda place: ids[place] in markers):
            run = list(group)
            if with_edges:  # which show a spelled marker for what it is
                parts += (text.replace(EDGE, "\\xa6") + EDGE for text in _token_texts(model, ids, run))
            else:
                text = _decode(model, ids, run[0], run[-1] + 1).translate(_OUR_SIGNS)
                parts.append(text if is_marker else spelling.sub(lambda found: SPELLED.format(found[0]), text))
        runs.append(("".join(parts), is_trained))
    return runs


@cache
def _markers_of(model: Any) -> tuple[dict[int, str], re.Pattern[str]]:
    markers = model.markers()
    longest_first = sorted(markers.values(), key=len, reverse=True)
    return markers, re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _token_texts(model: TokenizerModel, ids: list[int], places: list[int]) -> list[str]:
    """Returns each token's text. Those that make up one character share an entry, with an edge for each."""
    texts = []
    start = places[0]
    for stop in range(start + 1, places[-1] + 2):
        text = _decode(model, ids, start, stop)
        if not text.endswith("\ufffd") or stop - start == _MOST_TOKENS_IN_A_CHARACTER or stop > places[-1]:
            texts += [text] + [""] * (stop - start - 1)
            start = stop
    return texts


def _decode(model: TokenizerModel, ids: list[int], start: int, stop: int) -> str:
    """Alone, a run would lose its leading space to a SentencePiece decoder, so the token before goes with it."""
    context = ids[max(0, start - 1) : start]
    before = model.decode(context)
    if "\ufffd" in before and model.decode(context + ids[start:stop]).count("\ufffd") > before.count("\ufffd"):
        return model.decode(ids[start:stop])  # a stray byte would spoil the next character
    return model.decode(context + ids[start:stop]).removeprefix(before)

"""Fill in the middle (Bavarian et al., 2022): a text is cut in three, and its middle is moved to the end.

A document that is longer than a row is first divided into *pieces* that each fit one, and each is rearranged by itself.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeGuard

import numpy as np

from beam_jobs.bad_records import BadRecord
from beam_jobs.curation.characters import CharacterTable
from beam_jobs.hashes import FIM_SEEDS, share_by_hash
from beam_jobs.tokenizer.reference import Reference
from shard_format import UsageError
from shard_format.arithmetic import Array

MARKERS = 3
_SPELLINGS = ("<|fim_{}|>", "<fim_{}>", "<fim-{}>")
_ROLES = ("prefix", "suffix", "middle")
_LEAD = "☺"  # takes the space that some tokenizers put before any text. It joins no token with what follows it.
_PROBE = "if  total:\n    x_1 = größe.b "
_TOKENS_FOR_CUTS = 8  # a cut inside a word makes more tokens of it

Encode = Callable[[list[str]], Sequence[Array | BadRecord]]
Snap = Callable[[str, list[int]], list[int]]  # moves places in a text out of the tokens that must stay whole


def is_chosen(text: str, rate: float) -> bool:
    """Its own hash decides, so every run agrees."""
    return bool(text) and share_by_hash(text.encode(), FIM_SEEDS[0]) < rate


def markers(ids: Mapping[str, int], given: Sequence[str]) -> dict[str, int]:
    """Returns the ids of P, S and M by their spellings, or raises `UsageError` if the tokenizer lacks one."""
    options = [tuple(given)] if given else [tuple(map(spelling.format, _ROLES)) for spelling in _SPELLINGS]
    for option in options:
        if all(marker in ids for marker in option):
            return {marker: ids[marker] for marker in option}
    lacking = ",".join(marker for marker in options[0] if marker not in ids)
    raise UsageError(
        f"--fim-rate needs three special tokens, and the tokenizer lacks {lacking}. "
        f"Name its own with --fim-tokens PREFIX,SUFFIX,MIDDLE, or give --add-tokens '{lacking}'."
    )


def in_first_order(ids: list[int], marker_ids: Iterable[int]) -> list[int]:
    """Undoes the rearranging of one piece, with no BOS or EOS. Any other ids stay as they are."""
    _, s, m = marker_ids
    if s not in ids or m not in ids:
        return ids
    suffix, middle = ids.index(s), ids.index(m)
    return ids[1:suffix] + ids[middle + 1 :] + ids[suffix + 1 : middle]


def joining_lead(reference: Reference) -> str | None:
    """Returns what to encode before each part and take off again, so that the parts' tokens spell the whole.

    That is None for a tokenizer that drops spaces or marks the ends of words. It can only be cut between its tokens.
    """
    start, whole = (ids.tolist() for ids in reference.encode([_LEAD, _LEAD + _PROBE]))
    for lead in ("", _LEAD):
        cuts = [[lead + _PROBE[:place], lead + _PROBE[place:]] for place in range(len(_PROBE))]
        joined = (np.concatenate([ids[len(start) if lead else 0 :] for ids in reference.encode(cut)]) for cut in cuts)
        if {reference.model.decode(start + ids.tolist()) for ids in joined} == {reference.model.decode(whole)}:
            return lead
    return None


@dataclass
class _Piece:
    """Once it has been tried, it has either tokens or smaller pieces."""

    text: str
    tokens: list[Array | BadRecord] = field(default_factory=list)
    smaller: list["_Piece"] = field(default_factory=list)

    def results(self) -> list[Array | BadRecord]:
        return self.tokens + [tokens for piece in self.smaller for tokens in piece.results()]


class Rearranger:
    def __init__(self, reference: Reference, marker_ids: list[int], snap: Snap, lead: str | None, room: int) -> None:
        """`room` is the tokens that a piece may have, with its markers."""
        self._markers = np.array(marker_ids, np.uint32)[:, None]
        self._snap = snap
        self._lead = lead
        self._lead_ids = reference.encode([lead])[0].tolist() if lead else []
        self._room = room - MARKERS
        self._model = reference.model
        self._half_characters = CharacterTable(self._half_characters_in, np.uint32, np.take)

    def pieces(self, texts: list[str], encode: Encode) -> list[list[Array | BadRecord]]:
        """Returns the tokens of each text's pieces."""
        wholes = waiting = list(map(_Piece, texts))
        between_tokens = []
        if self._lead is None:
            between_tokens, waiting = wholes, []
        while waiting:
            for piece, parts in zip(waiting, self._encoded_parts(waiting, encode), strict=True):
                if parts is not None and sum(map(len, parts)) <= self._room:
                    piece.tokens = [self._rearranged(piece.text.encode(), parts)]
                    continue
                if parts is not None:
                    piece.smaller = self._divided(piece.text, np.concatenate(parts), in_two=waiting is not wholes)
                if not piece.smaller:
                    between_tokens.append(piece)
            waiting = [smaller for piece in waiting for smaller in piece.smaller]
        for piece, ids in zip(between_tokens, encode([piece.text for piece in between_tokens]), strict=True):
            piece.tokens = [ids] if isinstance(ids, BadRecord) else [*self._cut_between_tokens(ids)]
        return [whole.results() for whole in wholes]

    def _encoded_parts(self, pieces: list[_Piece], encode: Encode) -> list[list[Array] | None]:
        """Returns each one's prefix, middle and suffix, or None if one of them cannot be encoded by itself."""
        texts = []
        for text in (piece.text for piece in pieces):
            start, stop = self._snap(text, _cuts(text.encode(), len(text)))
            texts += [f"{self._lead}{part}" for part in (text[:start], text[start:stop], text[stop:])]
        skipped = len(self._lead_ids)
        encoded = encode(texts)

        def is_usable(ids: Array | BadRecord) -> TypeGuard[Array]:
            return not isinstance(ids, BadRecord) and ids[:skipped].tolist() == self._lead_ids

        threes = (encoded[start : start + 3] for start in range(0, len(encoded), 3))
        usable = ([ids[skipped:] for ids in own if is_usable(ids)] for own in threes)
        return [parts if len(parts) == 3 else None for parts in usable]

    def _divided(self, text: str, ids: Array, *, in_two: bool) -> list[_Piece]:
        """Estimates where each row's worth of its tokens ends. A piece that still does not fit is then halved."""
        wanted = len(ids) // 2 + 1 if in_two else self._room - self._room // 100 - _TOKENS_FOR_CUTS
        step = max(1, wanted, self._room // 2)
        ends = np.cumsum(self._half_characters.of(ids), dtype=np.int64)
        places = (ends[step - 1 : -1 : step] * (len(text) / max(1, ends[-1]))).astype(np.int64).tolist()
        places = [place + (text[place : place + 1] == " ") for place in places]  # some decoders hide a first space
        edges = sorted({0, *self._snap(text, places), len(text)})
        return [_Piece(text[start:stop]) for start, stop in pairwise(edges)] if len(edges) > 2 else []

    def _half_characters_in(self, token_id: int) -> int:
        """A byte of a character counts as half. Alone, a token may decode without its space."""
        spelled = self._model.decode([token_id] * 2)[len(self._model.decode([token_id])) :]
        return 2 * len(spelled) - spelled.count("\ufffd")

    def _cut_between_tokens(self, ids: Array) -> list[Array]:
        stretches = [ids[start : start + self._room].astype("<u4") for start in range(0, len(ids), self._room)]
        return [self._rearranged(own.tobytes(), np.split(own, _cuts(own.tobytes(), len(own)))) for own in stretches]

    def _rearranged(self, content: bytes, parts: list[Array]) -> Array:
        """With the markers P, S and M, gives `P prefix S suffix M middle` or `P S suffix M prefix middle`."""
        prefix, middle, suffix = parts
        p, s, m = self._markers
        has_suffix_first = share_by_hash(content, FIM_SEEDS[1]) < 0.5
        in_order = (p, s, suffix, m, prefix, middle) if has_suffix_first else (p, prefix, s, suffix, m, middle)
        return np.concatenate(in_order, dtype=np.uint32, casting="unsafe")


def _cuts(content: bytes, length: int) -> list[int]:
    return sorted(int(share_by_hash(content, seed) * (length + 1)) for seed in FIM_SEEDS[2:])

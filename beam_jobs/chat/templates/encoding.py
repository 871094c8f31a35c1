"""Formatted chats to tokens, and their spans from characters to tokens.

A text is encoded whole. Fast engines give no offsets, so a boundary is found from the marker before it: the k-th
marker of the text is the k-th marker token, and the few characters after it are encoded alone and compared.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.chat.messages import shared_length
from beam_jobs.chat.templates.formatting import Formatted
from beam_jobs.chat.templates.image_tokens import ImageTokens, PlacedImage
from beam_jobs.chat.templates.markers import Markers
from beam_jobs.chat.templates.rendering import Span, no_span
from beam_jobs.input_images import InputImage
from beam_jobs.tokenizer.audited import AuditedTokenizer
from shard_format.arithmetic import Array
from shard_format.manifest import TokenizerInfo
from shard_format.reasons import Drop
from shard_format.tally import Tally

_SEARCH_TOKENS = 64  # how far past its expected place a boundary is looked for

# The markers before a boundary, and the text from the last of them (or from the start) up to the boundary.
_Anchor = tuple[int, str]


@dataclass(frozen=True)
class Tokenized:
    ids: Array
    turns: dict[int, list[Span]]  # in tokens
    unterminated: bool  # the last assistant turn does not end in a marker
    starts_with_bos: bool
    is_glued: bool = False  # in plain text, one token holds the end of the prompt's last word and the answer's start
    trained: frozenset[int] = frozenset()  # as its text has them
    images: Sequence[PlacedImage] = ()
    most_images: int = 0  # in a row

    def room(self, length: int) -> int:
        """Returns how many tokens a row of that length can take: no part of an image, and not too many of them."""
        unfit = (each for count, each in enumerate(self.images) if count == self.most_images or each.stop > length)
        return min([length, *(each.start for each in unfit)])

    def images_before(self, end: int) -> list[InputImage]:
        return [each.image for each in self.images if each.stop <= end]

    def why_too_long(self, prompt: int, otherwise: Drop) -> Dropped:
        """Returns the reason for which a prompt with that many tokens has no room."""
        images = [each for each in self.images if each.start < prompt]
        if len(images) > self.most_images:
            return Dropped(Drop.TOO_MANY_IMAGES)
        is_mostly_images = sum(each.stop - each.start for each in images) > prompt / 2
        return Dropped(Drop.IMAGES_FILL_ROW if is_mostly_images else otherwise)


@dataclass(frozen=True)
class _Prepared:
    text: str  # with markers as their aliases
    marker_count: int
    anchors: dict[int, _Anchor]  # by the boundary's place in the formatted text


class ChatEncoder:
    """`bos_id` and `eos_id` go around text that no template made. None adds nothing."""

    def __init__(
        self,
        tokenizer: AuditedTokenizer,
        markers: Markers,
        info: TokenizerInfo,
        bos_id: int | None,
        eos_id: int | None,
        images: ImageTokens | None = None,
    ) -> None:
        self.images = images
        self._tokenizer = tokenizer
        self._markers = markers
        self._bos_id = bos_id
        self._eos_id = eos_id
        # The unknown token also stands for unknown text, so counting it would lose the place.
        unknown = {info.unk_id} - {info.eos_id, info.bos_id}
        self._counted = {text for text, token_id in markers.ids.items() if token_id not in unknown}
        self._is_marker = np.zeros(info.vocab_size, bool)
        self._is_marker[[markers.ids[text] for text in self._counted]] = True

    def encode(self, chats: Sequence[Formatted], tally: Tally) -> list[Tokenized | BadRecord]:
        """Encodes the chats and their anchors in one call, and finds each turn's tokens."""
        prepared = [self._prepare(chat) for chat in chats]
        tails = list(dict.fromkeys(tail for each in prepared for _, tail in each.anchors.values()))
        encoded = self._tokenizer.encode([each.text for each in prepared] + tails, tally, documents=len(chats))
        chat_ids = encoded[: len(chats)]
        tail_ids = {
            tail: ids if isinstance(ids, BadRecord) else ids.tolist()
            for tail, ids in zip(tails, encoded[len(chats) :], strict=True)
        }
        located = [self._locate(*parts, tail_ids) for parts in zip(chats, prepared, chat_ids, strict=True)]
        return list(map(self._as_by_the_processor, chats, located)) if self.images else located

    def _as_by_the_processor(self, chat: Formatted, text: Tokenized | BadRecord) -> Tokenized | BadRecord:
        """Gives each image all its tokens. A processor also adds its tokenizer's BOS where a template writes none."""
        if isinstance(text, BadRecord) or self.images is None:
            return text
        before = [] if self._bos_id is None or text.starts_with_bos else [self._bos_id]
        ids = np.concatenate([np.array(before, text.ids.dtype), text.ids])
        try:
            ids, moved, images = self.images.expanded(ids, np.flatnonzero(self._is_marker[ids]), chat.images)
        except BadRecord as bad:
            return bad
        places = moved[len(before) :].tolist()
        turns = {number: [(places[a], places[b]) for a, b in spans] for number, spans in text.turns.items()}
        has_bos, most = self._starts_with_bos(ids), self.images.most_in_a_row
        return replace(text, ids=ids, turns=turns, starts_with_bos=has_bos, images=images, most_images=most)

    def _prepare(self, chat: Formatted) -> _Prepared:
        """Rewrites the template's markers to their aliases, and notes an anchor for each boundary of a turn."""
        markers = self._markers
        boundaries = sorted({edge for spans in chat.turns.values() for span in spans for edge in span})
        parts: list[str] = []
        anchors = {}
        marker_count = 0
        last_marker = 0  # its place in `parts`
        start = 0
        images = iter(chat.images)
        for boundary in [*boundaries, None]:
            text = chat.text[start:boundary]
            for number, part in enumerate(
                markers.pattern.split(self.images.spelled(text, images) if self.images else text)
            ):
                if number % 2 == 0:  # `split` gives text and markers by turns
                    parts.append(markers.restore(part))
                    continue
                if part in self._counted:
                    marker_count += 1
                    last_marker = len(parts)
                parts.append(markers.aliases[part])
            if boundary is not None:
                anchors[boundary] = (marker_count, "".join(parts[last_marker:]))
                start = boundary
        if chat.is_plain:
            anchors.pop(len(chat.text), None)  # no need to encode it all twice
        return _Prepared("".join(parts), marker_count, anchors)

    def _locate(
        self, chat: Formatted, prepared: _Prepared, ids: Array | BadRecord, tail_ids: dict[str, list[int] | BadRecord]
    ) -> Tokenized | BadRecord:
        """Turns a chat's spans of characters into spans of tokens. A token that straddles a boundary is in the span."""
        if isinstance(ids, BadRecord):
            return ids
        anchor_places = [0, *np.flatnonzero(self._is_marker[ids]).tolist()]
        if len(anchor_places) != prepared.marker_count + 1:
            return no_span("the tokenizer does not read the template's markers as tokens")
        starts = {len(chat.text): len(ids)}
        stops = dict(starts)
        for boundary, (markers_before, tail) in prepared.anchors.items():
            base = anchor_places[markers_before]
            alone = tail_ids[tail]
            if isinstance(alone, BadRecord):
                return alone
            end = base + len(alone)
            if ids[base:end].tolist() == alone:
                starts[boundary] = stops[boundary] = end
            else:
                whole, touching = self._tokens_within(ids[base : end + _SEARCH_TOKENS].tolist(), alone)
                starts[boundary] = base + whole
                stops[boundary] = base + touching
        turns = {number: [(starts[a], stops[b]) for a, b in spans] for number, spans in chat.turns.items()}
        if chat.is_plain:
            edges = [spans[0][0] for spans in chat.turns.values()]
            is_glued = any(starts[edge] != stops[edge] and not chat.text[edge - 1].isspace() for edge in edges)
            return replace(self._with_bos_and_eos(ids, turns), is_glued=is_glued, trained=chat.trained)
        end = max((spans[-1][1] for spans in turns.values()), default=0)
        unterminated = end > 0 and not self._is_marker[ids[end - 1]]
        return Tokenized(ids, turns, unterminated, self._starts_with_bos(ids), trained=chat.trained)

    def _tokens_within(self, ids: list[int], alone: list[int]) -> tuple[int, int]:
        """Returns how many of `ids` lie wholly in the text that `alone` encodes, and how many touch it."""
        decode = self._tokenizer.reference.model.decode
        text = decode(alone)
        count = shared_length(ids, alone)
        while count < len(ids) and _fits_in(text, decode(ids[: count + 1])):
            count += 1
        is_straddled = count < len(ids) and decode(ids[:count]) != text
        return count, (count + 1 if is_straddled else count)

    def _with_bos_and_eos(self, ids: Array, turns: dict[int, list[Span]]) -> Tokenized:
        """Adds BOS to plain text, and EOS if it has an answer, unless they are there. The answer runs to the end."""
        before = [] if self._bos_id is None or self._starts_with_bos(ids) else [self._bos_id]
        after = [] if self._eos_id is None or not turns or ids[-1:].tolist() == [self._eos_id] else [self._eos_id]
        ids = np.concatenate([np.array(before, ids.dtype), ids, np.array(after, ids.dtype)])
        turns = {number: [(spans[0][0] + len(before), len(ids))] for number, spans in turns.items()}
        unterminated = bool(turns) and self._eos_id is None
        return Tokenized(ids, turns, unterminated, self._starts_with_bos(ids))

    def _starts_with_bos(self, ids: Array) -> bool:
        return ids[:1].tolist() == [self._bos_id]


def _fits_in(text: str, decoded: str) -> bool:
    """Returns whether decoded tokens are a start of the text. The last one may hold only a part of a character."""
    whole_characters = decoded.rstrip("\ufffd")
    return text.startswith(decoded) or (text.startswith(whole_characters) and len(whole_characters) < len(text))

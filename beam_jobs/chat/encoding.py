"""Formatted chats to tokens, and their spans from characters to tokens.

A text is encoded whole. Fast engines give no offsets, so a boundary is found from the marker before it: the k-th
marker of the text is the k-th marker token, and the few characters after it are encoded alone and compared.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from beam_jobs.chat.formatting import Formatted
from beam_jobs.chat.markers import Markers
from beam_jobs.chat.rendering import Span
from beam_jobs.chat.turns import no_span
from beam_jobs.job import Job
from beam_jobs.sources.reading import BadRecord
from beam_jobs.tokenizer.audited import AuditedTokenizer
from shard_format.rows import Array


@dataclass(frozen=True)
class Tokenized:
    ids: Array
    turns: dict[int, list[Span]]  # in tokens
    unterminated: bool  # the last assistant turn does not end in a marker


@dataclass(frozen=True)
class _Prepared:
    text: str
    markers: int
    anchors: dict[int, tuple[int, str]]  # boundary -> the markers before it, and the text from the last of them on


class ChatEncoder:
    def __init__(self, job: Job, tokenizer: AuditedTokenizer, markers: Markers) -> None:
        self._job, self._tokenizer, self._markers = job, tokenizer, markers
        info = job.tokenizer
        # The unknown token also stands for unknown text, so counting it would lose the place.
        unknown = {info.unk_id} - {info.eos_id, info.bos_id}
        self._counted = {text for text, number in markers.ids.items() if number not in unknown}
        self._is_marker = np.zeros(info.vocab_size, bool)
        self._is_marker[[markers.ids[text] for text in self._counted]] = True

    def encode(self, chats: Sequence[Formatted], tally: Counter[str]) -> list[Tokenized | BadRecord]:
        prepared = [self._prepare(chat) for chat in chats]
        tails = list(dict.fromkeys(tail for one in prepared for _, tail in one.anchors.values()))
        encoded = self._tokenizer.encode([one.text for one in prepared] + tails, tally)
        known = {tail: ids.tolist() for tail, ids in zip(tails, encoded[len(chats) :], strict=True)}
        return [self._locate(*parts, known) for parts in zip(chats, prepared, encoded, strict=False)]

    def _prepare(self, chat: Formatted) -> _Prepared:
        markers, text = self._markers, chat.text
        edges = sorted({edge for spans in chat.turns.values() for span in spans for edge in span})
        parts: list[str] = []
        anchors, count, anchor, at = {}, 0, 0, 0
        for edge in [*edges, None]:
            for number, part in enumerate(markers.pattern.split(text[at:edge])):
                if number % 2 and part in self._counted:
                    count, anchor = count + 1, len(parts)
                parts.append(markers.aliases[part] if number % 2 else markers.restore(part))
            if edge is not None:
                anchors[edge], at = (count, "".join(parts[anchor:])), edge
        if chat.is_plain:
            anchors.pop(len(text), None)  # no need to encode it all twice
        return _Prepared("".join(parts), count, anchors)

    def _locate(
        self, chat: Formatted, prepared: _Prepared, ids: Array, known: dict[str, list[int]]
    ) -> Tokenized | BadRecord:
        places = [0, *np.flatnonzero(self._is_marker[ids]).tolist()]
        if len(places) != prepared.markers + 1:
            return no_span("the tokenizer does not read the template's markers as tokens")
        starts, stops = {len(chat.text): len(ids)}, {len(chat.text): len(ids)}
        for edge, (count, tail) in prepared.anchors.items():
            base, alone = places[count], known[tail]
            if ids[base : base + len(alone)].tolist() == alone:
                starts[edge] = stops[edge] = base + len(alone)
            else:
                inside, straddles = self._tokens_within(ids[base : base + len(alone) + 64].tolist(), alone)
                starts[edge], stops[edge] = base + inside, base + inside + straddles
        turns = {number: [(starts[a], stops[b]) for a, b in spans] for number, spans in chat.turns.items()}
        if chat.is_plain:
            return self._with_bos_and_eos(ids, turns)
        end = max((spans[-1][1] for spans in turns.values()), default=0)
        return Tokenized(ids, turns, end > 0 and not self._is_marker[ids[end - 1]])

    def _tokens_within(self, ids: list[int], alone: list[int]) -> tuple[int, bool]:
        """How many of `ids` lie wholly in the text that `alone` encodes, and whether the next one straddles its end."""
        decode = self._tokenizer.reference.decode
        count = next((n for n, pair in enumerate(zip(ids, alone, strict=False)) if pair[0] != pair[1]), len(ids))
        text = decode(alone)
        while count < len(ids):
            longer = decode(ids[: count + 1])
            whole = longer.rstrip("\ufffd")  # a token may hold a part of a character
            if not text.startswith(longer) and not (text.startswith(whole) and len(whole) < len(text)):
                break
            count += 1
        return count, count < len(ids) and decode(ids[:count]) != text

    def _with_bos_and_eos(self, ids: Array, turns: dict[int, list[Span]]) -> Tokenized:
        job = self._job
        bos = [job.bos_id] if job.bos_id is not None and ids[:1].tolist() != [job.bos_id] else []
        eos = [job.eos_id] if job.eos_id is not None and turns and ids[-1:].tolist() != [job.eos_id] else []
        ids = np.concatenate([np.array(bos, ids.dtype), ids, np.array(eos, ids.dtype)])
        turns = {number: [(spans[0][0] + len(bos), len(ids))] for number, spans in turns.items()}
        return Tokenized(ids, turns, bool(turns) and job.eos_id is None)

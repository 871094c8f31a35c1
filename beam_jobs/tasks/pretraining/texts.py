"""Turns a block's documents from text into tokens."""

import sys
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from beam_jobs.bad_records import BadRecord
from beam_jobs.block import DocumentBlock
from beam_jobs.document import Document
from beam_jobs.job import Job
from beam_jobs.settings.choices import Engine
from beam_jobs.tasks.pretraining import fim
from beam_jobs.tokenizer.audited import AuditedTokenizer
from beam_jobs.tokenizer.reference import Reference
from beam_jobs.tokenizer.saved import SavedTokenizer
from beam_jobs.tokenizer.spelled import SpelledTokens, WholeTokens
from shard_format import UsageError
from shard_format.arithmetic import Array
from shard_format.saved_tokenizer import looks_like_markup
from shard_format.tally import Count


@dataclass(frozen=True)
class TextSettings:
    trust_tokens: tuple[str, ...]
    fim_rate: float
    fim_tokens: tuple[str, ...]

    def check(self, saved: SavedTokenizer, job: Job) -> None:
        """Raises `UsageError` if the tokenizer lacks a token that these name, or a row lacks room for them."""
        if self.fim_rate and _room(job) <= fim.MARKERS:
            raise UsageError(f"--max-target-length {job.layout.length} leaves no room for the markers of --fim-rate.")
        if self.trust_tokens:
            saved.reference(for_chats=False).trusted(self.trust_tokens)
        self.fim_markers(saved)

    def fim_markers(self, saved: SavedTokenizer) -> dict[str, int]:
        return fim.markers(saved.marker_ids(), self.fim_tokens) if self.fim_rate else {}


class Encoded(NamedTuple):
    tokens: list[Array | BadRecord]  # each example's, or why it has none
    piece_lengths: dict[int, list[int]]  # for those that infilling has divided, by their numbers


class TextEncoder:
    def __init__(self, settings: TextSettings, saved: SavedTokenizer, engine: Engine, job: Job) -> None:
        markers = settings.fim_markers(saved)
        has_trusted = bool(settings.trust_tokens)
        # Some tokenizers find their FIM markers in any text. Renamed, they come only from their ids.
        reference = saved.reference(for_chats=has_trusted or bool(markers), markup=markers)
        self._tokenizer = AuditedTokenizer(reference, engine, for_chats=has_trusted)
        self._spelled = SpelledTokens(reference, settings.trust_tokens)
        self._fim_rate = settings.fim_rate
        self._rearranges_holdout = job.remakes_0_2
        self._rearranger = _rearranger(reference, list(markers.values()), settings, job) if markers else None

    def encode(self, block: DocumentBlock) -> Encoded:
        given = [document.text for document in block.documents]
        texts = self._spelled.resolve(given, block.tally)
        if not self._rearranger:
            return Encoded(self._tokenizer.encode(texts, block.tally), {})

        def encode_parts(parts: list[str]) -> list[Array | BadRecord]:
            return self._tokenizer.encode(self._spelled.with_aliases(parts), block.tally)

        chosen = {number: given[number] for number, document in enumerate(block.documents) if self._is_chosen(document)}
        block.tally[Count.DOCUMENTS_WITH_FIM] += len(chosen)
        pieces = dict(zip(chosen, self._rearranger.pieces(list(chosen.values()), encode_parts), strict=True))
        plain = iter(self._tokenizer.encode([text for n, text in enumerate(texts) if n not in chosen], block.tally))
        tokens = [_joined(pieces[number]) if number in pieces else next(plain) for number in range(len(texts))]
        divided = (number for number, own in pieces.items() if len(own) > 1 and isinstance(tokens[number], np.ndarray))
        return Encoded(tokens, {number: [len(cast(Array, each)) for each in pieces[number]] for number in divided})

    def _is_chosen(self, document: Document) -> bool:
        return (self._rearranges_holdout or not document.is_held_out) and fim.is_chosen(document.text, self._fim_rate)


def _joined(pieces: list[Array | BadRecord]) -> Array | BadRecord:
    if len(pieces) == 1:
        return pieces[0]
    failure = next((each for each in pieces if isinstance(each, BadRecord)), None)
    return failure or np.concatenate([np.empty(0, np.uint32), *cast(list[Array], pieces)])


def _room(job: Job) -> int:
    return job.layout.length - (job.bos_id is not None) - (job.eos_id is not None)


def _rearranger(reference: Reference, ids: list[int], settings: TextSettings, job: Job) -> fim.Rearranger:
    whole = list(reference.markers) if settings.trust_tokens else []
    if job.remakes_0_2:  # to check or repair such a shard
        return fim.Rearranger(reference, ids, WholeTokens(whole).snap, "", sys.maxsize)
    whole += filter(looks_like_markup, (*reference.added_words, *reference.findable))
    snap = WholeTokens([*whole, *settings.trust_tokens]).snap
    return fim.Rearranger(reference, ids, snap, fim.joining_lead(reference), _room(job))

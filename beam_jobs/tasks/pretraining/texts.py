"""Turns a block's documents from text into tokens."""

import sys
from typing import cast

import numpy as np

from beam_jobs.bad_records import BadRecord
from beam_jobs.block import DocumentBlock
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


def check_text_settings(job: Job, saved: SavedTokenizer) -> None:
    """Raises `UsageError` if the tokenizer lacks a token that they name, or a row lacks room for them."""
    recipe = job.recipe
    if recipe.fim_rate and job.rules.reads_ids:
        raise UsageError("--fim-rate cuts text between its characters, and these inputs are token ids.")
    if recipe.fim_rate and _room(job) <= fim.MARKERS:
        raise UsageError(f"--max-target-length {job.layout.length} leaves no room for the markers of --fim-rate.")
    if recipe.trust_tokens:
        saved.reference(for_chats=False).trusted(recipe.trust_tokens)
    if recipe.fim_rate:
        fim.markers(saved.marker_ids(), recipe.fim_tokens)


class TextEncoder:
    def __init__(self, job: Job, saved: SavedTokenizer, engine: Engine) -> None:
        self._job, trusted = job, job.recipe.trust_tokens
        markers = fim.markers(saved.marker_ids(), job.recipe.fim_tokens) if job.recipe.fim_rate else {}
        # Some tokenizers find their FIM markers in any text. Renamed, they come only from their ids.
        reference = saved.reference(for_chats=bool(trusted or markers), markup=markers)
        self._tokenizer = AuditedTokenizer(reference, engine, for_chats=bool(trusted))
        self._spelled = SpelledTokens(reference, trusted)
        self._rearranger = _rearranger(reference, list(markers.values()), job) if markers else None

    def encode(self, block: DocumentBlock) -> tuple[list[Array | BadRecord], dict[int, list[int]]]:
        """Returns each document's tokens, and by their numbers the pieces' lengths of those that infilling divides."""
        given = [document.text for document in block.documents]
        texts = self._spelled.resolve(given, block.tally)
        if not self._rearranger:
            return self._tokenizer.encode(texts, block.tally), {}

        def encode_parts(parts: list[str]) -> list[Array | BadRecord]:
            return self._tokenizer.encode(self._spelled.with_aliases(parts), block.tally)

        rate, takes_held_out = self._job.recipe.fim_rate, self._job.remakes_0_2
        eligible = (number for number, each in enumerate(block.documents) if takes_held_out or not each.is_held_out)
        chosen = {number: given[number] for number in eligible if fim.is_chosen(given[number], rate)}
        block.tally[Count.DOCUMENTS_WITH_FIM] += len(chosen)
        pieces = dict(zip(chosen, self._rearranger.pieces(list(chosen.values()), encode_parts), strict=True))
        plain = iter(self._tokenizer.encode([text for n, text in enumerate(texts) if n not in chosen], block.tally))
        tokens = [_joined(pieces[number]) if number in pieces else next(plain) for number in range(len(texts))]
        divided = (number for number, own in pieces.items() if len(own) > 1 and isinstance(tokens[number], np.ndarray))
        return tokens, {number: [len(cast(Array, each)) for each in pieces[number]] for number in divided}


def _joined(pieces: list[Array | BadRecord]) -> Array | BadRecord:
    if len(pieces) == 1:
        return pieces[0]
    failure = next((each for each in pieces if isinstance(each, BadRecord)), None)
    return failure or np.concatenate([np.empty(0, np.uint32), *cast(list[Array], pieces)])


def _room(job: Job) -> int:
    return job.layout.length - (job.bos_id is not None) - (job.eos_id is not None)


def _rearranger(reference: Reference, ids: list[int], job: Job) -> fim.Rearranger:
    whole = list(reference.markers) if job.recipe.trust_tokens else []
    if job.remakes_0_2:  # to check or repair such a shard
        return fim.Rearranger(reference, ids, WholeTokens(whole).snap, "", sys.maxsize)
    whole += filter(looks_like_markup, (*reference.added_words, *reference.findable))
    snap = WholeTokens([*whole, *job.recipe.trust_tokens]).snap
    return fim.Rearranger(reference, ids, snap, fim.joining_lead(reference), _room(job))

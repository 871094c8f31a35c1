"""Turns a block's documents from text into tokens."""

from dataclasses import dataclass

from beam_jobs.bad_records import BadRecord
from beam_jobs.block import ExampleBlock
from beam_jobs.recipe_choices import Engine
from beam_jobs.tasks import fim
from beam_jobs.tokenizer.audited import AuditedTokenizer
from beam_jobs.tokenizer.saved import SavedTokenizer
from beam_jobs.tokenizer.spelled import SpelledTokens
from shard_format.arithmetic import Array
from shard_format.tally import Count


@dataclass(frozen=True)
class TextSettings:
    trust_tokens: tuple[str, ...]
    fim_rate: float
    fim_tokens: tuple[str, ...]

    def check(self, saved: SavedTokenizer) -> None:
        """Raises `UsageError` if the tokenizer lacks a token that these name."""
        if self.trust_tokens:
            saved.reference(for_chats=False).trusted(self.trust_tokens)
        self.fim_markers(saved)

    def fim_markers(self, saved: SavedTokenizer) -> dict[str, int]:
        return fim.markers(saved, self.fim_tokens) if self.fim_rate else {}


class TextEncoder:
    def __init__(self, settings: TextSettings, saved: SavedTokenizer, engine: Engine) -> None:
        markers = settings.fim_markers(saved)
        has_trusted = bool(settings.trust_tokens)
        # Some tokenizers find their FIM markers in any text. Renamed, they come only from their ids.
        reference = saved.reference(for_chats=has_trusted or bool(markers), markup=markers)
        self._tokenizer = AuditedTokenizer(reference, engine, for_chats=has_trusted)
        self._spelled = SpelledTokens(reference, settings.trust_tokens)
        self._fim_rate = settings.fim_rate
        self._fim_ids = list(markers.values())

    def encode(self, block: ExampleBlock) -> list[Array | BadRecord]:
        """Returns each example's tokens, or why it has none."""
        texts = block.examples
        if not self._fim_rate:
            return self._encode(texts, block)
        cuts = [fim.cut_of(text, self._fim_rate, self._spelled.whole_token_at) for text in texts]
        parts = [cut.parts if cut else (text,) for text, cut in zip(texts, cuts, strict=True)]
        encoded = iter(self._encode([part for own in parts for part in own], block))
        block.tally[Count.DOCUMENTS_WITH_FIM] += len(cuts) - cuts.count(None)
        return [self._joined(cut, [next(encoded) for _ in own]) for cut, own in zip(cuts, parts, strict=True)]

    def _encode(self, texts: list[str], block: ExampleBlock) -> list[Array | BadRecord]:
        return self._tokenizer.encode(self._spelled.resolve(texts, block.tally), block.tally)

    def _joined(self, cut: fim.Cut | None, results: list[Array | BadRecord]) -> Array | BadRecord:
        parts = []
        for result in results:
            if isinstance(result, BadRecord):
                return result
            parts.append(result)
        return cut.rearranged(parts, self._fim_ids) if cut else parts[0]

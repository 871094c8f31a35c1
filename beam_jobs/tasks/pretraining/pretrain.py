"""Pretraining: documents of text or token ids, cut into chunks of at most a row."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from beam_jobs.bad_records import BadRecord
from beam_jobs.block import ExampleBlock
from beam_jobs.curation.wording import Wording
from beam_jobs.recipe.choices import Engine
from beam_jobs.recipe.recipe import Recipe
from beam_jobs.records.gathering import Extractor
from beam_jobs.records.usage import Usage
from beam_jobs.sources.columns import as_text, find, require
from beam_jobs.sources.reading import DEFAULT_TEXT_COLUMN, Reading
from beam_jobs.tasks.definition import BlockTokenizer, RowSpec, Sample, TaskDefinition
from beam_jobs.tasks.pretraining import token_ids
from beam_jobs.tasks.pretraining.chunking import Chunking
from beam_jobs.tasks.pretraining.joining import Edges, join_documents, join_pieces
from beam_jobs.tasks.pretraining.texts import TextEncoder, TextSettings
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import UsageError
from shard_format.arithmetic import Array
from shard_format.reasons import Drop
from shard_format.rows.layout import LOSS_MASK, TOKENS, Chunks
from shard_format.tally import Tally

_NO_TOKENS = np.empty(0, np.uint32)
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")


class Pretrain(TaskDefinition):
    uses_templates = False

    def __init__(self, recipe: Recipe) -> None:
        self._columns = recipe.columns or (DEFAULT_TEXT_COLUMN,)
        self._column, *self._more_columns = self._columns
        self._token_columns = recipe.token_columns
        self._text = recipe.select(TextSettings)
        self._min_tokens = recipe.min_tokens
        self._ignores_labels = recipe.loss_mask is False
        self._chunking = recipe.select(Chunking)
        wanted = (self._column, *self._more_columns, *token_ids.column_names(recipe.token_columns))
        if recipe.holdout_key:
            wanted += (recipe.holdout_key,)
        self.reading = recipe.select(
            Reading, wanted_columns=wanted, optional_columns=token_ids.MASKS, reads_only_wanted=not recipe.formatter
        )

    def sample(self, record: dict[str, Any]) -> Sample | None:
        if token_ids.holds_ids(find(record, self._column), self._column):
            if self._more_columns:
                raise UsageError(f"`{self._column}` holds token ids. Name the others with --token-columns.")
            extra_columns = token_ids.extra_columns(self._token_columns, record, self._column)
            return Sample(reads_ids=True, extra_columns=extra_columns)
        text, _, _ = self._extract_text(Usage(), record)
        return None if self._token_columns else Sample(text)

    def sample_without_records(self) -> Sample:
        if self._token_columns:
            raise UsageError(f"--token-columns needs input files whose column `{self._column}` holds token ids.")
        return Sample()

    def check(self, spec: RowSpec, saved: SavedTokenizer, sample: Sample, remarks: Tally) -> None:
        if spec.reads_ids and self._text.fim_rate:
            raise UsageError("--fim-rate cuts text between its characters, and these inputs are token ids.")
        self._text.check(saved, spec)

    def extractor(self, spec: RowSpec, usage: Usage) -> Extractor:
        if spec.reads_ids:
            has_mask = self._has_own_mask(spec)
            may_ignore_labels = self._ignores_labels or spec.is_as_by_0_2
            return token_ids.IdsExtractor(self._column, spec.layout, has_mask, may_ignore_labels, usage)
        return partial(self._extract_text, usage)

    def load_tokenizer(self, spec: RowSpec, saved: SavedTokenizer, engine: Engine) -> BlockTokenizer:
        columns = (spec.layout.columns[0], *spec.layout.extra_columns)
        if self._has_own_mask(spec):
            columns += (LOSS_MASK,)
        edges = Edges(spec.bos_id, spec.eos_id, may_be_present=spec.reads_ids or bool(self._text.trust_tokens))
        encoder = None if spec.reads_ids else TextEncoder(self._text, saved, engine, spec)

        def tokenize(block: ExampleBlock) -> Chunks:
            names = [column.name for column in columns]
            values = {} if encoder else {name: [example[name] for example in block.examples] for name in names}
            tokens, piece_lengths = encoder.encode(block) if encoder else (values[TOKENS], {})
            values[TOKENS] = self._kept_tokens(block, tokens)
            if piece_lengths:
                documents = join_pieces(values[TOKENS], piece_lengths, columns, edges)
            else:
                documents = join_documents(values, columns, edges)
            block.note_lengths(np.add.reduceat(documents.lengths, documents.firsts), spec.layout.length)
            return self._chunking.cut(documents, block, spec.bos_id)

        return tokenize

    def content(self, example: str | dict[str, Array]) -> bytes:
        if isinstance(example, str):
            return example.encode()
        return b"".join(values.tobytes() for _, values in sorted(example.items()))

    def wording_reader(self, spec: RowSpec, load_saved: Callable[[], SavedTokenizer]) -> Callable[[Any], Wording]:
        if not spec.reads_ids:
            return Wording
        saved = load_saved()
        model = saved.model()
        return lambda example: Wording(model.decode(saved.info.without_edges(example[TOKENS].tolist())))

    def is_surely_kept(self, example: str | dict[str, Array]) -> bool:
        """A tokenizer may make nothing of white space or of control characters, but not of a letter."""
        return isinstance(example, str) and self._min_tokens <= 1 and _LETTER_OR_DIGIT.search(example) is not None

    def _kept_tokens(self, block: ExampleBlock, results: Sequence[Array | BadRecord]) -> list[Array]:
        """Returns each example's tokens. One that is rejected or dropped here has none."""
        fewest = max(1, self._min_tokens)
        kept = []
        for number, result in enumerate(results):
            if isinstance(result, BadRecord):
                block.reject_example(number, result)
                result = _NO_TOKENS
            elif len(result) < fewest:
                reason = Drop.TOO_FEW_TOKENS if len(result) else Drop.EMPTY_DOCUMENT
                block.drop_example(number, reason)
                result = _NO_TOKENS
            kept.append(result)
        return kept

    def _has_own_mask(self, spec: RowSpec) -> bool:
        """Returns whether the loss mask comes with the records. With BOS in every chunk, chunking makes it."""
        return spec.layout.has_loss_mask and not self._chunking.bos_every_chunk

    def _extract_text(self, usage: Usage, record: dict[str, Any]) -> tuple[str, str, int]:
        """Takes the text column, or several with a blank line between them."""
        text = as_text(require(record, self._column), self._column)
        if self._more_columns:
            texts = [text, *(as_text(require(record, name), name) for name in self._more_columns)]
            text = "\n\n".join(each for each in texts if each)
        usage.note_record("text", self._columns, tuple(record))
        return text, text, 0

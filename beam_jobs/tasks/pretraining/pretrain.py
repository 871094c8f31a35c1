"""Pretraining: documents of text or token ids, cut into chunks of at most a row."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.block import DocumentBlock
from beam_jobs.columns import as_text, find, require
from beam_jobs.document import Example, Extractor, Text
from beam_jobs.job import Job
from beam_jobs.records.usage import Usage
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import Engine
from beam_jobs.sources.reading import DEFAULT_TEXT_COLUMN, Reading
from beam_jobs.tasks.definition import BlockTokenizer, Decode, InputSample, TaskDefinition
from beam_jobs.tasks.pretraining import token_ids
from beam_jobs.tasks.pretraining.chunking import cut_into_chunks, join_documents, join_pieces
from beam_jobs.tasks.pretraining.texts import TextEncoder, check_text_settings
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import UsageError
from shard_format.arithmetic import Array
from shard_format.reasons import Drop
from shard_format.rows.layout import LOSS_MASK
from shard_format.rows.segments import TOKENS, Chunks
from shard_format.tally import Tally

_NO_TOKENS = np.empty(0, np.uint32)
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")


class Pretrain(TaskDefinition):
    uses_templates = False

    def __init__(self, recipe: BaseRecipe) -> None:
        super().__init__(recipe)
        self._columns = recipe.columns or (DEFAULT_TEXT_COLUMN,)
        self._column, *self._more_columns = self._columns
        self.text_column = None if self._more_columns else self._column
        wanted = (*self._columns, *(entry.partition(":")[0] for entry in recipe.token_columns))
        if recipe.holdout_key:
            wanted += (recipe.holdout_key,)
        masks = tuple(name for names in token_ids.mask_columns(self._column).values() for name in names)
        self.reading = recipe.select(
            Reading, wanted_columns=wanted, optional_columns=masks, reads_only_wanted=not recipe.formatter
        )

    def sample(self, record: dict[str, Any]) -> InputSample | None:
        if token_ids.holds_ids(find(record, self._column), self._column):
            if self._more_columns:
                raise UsageError(f"`{self._column}` holds token ids. Name the others with --token-columns.")
            extra_columns = token_ids.extra_columns(self.recipe.token_columns, record, self._column)
            return InputSample(reads_ids=True, extra_columns=extra_columns)
        text, _, _ = self._extract_text(Usage(), record)
        return None if self.recipe.token_columns else InputSample(text)

    def check(self, job: Job, saved: SavedTokenizer, sample: InputSample, remarks: Tally) -> None:
        check_text_settings(job, saved)

    def extractor(self, job: Job, usage: Usage, decode: Decode) -> Extractor:
        if job.rules.reads_ids:
            may_ignore_labels = self.recipe.loss_mask is False or job.remakes_0_2
            is_of_0_2 = job.began_with_0_2 or job.remakes_0_2
            return token_ids.IdsExtractor(
                self._column, job.layout, _has_own_mask(job), may_ignore_labels, is_of_0_2, usage, decode
            )
        return partial(self._extract_text, usage)

    def load_tokenizer(self, job: Job, saved: SavedTokenizer, engine: Engine) -> BlockTokenizer:
        columns = (job.layout.columns[0], *job.layout.extra_columns)
        if _has_own_mask(job):
            columns += (LOSS_MASK,)
        encoder = None if job.rules.reads_ids else TextEncoder(job, saved, engine)

        def tokenize(block: DocumentBlock) -> Chunks:
            given = [] if encoder else [cast(token_ids.TokenIds, each.example).values for each in block.documents]
            values = {column.name: [own[column.name] for own in given] for column in columns}
            tokens, piece_lengths = encoder.encode(block) if encoder else (values[TOKENS], {})
            values[TOKENS] = self._kept_tokens(block, tokens)
            if piece_lengths:
                documents = join_pieces(values[TOKENS], piece_lengths, columns, job)
            else:
                documents = join_documents(values, columns, job)
            block.note_lengths(np.add.reduceat(documents.lengths, documents.firsts), job.layout.length)
            return cut_into_chunks(documents, block, job)

        return tokenize

    def restored(self, job: Job, decode: Decode, saved: bytes) -> Example:
        return token_ids.TokenIds.restored(saved, decode) if job.rules.reads_ids else Text(saved.decode())

    def is_surely_kept(self, example: Example) -> bool:
        """A tokenizer may make nothing of white space or of control characters, but not of a letter."""
        return isinstance(example, Text) and self.recipe.min_tokens <= 1 and bool(_LETTER_OR_DIGIT.search(example.text))

    def _kept_tokens(self, block: DocumentBlock, results: Sequence[Array | BadRecord]) -> list[Array]:
        """Returns each document's tokens. One that is rejected or dropped here has none."""
        fewest = max(1, self.recipe.min_tokens)
        kept = []
        for document, result in zip(block.documents, results, strict=True):
            if isinstance(result, BadRecord):
                block.set_aside(document, result)
                result = _NO_TOKENS
            elif len(result) < fewest:
                block.set_aside(document, Dropped(Drop.TOO_FEW_TOKENS if len(result) else Drop.EMPTY_DOCUMENT))
                result = _NO_TOKENS
            kept.append(result)
        return kept

    def _extract_text(self, usage: Usage, record: dict[str, Any], notes_unread: bool = True) -> tuple[Text, str, int]:
        """Takes the text column, or several with a blank line between them."""
        text = record.get(self._column)
        if type(text) is not str or not text.isascii():  # most need no further look
            text = as_text(require(record, self._column), self._column)
        if self._more_columns:
            texts = [text, *(as_text(require(record, name), name) for name in self._more_columns)]
            text = "\n\n".join(each for each in texts if each)
        usage.note_record("text", self._columns, tuple(record) if notes_unread else ())
        return Text(text), text, 0


def _has_own_mask(job: Job) -> bool:
    """Returns whether the loss mask comes with the records. With BOS in every chunk, chunking makes it."""
    return job.layout.has_loss_mask and not job.recipe.bos_every_chunk

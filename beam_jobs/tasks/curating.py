"""`tokenmill curate`: each document is kept as text, with its columns and measures."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from beam_jobs.bad_records import Dropped
from beam_jobs.block import DocumentBlock
from beam_jobs.columns import Record, address_of, find, has_plainly, without
from beam_jobs.corpus.columns import (
    OTHER_COLUMNS,
    TEXT,
    CorpusRecord,
    as_json,
    fitted,
    lost_spellings,
    number_columns,
    with_numbers,
)
from beam_jobs.corpus.partitions import folder_of
from beam_jobs.corpus.rows import COLUMNS, chunks_of
from beam_jobs.corpus.survey import numbers_in
from beam_jobs.document import Document, Example, Extractor, Text
from beam_jobs.job import Job
from beam_jobs.records.usage import Usage
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import Engine
from beam_jobs.tasks.definition import BlockTokenizer, Decode, InputSample
from beam_jobs.tasks.pretraining.pretrain import Pretrain
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import UsageError
from shard_format.reasons import Drop
from shard_format.rows.payloads.corpus_columns import Cells
from shard_format.rows.segments import Chunks
from shard_format.tally import Count, Group, Tally

URL = "url"
_DISPLACED = "source_"  # starts the name of a record's own column, where the corpus has one of that name


class Curating(Pretrain):
    def __init__(self, recipe: BaseRecipe) -> None:
        super().__init__(recipe)
        self.reading = replace(self.reading, reads_only_wanted=False)

    def sample(self, record: dict[str, Any]) -> InputSample | None:
        sample = super().sample(record)
        if sample and sample.reads_ids:
            raise not_text("an input")
        return sample

    def check(self, job: Job, saved: SavedTokenizer, sample: InputSample, remarks: Tally) -> None:
        pass

    def extractor(self, job: Job, usage: Usage, decode: Decode) -> Extractor:
        return partial(self._extract_text, usage, notes_unread=False)

    def encoders(self, job: Job) -> Mapping[str, Callable[[Document, Tally], bytes]]:
        numbers = [name for name in number_columns(job.rules.corpus_columns) if name not in job.rules.measured]
        return {COLUMNS.name: partial(self._encoded, job, numbers)}

    def is_surely_kept(self, example: Example) -> bool:
        return isinstance(example, Text) and bool(example.text)

    def load_tokenizer(self, job: Job, saved: SavedTokenizer, engine: Engine) -> BlockTokenizer:
        return _as_bytes

    def own_columns_of(self, document: Document, measured: tuple[str, ...], tally: Tally) -> Record:
        """Returns all that the corpus keeps beside its text and its measures.

        The columns that the text came from do not stay, nor do those that a formatter has not passed on: they would
        undo its masking. But those that a setting names do.
        """
        columns, raw, measures = without(document.columns, self._columns), document.raw, document.measures
        free, clashing = _free_and_clashing(tuple(columns), measured)
        record = {name: columns[name] for name in free}
        for name, ours in clashing:
            value = columns[name]
            is_from_a_corpus = type(raw) is CorpusRecord and value is raw.get(name)
            is_ours = is_from_a_corpus if name in raw else value is measures.get(ours)
            if not is_ours:
                while ours in record or not ours.startswith(_DISPLACED):
                    ours = _DISPLACED + ours
                record[ours] = value
                tally.add(Group.RENAMED_COLUMN, f"{name} as {ours}")
        for name in filter(None, (self.recipe.id_column, self.recipe.partition_by)):
            if not has_plainly(document.columns, name) and has_plainly(raw, name):
                record[name] = find(raw, name)
        if URL not in record and (url := address_of(record)):
            record[URL] = url
        return record

    def _encoded(self, job: Job, numbers: list[str], document: Document, tally: Tally) -> bytes:
        measured, column, measures = job.rules.measured, self.recipe.partition_by, document.measures
        own = self.own_columns_of(document, measured, tally)
        record, folder = with_numbers(own, numbers), ""
        if column:
            folder = folder_of(find(measures if column.casefold() in measured else record, column), column)
        values, rest = fitted(record, job.rules.corpus_columns[: -len(measured)])
        values += map(measures.get, measured)
        for name in rest:
            tally.add(Group.OTHER_COLUMN, name)
        if record is not own:
            rest |= lost_spellings(own, record)
        growth = len(document.example.content()) - (document.text_bytes or 0)
        tally[Count.TEXT_EDITED_IN if growth > 0 else Count.TEXT_EDITED_OUT] += abs(growth)
        document.text_bytes = (document.text_bytes or 0) + growth
        document.measures = numbers_in(record) | measures
        return COLUMNS.part_of(Cells([*values, as_json(rest)], folder))


@lru_cache(maxsize=256)
def _free_and_clashing(names: tuple[Any, ...], measured: tuple[str, ...]) -> tuple[list[Any], list[tuple[Any, str]]]:
    """Sorts a record's columns by whether the corpus has one of their name, which it gives with each of those."""
    plain = {name: str(name).strip().casefold() for name in names}
    taken = {*measured, TEXT, OTHER_COLUMNS}
    return [name for name in names if plain[name] not in taken], [each for each in plain.items() if each[1] in taken]


def not_text(what: str) -> UsageError:
    return UsageError(f"A corpus holds text, but {what} holds token ids. Use `tokenmill prepare` to curate those.")


def _as_bytes(block: DocumentBlock) -> Chunks:
    for document in block.documents:
        if not document.text:
            block.set_aside(document, Dropped(Drop.EMPTY_DOCUMENT))
    kept = [document for document in block.documents if document.text]
    return chunks_of([each.place for each in kept], [each.example.content() for each in kept])

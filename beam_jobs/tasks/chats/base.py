"""What the chat tasks share: each record gives some texts, and their tokens give the record's segments."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.block import DocumentBlock
from beam_jobs.chat.messages import Chat
from beam_jobs.chat.records.media import holds_media, not_supported
from beam_jobs.chat.records.pairs import Pair
from beam_jobs.chat.records.shapes import ColumnSettings
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.chat.templates.encoding import ChatEncoder, Tokenized
from beam_jobs.chat.templates.formatting import ChatFormatter, Formatted, TemplateSettings
from beam_jobs.chat.templates.markers import Markers
from beam_jobs.columns import Record, check_nesting
from beam_jobs.document import Example, Extractor
from beam_jobs.job import Job
from beam_jobs.records.usage import Usage
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import Engine
from beam_jobs.sources.reading import Reading
from beam_jobs.tasks.chats.examples import ChatExample, Conversation, PairExample
from beam_jobs.tasks.chats.parts import ChatNotes, ChatSegment, as_chunks
from beam_jobs.tasks.definition import BlockTokenizer, Decode, InputSample, TaskDefinition
from beam_jobs.tokenizer.audited import AuditedTokenizer
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import UsageError
from shard_format.reasons import Drop, LeftOut, Note
from shard_format.rows.segments import Chunks
from shard_format.tally import Count, Group, Tally

Value = TypeVar("Value", Chat, Pair)

_CHARACTERS_AT_ONCE = 1 << 22
_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")


@dataclass(frozen=True)
class Encoders:
    """What a worker loads once to turn chats into tokens."""

    markers: Markers
    formatter: ChatFormatter
    encoder: ChatEncoder


@dataclass(frozen=True)
class _Rendered:
    number: int  # of the document in its block
    value: Any
    texts: list[Formatted]
    noted: ChatNotes


class ChatTask(TaskDefinition, Generic[Value]):
    """A subclass says how to read an example, which texts it gives, and which segments their tokens give."""

    uses_templates = True
    example_type: ClassVar[type[ChatExample | PairExample]] = ChatExample
    column_counts: ClassVar[tuple[int, ...]] = (1, 2, 3)
    column_forms: ClassVar[str] = "MESSAGES or PROMPT,[INPUT,]COMPLETION"

    def __init__(self, recipe: BaseRecipe) -> None:
        if recipe.columns and len(recipe.columns) not in self.column_counts:
            raise UsageError(f"For --task {recipe.task}, --columns is {self.column_forms}.")
        self.shapes = recipe.select(ColumnSettings)
        self.reading = recipe.select(Reading, wanted_columns=self.shapes.wanted_columns, reads_only_wanted=False)
        self._template_settings = recipe.select(TemplateSettings)
        self._trust_content = recipe.trust_content
        self._trust_tokens = recipe.trust_tokens
        self._max_nesting = recipe.max_nesting
        self._min_tokens = recipe.min_tokens
        self._tokenizer_name = recipe.tokenizer

    @abstractmethod
    def read_example(self, tracked: TrackedRecord) -> Value:
        """Returns a record's example, or raises `BadRecord` or `Dropped`."""

    @abstractmethod
    def texts(self, example: Value, formatter: ChatFormatter, noted: ChatNotes) -> list[Formatted]:
        """Returns the texts to tokenize for an example, or raises `BadRecord` or `Dropped`."""

    @abstractmethod
    def parts(self, example: Value, tokenized: list[Tokenized], noted: ChatNotes) -> list[ChatSegment]:
        """Returns an example's segments from the tokens of its texts, or raises `BadRecord` or `Dropped`."""

    def restored(self, job: Job, decode: Decode, saved: bytes) -> Example:
        return self.example_type.restored(saved)

    def sample(self, record: Record) -> InputSample:
        example, _, _ = self._extract(Usage(), record, as_by_0_2=False)
        return InputSample(example)

    def check(self, job: Job, saved: SavedTokenizer, sample: InputSample, remarks: Tally) -> None:
        formatter = self._load_encoders(job, saved, Engine.REFERENCE).formatter
        formatter.check(sample.example.chats()[0] if sample.example else None, remarks)
        if sample.example and not sample.example.chats()[0].is_strings and not formatter.has_template:
            raise UsageError(
                f"The records are chats, and there is no chat template for {self._tokenizer_name}. "
                "Give --chat-template FILE, or the tokenizer of an instruct model."
            )

    def extractor(self, job: Job, usage: Usage, decode: Decode) -> Extractor:
        self._job = job
        return partial(self._extract, usage, as_by_0_2=job.remakes_0_2)

    def extractor_of_0_2(self) -> Extractor:
        return partial(self._extract, Usage(), as_by_0_2=True)

    def load_tokenizer(self, job: Job, saved: SavedTokenizer, engine: Engine) -> BlockTokenizer:
        self._job = job
        self._encoders = self._load_encoders(job, saved, engine)
        return self._tokenize

    def tokenized_alone(self, example: Value) -> list[Tokenized]:
        """For `parts`, returns the tokens of a shorter form of its example. Nothing is counted."""
        return self.tokenized_now(self.texts(example, self._encoders.formatter, ChatNotes([])))

    def tokenized_now(self, texts: list[Formatted]) -> list[Tokenized]:
        return _all_located(self._encoders.encoder.encode(texts, Tally()))

    def _extract(self, usage: Usage, record: Record, *, as_by_0_2: bool) -> tuple[Conversation, bytes, int]:
        check_nesting(record, self._max_nesting)
        for name, value in record.items():
            if str(name).lower() in _MEDIA_COLUMNS and holds_media(value):
                raise not_supported(f"the record has `{name}`")
        tracked = TrackedRecord(record, as_by_0_2=as_by_0_2)
        example = self.example_type(cast(Any, self.read_example(tracked)))
        tracked.report_to(usage)
        variables = example.chats()[0].variables
        return example, example.measured(), len(str(variables)) if variables else 0

    def _load_encoders(self, job: Job, saved: SavedTokenizer, engine: Engine) -> Encoders:
        tokenizer = AuditedTokenizer(saved.reference(for_chats=True), engine, for_chats=True)
        markers = Markers(tokenizer.reference, trust_content=self._trust_content, trust_tokens=self._trust_tokens)
        return Encoders(
            markers,
            ChatFormatter(saved, markers, replace(self._template_settings, rewrites=not job.remakes_0_2)),
            ChatEncoder(tokenizer, markers, saved.info, job.bos_id, job.eos_id),
        )

    def _tokenize(self, block: DocumentBlock) -> Chunks:
        """Renders, encodes and masks a block's examples, a few million characters at a time."""
        encoders, layout = self._encoders, self._job.layout
        kept: list[tuple[int, ChatSegment]] = []
        lengths: list[int] = []
        notes: Counter[Note | LeftOut] = Counter()
        for group in self._rendered_groups(block, encoders.formatter, lengths):
            results = iter(encoders.encoder.encode([text for each in group for text in each.texts], block.tally))
            for rendered in group:
                try:
                    tokenized = _all_located([next(results) for _ in rendered.texts])
                    parts = self.parts(rendered.value, tokenized, rendered.noted)
                    if (
                        self._min_tokens
                        and sum(len(part.ids) + len(part.completion) for part in parts) < self._min_tokens
                    ):
                        raise Dropped(Drop.TOO_FEW_TOKENS)
                except (BadRecord, Dropped) as problem:
                    block.set_aside(block.documents[rendered.number], problem)
                    continue
                kept += [(rendered.number, part) for part in parts]
                notes.update(rendered.noted.notes)
                _count_unused(rendered, encoders.markers, block.tally)
                block.tally[Count.TOKENS_CUT] += rendered.noted.tokens_cut
                if rendered.noted.turns_left_out:
                    notes[Note.TURN_FITS_NO_WINDOW] += rendered.noted.turns_left_out
        for note, count in sorted(notes.items()):
            block.tally.note(note, count)
        block.note_lengths(np.array(lengths, np.int64), layout.length)
        return as_chunks(block, kept, layout)

    def _rendered_groups(
        self, block: DocumentBlock, formatter: ChatFormatter, lengths: list[int]
    ) -> Iterator[list[_Rendered]]:
        """Yields the examples' texts in groups of bounded size, and sets aside the examples that give none."""
        group: list[_Rendered] = []
        characters = 0
        for number, document in enumerate(block.documents):
            value = cast(Conversation, document.example).value
            noted = ChatNotes(lengths, is_strict=not self._job.remakes_0_2)
            try:
                texts = self.texts(value, formatter, noted)
            except (BadRecord, Dropped) as problem:
                block.set_aside(document, problem)
            else:
                group.append(_Rendered(number, value, texts, noted))
                characters += sum(len(text.text) for text in texts)
            is_last = number == len(block.documents) - 1
            if is_last or characters >= _CHARACTERS_AT_ONCE:
                yield group
                group = []
                characters = 0


def _count_unused(rendered: _Rendered, markers: Markers, tally: Tally) -> None:
    """Counts what the template did not read of a record, and the markers that it spells. Its texts may overlap."""
    for group, name in rendered.noted.unused:
        tally.add(group, name)
    hidden = [found for text in rendered.texts if (found := markers.hidden_in(text.text))]
    for marker in {marker for found in hidden for marker in found}:
        tally.add(Group.AS_TEXT, marker, max(found[marker] for found in hidden))


def _all_located(results: list[Tokenized | BadRecord]) -> list[Tokenized]:
    """Returns the results, or raises the first that is an error."""
    located = []
    for result in results:
        if isinstance(result, BadRecord):
            raise result
        located.append(result)
    return located

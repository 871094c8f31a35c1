"""What the chat tasks share: each record gives some texts, and their tokens give the record's segments."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import numpy as np

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.block import DocumentBlock
from beam_jobs.chat.messages import Chat
from beam_jobs.chat.records.image_values import image_columns
from beam_jobs.chat.records.media import holds_media, not_supported
from beam_jobs.chat.records.pairs import Pair
from beam_jobs.chat.records.shapes import ColumnSettings
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.chat.templates.encoding import ChatEncoder, Tokenized
from beam_jobs.chat.templates.formatting import ChatFormatter, Formatted, TemplateSettings
from beam_jobs.chat.templates.image_tokens import ImageTokens
from beam_jobs.chat.templates.markers import Markers
from beam_jobs.columns import Record, check_nesting
from beam_jobs.document import Example, Extractor
from beam_jobs.input_images import ImageFolders, InputImage
from beam_jobs.job import Job
from beam_jobs.records.usage import Usage
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.choices import Engine
from beam_jobs.sources.reading import Reading
from beam_jobs.tasks.chats.examples import ChatExample, Conversation, PairExample, restored
from beam_jobs.tasks.definition import BlockTokenizer, Decode, InputSample, TaskDefinition
from beam_jobs.tokenizer.audited import AuditedTokenizer
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import UsageError
from shard_format.arithmetic import Array, starts_of
from shard_format.images.families.table import family_of
from shard_format.io import storage
from shard_format.reasons import Drop, LeftOut, Note
from shard_format.rows.layout import LOSS_MASK, Layout
from shard_format.rows.payloads.completions import Completions
from shard_format.rows.payloads.images import Images
from shard_format.rows.segments import TOKENS, TRAINED, Chunks
from shard_format.tally import Count, Group, Tally

Value = TypeVar("Value", Chat, Pair)

_CHARACTERS_AT_ONCE = 1 << 22
_OTHER_MEDIA = ("audio", "audios", "video", "videos")
_NO_TOKENS = np.empty(0, np.uint32)
_OF_AN_ANSWER = (LeftOut.REASONING, LeftOut.ASSISTANT_TEXT, LeftOut.WORDS_BESIDE_CALL)


@dataclass(frozen=True)
class ChatSegment:
    ids: Array
    trained: Array | None = None  # None if nothing in it is, or if the rows have no mask
    completion: Array = field(default_factory=lambda: _NO_TOKENS)  # a prompt's reference, which is not in the row
    offset: int = 0
    images: Sequence[InputImage] = ()


@dataclass
class ChatNotes:
    """What a task has to say of one record. All but `lengths` is counted only if the record is kept."""

    lengths: list[int]  # of the whole block's examples, before any cut
    notes: set[Note | LeftOut] = field(default_factory=set)
    unused: set[tuple[Group, str]] = field(default_factory=set)
    tokens_cut: int = 0
    far_turns: list[int] = field(default_factory=list)  # trained answers that are in no text, as they cannot fit
    turns_left_out: int = 0
    is_strict: bool = True  # 0.2 only noted what a template left out of the prompt

    def checked(self, formatted: Formatted) -> Formatted:
        """Drops a record of which the template leaves out a call, or anything that the model was shown."""
        if formatted.left_out:
            last_answer = max(formatted.trained or formatted.turns, default=math.inf)
            if LeftOut.TOOL_CALL in formatted.left_out.values():  # the turn would teach an empty answer
                raise Dropped(Drop.TOOL_CALL_LEFT_OUT)
            of_the_prompt = (at for at, what in formatted.left_out.items() if what not in _OF_AN_ANSWER)
            if self.is_strict and any(at < last_answer for at in of_the_prompt):
                raise Dropped(Drop.PROMPT_LEFT_OUT)
            self.notes.update(formatted.left_out.values())
        self.unused |= formatted.unused
        return formatted


class _Rendered(NamedTuple):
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
    _began_with_0_2 = False  # until there is a job

    def __init__(self, recipe: BaseRecipe) -> None:
        super().__init__(recipe)
        if recipe.columns and len(recipe.columns) not in self.column_counts:
            raise UsageError(f"For --task {recipe.task}, --columns is {self.column_forms}.")
        self.shapes = recipe.select(ColumnSettings)
        self.reading = recipe.select(Reading, wanted_columns=self.shapes.wanted_columns, reads_only_wanted=False)
        roots = tuple(map(storage.locate, recipe.image_root))
        self._image_folders = recipe.select(ImageFolders, image_root=roots) if recipe.takes_images else None

    @abstractmethod
    def read_example(self, tracked: TrackedRecord) -> Value:
        """Returns a record's example, or raises `BadRecord` or `Dropped`."""

    @abstractmethod
    def texts(self, example: Value, noted: ChatNotes) -> list[Formatted]:
        """Returns the texts to tokenize for an example, or raises `BadRecord` or `Dropped`."""

    @abstractmethod
    def segments(self, example: Value, tokenized: list[Tokenized], noted: ChatNotes) -> list[ChatSegment]:
        """Returns an example's segments from the tokens of its texts, or raises `BadRecord` or `Dropped`."""

    def restored(self, job: Job, decode: Decode, saved: bytes) -> Example:
        return restored(saved)

    def sample(self, record: Record) -> InputSample:
        example, _, _ = self._extract(Usage(), record, as_by_0_2=False)
        return InputSample(example)

    def check(self, job: Job, saved: SavedTokenizer, sample: InputSample, remarks: Tally) -> None:
        self.load_tokenizer(job, saved, Engine.REFERENCE)
        chat = sample.example.chats()[0] if sample.example else None
        self._formatter.check(chat, remarks)
        if chat and not chat.is_strings and not self._formatter.has_template:
            raise UsageError(
                f"The records are chats, and there is no chat template for {self.recipe.tokenizer}. "
                "Give --chat-template FILE, or the tokenizer of an instruct model."
            )

    def extractor(self, job: Job, usage: Usage, decode: Decode) -> Extractor:
        self._job, self._began_with_0_2 = job, job.began_with_0_2
        return partial(self._extract, usage, as_by_0_2=job.remakes_0_2)

    def extractor_of_0_2(self) -> Extractor:
        return partial(self._extract, Usage(), as_by_0_2=True)

    def load_tokenizer(self, job: Job, saved: SavedTokenizer, engine: Engine) -> BlockTokenizer:
        self._job, recipe = job, self.recipe
        policy = job.layout.images
        of_images, placeholder = (family_of(policy).tokens, family_of(policy).placeholder) if policy else ((), None)
        tokenizer = AuditedTokenizer(saved.reference(for_chats=True, markup=of_images), engine, for_chats=True)
        self._markers = Markers(
            tokenizer.reference,
            trust_content=recipe.trust_content,
            trust_tokens=recipe.trust_tokens,
            of_images=of_images,
        )
        settings = recipe.select(TemplateSettings, rewrites=not job.remakes_0_2, placeholder=placeholder)
        images = ImageTokens(policy, self._markers) if policy else None
        self._formatter = ChatFormatter(saved, self._markers, settings)
        self._encoder = ChatEncoder(tokenizer, self._markers, saved.info, job.bos_id, job.eos_id, images)
        return self._tokenize

    def tracked(self, record: Record, *, as_by_0_2: bool = False) -> TrackedRecord:
        return TrackedRecord(record, as_by_0_2=as_by_0_2, image_folders=self._image_folders)

    def tokenized_now(self, texts: list[Formatted]) -> list[Tokenized]:
        """Returns the tokens of texts that are only being tried. Nothing is counted."""
        return _all_located(self._encoder.encode(texts, Tally()))

    def _extract(self, usage: Usage, record: Record, *, as_by_0_2: bool) -> tuple[Conversation, bytes, int]:
        check_nesting(record, self.recipe.max_nesting)
        refused = _OTHER_MEDIA if self._image_folders else (*_OTHER_MEDIA, "image", "images")
        for name, value in record.items():
            if str(name).lower() in refused and holds_media(value):
                raise not_supported(f"the record has `{name}`")
        if self.recipe.image_policy is None and (names := image_columns(record)):
            problem = not_supported(f"the record has an image in `{names[0]}`")
            problem.remedy += ". To train without that column, give --image-policy none"
            raise problem
        tracked = self.tracked(record, as_by_0_2=as_by_0_2)
        example = self.example_type(cast(Any, self.read_example(tracked)))
        tracked.report_to(usage)
        variables = example.chats()[0].variables
        image_bytes = sum(image.bytes_in_a_block for image in example.images()) if self._image_folders else 0
        return example, example.measured(), image_bytes + (len(str(variables)) if variables else 0)

    def _tokenize(self, block: DocumentBlock) -> Chunks:
        """Renders, encodes and masks a block's examples, a few million characters at a time."""
        layout, fewest = self._job.layout, self.recipe.min_tokens
        kept: list[tuple[int, ChatSegment]] = []
        lengths: list[int] = []
        notes: Counter[Note | LeftOut] = Counter()
        for group in self._rendered_groups(block, lengths):
            results = iter(self._encoder.encode([text for each in group for text in each.texts], block.tally))
            for rendered in group:
                try:
                    tokenized = _all_located([next(results) for _ in rendered.texts])
                    segments = self.segments(rendered.value, tokenized, rendered.noted)
                    if fewest and sum(len(each.ids) + len(each.completion) for each in segments) < fewest:
                        raise Dropped(Drop.TOO_FEW_TOKENS)
                except (BadRecord, Dropped) as problem:
                    block.set_aside(block.documents[rendered.number], problem)
                    continue
                kept += [(rendered.number, segment) for segment in segments]
                notes.update(rendered.noted.notes)
                _count_unused(rendered, self._markers, block.tally)
                block.tally[Count.TOKENS_CUT] += rendered.noted.tokens_cut
                if rendered.noted.turns_left_out:
                    notes[Note.TURN_FITS_NO_WINDOW] += rendered.noted.turns_left_out
        for note, count in sorted(notes.items()):
            block.tally.note(note, count)
        block.note_lengths(np.array(lengths, np.int64), layout.length)
        return _as_chunks(block, kept, layout)

    def _rendered_groups(self, block: DocumentBlock, lengths: list[int]) -> Iterator[list[_Rendered]]:
        """Yields the examples' texts in groups of bounded size, and sets aside the examples that give none."""
        group: list[_Rendered] = []
        characters = 0
        for number, document in enumerate(block.documents):
            value = cast(Conversation, document.example).value
            noted = ChatNotes(lengths, is_strict=not self._job.remakes_0_2)
            try:
                if images := self._encoder.images:
                    images.check(document.example.images())
                texts = self.texts(value, noted)
            except (BadRecord, Dropped) as problem:
                block.set_aside(document, problem)
            else:
                group.append(_Rendered(number, value, texts, noted))
                characters += sum(len(text.text) for text in texts)
            if document is block.documents[-1] or characters >= _CHARACTERS_AT_ONCE:
                yield group
                group, characters = [], 0


def _count_unused(rendered: _Rendered, markers: Markers, tally: Tally) -> None:
    """Counts what the template did not read of a record, and the markers that it spells. Its texts may overlap."""
    for group, name in rendered.noted.unused:
        tally.add(group, name)
    hidden = [found for text in rendered.texts if (found := markers.hidden_in(text.text))]
    for marker in {marker for found in hidden for marker in found}:
        tally.add(Group.AS_TEXT, marker, max(found[marker] for found in hidden))


def _all_located(results: list[Tokenized | BadRecord]) -> list[Tokenized]:
    """Returns the results, or raises the first that is an error."""
    for result in results:
        if isinstance(result, BadRecord):
            raise result
    return cast(list[Tokenized], results)


def _as_chunks(block: DocumentBlock, kept: list[tuple[int, ChatSegment]], layout: Layout) -> Chunks:
    """Lays the segments end to end. `kept` holds each with the number of its document."""
    segments = [each for _, each in kept]
    sizes = np.array([len(each.ids) for each in segments], np.int64)
    table = block.segments(np.array([number for number, _ in kept], np.int64), sizes)
    if (completions := Completions(layout)).is_stored:
        table["completion"] = [len(each.completion) for each in segments]
        by_place = {block.documents[number].place: completions.part_of(each.completion) for number, each in kept}
        block.payloads = block.payloads | {completions.name: by_place}
    table["offset"] = [each.offset for each in segments]
    values = {TOKENS: np.concatenate([_NO_TOKENS, *(each.ids for each in segments)])}
    if layout.has_loss_mask:
        masks = (np.zeros(len(each.ids), np.uint8) if each.trained is None else each.trained for each in segments)
        values[TRAINED] = np.concatenate([np.empty(0, LOSS_MASK.dtype), *masks])
    parts = {}
    if (payload := Images(layout)).is_stored:
        parts[payload.name] = [payload.part_of([image.checked() for image in each.images]) for each in segments]
        block.images = {image.checked().digest: image for each in segments for image in each.images}
    return Chunks(values, starts_of(sizes), table, parts)

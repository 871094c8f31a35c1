"""What the chat tasks share: each record gives some texts, and their tokens give the record's segments."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import orjson

from beam_jobs.bad_records import BadRecord, Dropped, bad_encoding
from beam_jobs.block import ExampleBlock
from beam_jobs.chat.messages import ASSISTANT, SETTING_ROLES, Chat, Message, said_in
from beam_jobs.chat.opening import opening_question
from beam_jobs.chat.records.media import holds_media, not_supported
from beam_jobs.chat.records.shapes import Shapes
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.chat.templates.encoding import ChatEncoder, Tokenized
from beam_jobs.chat.templates.formatting import ChatFormatter, Formatted, TemplateSettings
from beam_jobs.chat.templates.markers import Markers
from beam_jobs.curation.wording import Wording
from beam_jobs.recipe.choices import Engine
from beam_jobs.recipe.recipe import Recipe
from beam_jobs.records.gathering import Extractor
from beam_jobs.records.usage import Usage
from beam_jobs.sources.columns import Record, check_nesting, spelled
from beam_jobs.sources.reading import Reading
from beam_jobs.tasks.chats.parts import Findings, Part, as_chunks
from beam_jobs.tasks.definition import BlockTokenizer, RowSpec, Sample, TaskDefinition
from beam_jobs.tokenizer.audited import AuditedTokenizer
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import UsageError
from shard_format.reasons import Drop, LeftOut, Note
from shard_format.rows.layout import Chunks
from shard_format.tally import Count, Group, Tally

Example = TypeVar("Example")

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
    number: int  # of the example in its block
    texts: list[Formatted]
    findings: Findings


class ChatTask(TaskDefinition, Generic[Example]):
    """A subclass says how to read an example, which texts it gives, and which segments their tokens give."""

    uses_templates = True
    column_counts: ClassVar[tuple[int, ...]] = (1, 2, 3)
    column_forms: ClassVar[str] = "MESSAGES or PROMPT,[INPUT,]COMPLETION"

    def __init__(self, recipe: Recipe) -> None:
        if recipe.columns and len(recipe.columns) not in self.column_counts:
            raise UsageError(f"For --task {recipe.task}, --columns is {self.column_forms}.")
        self.shapes = recipe.select(Shapes)
        self.reading = recipe.select(Reading, wanted_columns=self.shapes.wanted_columns, reads_only_wanted=False)
        self._template_settings = recipe.select(TemplateSettings)
        self._trust_content = recipe.trust_content
        self._trust_tokens = recipe.trust_tokens
        self._max_nesting = recipe.max_nesting
        self._min_tokens = recipe.min_tokens
        self._tokenizer_name = recipe.tokenizer

    @abstractmethod
    def read_example(self, offer: TrackedRecord) -> Example:
        """Returns a record's example, or raises `BadRecord` or `Dropped`."""

    @abstractmethod
    def needs_template(self, example: Example) -> bool:
        """Returns whether the example is more than strings, which could be joined with no template."""

    @abstractmethod
    def texts(self, example: Example, formatter: ChatFormatter, findings: Findings) -> list[Formatted]:
        """Returns the texts to tokenize for an example, or raises `BadRecord` or `Dropped`."""

    @abstractmethod
    def parts(self, example: Example, tokenized: list[Tokenized], findings: Findings) -> list[Part]:
        """Returns an example's segments from the tokens of its texts, or raises `BadRecord` or `Dropped`."""

    def chats_of(self, example: Any) -> list[Chat]:
        return [example]

    def tested_text(self, example: Example, wording_of: Callable[[Any], Wording]) -> str:
        return opening_question(self.chats_of(example))

    def second_rule_text(self, example: Example, content: str | bytes) -> str:
        """Returns the turns' words. Layouts differ in their roles, white space, system turns and reasoning."""
        messages = [message for chat in self.chats_of(example) for message in chat.messages]
        turns = [message["content"] for message in messages if message["role"] not in SETTING_ROLES]
        spoken = "".join(turn.rpartition("</think>")[2] for turn in turns)
        return "".join(spoken.split())

    def content(self, example: Example) -> bytes:
        chats = [(chat.messages, chat.tools, chat.is_strings, chat.variables) for chat in self.chats_of(example)]
        return json.dumps(chats, sort_keys=True, default=str).encode()

    def wording_reader(self, spec: RowSpec, load_saved: Callable[[], SavedTokenizer]) -> Callable[[Any], Wording]:
        return self._wording

    def turns_of(self, example: Any) -> list[Message]:
        """Returns each of an example's messages once."""
        return list(example.messages)

    def answers_of(self, example: Any) -> list[list[Message]]:
        """Returns the turns of each answer that sets an example apart from others with the same start."""
        return [[turn for turn in example.messages if turn["role"] == ASSISTANT][-1:]]

    def _wording(self, example: Example) -> Wording:
        turns = self.turns_of(example)
        spoken = [turn for turn in turns if turn["role"] not in SETTING_ROLES]
        text = said_in(spoken)
        setting = said_in(turn for turn in turns if turn["role"] in SETTING_ROLES)
        subject = setting if len(setting) > len(text) else ""  # as where the system turn holds a document to work on
        chat = self.chats_of(example)[0]
        return Wording(
            text,
            (subject, *map(said_in, self.answers_of(example))),
            setting,
            prompt=tuple(turn["content"] for turn in spoken if turn["role"] != ASSISTANT),
            answers=said_in(turn for turn in spoken if turn["role"] == ASSISTANT),
            form=spelled(
                [[(turn["role"], turn.get("weight", 1)) for turn in spoken], chat.tools or None, chat.variables]
            ),
        )

    def sample(self, record: Record) -> Sample:
        example, _, _ = self._extract(Usage(), record, as_by_0_2=False)
        return Sample(example)

    def check(self, spec: RowSpec, saved: SavedTokenizer, sample: Sample, remarks: Tally) -> None:
        formatter = self._load_encoders(spec, saved, Engine.REFERENCE).formatter
        formatter.check(self.chats_of(sample.example)[0] if sample.example else None, remarks)
        if sample.example and self.needs_template(sample.example) and not formatter.has_template:
            raise UsageError(
                f"The records are chats, and there is no chat template for {self._tokenizer_name}. "
                "Give --chat-template FILE, or the tokenizer of an instruct model."
            )

    def extractor(self, spec: RowSpec, usage: Usage) -> Extractor:
        self._spec = spec
        return partial(self._extract, usage, as_by_0_2=spec.is_as_by_0_2)

    def extractor_of_0_2(self) -> Extractor:
        return partial(self._extract, Usage(), as_by_0_2=True)

    def load_tokenizer(self, spec: RowSpec, saved: SavedTokenizer, engine: Engine) -> BlockTokenizer:
        self._spec = spec
        self._encoders = self._load_encoders(spec, saved, engine)
        return self._tokenize

    def tokenized_alone(self, example: Example) -> list[Tokenized]:
        """For `parts`, returns the tokens of a shorter form of its example. Nothing is counted."""
        return self.tokenized_now(self.texts(example, self._encoders.formatter, Findings([])))

    def tokenized_now(self, texts: list[Formatted]) -> list[Tokenized]:
        return _all_located(self._encoders.encoder.encode(texts, Tally()))

    def _extract(self, usage: Usage, record: Record, *, as_by_0_2: bool) -> tuple[Example, bytes, int]:
        check_nesting(record, self._max_nesting)
        for name, value in record.items():
            if str(name).lower() in _MEDIA_COLUMNS and holds_media(value):
                raise not_supported(f"the record has `{name}`")
        offer = TrackedRecord(record, as_by_0_2=as_by_0_2)
        example = self.read_example(offer)
        offer.report_to(usage)
        variables = self.chats_of(example)[0].variables
        return example, _content_of(example), len(str(variables)) if variables else 0

    def _load_encoders(self, spec: RowSpec, saved: SavedTokenizer, engine: Engine) -> Encoders:
        tokenizer = AuditedTokenizer(saved.reference(for_chats=True), engine, for_chats=True)
        markers = Markers(tokenizer.reference, trust_content=self._trust_content, trust_tokens=self._trust_tokens)
        return Encoders(
            markers,
            ChatFormatter(saved, markers, replace(self._template_settings, rewrites=not spec.is_as_by_0_2)),
            ChatEncoder(tokenizer, markers, saved.info, spec.bos_id, spec.eos_id),
        )

    def _tokenize(self, block: ExampleBlock) -> Chunks:
        """Renders, encodes and masks a block's examples, a few million characters at a time."""
        encoders, layout = self._encoders, self._spec.layout
        kept: list[tuple[int, Part]] = []
        lengths: list[int] = []
        notes: Counter[Note | LeftOut] = Counter()
        for group in self._rendered_groups(block, encoders.formatter, lengths):
            results = iter(encoders.encoder.encode([text for each in group for text in each.texts], block.tally))
            for rendered in group:
                try:
                    tokenized = _all_located([next(results) for _ in rendered.texts])
                    parts = self.parts(block.examples[rendered.number], tokenized, rendered.findings)
                    if self._min_tokens and sum(len(part.ids) for part in parts) < self._min_tokens:
                        raise Dropped(Drop.TOO_FEW_TOKENS)
                except (BadRecord, Dropped) as problem:
                    self._set_aside(block, rendered.number, problem)
                    continue
                kept += [(rendered.number, part) for part in parts]
                notes.update(rendered.findings.notes)
                _count_unused(rendered, encoders.markers, block.tally)
                block.tally[Count.TOKENS_CUT] += rendered.findings.tokens_cut
                if rendered.findings.turns_left_out:
                    notes[Note.TURN_FITS_NO_WINDOW] += rendered.findings.turns_left_out
        for note, count in sorted(notes.items()):
            block.tally.note(note, count)
        block.note_lengths(np.array(lengths, np.int64), layout.length)
        return as_chunks(block, kept, layout.has_loss_mask)

    def _rendered_groups(
        self, block: ExampleBlock, formatter: ChatFormatter, lengths: list[int]
    ) -> Iterator[list[_Rendered]]:
        """Yields the examples' texts in groups of bounded size, and sets aside the examples that give none."""
        group: list[_Rendered] = []
        characters = 0
        for number, example in enumerate(block.examples):
            findings = Findings(lengths, is_strict=not self._spec.is_as_by_0_2)
            try:
                texts = self.texts(example, formatter, findings)
            except (BadRecord, Dropped) as problem:
                self._set_aside(block, number, problem)
            else:
                group.append(_Rendered(number, texts, findings))
                characters += sum(len(text.text) for text in texts)
            is_last = number == len(block.examples) - 1
            if is_last or characters >= _CHARACTERS_AT_ONCE:
                yield group
                group = []
                characters = 0

    def _set_aside(self, block: ExampleBlock, number: int, problem: BadRecord | Dropped) -> None:
        if isinstance(problem, BadRecord):
            block.reject_example(number, problem)
        else:
            block.drop_example(number, problem.reason)


def _content_of(example: Any) -> bytes:
    """Returns the bytes that stand for an example in the block's size, and under the holdout's first rule."""
    try:
        return orjson.dumps(
            example, default=_as_json, option=orjson.OPT_NON_STR_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS
        )
    except TypeError as error:
        if "surrogate" in str(error):
            raise bad_encoding("a message has a bad byte or a lone surrogate") from None
        return ascii(example).encode()  # a number past 64 bits


def _as_json(value: Any) -> Any:
    return value.hashed_fields() if hasattr(value, "hashed_fields") else str(value)


def _count_unused(rendered: _Rendered, markers: Markers, tally: Tally) -> None:
    """Counts what the template did not read of a record, and the markers that it spells. Its texts may overlap."""
    for group, name in rendered.findings.unused:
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
